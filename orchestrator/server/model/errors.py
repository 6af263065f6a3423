"""Errors that reject a request, each with its HTTP status. A plain `InputError` maps to 422."""

from duplex_sim.errors import InputError


class RequestError(InputError):
    """The base class of errors that the server returns to the client with the HTTP `status`."""

    status = 422


class NotLoggedInError(RequestError):
    status = 401


class ForbiddenError(RequestError):
    status = 403


class NotFoundError(RequestError):
    """The resource does not exist, or it belongs to another team and its existence is secret."""

    status = 404


class ConflictError(RequestError):
    status = 409


class TooLargeError(RequestError):
    status = 413


class TooManyRequestsError(RequestError):
    status = 429


class DiskFullError(RequestError):
    status = 507
