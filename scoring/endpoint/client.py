"""An HTTP client with API key authentication, timeouts and retries."""

import os
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Annotated, Any, Self

import httpx
import pydantic
import tenacity

from duplex_sim.errors import InputError
from scoring.common.request_metrics import Service, observe_request
from scoring.endpoint.errors import (
    ConnectionInfo,
    EndpointError,
    OutageError,
    RateLimitError,
    ResponseTimeoutError,
    TransientError,
)

CONNECT_TIMEOUT_S = 10
MAX_RESPONSE_BYTES = 2**21
"""The size limit of a response body. It fits 100,000 reasoning tokens, escaped as JSON."""
MAX_BACKOFF_S = 30
"""The maximum backoff. Rate limits are enforced per minute, so a longer one has no benefit."""
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


def _validate_base_url(text: str) -> str:
    """Return the API base URL `text` without a trailing slash, or raise `ValueError`.

    The error never quotes `text`, which may contain credentials.
    """
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        raise ValueError(
            "the value is not a valid URL; use the form http://localhost:8000/v1"
        ) from None
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError(
            "the URL needs http:// or https:// and a host, as in http://localhost:8000/v1"
        )
    if url.userinfo or "?" in text or "#" in text:
        raise ValueError(
            "the URL is stored with the run, so it must not contain credentials, a query or a "
            "fragment; set the API key in the environment, and for Azure use the base URL that "
            "ends in /openai/v1"
        )
    base = text.rstrip("/")
    if base.endswith(("/chat/completions", "/audio/transcriptions")):
        raise ValueError("the URL must be the base of the API, which usually ends in /v1")
    return base


BaseUrl = Annotated[str, pydantic.AfterValidator(_validate_base_url)]


@dataclass(frozen=True)
class RetryPolicy:
    """The retry limits and response timeout of an endpoint, and the clock that measures waits."""

    max_attempts: int = 6
    """The attempt limit for transient errors.

    The attempts span about 30 s, which is longer than a gateway restart.
    """
    max_rate_limited_attempts: int = 16
    """The attempt limit for HTTP 429. It is higher because concurrent requests share the quota."""
    max_timed_out_attempts: int = 2
    """The attempt limit for response timeouts. It is lower because each attempt takes minutes."""
    reply_timeout_s: float = 300
    """The timeout of one response. A reasoning model on a busy server can take minutes."""
    now_s: Callable[[], float] = time.monotonic
    sleep: Callable[[float], None] = time.sleep


def read_api_key(variable: str) -> str:
    """Return the API key in the environment variable `variable`, or "" if it is not set."""
    key = os.environ.get(variable, "").strip()
    # httpx would also reject such a key, but its error message would contain the key.
    if not all("!" <= character <= "~" for character in key):
        raise InputError(
            f"{variable} contains spaces or non-ASCII characters. Copy the API key again."
        )
    return key


class Endpoint:
    """A thread-safe client for one API. Exiting its `with` block stops all pending retries."""

    def __init__(self, url: str, key_variable: str, retry_policy: RetryPolicy) -> None:
        self._connection_info = ConnectionInfo(url, key_variable, key := read_api_key(key_variable))
        self._retry_policy = retry_policy
        self._lock = threading.Lock()
        self._paused_until_s = retry_policy.now_s()
        headers = {"Accept-Encoding": "identity"}
        if key:
            headers["Authorization"] = f"Bearer {key}"
        self._client = httpx.Client(
            headers=headers,
            timeout=httpx.Timeout(retry_policy.reply_timeout_s, connect=CONNECT_TIMEOUT_S),
            # Callers bound their own concurrency.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
            # Proxy variables are ignored for loopback hosts, which a proxy cannot reach.
            trust_env=httpx.URL(url).host not in LOOPBACK_HOSTS,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def post[BodyT: pydantic.BaseModel](
        self, path: str, body_type: type[BodyT], **content: Any
    ) -> BodyT:
        """POST to `path` with retries, and return the response body parsed as `body_type`.

        `content` has httpx's `json`, `data` or `files` arguments. Raise `OutageError` when the
        retries are exhausted, or another `EndpointError` if retrying cannot help.
        """
        attempts_left: dict[type, int] = {
            TransientError: self._retry_policy.max_attempts,
            RateLimitError: self._retry_policy.max_rate_limited_attempts,
            ResponseTimeoutError: self._retry_policy.max_timed_out_attempts,
        }

        def consume_attempt(state: tenacity.RetryCallState) -> bool:
            """Count the failure against its error type, and return whether to stop retrying."""
            error_type = type(state.outcome and state.outcome.exception())
            attempts_left[error_type] -= 1
            return attempts_left[error_type] <= 0

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(TransientError),
            stop=consume_attempt,
            wait=lambda state: _compute_backoff_s(state.attempt_number),
            sleep=self._retry_policy.sleep,
        )
        try:
            return retrying(lambda: self._attempt_request(path, body_type, content))
        except tenacity.RetryError as error:
            last_attempt = error.last_attempt
            raise OutageError(
                f"{self._connection_info.url} failed {last_attempt.attempt_number} attempts. The "
                f"last one failed because {last_attempt.exception()}. Check the URL and that the "
                "server is up."
            ) from None

    def _attempt_request[BodyT: pydantic.BaseModel](
        self, path: str, body_type: type[BodyT], content: dict[str, Any]
    ) -> BodyT:
        """Wait for any rate limit pause to end, send one request and record its metrics."""
        while (pause_s := self._paused_until_s - self._retry_policy.now_s()) > 0:
            self._retry_policy.sleep(pause_s)
        if self._client.is_closed:
            raise OutageError("The request was abandoned because the client was closed.")
        service: Service = "transcriber" if path == "/audio/transcriptions" else "judge"
        started_s = self._retry_policy.now_s()
        try:
            parsed_body = self._send_request(self._connection_info.url + path, body_type, content)
        except EndpointError as error:
            observe_request(service, error.outcome, self._retry_policy.now_s() - started_s)
            if isinstance(error, RateLimitError):
                self._pause_requests(error.wait_s or _compute_backoff_s(1))
            elif isinstance(error, TransientError):
                self._pause_requests(error.wait_s)
            raise
        observe_request(service, "ok", self._retry_policy.now_s() - started_s)
        return parsed_body

    def _send_request[BodyT: pydantic.BaseModel](
        self, url: str, body_type: type[BodyT], content: dict[str, Any]
    ) -> BodyT:
        """Send one request and parse the response, raising `EndpointError` for any failure."""
        quote_message = self._connection_info.quote_message
        try:
            with self._client.stream("POST", url, **content) as response:
                body = self._read_body(response)
        # A connect timeout is excluded: it is short and typical of a restarting server, so it gets
        # the normal number of retries.
        except httpx.ReadTimeout, httpx.WriteTimeout:
            raise ResponseTimeoutError from None
        except httpx.RequestError as error:
            raise TransientError(f"the connection failed ({quote_message(str(error))})") from None
        if not response.is_success:
            raise self._connection_info.classify_error(response.status_code, response.headers, body)
        try:
            return body_type.model_validate_json(body)
        except pydantic.ValidationError:
            # A gateway that has already sent status 200 can report an error only in the body.
            raise TransientError(
                f"the response is incomplete or not in OpenAI's format ({quote_message(body)})"
            ) from None

    def _read_body(self, response: httpx.Response) -> str:
        """Return the response body as text, enforcing the size limit and the overall timeout."""
        # A busy DeepSeek server sends blank lines for many minutes, so no single read times out.
        deadline_s = time.monotonic() + self._retry_policy.reply_timeout_s
        body = bytearray()
        for chunk in response.iter_bytes():
            body += chunk
            if len(body) > MAX_RESPONSE_BYTES:
                raise TransientError(f"the response exceeded {MAX_RESPONSE_BYTES:,} bytes")
            if time.monotonic() > deadline_s:
                raise ResponseTimeoutError
        return body.decode(errors="replace")

    def _pause_requests(self, wait_s: float) -> None:
        """Pause all threads for `wait_s`, because a rate limit applies to the whole API key."""
        with self._lock:
            self._paused_until_s = max(self._paused_until_s, self._retry_policy.now_s() + wait_s)


def _compute_backoff_s(failed_attempts: int) -> float:
    """Return an exponential backoff from 1 s, with jitter to desynchronize concurrent retries."""
    return min(2.0 ** (failed_attempts - 1), MAX_BACKOFF_S) * random.uniform(0.75, 1.25)


def run_in_background[ResultT](call: Callable[[], ResultT]) -> Future[ResultT]:
    """Run `call` on a daemon thread and return its future.

    A thread pool is not used, because after Ctrl-C it would block exit until the server responds.
    """
    future: Future[ResultT] = Future()

    def run_call() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_call, daemon=True).start()
    return future
