"""The Jinja environment, and the functions that render pages and error pages."""

from functools import cache
from http import HTTPStatus
from urllib.parse import quote, urlencode

import jinja2
from fastapi import Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from orchestrator.server.model.specs import format_utc
from orchestrator.server.web.assets import get_asset_url
from scoring.report.formatting import format_interval, format_metric, format_metric_title

NON_PAGE_PATH_PREFIXES = ("/api/", "/healthz", "/openapi.json")


def render_page(
    request: Request, template_name: str, status: int = 200, **context: object
) -> HTMLResponse:
    """Render `template_name` with `context` and with the variables that every page needs."""
    html = (
        get_template_environment()
        .get_template(template_name)
        .render(
            context,
            # The caller is not set if the request matched no route.
            viewer=getattr(request.state, "caller", None),
            csrf_token=getattr(request.state, "csrf_token", ""),
            path=request.url.path,
            query=dict(request.query_params),
        )
    )
    return HTMLResponse(html, status)


def is_page_request(request: Request) -> bool:
    """Return whether `request` is for an HTML page, as opposed to a JSON endpoint."""
    return not request.url.path.startswith(NON_PAGE_PATH_PREFIXES)


def render_error_page(
    request: Request, status: int, message: str, headers: dict[str, str]
) -> Response:
    """Render an error page, or redirect an anonymous browser to the login page."""
    # /login would also reject an invalid bearer token, which would cause a redirect loop.
    if status == HTTPStatus.UNAUTHORIZED and "authorization" not in request.headers:
        next_path = quote(request.url.path) + (f"?{request.url.query}" if request.url.query else "")
        return RedirectResponse(f"/login?{urlencode({'next': next_path})}", HTTPStatus.SEE_OTHER)
    response = render_page(
        request, "error.html", status, http_status=HTTPStatus(status), message=message
    )
    response.headers.update(headers)
    return response


@cache
def get_template_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals |= {
        "format_title": format_metric_title,
        "format_metric": format_metric,
        "format_interval": format_interval,
        "get_asset_url": get_asset_url,
    }
    environment.filters |= {"utc": format_utc, "duration": format_approximate_duration}
    return environment


def format_approximate_duration(duration_s: float) -> str:
    """Format `duration_s` in hours and whole minutes, such as "about 2 h 5 min"."""
    if duration_s < 60:
        return "under a minute"
    hours, minutes = divmod(round(duration_s / 60), 60)
    return f"about {hours} h {minutes} min" if hours else f"about {minutes} min"
