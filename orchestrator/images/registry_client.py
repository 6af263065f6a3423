"""Client for one repository of an image registry. It uses the OCI distribution API, not Docker."""

import base64
import hashlib
import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import IO, TYPE_CHECKING, Any
from urllib.request import parse_http_list, parse_keqv_list

import httpx
from docker import auth
from docker.errors import DockerException

from duplex_sim.errors import ArenaError, PlatformError
from orchestrator.images.reference import DEFAULT_HOST
from orchestrator.images.tar_reader import CHUNK_BYTES, ImageTooLargeError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MANIFEST_MEDIA_TYPE = "application/vnd.oci.image.manifest.v1+json"
ACCEPTED_MEDIA_TYPES = (
    MANIFEST_MEDIA_TYPE,
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
BLOB_TIMEOUT = httpx.Timeout(600, connect=10)
"""The timeout of blob requests. A registry sends nothing while it verifies a very large layer."""
METADATA_TIMEOUT = httpx.Timeout(20, connect=10)
READ_CHUNK_BYTES = 2**16
"""The fixed size of a read, so that the first read contains the whole compression signature."""


def compute_digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class RepositoryClient:
    """A client for the repository `name`, with the credentials that `docker login` stored.

    The credentials are read from DOCKER_CONFIG or ~/.docker. `create_error` returns the exception
    to raise for a cause such as "404 Not Found". `actions` is the scope of the bearer token.
    """

    def __init__(
        self,
        name: str,
        has_tls: bool,
        create_error: Callable[[str], ArenaError],
        actions: str = "pull",
    ) -> None:
        self.name = name
        self._host, _, self._path = name.partition("/")
        self._has_tls, self._create_error, self._actions = has_tls, create_error, actions
        self._authorization: dict[str, str] = {}
        host = "registry-1.docker.io" if self._host == DEFAULT_HOST else self._host
        self._client = httpx.Client(
            base_url=f"{'https' if has_tls else 'http'}://{host}/v2/{self._path}/",
            timeout=METADATA_TIMEOUT,
            follow_redirects=True,
            event_hooks={"request": [self._reject_tls_downgrade]},
        )

    def close(self) -> None:
        self._client.close()

    def get_size(self, path: str) -> int | None:
        """Return the size in bytes of blobs/DIGEST or manifests/DIGEST, or None if it
        does not exist.
        """
        with (
            self._request("HEAD", path, allowed_status=404) as response,
            self._translate_malformed_response(),
        ):
            return None if response.status_code == 404 else int(response.headers["Content-Length"])

    def read_document(self, path: str) -> bytes:
        """Return a manifest or a configuration.

        If `path` ends in a digest, verify the content against it.
        """
        with self.open(path) as stream:
            content = stream.read(CHUNK_BYTES + 1)
        if len(content) > CHUNK_BYTES:
            raise ImageTooLargeError(
                f"has a manifest or configuration larger than {CHUNK_BYTES} bytes"
            )
        requested_reference = path.rpartition("/")[2]
        if (
            requested_reference.startswith("sha256:")
            and compute_digest(content) != requested_reference
        ):
            raise self._create_error("the content that it sent does not match the requested digest")
        return content

    @contextmanager
    def open(self, path: str) -> Iterator[io.BufferedReader]:
        with self._request("GET", path) as response:
            # The body is read raw, because a Content-Encoding could expand it without any bound.
            yield io.BufferedReader(
                _ResponseBodyReader(
                    response.iter_raw(READ_CHUNK_BYTES), self._translate_transport_errors
                )
            )

    def upload_blob(self, digest: str, content: Iterable[bytes]) -> None:
        """Upload a blob. If iterating over `content` raises, the registry stores nothing."""
        with (
            self._request("POST", "blobs/uploads/") as response,
            self._translate_malformed_response(),
        ):
            upload_url = response.url.join(response.headers["Location"])
        headers = {"Content-Type": "application/octet-stream"}
        with (
            self._request("PATCH", upload_url, headers, iter(content)) as response,
            self._translate_malformed_response(),
        ):
            upload_url = response.url.join(response.headers["Location"])
        with self._request("PUT", upload_url.copy_merge_params({"digest": digest}), headers):
            pass

    def upload_manifest(self, tag: str, manifest: bytes) -> None:
        with self._request(
            "PUT", f"manifests/{tag}", {"Content-Type": MANIFEST_MEDIA_TYPE}, manifest
        ):
            pass

    @contextmanager
    def _request(
        self,
        method: str,
        url: str | httpx.URL,
        headers: dict[str, str] | None = None,
        content: bytes | Iterator[bytes] | None = None,
        allowed_status: int | None = None,
    ) -> Iterator[httpx.Response]:
        def send_request() -> httpx.Response:
            request_headers = {
                "Accept": ", ".join(ACCEPTED_MEDIA_TYPES),
                "Accept-Encoding": "identity",
            } | (headers or {})
            timeout = BLOB_TIMEOUT if "blobs/" in str(url) else METADATA_TIMEOUT
            request = self._client.build_request(
                method, url, headers=request_headers, content=content, timeout=timeout
            )
            if request.url.netloc == self._client.base_url.netloc:
                request.headers.update(self._authorization)
            return self._client.send(request, stream=True)

        with self._translate_transport_errors():
            response = send_request()
            # A streamed body cannot be resent, so it gets no retry. It needs none, because the
            # preceding request of the upload has just renewed the token.
            if response.status_code == 401 and not isinstance(content, Iterator):
                response.close()
                with self._translate_malformed_response():
                    self._authenticate(response)
                response = send_request()
        with closing(response):
            if not response.is_success and response.status_code != allowed_status:
                raise self._create_status_error(response)
            yield response

    def _authenticate(self, unauthorized: httpx.Response) -> None:
        """Set the Authorization header that the challenge in the 401 response
        `unauthorized` asks for.
        """
        if unauthorized.url.netloc != self._client.base_url.netloc:
            raise self._create_error("the storage server that it redirected to returned 401")
        credentials = auth.load_config().resolve_authconfig(self._host) or {}
        # Credential helpers capitalize these keys.
        user, password = (
            credentials.get(key) or credentials.get(key.title()) for key in ("username", "password")
        )
        basic_token = base64.b64encode(f"{user}:{password}".encode()).decode()
        self._authorization = {"Authorization": f"Basic {basic_token}"} if user else {}
        scheme, _, challenge_text = unauthorized.headers.get("WWW-Authenticate", "").partition(" ")
        if scheme.lower() != "bearer":
            return
        challenge = parse_keqv_list(parse_http_list(challenge_text))
        token_parameters = {
            "service": challenge.get("service", ""),
            "scope": f"repository:{self._path}:{self._actions}",
        }
        realm = httpx.URL(challenge["realm"]).copy_merge_params(token_parameters)
        response = self._client.get(realm, headers=self._authorization)
        if not response.is_success:
            raise self._create_status_error(response)
        token_response: dict[str, Any] = response.json()
        token = token_response.get("token") or token_response["access_token"]
        self._authorization = {"Authorization": f"Bearer {token}"}

    def _create_status_error(self, response: httpx.Response) -> ArenaError:
        status = response.status_code
        # Some registries return 403 for a private image, and others respond as if it were missing.
        prefix = "denied: " if status == 403 and not response.history else ""
        return self._create_error(f"{prefix}{status} {httpx.codes.get_reason_phrase(status)}")

    def _reject_tls_downgrade(self, request: httpx.Request) -> None:
        if self._has_tls and request.url.scheme != "https":
            raise self._create_error("it redirected to a URL without TLS")

    @contextmanager
    def _translate_malformed_response(self) -> Iterator[None]:
        """Convert errors from parsing a response into the exception that `create_error` returns.

        A caller would otherwise report them as an invalid image.
        """
        try:
            yield
        except (LookupError, ValueError, AttributeError, httpx.InvalidURL) as error:
            raise self._create_error("its response does not follow the registry API") from error

    @contextmanager
    def _translate_transport_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            raise self._create_error(f"{type(error).__name__} {error}") from error
        except DockerException as error:
            raise PlatformError(
                f"The credentials for {self._host} cannot be read: {error}"
            ) from error


class _ResponseBodyReader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes], translate_errors: Callable[[], Any]) -> None:
        self._chunks, self._translate_transport_errors = chunks, translate_errors
        self._chunk: IO[bytes] = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        target = memoryview(buffer)
        if not (data := self._chunk.read(len(target))):
            with self._translate_transport_errors():
                self._chunk = io.BytesIO(next(self._chunks, b""))
            data = self._chunk.read(len(target))
        target[: len(data)] = data
        return len(data)
