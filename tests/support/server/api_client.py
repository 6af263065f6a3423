"""An HTTP client for a real server, and helpers for test images, containers and processes."""

import functools
import hashlib
import json
import os
import py_compile
import re
import secrets
import shutil
import signal
import socket
import subprocess
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from urllib.parse import urlsplit

import docker

from orchestrator.sandboxes.docker.relay_image import (
    INTERPRETER,
    INTERPRETER_OPTIONS,
    create_tar,
    list_shared_libraries,
)
from orchestrator.server.store.archives import CHUNK_BYTES
from orchestrator.server.store.files import LocalFileStorage
from orchestrator.server.store.identity import read_marker
from orchestrator.worker.garbage_collection import get_owner_label
from tests.support.images.builder import build_image
from tests.support.paths import AGENTS_DIRECTORY
from tests.support.simulation import create_speech_pcm
from tests.support.waiting import wait_until

OWNER_LABEL = "duplex-arena.owner"


@functools.cache
def build_agent_image(mode, variant=""):
    """Build an image of the minimal agent in `mode`, and return its id.

    Each value of `variant` produces a different image id.
    """
    command = json.dumps([str(INTERPRETER), *INTERPRETER_OPTIONS, "/agent.py", mode, variant])
    return build_image(f"FROM {_build_base_image()}\nENTRYPOINT {command}")


@functools.cache
def _build_base_image():
    """Build a base image that contains only the files that the minimal agent loads.

    The image must be small because the drill uploads it a hundred times.
    """
    source = (AGENTS_DIRECTORY / "minimal_agent.py").read_text()
    imports = "\n".join(re.findall(r"^import .*", source, re.MULTILINE))
    print_module_paths = (
        "print(sys.prefix, *filter(None, (vars(m).get('__file__') for m in sys.modules.values())))"
    )
    output = subprocess.check_output(
        [INTERPRETER, "-I", *INTERPRETER_OPTIONS, "-c", f"{imports}\n{print_module_paths}"]
    )
    # The prefix comes from the subprocess, because this process's `sys.base_prefix` may be a
    # symbolic link.
    python_home, *modules = map(Path, output.decode().split())
    programs = {INTERPRETER, *(module for module in modules if module.suffix == ".so")}
    libraries = list_shared_libraries(programs)
    files = {f"{path}c": _compile_module(path) for path in modules if path.suffix == ".py"}
    files |= {str(path): _strip_binary(path) for path in programs | libraries}
    files |= {"agent.py": source.encode(), "answer.pcm": create_speech_pcm(7)}
    # Tests of resumed uploads need an archive that is larger than one chunk.
    files["padding"] = bytes(max(0, CHUNK_BYTES - sum(map(len, files.values()))))
    library_path = ":".join(sorted({str(library.parent) for library in libraries}))
    dockerfile = (
        "FROM scratch\nADD files.tar /\n"
        f"ENV PYTHONHOME={python_home} LD_LIBRARY_PATH={library_path}"
    )
    return build_image(dockerfile, {"files.tar": create_tar(files)})


def _compile_module(module_path):
    """Return the bytecode of a module, so that a container need not compile it at each start."""
    with TemporaryDirectory() as directory:
        return Path(py_compile.compile(module_path, f"{directory}/copy", doraise=True)).read_bytes()


def _strip_binary(binary_path):
    """Return a binary without its debugging symbols, which can be 80% of a Python build."""
    if not shutil.which("strip"):
        return binary_path.read_bytes()
    with TemporaryDirectory() as directory:
        subprocess.run(
            ["strip", "--strip-debug", "-o", f"{directory}/copy", binary_path], check=True
        )
        return Path(directory, "copy").read_bytes()


@functools.cache
def export_image_archive(image_id):
    """Return the archive that `docker save` writes for `image_id`."""
    with closing(docker.from_env()) as engine:
        return b"".join(engine.images.get(image_id).save())


def create_unloaded_archive(mode):
    """Return the id and the archive of a new agent image that the Docker engine does not have."""
    image_id = build_agent_image(mode, secrets.token_hex(4))
    archive = export_image_archive(image_id)
    with closing(docker.from_env()) as engine:
        engine.api.remove_image(image_id, noprune=True)
    return image_id, archive


def is_image_in_engine(image_id):
    with closing(docker.from_env()) as engine:
        return image_id in engine.api.images(quiet=True, all=True)


def get_owner_prefix(data_directory):
    """Return the prefix of the owner label on the containers of the server of `data_directory`."""
    data_directory = data_directory.resolve()
    storage_id = read_marker(LocalFileStorage(data_directory)).storage_id
    return get_owner_label(
        SimpleNamespace(storage_id=storage_id, data_directory=data_directory), lease=""
    )


def list_container_ids(data_directory):
    """Return the ids of the containers of the server that uses `data_directory`."""
    prefix = get_owner_prefix(data_directory)
    with closing(docker.from_env()) as engine:
        labelled_containers = engine.api.containers(all=True, filters={"label": OWNER_LABEL})
    return {
        container["Id"]
        for container in labelled_containers
        if container["Labels"][OWNER_LABEL].startswith(prefix)
    }


def create_round_spec(dataset, round_id="dev", **overrides):
    """Return the spec of a public round without GPUs, with `overrides` applied."""
    defaults = {
        "visibility": "public",
        "resources": {"gpus": 0},
        "ranking": {"metric": "rejection"},
    }
    return {"id": round_id, "dataset": str(dataset)} | defaults | overrides


class ApiClient:
    """An API client for one user. Assign `server` to reconnect it after a server restart."""

    def __init__(self, server, token):
        self.server, self.token = server, token

    def request(self, method, path, **options):
        with self.server.create_client(self.token) as client:
            return client.request(method, f"/api{path}", **options)

    def get(self, path):
        return self._parse_response(self.request("GET", path))

    def post(self, path, **body):
        return self._parse_response(self.request("POST", path, json=body))

    def create_challenge(self, *rounds):
        """Create a challenge with the round specs `rounds`."""
        self.post("/challenges", id="contest", title="Contest", rounds=rounds)

    def invite_team(self, team):
        """Invite `team`, accept the invitation, and return a client for the new user."""
        secret = self.post("/invitations", team=team)["secret"]
        token = ApiClient(self.server, None).post("/invitations/accept", secret=secret)["token"]
        return ApiClient(self.server, token)

    def start_upload(self, archive, round_id="dev"):
        return self.post(f"/rounds/{round_id}/uploads", filename="agent.tar", size=len(archive))

    def send_chunk(self, upload, archive, chunk_index):
        path, chunk, checksum = _get_chunk(upload, archive, chunk_index)
        self.request("PUT", path, content=chunk, headers={"X-SHA256": checksum}).raise_for_status()

    @contextmanager
    def send_half_chunk(self, upload, archive, chunk_index):
        """Send half of a chunk, keep the connection open inside the context, and then close it."""
        path, chunk, checksum = _get_chunk(upload, archive, chunk_index)
        address = urlsplit(self.server.url)
        request_head = (
            f"PUT /api{path} HTTP/1.1\r\nHost: {address.netloc}\r\nX-SHA256: {checksum}\r\n"
            f"Authorization: Bearer {self.token}\r\nContent-Length: {len(chunk)}\r\n\r\n"
        )
        with socket.create_connection((address.hostname, address.port)) as connection:
            connection.sendall(request_head.encode() + chunk[: len(chunk) // 2])
            yield

    def submit_archive(self, archive, round_id="dev"):
        """Upload the missing chunks of `archive`, submit it and return the submission id."""
        upload = self.start_upload(archive, round_id)
        for chunk_index, checksum in enumerate(upload["chunks"]):
            if checksum is None:
                self.send_chunk(upload, archive, chunk_index)
        return self.post(f"/rounds/{round_id}/submissions", upload_id=upload["id"])["id"]

    def submit_reference(self, reference, round_id="dev"):
        """Submit the image `reference`, and return the submission id."""
        return self.post(f"/rounds/{round_id}/submissions", reference=reference)["id"]

    def get_submission(self, submission_id):
        return self.get(f"/submissions/{submission_id}")

    def wait_for_submission(self, submission_id, state="done"):
        """Wait for a submission to finish, assert that it is in `state`, and return it."""
        wait_until(
            lambda: self.get_submission(submission_id)["finished"], timeout_s=240, interval_s=0.25
        )
        submission = self.get_submission(submission_id)
        assert submission["state"] == state, submission
        return submission

    def get_wait_reason(self, submission_id):
        """Return the reason why a submission is waiting, or "" if it is not in the queue."""
        return (self.get_submission(submission_id)["place"] or {}).get("reason", "")

    def list_jobs(self, state, kind):
        return [job for job in self.get("/jobs")[state] if job["kind"] == kind]

    @staticmethod
    def _parse_response(response):
        assert response.is_success, response.text
        return response.json()


def _get_chunk(upload, archive, chunk_index):
    """Return the API path, the content and the SHA-256 checksum of one chunk of `archive`."""
    size = upload["chunk_bytes"]
    chunk = archive[chunk_index * size : (chunk_index + 1) * size]
    return f"/uploads/{upload['id']}/chunks/{chunk_index}", chunk, hashlib.sha256(chunk).hexdigest()


def list_descendants(pid):
    descendant_pids = []
    for children_file in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, children_file.read_text().split()):
                descendant_pids += [child, *list_descendants(child)]
    return descendant_pids


def is_alive(pid):
    """Return whether the process `pid` exists and is not a zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def kill_process(process, whole_tree):
    """Kill `process`, and wait until its descendants have exited too.

    If `whole_tree` is true, the descendants are killed as well. Otherwise they must exit by
    themselves.
    """
    descendant_pids = list_descendants(process.pid)
    # All processes get SIGSTOP before SIGKILL, so that none can react to the exit of another.
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in [process.pid, *(descendant_pids if whole_tree else [])]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal_number)
    process.wait()
    wait_until(lambda: not any(map(is_alive, descendant_pids)))
