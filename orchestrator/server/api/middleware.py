"""Request size limits and browser security headers, which apply to every route."""

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from orchestrator.server.store.archives import CHUNK_BYTES

MAX_BODY_BYTES = 2**20
MAX_HEADER_BYTES = 2**16

SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'self'; "
        "frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class HeaderLimitedHttpProtocol(HttpToolsProtocol):
    """An HTTP protocol for uvicorn that rejects headers larger than `MAX_HEADER_BYTES`.

    The httptools parser has no such limit, so any client could make it buffer a header of any size.
    """

    _buffered_bytes = 0

    def data_received(self, data: bytes | memoryview) -> None:
        self._buffered_bytes += len(data)
        super().data_received(data)
        if self._buffered_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are larger than {MAX_HEADER_BYTES:,} bytes.")

    def on_headers_complete(self) -> None:
        self._buffered_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._buffered_bytes = 0
        super().on_body(body)


class SecurityMiddleware:
    """ASGI middleware that limits the request body size and adds `SECURITY_HEADERS`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = scope["path"]
        is_file_upload = path.startswith("/api/uploads/") or path.endswith("/listening/ratings")
        max_bytes = CHUNK_BYTES if is_file_upload else MAX_BODY_BYTES
        content_length = Headers(scope=scope).get("content-length", "")
        too_large_error = HTTPException(
            413, f"The request body is larger than {max_bytes:,} bytes."
        )
        received_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            if content_length.isdecimal() and int(content_length) > max_bytes:
                raise too_large_error
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > max_bytes:
                raise too_large_error
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        return await self._app(scope, receive_within_limit, send_with_headers)
