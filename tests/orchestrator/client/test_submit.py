"""Tests for `arena submit` against a real server, with injected network faults."""

import hashlib
import os
import socket

import httpx
import pytest

from duplex_sim.errors import InputError
from orchestrator.client import connection, credentials
from orchestrator.server.services.uploads import CHUNK_BYTES
from tests.support.client_fixtures import IMAGE_REFERENCE
from tests.support.images.archives import SyntheticImage, create_docker_archive


@pytest.fixture
def archive(tmp_path):
    """An image archive that is three chunks long."""
    (tmp_path / "agent.tar").write_bytes(
        create_docker_archive(SyntheticImage(size=2 * CHUNK_BYTES))
    )
    return tmp_path / "agent.tar"


def test_a_proxy_that_cannot_be_used_is_named_as_the_cause(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks://127.0.0.1:1")
    with pytest.raises(InputError, match=r"Unknown scheme.*ALL_PROXY"):
        connection.ArenaClient(credentials.ServerLogin("https://arena.invalid"))


def test_oversized_unterminated_headers_are_rejected_and_long_headers_are_accepted(server):
    address = httpx.URL(server.url)
    request_start = b"GET /livez HTTP/1.1\r\nHost: " + address.netloc + b"\r\nCookie: "
    for suffix, status in ((b"\r\n\r\n", b"200"), (b"a" * 6000, b"400")):
        with socket.create_connection((address.host, address.port), timeout=60) as client_socket:
            client_socket.sendall(request_start + b"a" * 60_000 + suffix)
            assert client_socket.recv(100).split()[1] == status


def fail_on_last_chunk(request, deliver):
    if request.url.path.endswith("/chunks/2"):
        raise httpx.WriteError("Connection reset")
    return deliver()


def create_response_dropper(drop_count):
    """Return a fault that drops the first `drop_count` responses to a submission request."""
    dropped_responses = []

    def inject_fault(request, deliver):
        response = deliver()
        is_submission_request = request.method == "POST" and request.url.path.endswith(
            "/submissions"
        )
        if is_submission_request and len(dropped_responses) < drop_count:
            dropped_responses.append(response)
            raise httpx.ReadError("Connection reset")
        return response

    return inject_fault


def is_stored(server, archive):
    def compute_sha256(path):
        return hashlib.sha256(path.read_bytes()).digest()

    return compute_sha256(archive) in map(
        compute_sha256, (server.log_path.parent / "data" / "uploads").iterdir()
    )


def test_an_interrupted_upload_resumes_without_resending_chunks(
    arena, server, team, archive, network, monkeypatch
):
    monkeypatch.setattr(connection, "RETRY_TIMEOUT_S", 0)
    network.fault = fail_on_last_chunk
    assert "Cannot reach" in arena.run("submit", archive, status=1).err
    network.clear_fault()
    submission = arena.run_json("submit", archive, "--no-wait", "--name", "second try")
    assert network.uploaded_chunks == [0, 1, 2]
    assert (submission["round_id"], submission["name"]) == ("dev", "second try")
    assert is_stored(server, archive)


def test_another_file_of_the_same_name_and_size_replaces_the_chunks(
    arena, server, team, archive, network, monkeypatch
):
    monkeypatch.setattr(connection, "RETRY_TIMEOUT_S", 0)
    network.fault = fail_on_last_chunk
    arena.run("submit", archive, status=1)
    network.clear_fault()
    archive.write_bytes(create_docker_archive(SyntheticImage(size=2 * CHUNK_BYTES)))
    arena.run("submit", archive, "--no-wait")
    assert is_stored(server, archive)


def test_retry_after_is_respected_and_a_corrupt_chunk_is_resent(
    arena, server, team, archive, network
):
    pending_faults = ["corrupt", "busy"]

    def inject_fault(request, deliver):
        fault_kind = pending_faults.pop() if pending_faults and request.method == "PUT" else None
        if fault_kind == "busy":
            return httpx.Response(429, headers={"Retry-After": "40"})
        if fault_kind == "corrupt":
            request.stream = httpx.ByteStream(bytes(CHUNK_BYTES))
        return deliver()

    network.fault = inject_fault
    arena.run("submit", archive, "--no-wait")
    assert 40 <= network.pause_durations_s[0] < 41
    assert is_stored(server, archive)


def test_a_file_that_changes_during_the_upload_is_not_submitted(arena, team, archive, network):
    def inject_fault(request, deliver):
        if request.url.path.endswith("/chunks/2"):
            os.utime(archive, (0, 0))
        return deliver()

    network.fault = inject_fault
    assert "changed during the upload" in arena.run_expecting_input_error("submit", archive)
    assert arena.run_json("status") == []


def test_a_concurrent_upload_by_a_teammate_is_detected(arena, server, team, archive, network):
    def inject_fault(request, deliver):
        if request.url.path.endswith("/chunks/2"):
            teammate_chunk = bytes(CHUNK_BYTES)
            with server.create_client(credentials.get_current_login().token) as teammate:
                headers = {"X-SHA256": hashlib.sha256(teammate_chunk).hexdigest()}
                teammate.put(request.url.path[:-1] + "1", content=teammate_chunk, headers=headers)
        return deliver()

    network.fault = inject_fault
    assert "also uploading" in arena.run_expecting_input_error("submit", archive)


@pytest.mark.parametrize("by_reference", [False, True])
def test_a_lost_response_does_not_create_a_duplicate_submission(
    arena, team, archive, network, by_reference
):
    network.fault = create_response_dropper(1)
    submission = arena.run_json("submit", IMAGE_REFERENCE if by_reference else archive, "--no-wait")
    assert [listed["id"] for listed in arena.run_json("status")] == [submission["id"]]


def test_repeating_the_command_after_a_lost_response_does_not_create_a_duplicate(
    arena, team, archive, network, monkeypatch
):
    monkeypatch.setattr(connection, "RETRY_TIMEOUT_S", 0)
    network.fault = create_response_dropper(1)
    arena.run("submit", archive, status=1)
    submission = arena.run_json("submit", archive, "--no-wait")
    assert [listed["id"] for listed in arena.run_json("status")] == [submission["id"]]
    assert arena.run_json("submit", archive, "--no-wait")["id"] > submission["id"]


def test_an_invalid_submission_is_rejected_before_any_chunk_is_uploaded(
    arena, team, archive, network, tmp_path
):
    (tmp_path / "mac.tar").write_bytes(create_docker_archive(SyntheticImage("arm64")))
    assert "--platform linux/amd64" in arena.run_expecting_input_error(
        "submit", tmp_path / "mac.tar"
    )
    assert "no file" in arena.run_expecting_input_error("submit", tmp_path / "missing.tar")
    assert "--name" in arena.run_expecting_input_error("submit", archive, "--name", "x" * 101)
    assert "chosen submission" in arena.run_expecting_input_error(
        "submit", archive, "--round", "final"
    )
    assert "no round other" in arena.run_expecting_input_error(
        "submit", archive, "--round", "other"
    )
    for _ in range(2):
        arena.run("submit", IMAGE_REFERENCE, "--no-wait")
    assert "daily quota of 2" in arena.run_expecting_input_error("submit", archive)
    assert "daily quota of 2" in arena.run("round", "show", "dev").out
    assert network.uploaded_chunks == []


def test_waiting_survives_an_outage_and_fails_for_a_cancelled_submission(
    arena, server, team, network
):
    submission_id = arena.run_json("submit", IMAGE_REFERENCE, "--no-wait")["id"]
    with server.create_client(server.token) as organiser:
        actions = iter(["forward", "down", "down", "cancel"])

        def inject_fault(request, deliver):
            action = next(actions, "forward")
            if action == "down":
                raise httpx.ConnectError("Connection refused")
            if action == "cancel":
                organiser.post(f"/api/submissions/{submission_id}/cancel").raise_for_status()
            return deliver()

        network.fault = inject_fault
        output = arena.run("status", submission_id, "--wait", status=1)
    assert "No worker" in output.err
    assert "Cancelled by an organiser" in output.out


def test_ctrl_c_while_waiting_does_not_advise_submitting_again(arena, team, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(connection.ArenaClient, "pause", raise_interrupt)
    error = arena.run("submit", IMAGE_REFERENCE, status=1).err
    assert f"arena status {arena.run_json('status')[0]['id']} --wait" in error
    assert "same command" not in error
