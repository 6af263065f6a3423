"""The services implement the operations that the API, the pages and the commands share."""
