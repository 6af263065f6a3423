"""Endpoint exceptions, and the classification of HTTP error responses into them."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import httpx

from duplex_sim.adapters.interface import OUT_OF_CREDIT_CODES
from duplex_sim.errors import PlatformError
from scoring.common.request_metrics import RequestOutcome

MAX_RETRY_AFTER_S = 600
"""The longest Retry-After delay that the client waits for.

A longer delay indicates an exhausted daily quota, so it is better to stop and resume later.
"""
MAX_QUOTE_CHARACTERS = 300
"""The maximum length of a server's message when it is quoted in an error."""
FILTER_ADVICE = (
    "A retry is likely to be blocked too, so use a judge server without a content filter."
)

_NUMBER = r"[0-9]+(?:\.[0-9]+)?"
# Gemini puts its retry delay in the response body and sends no Retry-After header.
_RETRY_DELAY = re.compile(rf'"retryDelay":\s*"({_NUMBER})s"')
# These are the content filter errors of Azure, OpenAI, DeepSeek and Alibaba's DashScope.
_CONTENT_FILTER_ERROR = re.compile(
    "content_filter|invalid_prompt|Content Exists Risk|data_inspection_failed", re.IGNORECASE
)


class EndpointError(PlatformError):
    """A request produced no usable response. The message never contains the API key."""

    outcome: RequestOutcome = "failed"
    """The outcome label under which the request metrics count this error."""


class RequestRejectedError(EndpointError):
    """The server rejected this request permanently, but it may accept other requests."""

    outcome = "refused"


class OutageError(EndpointError):
    """Every attempt failed with a transient error."""


class EndpointAccessError(EndpointError):
    """The URL, API key, model or quota is invalid, so no request can succeed."""

    outcome = "denied"


class TransientError(EndpointError):
    """One attempt failed with an error that can be retried after at least `wait_s` seconds.

    The message is a clause, which `OutageError` quotes after the word "because".
    """

    def __init__(self, message: str, wait_s: float = 0) -> None:
        super().__init__(message)
        self.wait_s = wait_s


class RateLimitError(TransientError):
    """The server returned HTTP 429 because of a rate limit."""

    outcome = "rate_limited"


class ResponseTimeoutError(TransientError):
    """The server did not finish its response within the timeout."""

    outcome = "timed_out"

    def __init__(self) -> None:
        super().__init__("the response timed out")


@dataclass(frozen=True)
class ConnectionInfo:
    """The URL and API key of an endpoint, used to build error messages that omit the key."""

    url: str
    key_variable: str
    key: str = field(repr=False)

    def classify_error(self, status: int, headers: httpx.Headers, body: str) -> EndpointError:
        """Return the exception that corresponds to a response with a non-2xx `status`."""
        prefix, server_message = f"{self.url} returned HTTP {status}", self.quote_message(body)
        if status in (401, 403):
            # The body is not quoted, because OpenAI's message contains part of the API key.
            key_problem = "was not accepted" if self.key else "is not set"
            return EndpointAccessError(
                f"{prefix}: {self.key_variable} {key_problem}. Set it to an API key that is "
                "allowed to use this model from this machine."
            )
        # DeepSeek reports exhausted credit with status 402, and OpenAI with status 429.
        if status == 402 or (status == 429 and any(code in body for code in OUT_OF_CREDIT_CODES)):
            return EndpointAccessError(
                f"{prefix}: the account is out of credit. Add credit and try again."
            )
        if status in (404, 405) or status < 400:
            return EndpointAccessError(
                f"{prefix} ({server_message}). Check the model's name, and that the URL is the "
                "base of the API, which usually ends in /v1."
            )
        # These are the statuses that OpenAI's own client retries.
        if status in (408, 409, 429) or status >= 500:
            if (wait_s := _parse_retry_after_s(headers, body)) > MAX_RETRY_AFTER_S:
                return EndpointAccessError(
                    f"{prefix} and asks to wait {wait_s:,.0f} s. Try again after that time."
                )
            if status == 429:
                return RateLimitError("the server returned HTTP 429 (too many requests)", wait_s)
            return TransientError(f"the server returned HTTP {status} ({server_message})", wait_s)
        if _CONTENT_FILTER_ERROR.search(body):
            return RequestRejectedError(
                f"{prefix}: the server's content filter blocked the request. {FILTER_ADVICE}"
            )
        return RequestRejectedError(
            f"{prefix} ({server_message}). Check the model's name, and that the model accepts this "
            "type and length of input."
        )

    def quote_message(self, text: str) -> str:
        """Return a server's `text` as one truncated, printable line with the API key redacted."""
        if self.key:
            text = text.replace(self.key, "[key]")
        line = "".join(filter(str.isprintable, " ".join(text.split())))
        return line[:MAX_QUOTE_CHARACTERS] or "no message"


def _parse_retry_after_s(headers: httpx.Headers, body: str) -> float:
    """Return the retry delay that the response requests, or 0 if it requests none."""
    for name, units_per_s in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(_NUMBER, value := headers.get(name, "")):
            return float(value) / units_per_s
    with suppress(ValueError, OverflowError):
        retry_time = parsedate_to_datetime(headers.get("retry-after", ""))
        wait = retry_time.replace(tzinfo=retry_time.tzinfo or UTC) - datetime.now(UTC)
        return max(0, wait.total_seconds())
    return float(delay[1]) if (delay := _RETRY_DELAY.search(body)) else 0
