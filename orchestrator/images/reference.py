"""Parsing of image references, the check against allowed registries, and pinning to a digest."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from docker import APIClient
from docker.errors import APIError

from duplex_sim.errors import ArenaError, InputError, PlatformError
from orchestrator.images.archive import create_wrong_platform_error
from orchestrator.images.docker_client import (
    PROBE_TIMEOUT_S,
    QUICK_CALL_TIMEOUT_S,
    get_engine_platform,
    open_engine,
    sanitize_error_text,
    translate_engine_errors,
)

DEFAULT_HOST = "docker.io"
MAX_NAME_LENGTH = 255
"""Docker's limit on the combined length of the host and the repository."""
DNS_LABEL_PATTERN = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
HOST_PATTERN = re.compile(
    rf"({DNS_LABEL_PATTERN}(\.{DNS_LABEL_PATTERN})*|\[[0-9a-f:]+\])(:[0-9]+)?"
)
PATH_COMPONENT_PATTERN = re.compile(r"[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*")
REFERENCE_PATTERN = re.compile(
    rf"(?P<name>[!-~]{{1,{MAX_NAME_LENGTH}}}?)"
    r"(:(?P<tag>\w[\w.-]{0,127}))?(@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
MISSING_IMAGE_ERROR_PATTERN = re.compile(
    r"manifest unknown|name unknown|manifest for \S+ not found|: not found$|unknown blob"
    r"|repository \S+ not found|pull access denied|(^|: )(denied|unauthorized)\b"
    r"|no basic auth credentials|\b(401 Unauthorized|404 Not Found)"
    # The containerd store uses these messages. A 403 for a layer is excluded, because it is a
    # failure of the registry's storage back end.
    r"|(/manifests/\S+|token: .*) 403 Forbidden|authentication required|resource is denied"
)
"""Matches errors for a missing or private image, which registries report identically.

The HTTP status alone does not identify these errors.
"""
UNUSABLE_IMAGE_ERROR_PATTERN = re.compile(
    r"no match(ing manifest)? for|cannot be used on this platform|unsupported (manifest )?media"
    r"|max depth exceeded|invalid rootfs|layers from manifest don't match|invalid tar header"
)


@dataclass(frozen=True)
class ImageReference:
    """A normalized image reference. If it has a digest, its string form omits the tag."""

    name: str
    """The repository name including its host, such as docker.io/library/python."""
    tag: str
    digest: str | None

    def __str__(self) -> str:
        return f"{self.name}@{self.digest}" if self.digest else f"{self.name}:{self.tag}"


def pin_reference(
    reference: str,
    allowed_prefixes: Sequence[str],
    resolve_digest: Callable[[ImageReference], str] | None = None,
) -> str:
    """Return `reference` as `host/repository@sha256:…`, if it is under one of `allowed_prefixes`.

    `resolve_digest` returns the digest of a tag. By default, the Docker engine resolves the tag.
    """
    parsed = parse_reference(reference)
    components = parsed.name.split("/")
    prefixes = [_split_name(prefix.rstrip("/")) for prefix in allowed_prefixes]
    if not any(components[: len(prefix)] == prefix for prefix in prefixes):
        remediation = (
            f"Push it under {' or '.join(allowed_prefixes)}, or upload"
            if allowed_prefixes
            else "Upload"
        )
        raise InputError(
            f"{parsed.name} is not in a registry that the organiser allows. "
            f"{remediation} an archive created by `docker save`."
        )
    if parsed.digest:
        return str(parsed)
    if resolve_digest:
        return str(replace(parsed, digest=resolve_digest(parsed)))
    try:
        engine = open_engine(PROBE_TIMEOUT_S)
    except PlatformError as error:
        raise InputError(
            f"The tag of {parsed} cannot be resolved without a Docker engine. Specify the digest "
            f"that `docker push` printed, as {parsed.name}@sha256:DIGEST."
        ) from error
    with engine, translate_engine_errors():
        engine.timeout = QUICK_CALL_TIMEOUT_S
        return str(replace(parsed, digest=_resolve_digest_with_engine(engine, str(parsed))))


def parse_reference(reference: str) -> ImageReference:
    """Parse `reference` as Docker does, so that the validated name is the name that is pulled."""
    if parts := REFERENCE_PATTERN.fullmatch(reference):
        # A name without a slash is a repository, even if it looks like a host.
        name = parts["name"] if "/" in parts["name"] else f"{DEFAULT_HOST}/{parts['name']}"
        host, *path = _split_name(name)
        if host == DEFAULT_HOST and len(path) == 1:
            path.insert(0, "library")
        name = "/".join([host, *path])
        is_within_limit = len(name) <= MAX_NAME_LENGTH
        if (
            is_within_limit
            and HOST_PATTERN.fullmatch(host)
            and all(map(PATH_COMPONENT_PATTERN.fullmatch, path))
        ):
            return ImageReference(name, parts["tag"] or "latest", parts["digest"])
    raise InputError(
        f"{reference[:MAX_NAME_LENGTH]!r} is not an image reference. Specify HOST/NAME:TAG or "
        "HOST/NAME@sha256:DIGEST, with the name in lower case and without https://."
    )


def create_registry_error(reference: str, cause: str) -> ArenaError:
    """Return the exception for the registry error message `cause`.

    It is an `InputError` if the image is missing, private or unusable, and a `PlatformError`
    otherwise.
    """
    sanitized_cause = sanitize_error_text(cause)
    if UNUSABLE_IMAGE_ERROR_PATTERN.search(cause):
        return InputError(
            f"{reference} is not an image that this engine can run ({sanitized_cause}). Build it "
            "with `docker build --platform` for this engine, usually linux/amd64, and push it "
            "again."
        )
    if MISSING_IMAGE_ERROR_PATTERN.search(cause):
        return InputError(
            f"{reference} is missing from its registry, or is private ({sanitized_cause}). Check "
            "the name, push the image, and let the organiser's account read it."
        )
    return PlatformError(
        f"The registry failed to serve {reference} ({sanitized_cause}). It may be down or "
        "rate-limiting requests. Try again later."
    )


def _split_name(name: str) -> list[str]:
    """Return the registry host of `name`, which defaults to Docker Hub, and then its
    path components.
    """
    first_component, *other_components = name.split("/")
    host = first_component.lower()
    if "." in host or ":" in host or host == "localhost":
        return [DEFAULT_HOST if host == f"index.{DEFAULT_HOST}" else host, *other_components]
    return [DEFAULT_HOST, first_component, *other_components]


def _resolve_digest_with_engine(engine: APIClient, reference: str) -> str:
    platform = get_engine_platform(engine)
    try:
        distribution = engine.inspect_distribution(reference)  # type: ignore[no-untyped-call]
    except APIError as error:
        raise create_registry_error(reference, str(error.explanation)) from error
    # Attestations are listed as unknown/unknown, and some manifests specify no platform.
    platforms = {
        f"{descriptor['os']}/{descriptor['architecture']}"
        for descriptor in distribution.get("Platforms") or []
        if descriptor.get("os") not in (None, "", "unknown") and descriptor.get("architecture")
    }
    if platforms and platform not in platforms:
        raise create_wrong_platform_error(reference, " and ".join(sorted(platforms)), platform)
    return str(distribution["Descriptor"]["digest"])
