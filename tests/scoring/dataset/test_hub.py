"""Tests of `hf://` datasets, with the real Hub client and a fake Hub server."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from duplex_sim.errors import InputError, PlatformError
from scoring.dataset import Dataset

COMMITS = {"main": "1" * 40, "v0": "0" * 40}
FILES = {
    COMMITS["main"]: {"en/a.jsonl": b"new", "zh/a.jsonl": b"zh"},
    COMMITS["v0"]: {"en/a.jsonl": b"old"},
}


class FakeHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        status, headers, body = self._build_response()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def _build_response(self):
        if self.server.is_down:
            return 403, {}, b""
        match self.path.partition("?")[0].removeprefix("/api").strip("/").split("/"):
            case ["datasets", "lab", "voices", "revision", revision] if revision in COMMITS:
                return 200, {}, json.dumps({"id": "lab/voices", "sha": COMMITS[revision]}).encode()
            case ["datasets", "lab", "voices", "tree", commit]:
                tree = [
                    {
                        "type": "file",
                        "path": name,
                        "size": len(body),
                        "oid": self._compute_etag(body),
                    }
                    for name, body in FILES[commit].items()
                ]
                return 200, {}, json.dumps(tree).encode()
            case ["datasets", "lab", "voices", "resolve", commit, *name]:
                body = FILES[commit]["/".join(name)]
                return 200, {"X-Repo-Commit": commit, "ETag": self._compute_etag(body)}, body
        return 404, {"X-Error-Code": "RepoNotFound"}, b""

    def _compute_etag(self, body):
        return hashlib.sha1(body).hexdigest()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        server.is_down = False
        url = f"http://127.0.0.1:{server.server_port}"
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "client"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_hub_dataset_is_downloaded_and_served_from_cache_during_outage(hub):
    for hub.is_down in (False, True):
        dataset = Dataset(Path("hf://lab/voices"))
        assert (dataset.name, dataset.names) == ("voices", ["en/a.jsonl", "zh/a.jsonl"])
        assert dataset.read("en/a.jsonl") == b"new"
    with pytest.raises(PlatformError, match="hf://lab/voices@v0 cannot be downloaded"):
        Dataset(Path("hf://lab/voices@v0"))


def test_revision_and_subdirectory_can_be_selected(hub):
    assert Dataset(Path("hf://datasets/lab/voices@v0/en")).read("a.jsonl") == b"old"
    assert not (Dataset(Path("hf://lab/voices/zh")).path.parent / "en").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf://lab", "not of the form"),
        ("hf://lab/voices/../..", "not of the form"),
        ("hf://lab/faces", "The hub has no hf://lab/faces"),
        ("hf://lab/voices/fr", "no directory named fr"),
    ],
)
def test_invalid_hub_name_raises_input_error(hub, name, message):
    with pytest.raises(InputError, match=message):
        Dataset(Path(name))
