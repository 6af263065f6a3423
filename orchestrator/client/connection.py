"""Sends requests to the server, retries them, and classifies their failures."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import httpx
import tenacity

from duplex_sim.atomic_write import write_atomically
from duplex_sim.errors import InputError, PlatformError
from orchestrator.client.credentials import ServerLogin, get_current_login

type JsonObject = dict[str, Any]
"""A JSON object whose schema is in the server's /openapi.json."""
type Notify = Callable[[str], None]

HTTP_TIMEOUT = httpx.Timeout(120, connect=10)
"""The read timeout is long because the server may validate an archive or query a registry before it
responds.
"""
RETRY_TIMEOUT_S = 600
"""How long a request is retried. This is long enough for the server's host to restart."""
BACKOFF = tenacity.wait_random_exponential(multiplier=0.5, max=15)
RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)


class RequestRejectedError(InputError):
    """The server rejected the request with a 4xx status that a retry would not change."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class ServerUnavailableError(PlatformError):
    """The server sent no response, or a transient error.

    The request may still have taken effect.
    """

    def __init__(self, message: str, retry_after_s: float = 0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class ThrottledError(ServerUnavailableError, InputError):
    """The server responded with status 408 or 429, so a later retry can succeed.

    If the caller does not retry, this is reported as an input error.
    """


class ArenaClient:
    """A connection to the server's API. `notify` receives progress messages for the user."""

    def __init__(
        self, login: ServerLogin | None = None, notify: Notify = lambda message: None
    ) -> None:
        self.login = login or get_current_login()
        self.notify = notify
        self._closed = threading.Event()
        try:
            self._http = httpx.Client(
                base_url=self.login.server,
                headers={"Authorization": f"Bearer {self.login.token}"} if self.login.token else {},
                timeout=HTTP_TIMEOUT,
                # Plain HTTP has no certificate to verify, and loading the CA certificates takes 25
                # ms.
                verify=not self.login.server.startswith("http://"),
                # Proxy variables are ignored for a local server. A proxy would connect to its own
                # loopback interface, and would see the token in plain text.
                trust_env=not self.login.is_local,
            )
        except (httpx.InvalidURL, ImportError, ValueError, OSError) as error:
            raise InputError(
                f"Cannot connect to {self.login.server} ({error}). Check the address, and the "
                "proxy and certificate environment variables, such as ALL_PROXY and "
                "SSL_CERT_FILE."
            ) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._closed.set()
        self._http.close()

    def get(self, path: str, **query: object) -> Any:
        parameters = {name: value for name, value in query.items() if value is not None}
        return self.request("GET", path, params=parameters)

    def post(self, path: str, **body: object) -> Any:
        return self.request("POST", path, json=body or None)

    def request(self, method: str, path: str, **options: Any) -> Any:
        """Send a request, and return its JSON response, or None for status 204."""
        with self._open_response(method, path, **options) as response:
            response.read()
        try:
            return None if response.status_code == httpx.codes.NO_CONTENT else response.json()
        except ValueError as error:
            raise PlatformError(
                f"The response from {self.login.server} is not JSON, so it may not be a Duplex "
                "Arena server. Check the address."
            ) from error

    def download(self, path: str, target: Path) -> None:
        """Stream the response for `path` to the file `target`, which is replaced atomically."""
        with (
            self._open_response("GET", path) as response,
            write_atomically(target) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            file.writelines(response.iter_bytes())

    def call_with_retries[T](self, attempt: Callable[[], T]) -> T:
        """Call `attempt`, and retry it for up to `RETRY_TIMEOUT_S` while the server is unavailable.

        `attempt` must be idempotent, because a request can reach the server twice.
        """

        def compute_wait_s(state: tenacity.RetryCallState) -> float:
            error = state.outcome and state.outcome.exception()
            assert isinstance(error, ServerUnavailableError)
            if state.attempt_number == 1 and not self._closed.is_set():
                self.notify(f"{error} Retrying for up to {RETRY_TIMEOUT_S // 60} minutes.")
            return min(RETRY_TIMEOUT_S, error.retry_after_s) + BACKOFF(state)

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(ServerUnavailableError),
            wait=compute_wait_s,
            # Closing the client wakes the waiting threads, so that Ctrl-C takes effect immediately.
            stop=tenacity.stop_after_delay(RETRY_TIMEOUT_S)
            | tenacity.stop_when_event_set(self._closed),
            sleep=self.pause,
            reraise=True,
        )(attempt)

    def pause(self, duration_s: float) -> None:
        """Sleep for `duration_s`, or until the client is closed."""
        self._closed.wait(duration_s)

    @contextmanager
    def _open_response(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, f"/api{path}", **options) as response:
                if not response.is_success:
                    response.read()
                    raise self._create_error(response)
                yield response
        except httpx.RequestError as error:
            cause = str(error).rstrip(".") or type(error).__name__
            raise ServerUnavailableError(
                f"Cannot reach {self.login.server} ({cause}). Check the address and your network."
            ) from error

    def _create_error(self, response: httpx.Response) -> Exception:
        """Return the exception that represents an unsuccessful `response`."""
        status, server = response.status_code, self.login.server
        if response.has_redirect_location:
            return InputError(
                f"{server} redirects to {response.headers['location']}. If that is the correct "
                "server, log in with that address."
            )
        try:
            message = str(response.json()["detail"])
        except ValueError, LookupError, TypeError:
            message = f"{server} responded with {status} {response.reason_phrase}."
        if status in RETRYABLE_STATUSES:
            retry_after = response.headers.get("retry-after", "")
            error_type = ThrottledError if response.is_client_error else ServerUnavailableError
            return error_type(message, int(retry_after) if retry_after.isdecimal() else 0)
        if status == httpx.codes.UNAUTHORIZED and not self.login.token and "Log in" in message:
            message = f"You have no token for {server}. Run: arena login {server}"
        return (
            RequestRejectedError(message, status)
            if response.is_client_error
            else PlatformError(message)
        )
