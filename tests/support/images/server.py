"""Assembles the server's image for the test cluster from the files of this environment.

The image has the user, environment variables and command of dockerfiles/server. That Dockerfile
itself cannot be built here, because it needs a package index.
"""

import compileall
import functools
import hashlib
import json
import os
import re
import subprocess
import sysconfig
import tarfile
import tempfile
import tomllib
from importlib import metadata
from importlib.util import cache_from_source
from pathlib import Path
from subprocess import PIPE

import certifi
from filelock import FileLock
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from orchestrator.sandboxes.docker.relay_image import create_tar
from tests.support.images import builder
from tests.support.paths import K8S_UP, ROOT

PACKAGES = ("duplex_sim", "scoring", "orchestrator")
EXCLUDED_DISTRIBUTIONS = {"matplotlib", "nltk", "pyarrow", "rouge-score", "scipy"}
"""Large dependencies that only some suites and reports need. No cluster test uses them."""
OCI_MEDIA_TYPE_PREFIX = "application/vnd.oci.image"
UNUSED_FILE_PATTERN = re.compile(
    r"/(tests?|include|kubernetes/aio)/|\.(pyi|pyx|pxd|h|a)$|\.opt-\d\.pyc$"
)
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
IMAGE_LIBRARY = f"usr/local/lib/{STANDARD_LIBRARY.name}"
STAGED_BLOB_NAME = "staged-blob"
ARENA_SCRIPT = b"""#!/usr/local/bin/python
from orchestrator.cli import main
if __name__ == "__main__":
    main()
"""


@functools.cache
def load_server_image():
    """Load the server's image into the cluster's node, and return its name.

    The layers that hold the dependencies are loaded only once for each cluster.
    """
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = [*project["dependencies"], *project["optional-dependencies"]["postgres"]]
    cache_key = str((requirements, sorted(EXCLUDED_DISTRIBUTIONS), UNUSED_FILE_PATTERN))
    cache_name = f"server-{hashlib.sha256(cache_key.encode()).hexdigest()[:12]}.json"
    cache_path = Path(os.environ["ARENA_TEST_KUBECONFIG"]).with_name(cache_name)
    with FileLock(f"{cache_path}.lock"), tempfile.TemporaryDirectory() as temporary_directory:
        layout_directory = Path(temporary_directory)
        (layout_directory / "blobs/sha256").mkdir(parents=True)
        if cache_path.exists():
            dependency_layers = json.loads(cache_path.read_text())
        else:
            base_tar = create_tar(
                builder.read_base_files() | {"/usr/local/bin/arena": ARENA_SCRIPT}
            )
            dependency_layers = [
                _write_blob(layout_directory, "layer.v1.tar", base_tar),
                _write_layer(layout_directory, collect_library_files(requirements)),
            ]
        source_layer = _write_layer(layout_directory, _collect_source_files())
        image_name = _write_index(layout_directory, [*dependency_layers, source_layer])
        with subprocess.Popen(["tar", "-cC", layout_directory, "."], stdout=PIPE) as tar:
            environment = os.environ | {"DIR": str(cache_path.parents[1])}
            load_command = [K8S_UP, "load", "-"]
            subprocess.run(load_command, stdin=tar.stdout, env=environment, check=True)
        cache_path.write_text(json.dumps(dependency_layers))
    return image_name


def _collect_source_files():
    """Return the project's files and the CA certificates by their paths in the image."""
    for package in PACKAGES:
        compileall.compile_dir(ROOT / package, quiet=1)
    # The S3 client does not start without CA certificates, which the official base image has.
    return {"etc/ssl/certs/ca-certificates.crt": Path(certifi.where())} | {
        f"{IMAGE_LIBRARY}/site-packages/{path.relative_to(ROOT)}": path
        for package in PACKAGES
        for path in sorted((ROOT / package).rglob("*"))
        if path.is_file()
    }


def _write_layer(layout_directory, files):
    """Write `files` as a layer of the OCI layout, and return the layer's descriptor."""
    staged_path = layout_directory / STAGED_BLOB_NAME
    with tarfile.open(staged_path, "w", format=tarfile.GNU_FORMAT, copybufsize=2**20) as tar:
        for name, path in files.items():
            member, status = tarfile.TarInfo(name), path.stat()
            # Python ignores cached bytecode if the modification time of the source has changed.
            member.size, member.mtime, member.mode = status.st_size, int(status.st_mtime), 0o755
            with path.open("rb") as file:
                tar.addfile(member, file)
    return _store_staged_blob(layout_directory, "layer.v1.tar")


def _write_blob(layout_directory, media_type_suffix, content):
    """Write `content` as a blob of the OCI layout, and return the blob's descriptor."""
    (layout_directory / STAGED_BLOB_NAME).write_bytes(content)
    return _store_staged_blob(layout_directory, media_type_suffix)


def _store_staged_blob(layout_directory, media_type_suffix):
    """Rename the staged blob to its digest, and return its descriptor."""
    staged_path = layout_directory / STAGED_BLOB_NAME
    with staged_path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {
        "mediaType": f"{OCI_MEDIA_TYPE_PREFIX}.{media_type_suffix}",
        "digest": f"sha256:{digest}",
        "size": staged_path.replace(layout_directory / "blobs/sha256" / digest).stat().st_size,
    }


def _write_index(layout_directory, layers):
    """Write the configuration, manifest and index of the OCI layout, and return the image name."""
    config = {
        "os": "linux",
        "architecture": "amd64",
        "config": _read_process_config(),
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]},
    }
    config_descriptor = _write_blob(layout_directory, "config.v1+json", json.dumps(config).encode())
    manifest = {"schemaVersion": 2, "config": config_descriptor, "layers": layers}
    descriptor = _write_blob(layout_directory, "manifest.v1+json", json.dumps(manifest).encode())
    image_name = f"localhost/server:{descriptor['digest'][-12:]}"
    descriptor["annotations"] = {"io.containerd.image.name": image_name}
    index = {"schemaVersion": 2, "manifests": [descriptor]}
    (layout_directory / "index.json").write_text(json.dumps(index))
    (layout_directory / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return image_name


def _read_process_config():
    """Return the OCI process settings that the last instructions of the server's Dockerfile set."""
    dockerfile = (ROOT / "dockerfiles/server/Dockerfile").read_text()
    instructions = dict(re.findall(r"^([A-Z]+) (.+)$", dockerfile, re.MULTILINE))
    base_environment = ["PATH=/usr/local/bin:/bin", "LD_LIBRARY_PATH=/usr/local/lib"]
    return {
        "User": instructions["USER"],
        "WorkingDir": instructions["WORKDIR"],
        "Env": [*base_environment, *instructions["ENV"].split()],
        "Entrypoint": json.loads(instructions["ENTRYPOINT"]),
        "Cmd": json.loads(instructions["CMD"]),
    }


def collect_library_files(requirements):
    """Return the files of `requirements` and of the standard library by their paths in an image."""
    files = {}
    for distribution_name in sorted(_resolve_distributions(requirements)):
        for file in metadata.files(distribution_name):
            if file.parts[0] == ".." or file.suffix == ".pth":
                continue
            path = Path(file.locate())
            files[f"{IMAGE_LIBRARY}/site-packages/{file}"] = path
            # uv does not list bytecode in RECORD. Without bytecode, a container that has a
            # read-only root compiles every module at each start.
            if file.suffix == ".py" and (bytecode_path := Path(cache_from_source(path))).exists():
                files[f"{IMAGE_LIBRARY}/site-packages/{cache_from_source(file)}"] = bytecode_path
    for child in sorted(STANDARD_LIBRARY.iterdir()):
        if child.name not in builder.EXCLUDED_DIRECTORIES - {"__pycache__"}:
            for path in sorted(child.rglob("*.py*")) if child.is_dir() else [child]:
                files[f"{IMAGE_LIBRARY}/{path.relative_to(STANDARD_LIBRARY)}"] = path
    return {name: path for name, path in files.items() if not UNUSED_FILE_PATTERN.search(name)}


def _resolve_distributions(requirements):
    """Return the names of the installed distributions that `requirements` need, recursively."""
    pending_requirements, names = list(map(Requirement, requirements)), {"duplex-arena"}
    while pending_requirements:
        requirement = pending_requirements.pop()
        if (name := canonicalize_name(requirement.name)) in EXCLUDED_DISTRIBUTIONS | names:
            continue
        names.add(name)
        marker_environments = [{"extra": extra} for extra in ("", *requirement.extras)]
        pending_requirements += [
            dependency
            for dependency in map(Requirement, metadata.requires(name) or ())
            if not dependency.marker or any(map(dependency.marker.evaluate, marker_environments))
        ]
    return names
