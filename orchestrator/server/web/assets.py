"""Static style sheets, scripts and icons.

They are served by a route instead of a mount, because a mount cannot have an access rule.
"""

import hashlib
from functools import cache
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Response

from orchestrator.server.api.authorization import AnyCaller
from orchestrator.server.model.errors import NotFoundError

router = APIRouter(include_in_schema=False)

MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


@router.get("/static/{version}/{name}")
def get_asset(caller: AnyCaller, version: str, name: str) -> Response:
    """Return the static file `name`. A browser may cache it only if `version` is current."""
    content = _load_assets().get(name)
    if content is None:
        raise NotFoundError(f"The static file {name!r} does not exist.")
    headers = (
        {"Cache-Control": "max-age=31536000, immutable"}
        if version == _compute_asset_version()
        else {}
    )
    return Response(content, headers=headers, media_type=MEDIA_TYPES[PurePath(name).suffix])


def get_asset_url(name: str) -> str:
    """Return the versioned URL of the static file `name`.

    The version is a path segment, so that relative imports between scripts include it too.
    """
    return f"/static/{_compute_asset_version()}/{name}"


@cache
def _compute_asset_version() -> str:
    """Return a hash of the names and contents of all static files."""
    return hashlib.sha256(repr(sorted(_load_assets().items())).encode()).hexdigest()[:12]


@cache
def _load_assets() -> dict[str, bytes]:
    """Return the content of each static file by its name."""
    resources = [
        *(files(__package__) / "static").iterdir(),
        files("scoring.report") / "palette.css",
    ]
    return {
        resource.name: resource.read_bytes()
        for resource in resources
        if PurePath(resource.name).suffix in MEDIA_TYPES
    }
