"""The HTTP client of the challenge server.

Responses remain plain JSON and are not parsed into models, so that commands start quickly.
"""
