"""Context managers for `arena` subprocesses and temporary databases."""

import os
import re
import secrets
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psycopg
import pytest

from tests.support.datasets import ARENA_COMMAND
from tests.support.paths import ROOT
from tests.support.waiting import wait_until

DATABASES = ["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)]


@contextmanager
def create_temporary_database(kind):
    """Yield the `--database` URL of a new database of `kind`, or None for "sqlite"."""
    if kind == "sqlite":
        yield None
        return
    server_url, name = os.environ["ARENA_TEST_POSTGRES"], f"test_{secrets.token_hex(6)}"
    with psycopg.connect(server_url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            yield re.sub(r"/\w+(\?|$)", rf"/{name}\1", server_url, count=1)
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@dataclass
class ServerProcess:
    """A running `arena serve` subprocess."""

    process: subprocess.Popen
    url: str
    token: str | None
    """The first organiser's token, which is printed only on the first start in a data directory."""
    log_path: Path

    def create_client(self, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)


@contextmanager
def run_arena_process(command, log_path):
    """Run the `arena` subcommand `command` in the background, with its output in `log_path`."""
    with log_path.open("w") as output:
        process = subprocess.Popen(
            [*ARENA_COMMAND, *map(str, command)], stdout=output, stderr=output, cwd=ROOT
        )
    try:
        yield process
    finally:
        process.send_signal(signal.SIGTERM)
        try:
            process.wait(60)
        finally:
            process.kill()
            print(log_path.read_text())


@contextmanager
def run_server_process(data_directory, *options, database=None):
    """Run `arena serve` on `data_directory`, and yield a `ServerProcess` once it is healthy."""
    log_path = data_directory.with_name(f"serve-{secrets.token_hex(3)}.log")
    command = ["serve", "--data", data_directory, "--port", 0, "--min-free-gb", 0, *options]
    with run_arena_process(
        [*command, *(["--database", database] if database else [])], log_path
    ) as process:
        wait_until(lambda: process.poll() is not None or "is at http" in log_path.read_text())
        assert process.poll() is None, log_path.read_text()
        server = ServerProcess(
            process, re.search(r"is at (\S+)", log_path.read_text())[1], None, log_path
        )
        with server.create_client() as client:
            client.get("/healthz").raise_for_status()
        if token := re.search(r"arena_token_\w+", log_path.read_text()):
            server.token = token[0]
        yield server


@contextmanager
def run_worker_process(data_directory, name, *options, database=None):
    """Run `arena worker` on `data_directory`, and yield its process once it has started."""
    log_path = data_directory.with_name(f"worker-{name}-{secrets.token_hex(3)}.log")
    command = ["worker", "--data", data_directory, "--name", name, "--min-free-gb", 0, *options]
    with run_arena_process(
        [*command, *(["--database", database] if database else [])], log_path
    ) as process:
        wait_until(
            lambda: (
                process.poll() is not None or f"worker {name} is running." in log_path.read_text()
            )
        )
        assert process.poll() is None, log_path.read_text()
        yield process
