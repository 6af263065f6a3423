"""Tests of S3 writes with a slow server, a restarting server, and very large files."""

import threading
import time
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from obstore.store import S3Store

from orchestrator.server.store import bucket
from orchestrator.server.store.bucket import Bucket

BUCKET = Bucket("arena", "server")


class FakeS3Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        time.sleep(self.server.delay_s)
        self.server.received = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(next(self.server.statuses, 200))
        self.send_header("ETag", '"1"')
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def s3_server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeS3Handler) as server:
        server.delay_s, server.statuses = 0, iter(())
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        # The S3-specific variable overrides any other endpoint variable in the environment.
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        yield server
        server.shutdown()


def test_write_is_retried_until_the_server_recovers(s3_server, monkeypatch):
    for constant_name in ("MIN_BACKOFF", "MAX_BACKOFF"):
        monkeypatch.setattr(bucket, constant_name, timedelta(milliseconds=1))
    s3_server.statuses = iter([503] * 30)
    BUCKET.write("file", b"content")
    assert (s3_server.received, list(s3_server.statuses)) == (b"content", [])


def test_large_file_upload_may_exceed_the_read_timeout(s3_server, monkeypatch, tmp_path):
    monkeypatch.setattr(bucket, "READ_TIMEOUT", timedelta(seconds=0.05))
    monkeypatch.setattr(bucket, "RETRY_TIMEOUT", timedelta(0))
    s3_server.delay_s = 0.2
    (tmp_path / "file").write_bytes(content := b"x" * 2**21)
    BUCKET.write("file", tmp_path / "file")
    assert s3_server.received == content


@pytest.mark.parametrize("size", [10**8, 10**11])
def test_multipart_upload_respects_the_part_size_and_count_limits(
    s3_server, monkeypatch, tmp_path, size
):
    put_options = {}
    monkeypatch.setattr(S3Store, "put", lambda *_, **options: put_options.update(options))
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(size)
    BUCKET.write("file", tmp_path / "sparse")
    (tmp_path / "sparse").unlink()
    assert put_options["use_multipart"]
    assert put_options["chunk_size"] >= max(5 * 2**20, size / 10_000)
