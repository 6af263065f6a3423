"""Loading, pulling, inspecting and removing images in the Docker engine's image store."""

import os
import re
from collections.abc import Iterable
from http import HTTPStatus
from pathlib import Path
from typing import Any

from docker import APIClient
from docker.errors import APIError, InvalidRepository, NotFound

from duplex_sim.errors import InputError, PlatformError
from orchestrator.images.archive import (
    create_invalid_archive_error,
    create_wrong_platform_error,
    stream_without_tags,
)
from orchestrator.images.docker_client import (
    get_engine_platform,
    open_engine,
    sanitize_error_text,
    translate_engine_errors,
)
from orchestrator.images.layers import DIGEST_PATTERN
from orchestrator.images.reference import create_registry_error, parse_reference
from orchestrator.images.tar_reader import ImageArchiveFile

FILE_PATH_PATTERN = re.compile(r"(?i)^[./~]|\\|\.(tar|tgz|gz|bz2|xz|zst|zip|7z|rar)$")
"""Matches names that are never pulled, so that a mistyped file name cannot fetch an
unknown image.
"""
REFERENCE_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/@-]*")
HOST_ERROR_PATTERN = re.compile(
    r"input/output error|read-only file system|disk quota exceeded|cannot allocate memory"
    r"|too many open files|signal: (killed|terminated)|context canceled"
)
INVALID_IMAGE_ERROR_PATTERN = re.compile(
    r"processing tar file|ApplyLayer|failed to extract layer|invalid tar header|unexpected EOF"
    r"|max depth exceeded|duplicates of file paths|cannot unmarshal|parsing time|invalid image"
)
"""Matches engine errors about a layer or a configuration. Any other failure is a platform error."""
LOADED_IMAGE_PATTERN = re.compile(rf"Loaded image ID: ({DIGEST_PATTERN.pattern})")
UNPACK_ERROR_PATTERN = re.compile(r"Error unpacking image \S+ (.*)")
"""Matches an unpack error, which the containerd image store reports in a progress message.

The store keeps the unusable image after this error.
"""


def resolve_image(reference_or_archive: str) -> str:
    """Return the image's id, after loading the archive or pulling the image if needed.

    The call blocks until the image is in the engine's image store.
    """
    path = Path(reference_or_archive)
    # Unlike Path.is_file, os.path.isfile accepts a reference that is too long to be a file name.
    if os.path.isfile(path):  # noqa: PTH113
        if not os.access(path, os.R_OK):
            raise InputError(
                f"This user has no permission to read {path}. Change the file's permissions."
            )
        return load_archive(path, str(path))
    if FILE_PATH_PATTERN.search(reference_or_archive):
        raise InputError(
            f"There is no file {path}. Specify an archive created by `docker save`, or an image "
            "name."
        )
    if not REFERENCE_PATTERN.fullmatch(reference_or_archive):
        raise InputError(
            f"{reference_or_archive!r} is neither a file nor an image name such as agent:v1."
        )
    with open_engine() as engine, translate_engine_errors():
        return _find_or_pull_image(engine, reference_or_archive)


def load_archive(path: ImageArchiveFile, name: str) -> str:
    """Load the archive's image without its tags and return its id.

    Errors refer to the file as `name`.
    """
    with open_engine() as engine, translate_engine_errors():
        return _load_archive(engine, path, name)


def pull_pinned_image(reference_with_digest: str) -> str:
    """Return the id of the image with the given digest.

    It is pulled only if the engine lacks it.
    """
    parsed = parse_reference(reference_with_digest)
    if not parsed.digest:
        raise InputError(f"{parsed} has no digest. Specify it as {parsed.name}@sha256:DIGEST.")
    reference = str(parsed)
    with open_engine() as engine, translate_engine_errors():
        if image := _find_image(engine, reference):
            return _get_compatible_image_id(engine, image, reference)
        if cause := _pull_image(engine, reference):
            raise create_registry_error(reference, cause)
        image = _inspect_pulled_image(engine, reference)
        try:
            return _get_compatible_image_id(engine, image, reference)
        except InputError:
            # The caller never receives the id, so no other code could remove the image.
            _remove_unused_image(engine, image["Id"])
            raise


def has_image(image_id: str) -> bool:
    with open_engine() as engine, translate_engine_errors():
        return _find_image(engine, image_id) is not None


def get_image_labels(image_id: str) -> dict[str, str]:
    with open_engine() as engine, translate_engine_errors():
        return dict((inspect_image(engine, image_id).get("Config") or {}).get("Labels") or {})


def inspect_image(engine: APIClient, image_id: str) -> dict[str, Any]:
    """Return the engine's description of the image.

    Raise `InputError` if the image does not exist.
    """
    if image := _find_image(engine, image_id):
        return image
    raise InputError(f"The Docker engine has no image {image_id}. Build or load it again.")


def remove_image(image_id: str) -> bool:
    """Remove the image unless it has a tag or a container uses it.

    Return whether it is now absent.
    """
    with open_engine() as engine, translate_engine_errors():
        return _remove_unused_image(engine, image_id)


def _remove_unused_image(engine: APIClient, image_id: str) -> bool:
    image = _find_image(engine, image_id)
    if not image:
        return True
    # The containerd store includes digest references in RepoTags.
    if any("@" not in tag for tag in image.get("RepoTags") or []):
        return False
    if engine.containers(all=True, quiet=True, filters={"ancestor": image["Id"]}):
        return False
    # Each digest reference is removed first. If an image is in two repositories, removal by id
    # requires `force=True`, which would remove the image even if a container uses it.
    for reference in [*(image.get("RepoDigests") or []), image["Id"]]:
        try:
            engine.remove_image(reference, noprune=True)
        except APIError as error:
            if error.status_code == HTTPStatus.CONFLICT:
                break
            # An error is harmless if removing the last reference already deleted the image, or if
            # another process removed it concurrently.
            if not isinstance(error, NotFound) and _find_image(engine, reference):
                raise
    return _find_image(engine, image_id) is None


def _load_archive(engine: APIClient, path: ImageArchiveFile, name: str) -> str:
    stream = stream_without_tags(path, get_engine_platform(engine), name)
    try:
        events = list(engine.load_image(stream, quiet=True))  # type: ignore[no-untyped-call]
    except APIError as error:
        events = [{"error": error.explanation}]
    output = "".join(event.get("stream", "") for event in events)
    cause = " ".join([_join_error_messages(events), *UNPACK_ERROR_PATTERN.findall(output)]).strip()
    # The id depends on the engine's image store, so it cannot be computed from the archive.
    if loaded_match := LOADED_IMAGE_PATTERN.search(output):
        if not cause:
            return loaded_match[1]
        _remove_unused_image(engine, loaded_match[1])
    _raise_on_host_error(cause)
    if INVALID_IMAGE_ERROR_PATTERN.search(cause):
        raise create_invalid_archive_error(
            name, f"the engine reported: {sanitize_error_text(cause)}"
        )
    raise PlatformError(
        f"The Docker engine did not load {name} "
        f"({sanitize_error_text(cause) or 'it gave no reason'}). Check its log, and run again."
    )


def _find_or_pull_image(engine: APIClient, reference: str) -> str:
    # An image id is never pulled, because the engine would treat it as a tag of
    # docker.io/library/sha256.
    image = (inspect_image if DIGEST_PATTERN.fullmatch(reference) else _find_image)(
        engine, reference
    )
    if not image and (cause := _pull_image(engine, reference)):
        raise InputError(
            f"There is no local image {reference}, and it cannot be pulled ({cause}). Check the "
            "name against `docker images`, log in with `docker login`, or use an archive."
        )
    return _get_compatible_image_id(
        engine, image or _inspect_pulled_image(engine, reference), reference
    )


def _find_image(engine: APIClient, reference: str) -> dict[str, Any] | None:
    try:
        return dict(engine.inspect_image(reference))  # type: ignore[no-untyped-call]
    except APIError as error:
        if not error.is_client_error():
            raise
        return None


def _inspect_pulled_image(engine: APIClient, reference: str) -> dict[str, Any]:
    if image := _find_image(engine, reference):
        return image
    raise PlatformError(f"{reference} was removed immediately after it was pulled. Try again.")


def _get_compatible_image_id(engine: APIClient, image: dict[str, Any], reference: str) -> str:
    image_platform, platform = f"{image['Os']}/{image['Architecture']}", get_engine_platform(engine)
    if image_platform != platform:
        raise create_wrong_platform_error(reference, image_platform, platform)
    return str(image["Id"])


def _pull_image(engine: APIClient, reference: str) -> str:
    """Pull `reference`. Return the cause of the failure, or an empty string on success."""
    try:
        cause = _join_error_messages(engine.pull(reference, stream=True, decode=True))
    except APIError as error:
        cause = str(error.explanation)
    except InvalidRepository as error:
        cause = str(error)
    _raise_on_host_error(cause)
    return cause


def _join_error_messages(events: Iterable[dict[str, Any]]) -> str:
    """Return the error messages in the engine's progress `events`, joined by spaces.

    Docker 28 deprecates the `error` key in favour of `errorDetail`, which has the same text.
    """
    messages = (
        event.get("errorDetail", {}).get("message") or event.get("error") for event in events
    )
    return " ".join(filter(None, messages))


def _raise_on_host_error(cause: str) -> None:
    """Raise `PlatformError` if `cause` describes a failure of the engine's host."""
    if "no space left on device" in cause:
        raise PlatformError("The Docker engine's disk is full. Free some space and run again.")
    if host_error := HOST_ERROR_PATTERN.search(cause):
        raise PlatformError(f"The Docker engine failed ({host_error[0]}). Check its log.")
