"""The relay's image, which is assembled from the running interpreter so that nothing is pulled."""

import functools
import hashlib
import io
import json
import marshal
import re
import subprocess
import sys
import tarfile
from collections.abc import Iterable, Mapping
from importlib.util import MAGIC_NUMBER
from pathlib import Path, PurePosixPath
from posixpath import normpath

from docker import APIClient

from duplex_sim.errors import PlatformError

REPOSITORY = "duplex-arena-relay"
RELAY_SCRIPT = Path(__file__).parents[1] / "relay.py"
INTERPRETER = Path(sys.executable).resolve()
INTERPRETER_OPTIONS = ("-S", "-B", "-X", "utf8")
"""These options disable site-packages, bytecode writing and locale-dependent codecs."""


def ensure_relay_image(engine: APIClient) -> str:
    """Return the tag of the relay's image, after importing the image if the engine lacks it."""
    files, instructions, digest = assemble_relay_image()
    tag = f"{REPOSITORY}:{digest}"
    if not engine.images(tag, quiet=True):
        layer = create_tar(
            dict(map(_compile_module, files.items())) | {"/relay.py": files["/relay.py"]}
        )
        engine.import_image_from_data(layer, REPOSITORY, digest, changes=instructions)
    return tag


def list_shared_libraries(files: Iterable[Path]) -> set[Path]:
    """Return the libraries that the dynamic linker loads for the executables and
    libraries in `files`.
    """
    # ldd exits with code 1 if any file is not dynamically linked, but still lists the other files.
    listing = subprocess.run(["ldd", *files], capture_output=True, text=True, check=False).stdout
    library_paths = re.findall(r"^\t(?:\S+ => )?(/.*) \(0x[0-9a-f]+\)$", listing, re.MULTILINE)
    return {Path(normpath(path)) for path in library_paths}


def create_tar(files: Mapping[str, bytes]) -> bytes:
    """Return a reproducible tar archive of `files`, in which every member has mode 0755."""
    contents = {PurePosixPath(normpath(path).lstrip("/")): data for path, data in files.items()}
    directories = {directory for path in contents for directory in path.parents[:-1]}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path in sorted(directories | contents.keys()):
            data = contents.get(path, b"")
            member = tarfile.TarInfo(str(path))
            member.type = tarfile.DIRTYPE if path in directories else tarfile.REGTYPE
            member.mode, member.size = 0o755, len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


@functools.cache
def assemble_relay_image() -> tuple[dict[str, bytes], list[str], str]:
    """Return the image's files, Dockerfile instructions and digest.

    The result is cached, so a process that forks its jobs computes it once for all of them.
    """
    try:
        python_home, *modules = _list_relay_imports()
        programs = [INTERPRETER, *(module for module in modules if module.suffix == ".so")]
        libraries = list_shared_libraries(programs)
        # Files keep their host paths, because some of those paths are compiled into the
        # interpreter.
        files = {str(path): path.read_bytes() for path in {INTERPRETER, *modules, *libraries}}
    except (OSError, subprocess.CalledProcessError) as error:
        raise PlatformError(
            f"Cannot assemble the relay's image from {INTERPRETER}: {error}. "
            "It needs a standard CPython installation, and ldd on PATH."
        ) from error
    files["/relay.py"] = RELAY_SCRIPT.read_bytes()
    library_path = ":".join(sorted({str(library.parent) for library in libraries}))
    instructions = [
        f"ENV PYTHONHOME={json.dumps(str(python_home), ensure_ascii=False)}",
        f"ENV LD_LIBRARY_PATH={json.dumps(library_path, ensure_ascii=False)}",
        f"ENTRYPOINT {json.dumps([str(INTERPRETER), *INTERPRETER_OPTIONS, '/relay.py'])}",
    ]
    hasher = hashlib.sha256(repr(instructions).encode())
    for path in sorted(files):
        hasher.update(path.encode() + files[path])
    return files, instructions, hasher.hexdigest()[:16]


def _compile_module(file: tuple[str, bytes]) -> tuple[str, bytes]:
    """Compile a (path, content) pair of Python source to a (path, content) pair of bytecode.

    A pair whose path does not end in .py is returned unchanged. The relay cannot write bytecode, so
    it would otherwise compile its modules at every start.
    """
    path, content = file
    if not path.endswith(".py"):
        return file
    code = compile(content, path, "exec", dont_inherit=True)
    return f"{path}c", MAGIC_NUMBER + bytes(12) + marshal.dumps(code)


def _list_relay_imports() -> list[Path]:
    """Return the interpreter's prefix, followed by the file of each module that the
    relay imports.
    """
    report_script = (
        "import sys; exec(sys.stdin.read(), {'__name__': 'relay'}); print(sys.prefix, "
        "*(m.__file__ for m in sys.modules.values() if getattr(m, '__file__', None)), sep='\\n')"
    )
    command = [str(INTERPRETER), "-I", *INTERPRETER_OPTIONS, "-c", report_script]
    lines = subprocess.check_output(command, input=RELAY_SCRIPT.read_bytes()).decode().splitlines()
    return [Path(line) for line in lines]
