"""Tests of the Docker sandbox's lifecycle, error attribution and cleanup."""

import asyncio
import tempfile

import pytest
from docker import APIClient

from duplex_sim.errors import InputError, PlatformError
from orchestrator.sandboxes.docker import cleanup
from orchestrator.sandboxes.docker.container_config import OWNER_LABEL
from orchestrator.sandboxes.docker.sandbox import (
    DockerSandbox,
    list_owners,
    remove_orphaned_resources,
)
from orchestrator.sandboxes.interface import Resources, SandboxState
from tests.support.agent_client import (
    connect_when_ready,
    run_sandbox,
    run_with_timeout,
    wait_for_exit,
)
from tests.support.images.builder import build_image, ensure_base_image

pytestmark = pytest.mark.docker


@pytest.fixture
def resource_lister(docker_sdk, sandbox_owner, monkeypatch, tmp_path_factory):
    """A function that lists the current containers, volumes and directories of this
    test's sandboxes.
    """
    directory = tmp_path_factory.mktemp("t")
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    label_filter = {"label": f"{OWNER_LABEL}={sandbox_owner}"}
    return lambda: [
        *docker_sdk.containers.list(all=True, filters=label_filter),
        *docker_sdk.volumes.list(filters=label_filter),
        *directory.iterdir(),
    ]


@pytest.mark.parametrize(
    ("dockerfile_lines", "expected_log"),
    [
        ('CMD ["/missing"]', b"no such file"),
        ('COPY text /\nRUN chmod 644 /text\nCMD ["/text"]', b"permission denied"),
        ('COPY text /\nCMD ["/text"]', b"exec format error"),
        ("CMD echo at once; exit 1", b"at once"),
    ],
)
def test_command_that_cannot_run_counts_as_an_agent_crash(
    docker_sandbox_factory, dockerfile_lines, expected_log
):
    image = build_image(f"ARG BASE\nFROM $BASE\n{dockerfile_lines}", {"text": "not a program"})

    async def run_scenario():
        async with run_sandbox(docker_sandbox_factory(image)) as sandbox:
            status = await wait_for_exit(sandbox)
            assert status.state is SandboxState.EXITED
            assert status.exit_code != 0
            assert expected_log in await sandbox.read_logs()
            with pytest.raises((ConnectionError, FileNotFoundError)):
                await sandbox.connect()

    run_with_timeout(run_scenario())


def test_missing_image_or_image_without_a_command_is_an_input_error(docker_sandbox_factory):
    with pytest.raises(InputError, match="has no image"):
        run_with_timeout(docker_sandbox_factory("sha256:" + "0" * 64).start())
    with pytest.raises(InputError, match="Add CMD"):
        run_with_timeout(docker_sandbox_factory(ensure_base_image()).start())


@pytest.mark.parametrize("config", [{"Volumes": {"/bin/sh": {}}}, {"WorkingDir": "/bin/sh"}])
def test_image_that_docker_cannot_set_up_is_an_input_error(
    docker_sandbox_factory, docker_sdk, resource_lister, config
):
    container = docker_sdk.containers.create(ensure_base_image(), "sh")
    image = container.commit(conf=config)
    container.remove()
    with pytest.raises(InputError, match="Correct its Dockerfile"):
        run_with_timeout(docker_sandbox_factory(image.id).start())
    assert resource_lister() == []


def test_gpu_request_without_a_gpu_is_a_platform_error_and_leaks_no_resources(
    docker_sandbox_factory, resource_lister
):
    with pytest.raises(PlatformError, match="NVIDIA Container Toolkit"):
        run_with_timeout(docker_sandbox_factory(gpus=1).start())
    assert resource_lister() == []


def test_killed_relay_is_a_platform_error(docker_sandbox_factory, resource_lister):
    async def run_scenario():
        async with run_sandbox(docker_sandbox_factory()) as sandbox:
            await connect_when_ready(sandbox)
            next(
                resource for resource in resource_lister() if resource.name.endswith("-relay")
            ).kill()
            for method in (sandbox.get_status, sandbox.connect):
                with pytest.raises(PlatformError, match="relay"):
                    await method()

    run_with_timeout(run_scenario())


def test_unreachable_engine_is_a_platform_error(
    docker_sandbox_factory, docker_sdk, monkeypatch, tmp_path
):
    link = tmp_path / "e"
    link.symlink_to(docker_sdk.api.get_adapter(docker_sdk.api.base_url).socket_path)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{link}")

    async def run_scenario():
        async with run_sandbox(docker_sandbox_factory()) as sandbox:
            link.rename(tmp_path / "away")
            # Keep-alive connections would continue to work after the socket path is renamed.
            sandbox._engine.close()
            with pytest.raises(PlatformError, match="Cannot reach the Docker engine"):
                await sandbox.get_status()
            (tmp_path / "away").rename(link)

    run_with_timeout(run_scenario())


@pytest.mark.parametrize("method_name", ["create_container_from_config", "start"])
def test_repeated_cancellation_of_start_leaks_no_resources(
    docker_sandbox_factory, resource_lister, monkeypatch, method_name
):
    original_method = getattr(APIClient, method_name)
    created_resources = []

    async def run_scenario():
        loop = asyncio.get_running_loop()
        start_task = asyncio.create_task(docker_sandbox_factory().start())

        def call_and_cancel(*arguments):
            loop.call_soon_threadsafe(start_task.cancel)
            result = original_method(*arguments)
            created_resources.extend(resource_lister())
            return result

        monkeypatch.setattr(APIClient, method_name, call_and_cancel)
        with pytest.raises(asyncio.CancelledError):
            await start_task
        assert resource_lister() == []

    run_with_timeout(run_scenario())
    assert created_resources


def test_orphaned_resources_are_removed_only_for_their_owner(
    docker_sandbox_factory, agent_image, sandbox_owner, resource_lister
):
    async def run_scenario():
        await docker_sandbox_factory().start()
        assert len(resource_lister()) == 4  # Two containers, a volume and a directory exist.
        async with run_sandbox(
            DockerSandbox(agent_image, Resources(), f"{sandbox_owner} 2")
        ) as other_sandbox:
            remove_orphaned_resources(sandbox_owner)
            assert await (await connect_when_ready(other_sandbox)).evaluate("1 + 1") == 2
        assert resource_lister() == []

    run_with_timeout(run_scenario())


def test_gpu_ids_are_requested_instead_of_a_count(docker_sandbox_factory, monkeypatch):
    start, requests = APIClient.start, []

    def record_device_requests(engine, name):
        requests.extend(engine.inspect_container(name)["HostConfig"]["DeviceRequests"])
        start(engine, name)

    monkeypatch.setattr(APIClient, "start", record_device_requests)
    with pytest.raises(PlatformError, match="NVIDIA Container Toolkit"):
        run_with_timeout(docker_sandbox_factory(gpus=1, gpu_ids=("3", "GPU-8f6c")).start())
    assert [(request["Count"], request["DeviceIDs"]) for request in requests] == [
        (0, ["3", "GPU-8f6c"])
    ]


def test_owners_are_found_by_a_stopped_container_or_a_volume_alone(docker_sdk, sandbox_owner):
    container = docker_sdk.containers.create(
        ensure_base_image(), "sh", labels={OWNER_LABEL: f"{sandbox_owner} a"}
    )
    volume = docker_sdk.volumes.create(labels={OWNER_LABEL: f"{sandbox_owner} b"})
    try:
        assert list_owners(sandbox_owner) == {f"{sandbox_owner} a", f"{sandbox_owner} b"}
        assert list_owners(f"{sandbox_owner} b") == {f"{sandbox_owner} b"}
        assert list_owners(sandbox_owner[1:]) == set()
    finally:
        container.remove()
        volume.remove()


def test_concurrent_removals_each_return_only_after_all_resources_are_removed(
    docker_sandbox_factory, sandbox_owner, resource_lister
):
    def remove_and_list_owners():
        remove_orphaned_resources(sandbox_owner)
        return list_owners(sandbox_owner)

    async def stop_and_list_owners(sandbox):
        await sandbox.stop()
        return list_owners(sandbox_owner)

    async def run_scenario():
        await (sandbox := docker_sandbox_factory()).start()
        assert list_owners(sandbox_owner) == {sandbox_owner}
        remaining_owners = await asyncio.gather(
            stop_and_list_owners(sandbox),
            *(asyncio.to_thread(remove_and_list_owners) for _ in range(4)),
        )
        assert remaining_owners == [set()] * 5
        assert resource_lister() == []

    run_with_timeout(run_scenario())


def test_resource_that_cannot_be_removed_is_a_platform_error(
    docker_sdk, sandbox_owner, monkeypatch
):
    monkeypatch.setattr(cleanup, "REMOVAL_TIMEOUT_S", 0)
    name = f"{cleanup.compute_name_prefix(sandbox_owner)}held"
    docker_sdk.volumes.create(name, labels={OWNER_LABEL: sandbox_owner})
    volume_user = docker_sdk.containers.create(ensure_base_image(), "sh", volumes=[f"{name}:/held"])
    try:
        with pytest.raises(PlatformError, match="in use"):
            remove_orphaned_resources(sandbox_owner)
    finally:
        volume_user.remove()
