"""The FastAPI application: its routes, and the mapping from exceptions to HTTP responses."""

import logging
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from sqlalchemy import select
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from duplex_sim.errors import InputError, PlatformError
from orchestrator.server.api import accounts, listening, metrics, rounds, submissions
from orchestrator.server.api.authorization import (
    MAX_INVALID_SECRETS_PER_MINUTE,
    AnyCaller,
    RequestThrottle,
    StoreDependency,
    get_client_address,
)
from orchestrator.server.api.middleware import SecurityMiddleware
from orchestrator.server.model.errors import NotLoggedInError, RequestError, TooManyRequestsError
from orchestrator.server.store import Store
from orchestrator.server.store.database import TRANSIENT_DATABASE_ERRORS
from orchestrator.server.web import assets, console, public
from orchestrator.server.web import listening as listening_pages
from orchestrator.server.web import submissions as submission_pages
from orchestrator.server.web.rendering import is_page_request, render_error_page
from scoring.dataset import describe_errors

logger = logging.getLogger(__name__)

HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "60"},
    503: {"Retry-After": "5"},
}


def create_app(store: Store) -> FastAPI:
    """Create the application that serves the API and the web pages from `store`."""
    # The interactive docs are off because they load scripts from a CDN.
    app = FastAPI(title="Duplex Arena", version=version("duplex-arena"), openapi_url=None)
    app.state.store, app.state.throttle = store, RequestThrottle()
    app.add_middleware(SecurityMiddleware)
    for router in (
        accounts.router,
        rounds.router,
        submissions.router,
        listening.router,
        metrics.router,
    ):
        app.include_router(router)
    for router in (
        public.router,
        submission_pages.router,
        console.router,
        listening_pages.router,
        assets.router,
    ):
        app.include_router(router)

    @app.get("/healthz", tags=["Operations"], operation_id="healthz_healthz_get")
    def check_readiness(store: StoreDependency, caller: AnyCaller) -> dict[str, str]:
        """Report that the server is running and can query the database."""
        with store.begin_read(caller) as tx:
            tx.db.execute(select(1))
        return {"status": "ok"}

    @app.get("/livez", tags=["Operations"], operation_id="livez_livez_get")
    def check_liveness(caller: AnyCaller) -> dict[str, str]:
        """Report that the server is running, even if the database is unavailable."""
        return {"status": "ok"}

    @app.get("/openapi.json", include_in_schema=False)
    def get_openapi_schema(caller: AnyCaller) -> JSONResponse:
        return JSONResponse(app.openapi())

    for error_type in (
        InputError,
        PlatformError,
        RequestValidationError,
        HTTPException,
        OSError,
        *TRANSIENT_DATABASE_ERRORS,
        ClientDisconnect,
    ):
        app.add_exception_handler(error_type, _create_error_response)
    return app


def _create_error_response(request: Request, error: Exception) -> Response:
    """Return an HTML error page for a page request, and a JSON error for any other request."""
    status, message = _get_status_and_message(request, error)
    # A message can quote input with lone surrogates, which cannot be encoded as UTF-8.
    message = message.encode(errors="replace").decode()
    headers = HEADERS_BY_STATUS.get(status, {}) | dict(getattr(error, "headers", None) or {})
    if is_page_request(request):
        return render_error_page(request, status, message, headers)
    return JSONResponse({"detail": message}, status, headers)


def _get_status_and_message(request: Request, error: Exception) -> tuple[int, str]:
    """Return the HTTP status and the message for `error`.

    A failed authentication is also counted against the client's address, and gives status 429 when
    that address exceeds its limit.
    """
    if isinstance(error, NotLoggedInError) and (
        request.method != "GET" or "authorization" in request.headers
    ):
        try:
            request.app.state.throttle.count_request(
                MAX_INVALID_SECRETS_PER_MINUTE, "invalid-secret", get_client_address(request)
            )
        except TooManyRequestsError as rate_limit_error:
            error = rate_limit_error
    if isinstance(error, InputError):
        return error.status if isinstance(error, RequestError) else RequestError.status, str(error)
    if isinstance(error, RequestValidationError):
        return RequestError.status, describe_errors(
            validation_error | {"loc": validation_error["loc"][1:]}
            for validation_error in error.errors()
        )
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, ClientDisconnect):
        return 400, "The client disconnected before the request was complete."
    logger.warning("%s %r failed: %s", request.method, request.url.path, error)
    return 503, (
        "A temporary platform error prevented this request. The request did not cause the error. "
        "Try again in a few seconds."
    )
