"""OpenAI-compatible test servers on loopback: a scripted fake, and a real one with a small model.

Use `with serve_fake_endpoint(handler) as server`, send requests to `server.url`, and then inspect
`server.requests`.
"""

import email.parser
import email.policy
import io
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

from duplex_sim.audio import read_audio
from scoring.endpoint import RetryPolicy
from scoring.judge import JudgeSettings
from scoring.judge.prompt import JudgePrompt

HANG = object()
"""A handler returns this to send no response until the server stops."""
DROP = object()
"""A handler returns this to close the connection without a response."""

DEADLOCK_TIMEOUT_S = 20
"""The timeout that ends a deadlocked test. No passing test waits this long."""
SERVER_START_TIMEOUT_S = 300


@dataclass(frozen=True)
class RecordedRequest:
    """An HTTP request that the fake endpoint received."""

    path: str
    headers: Message
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def system(self):
        """The system message of a chat request, or "" for a request from `Judge.check`."""
        system = self.json["messages"][0]["content"]
        return "" if system == JudgePrompt.create_health_check().system else system

    @property
    def data(self):
        """The `Question.data` of a chat request, or None for a request from `Judge.check`."""
        content = self.json["messages"][-1]["content"]
        if not self.system:
            return None
        return json.loads(content if isinstance(content, str) else content[0]["text"])

    @property
    def form(self):
        """The multipart form fields of a transcription request, as bytes."""
        header = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
        message = email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(header + self.body)
        return {
            part.get_param("name", header="Content-Disposition"): part.get_payload(decode=True)
            for part in message.iter_parts()
        }

    @property
    def audio(self):
        """The decoded audio of a transcription request."""
        return read_audio(io.BytesIO(self.form["file"]))


@dataclass(frozen=True)
class FakeResponse:
    """An HTTP response for the fake endpoint to send. An iterable `body` is streamed."""

    status: int = 200
    body: bytes | Iterable[bytes] = b""
    headers: dict = field(default_factory=dict)


def create_json_response(value, status=200, headers=None):
    return FakeResponse(status, json.dumps(value).encode(), headers or {})


def create_chat_response(content, finish_reason="stop", **fields):
    """Return a chat completion response with the message `content`. A dict is encoded as JSON."""
    text = json.dumps(content) if isinstance(content, dict) else content
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return create_json_response({"model": "fake-0613", "choices": [choice], **fields})


def create_transcription_response(words):
    """Return a transcription response with `words`, a list of (text, start_s, end_s).

    The times are relative to the start of the uploaded audio.
    """
    timed_words = [{"word": text, "start": start_s, "end": end_s} for text, start_s, end_s in words]
    return create_json_response(
        {"text": " ".join(word["word"] for word in timed_words), "words": timed_words}
    )


def create_sequence_handler(*responses):
    """Return a handler that sends `responses` in order and then repeats the last one."""
    remaining = iter(responses)
    return lambda request: next(remaining, responses[-1])


class FakeClock:
    """A clock whose `sleep` advances the time without blocking."""

    def __init__(self):
        self.now_s = 0.0

    def sleep(self, duration_s):
        self.now_s += duration_s

    def create_retry_policy(self, **overrides):
        """Return a `RetryPolicy` on this clock, for use with a `Judge` or `Transcriber`."""
        return RetryPolicy(now_s=lambda: self.now_s, sleep=self.sleep, **overrides)


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = RecordedRequest(self.path, self.headers, body)
        self.server.requests.append(request)
        response = self.server.handler(request)
        if response is HANG:
            self.server.stopping.wait()
        elif response is not DROP:
            with suppress(ConnectionError):
                self._send_fake_response(response)

    def _send_fake_response(self, response):
        self.send_response(response.status)
        for name, value in response.headers.items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in [response.body] if isinstance(response.body, bytes) else response.body:
            self.wfile.write(chunk)

    def log_message(self, *_):
        pass


class _FakeServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.handler = handler
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.connections = 0
        self.stopping = threading.Event()

    def verify_request(self, *_):
        self.connections += 1
        return True


@contextmanager
def serve_fake_endpoint(handler):
    """Run an HTTP server that calls `handler` for each request, and yield the server.

    `handler` takes a `RecordedRequest` and returns a `FakeResponse`, `HANG` or `DROP`. It is called
    concurrently from several threads.
    """
    with _FakeServer(handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server
        finally:
            server.stopping.set()
            server.shutdown()


@contextmanager
def reserve_closed_url():
    """Yield the URL of a reserved loopback port that refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}/v1"


def get_whisper_model_path():
    """Return the path of the Whisper model for tests marked `models`."""
    return str(Path(os.environ["ARENA_TEST_MODELS"], "whisper"))


@contextmanager
def serve_real_judge():
    """Run `transformers serve` and yield its `JudgeSettings`, for tests marked `models`."""
    models_directory = Path(os.environ["ARENA_TEST_MODELS"]).resolve()
    with reserve_closed_url() as url:
        port = httpx.URL(url).port
    command = [
        sys.executable,
        "-m",
        "transformers.cli.transformers",
        "serve",
        models_directory / "judge",
    ]
    # The server uses float32, because most CPUs only emulate the model's native bfloat16.
    command += ["--host=127.0.0.1", f"--port={port}", "--device=cpu", "--dtype=float32"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    with (
        tempfile.NamedTemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as server,
    ):
        try:
            deadline_s = time.monotonic() + SERVER_START_TIMEOUT_S
            while not _is_listening(port):
                if server.poll() is not None or time.monotonic() > deadline_s:
                    raise RuntimeError(
                        f"transformers serve did not start on port {port}. Its log "
                        f"is:\n{Path(log.name).read_text()}"
                    )
                time.sleep(0.2)
            yield JudgeSettings(url=url, model=str(models_directory / "judge"), concurrency=2)
        finally:
            server.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
