"""The server's data model: enums, errors, settings, and challenge and round specs."""
