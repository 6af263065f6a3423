"""The HTTP client for OpenAI-compatible endpoints, shared by judges and transcribers."""

from scoring.endpoint.client import (
    LOOPBACK_HOSTS,
    BaseUrl,
    Endpoint,
    RetryPolicy,
    read_api_key,
    run_in_background,
)
from scoring.endpoint.errors import (
    EndpointAccessError,
    EndpointError,
    OutageError,
    RequestRejectedError,
)

__all__ = [
    "LOOPBACK_HOSTS",
    "BaseUrl",
    "Endpoint",
    "EndpointAccessError",
    "EndpointError",
    "OutageError",
    "RequestRejectedError",
    "RetryPolicy",
    "read_api_key",
    "run_in_background",
]
