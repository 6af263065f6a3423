"""The sandbox back end that runs an agent in a Docker container."""
