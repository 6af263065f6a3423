"""A submission's image, and the two stores that it is loaded into: Docker and a registry."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from duplex_sim.errors import InputError, PlatformError
from orchestrator.images import docker_store
from orchestrator.images.registry_mirror import RegistryMirror
from orchestrator.images.tar_reader import ImageArchiveFile


@dataclass(frozen=True)
class SubmissionImage:
    """The source of a submission's image, and its id once it has been loaded."""

    name: str
    archive: ImageArchiveFile | None
    reference: str | None
    team_id: int | None
    """The team's id, or None for a baseline. A team's reference is pinned to its digest."""
    image_id: str | None

    def get_source(self) -> ImageArchiveFile | str:
        """Return the uploaded archive, or otherwise the image reference."""
        if source := self.archive or self.reference:
            return source
        raise InputError("The image archive is no longer stored. Submit the image again.")


class ImageStore(Protocol):
    """The location from which an executor starts agent images."""

    def load(self, image: SubmissionImage) -> str:
        """Make `image` available in this store, and return its id there."""

    def is_evictable(self, image: SubmissionImage) -> bool:
        """Return whether the worker may delete `image` from this store to free disk space."""


class DockerImageStore:
    """The Docker engine of the worker's machine."""

    def load(self, image: SubmissionImage) -> str:
        if image.image_id and docker_store.has_image(image.image_id):
            return image.image_id
        source = image.get_source()
        if not isinstance(source, str):
            return docker_store.load_archive(source, image.name)
        if image.team_id:
            return docker_store.pull_pinned_image(source)
        return docker_store.resolve_image(source)

    def is_evictable(self, image: SubmissionImage) -> bool:
        # A baseline that the organiser built in the engine may have no other copy.
        return bool(image.archive or image.team_id or Path(image.reference or "").is_absolute())


@dataclass(frozen=True)
class RegistryImageStore:
    """The registry from which the nodes of a cluster pull images."""

    registry: RegistryMirror

    def load(self, image: SubmissionImage) -> str:
        return self.registry.copy_image(image.get_source(), image.name, image.team_id)

    def is_evictable(self, image: SubmissionImage) -> bool:
        return False

    def resolve_image(self, image: SubmissionImage) -> tuple[str, dict[str, str]]:
        """Return the reference and labels of a loaded `image`. Copy it again if it is missing."""
        reference = image.image_id
        assert reference
        if (labels := self.registry.get_image_labels(reference)) is None:
            reference = reload_image(self, image)
            labels = self.registry.get_image_labels(reference)
        return reference, labels or {}


def reload_image(image_store: ImageStore, image: SubmissionImage) -> str:
    """Load an `image` that passed its load job. Any failure is therefore a platform error."""
    try:
        return image_store.load(image)
    except InputError as error:
        raise PlatformError(f"The image passed its load job, but fails to load: {error}") from error
