"""Builds dockerfiles/baseline with the smallest models, in an engine that has no network."""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import docker

from orchestrator.sandboxes.docker.relay_image import create_tar
from tests.support.images import builder
from tests.support.images.server import collect_library_files
from tests.support.paths import ROOT

DOCKERFILE_DIRECTORY = Path("dockerfiles/baseline")
SMALLEST_MODELS = {
    "WHISPER": "openai/whisper-tiny",
    "LLM": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "VOICES": "en_US-ljspeech-medium",
}


def build_baseline_image(weights_directory):
    """Build the baseline image and return its id. `weights_directory` caches the downloads."""
    model_variables = {f"BASELINE_{name}": value for name, value in SMALLEST_MODELS.items()}
    subprocess.run(
        [sys.executable, "-m", "duplex_sim.agents.baseline.weights"],
        cwd=ROOT,
        env=os.environ | model_variables | {"HF_HUB_CACHE": str(weights_directory)},
        check=True,
    )
    with (
        closing(docker.from_env(timeout=600)) as client,
        tempfile.TemporaryDirectory() as context_directory,
    ):
        context = Path(context_directory)
        for name in (DOCKERFILE_DIRECTORY, "duplex_sim"):
            shutil.copytree(ROOT / name, context / name)
        for name in ("constraints.txt", ".dockerignore"):
            shutil.copy(ROOT / name, context)
        hub_directory = context / DOCKERFILE_DIRECTORY / "hub"
        shutil.copytree(weights_directory, hub_directory, symlinks=True, dirs_exist_ok=True)
        download_command = (
            f"pip download -q -d {DOCKERFILE_DIRECTORY}/wheels -c constraints.txt "
            "--no-deps faster-whisper"
        )
        subprocess.run([sys.executable, "-m", *download_command.split()], cwd=context, check=True)
        offline_arguments = {
            "BASE": _ensure_torch_base_image(client),
            "PIP_NO_INDEX": "1",
            "HF_HUB_OFFLINE": "1",
        }
        try:
            image, _ = client.images.build(
                path=context_directory,
                dockerfile=f"{DOCKERFILE_DIRECTORY}/Dockerfile",
                buildargs=SMALLEST_MODELS | offline_arguments,
                network_mode="none",
                forcerm=True,
            )
        except docker.errors.BuildError as error:
            error.add_note("".join(line.get("stream", "") for line in error.build_log))
            raise
    return image.id


def _ensure_torch_base_image(client):
    """Return the tag of a base image in which the baseline's requirements are already installed.

    As with PyTorch's own images, pip then only checks their versions. The image contains no other
    library, so a requirement that is missing from requirements.txt fails the test.
    """
    lines = (ROOT / DOCKERFILE_DIRECTORY / "requirements.txt").read_text().splitlines()
    files = collect_library_files([line for line in lines if line and not line.startswith("#")])
    files["bin/find"] = Path(shutil.which("find"))
    repository = "duplex-arena-test-torch"
    # Bytecode files appear when modules are first imported, which must not invalidate the image.
    cache_key = str(sorted(name for name in files if not name.endswith(".pyc")))
    version = hashlib.sha256(cache_key.encode()).hexdigest()[:12]
    if not client.images.list(f"{repository}:{version}"):
        base_files = {
            path: content
            for path, content in builder.read_base_files().items()
            if path.removeprefix("/") not in files
        }
        with tempfile.NamedTemporaryFile() as layer:
            Path(layer.name).write_bytes(create_tar(base_files))
            with tarfile.open(layer.name, "a", format=tarfile.GNU_FORMAT, dereference=True) as tar:
                for image_path, path in files.items():
                    tar.add(path, image_path)
            variables = client.images.get(builder.ensure_base_image()).attrs["Config"]["Env"]
            changes = [f"ENV {variable}" for variable in variables]
            client.api.import_image_from_file(layer.name, repository, version, changes=changes)
    return f"{repository}:{version}"
