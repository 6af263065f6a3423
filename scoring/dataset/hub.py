"""Download of datasets from the Hugging Face Hub: `hf://OWNER/NAME[@REVISION][/DIRECTORY]`."""

import glob
import re
from contextlib import suppress
from pathlib import Path

import platformdirs

from duplex_sim.errors import InputError, PlatformError

# `Path` collapses the two slashes after the scheme into one.
_HUB_PATH = re.compile(r"hf:/(?:datasets/)?([\w.-]+)/([\w.-]+)(?:@([\w.-]+))?(?:/(.+))?")


def is_on_hub(path: Path) -> bool:
    return path.parts[:1] == ("hf:",)


def download_dataset(path: Path) -> Path:
    """Return the local directory for the Hub `path`, and download it if it is not in the cache."""
    from huggingface_hub import errors, snapshot_download

    url = "hf://" + "/".join(path.parts[1:])
    if not (match := _HUB_PATH.fullmatch(path.as_posix())) or ".." in path.parts:
        raise InputError(f"{url} is not of the form hf://OWNER/NAME[@REVISION][/DIRECTORY].")
    owner, name, revision, subdirectory = match.groups("")
    try:
        snapshot = snapshot_download(
            f"{owner}/{name}",
            repo_type="dataset",
            revision=revision or None,
            allow_patterns=f"{glob.escape(subdirectory)}/*" if subdirectory else None,
        )
    except (
        errors.RepositoryNotFoundError,
        errors.DisabledRepoError,
        errors.RevisionNotFoundError,
        errors.HFValidationError,
    ) as error:
        raise InputError(
            f"The hub has no {url} that you may read. Check its name and revision. "
            "If it is private or gated, set HF_TOKEN."
        ) from error
    # A failed download raises an exception of httpx or Xet, which have no narrower common type.
    except Exception as error:
        raise PlatformError(
            f"{url} cannot be downloaded: {' '.join(str(error).split())}\n"
            "Try again, or give a directory that contains a copy."
        ) from error
    if not Path(snapshot, subdirectory).is_dir():
        raise InputError(f"{owner}/{name} has no directory named {subdirectory}.")
    # A run's title is the name of the dataset's directory, but the Hub client names that directory
    # after a commit hash. A symbolic link with the dataset's name is returned instead.
    link = platformdirs.user_cache_path("duplex-arena") / "hub" / Path(snapshot).name / name
    link.parent.mkdir(parents=True, exist_ok=True)
    if not link.exists():
        link.unlink(missing_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(snapshot)
    return link / subdirectory
