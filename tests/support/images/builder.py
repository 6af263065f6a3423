"""Builds Docker images for tests without a registry, because the test engine cannot pull images."""

import functools
import hashlib
import io
import shutil
import sys
import sysconfig
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import docker

from orchestrator.sandboxes.docker.relay_image import INTERPRETER, create_tar, list_shared_libraries

REPOSITORY = "duplex-arena-test-base"
PROGRAMS = ("sh", "cat", "chmod", "cp", "env", "ls", "mkdir", "rm", "sleep", "uname")
PACKAGES = ("pip", "websockets")
EXCLUDED_DIRECTORIES = {
    *("__pycache__", "site-packages", "dist-packages", "test", "tests"),
    *("ensurepip", "idlelib", "pydoc_data", "tkinter", "turtledemo"),
}
MANYLINUX_LIBRARIES = (
    *("libstdc++.so.6", "libgcc_s.so.1", "libz.so.1", "libdl.so.2"),
    *("libpthread.so.0", "librt.so.1", "libutil.so.1", "libmvec.so.1", "libresolv.so.2"),
)
"""The system libraries that manylinux wheels, such as numpy and soundfile, link against."""


@functools.cache
def ensure_base_image() -> str:
    """Return the tag of an image that has this Python as `python`, `pip`, `sh` and `websockets`."""
    cache_key = Path(__file__).read_bytes() + sys.version.encode()
    version = hashlib.sha256(cache_key).hexdigest()[:12]
    tag = f"{REPOSITORY}:{version}"
    with closing(docker.from_env()) as client:
        if not client.images.list(tag):
            changes = ["ENV PATH=/usr/local/bin:/bin", "ENV LD_LIBRARY_PATH=/usr/local/lib"]
            root_tar = create_tar(read_base_files())
            client.api.import_image_from_data(root_tar, REPOSITORY, version, changes=changes)
    return tag


def build_image(dockerfile_text: str, files: dict[str, bytes | str] | None = None) -> str:
    """Build an image with `files` as the context, and return its id.

    The build argument `BASE` is the tag that `ensure_base_image` returns.
    """
    context = {"Dockerfile": dockerfile_text, **(files or {})}
    encoded_context = {
        name: content.encode() if isinstance(content, str) else content
        for name, content in context.items()
    }
    with closing(docker.from_env()) as client:
        try:
            image, _ = client.images.build(
                fileobj=io.BytesIO(create_tar(encoded_context)),
                custom_context=True,
                buildargs={"BASE": ensure_base_image()},
                network_mode="none",
                forcerm=True,
            )
        except docker.errors.BuildError as error:
            error.add_note("".join(line.get("stream", "") for line in error.build_log))
            raise
    return image.id


def read_base_files() -> dict[str, bytes]:
    """Return the content of each file of the base image, by its path in the image.

    Python is installed in /usr/local, as in the official images.
    """
    standard_library = Path(sysconfig.get_path("stdlib"))
    image_library = f"/usr/local/lib/{standard_library.name}"
    sources = {"/usr/local/bin/python": INTERPRETER, "/usr/local/bin/python3": INTERPRETER}
    sources |= {f"/bin/{name}": Path(shutil.which(name)) for name in PROGRAMS}
    programs = list(sources.values())
    sources |= _map_directory(standard_library, image_library)
    for name in PACKAGES:
        package_directory = Path(find_spec(name).origin).parent
        sources |= _map_directory(package_directory, f"{image_library}/site-packages/{name}")
    extension_modules = [path for path in sources.values() if path.suffix == ".so"]
    libraries = list_shared_libraries([*programs, *extension_modules])
    system_directory = next(library.parent for library in libraries if library.name == "libc.so.6")
    for library in libraries.union(*map(system_directory.glob, MANYLINUX_LIBRARIES)):
        # Executables refer to the dynamic loader by its absolute path.
        is_loader = library.name.startswith("ld-")
        sources[str(library) if is_loader else f"/usr/local/lib/{library.name}"] = library
    return {name: path.read_bytes() for name, path in sources.items()} | {
        "/usr/local/bin/pip": b'#!/bin/sh\nexec python -m pip "$@"\n',
        "/etc/passwd": b"root:x:0:0::/root:/bin/sh\n",
        "/etc/group": b"root:x:0:\n",
        "/root/.keep": b"",
        "/tmp/.keep": b"",
    }


def _map_directory(source_directory: Path, image_directory: str) -> dict[str, Path]:
    """Return the files below `source_directory` by their paths below `image_directory`."""
    sources = {}
    for path in source_directory.iterdir():
        if path.name in EXCLUDED_DIRECTORIES or path.name.startswith(
            ("config-", "_test", "_tkinter")
        ):
            continue
        image_path = f"{image_directory}/{path.name}"
        sources |= _map_directory(path, image_path) if path.is_dir() else {image_path: path}
    return sources
