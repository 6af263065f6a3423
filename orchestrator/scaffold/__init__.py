"""Creates the agent project of `arena init`, which plays a recording in place of a model."""

import shutil
import tomllib
from pathlib import Path

import duplex_sim
from duplex_sim.agents import SAMPLE_RATE, answer
from duplex_sim.audio import to_pcm, write_audio
from duplex_sim.errors import InputError

TEMPLATES_DIRECTORY = Path(__file__).with_name("templates")
ANSWER_FILE_NAME = "answer.wav"
SDK_DIRECTORY_NAME = "sdk"


def write_project(project_directory: Path, language: str) -> list[str]:
    """Write the template for `language` to `project_directory`, and return the names created.

    If one of these names already exists, raise `InputError` before writing anything.
    """
    templates = sorted(
        path for path in (TEMPLATES_DIRECTORY / language).iterdir() if path.is_file()
    )
    names = [*(path.name for path in templates), ANSWER_FILE_NAME]
    needs_sdk = language == "python"
    if needs_sdk:
        names.append(SDK_DIRECTORY_NAME)
    if project_directory.exists() and not project_directory.is_dir():
        raise InputError(f"{project_directory} is a file. Give a directory for the project.")
    for path in (project_directory / name for name in names):
        if path.exists(follow_symlinks=False):
            raise InputError(
                f"{path} already exists, so nothing was written. Give another directory."
            )
    project_directory.mkdir(parents=True, exist_ok=True)
    for template in templates:
        shutil.copyfile(template, project_directory / template.name)
    write_audio(project_directory / ANSWER_FILE_NAME, to_pcm(answer()), SAMPLE_RATE)
    if needs_sdk:
        _copy_sdk(project_directory / SDK_DIRECTORY_NAME)
    return names


def _copy_sdk(sdk_directory: Path) -> None:
    """Copy the SDK's source to `sdk_directory`, as a project that pip can install.

    The SDK is not on PyPI, so a team's image installs this copy.
    """
    package_directory = Path(duplex_sim.__file__).parent
    pyproject = tomllib.loads((package_directory / "pyproject.toml").read_text(encoding="utf-8"))
    for name in ("pyproject.toml", *pyproject["tool"]["hatch"]["build"]["only-include"]):
        (sdk_directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(package_directory / name, sdk_directory / name)
