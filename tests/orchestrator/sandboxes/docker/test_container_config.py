"""Tests of container isolation.

As a control, expressions also run in a container with default settings, where they must succeed.
"""

import json
import subprocess
import sys

import pytest

from duplex_sim.errors import InputError
from orchestrator.sandboxes.docker.container_config import (
    OWNER_LABEL,
    create_agent_container_config,
)
from orchestrator.sandboxes.interface import Resources, SandboxState, SandboxStatus
from tests.support.agent_client import (
    MIB,
    connect_when_ready,
    evaluate_in_sandbox,
    run_sandbox,
    run_with_timeout,
    wait_for_exit,
)
from tests.support.paths import DOCKER_UP

LISTENER_SCRIPT = (
    "import socket, time; s = socket.create_server(('', 0)); "
    "print(s.getsockname()[1], flush=True); time.sleep(100)"
)


@pytest.fixture
def unconfined_evaluator(docker_sdk, agent_image):
    def evaluate_unconfined(expression):
        command = ["python", "/agent.py", expression]
        container = docker_sdk.containers.run(agent_image, command, detach=True)
        try:
            container.wait()
            return json.loads(container.logs())
        finally:
            container.remove(force=True, v=True)

    return evaluate_unconfined


@pytest.fixture
def listener_on_host(docker_sdk):
    subnet = docker_sdk.networks.get("bridge").attrs["IPAM"]["Config"][0]["Subnet"]
    command = [DOCKER_UP, "exec", sys.executable, "-c", LISTENER_SCRIPT]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as listener:
        yield subnet.replace(".0/16", ".1"), int(listener.stdout.readline())
        listener.kill()


@pytest.fixture
def listener_in_container(docker_sdk, agent_image):
    container = docker_sdk.containers.run(
        agent_image, ["python", "-c", LISTENER_SCRIPT], detach=True
    )
    port = int(next(container.logs(stream=True)))
    container.reload()
    yield container.attrs["NetworkSettings"]["Networks"]["bridge"]["IPAddress"], port
    container.remove(force=True, v=True)


@pytest.mark.docker
def test_the_agent_reaches_neither_the_host_nor_another_container(
    docker_sandbox_factory, unconfined_evaluator, listener_on_host, listener_in_container
):
    expression = f"can_connect{listener_on_host}, can_connect{listener_in_container}"
    assert unconfined_evaluator(expression) == [True, True]
    assert evaluate_in_sandbox(docker_sandbox_factory(), expression) == [False, False]


@pytest.mark.docker
def test_only_scratch_is_writable_and_a_volume_keeps_its_files(
    docker_sandbox_factory, unconfined_evaluator
):
    expression = (
        "[try_write_file(f'{directory}/new')"
        " for directory in ('/open', '/weights', '/tmp', '/dev/shm')]"
        " + [Path('/weights/model').read_text()]"
    )
    assert unconfined_evaluator(expression) == ["written"] * 4 + ["baked\n"]
    assert evaluate_in_sandbox(docker_sandbox_factory(), expression) == [
        "EROFS",
        "EROFS",
        "written",
        "written",
        "baked\n",
    ]


@pytest.mark.docker
def test_scratch_and_shared_memory_enforce_their_size_limits(docker_sandbox_factory):
    sandbox = docker_sandbox_factory(scratch_bytes=8 * MIB, shared_memory_bytes=4 * MIB)
    expression = (
        "try_write_file('/tmp/a', 7 * MIB), try_write_file('/tmp/b', 2 * MIB), "
        "try_write_file('/dev/shm/a', 3 * MIB), try_write_file('/dev/shm/b', 2 * MIB)"
    )
    assert evaluate_in_sandbox(sandbox, expression) == ["written", "ENOSPC", "written", "ENOSPC"]


@pytest.mark.docker
def test_the_agent_has_no_privileges(docker_sandbox_factory, unconfined_evaluator):
    expression = (
        "os.getuid() == 0, 0 in [os.getgid(), *os.getgroups()], "
        "int(*read_process_status('CapBnd'), 16) > 0, read_process_status('NoNewPrivs') == ['0'], "
        "__import__('resource').getrlimit(4)[1] != 0, os.environ['NVIDIA_VISIBLE_DEVICES'] == 'all'"
    )
    assert unconfined_evaluator(expression) == [True] * 6
    assert evaluate_in_sandbox(docker_sandbox_factory(), expression) == [False] * 6


@pytest.mark.docker
def test_user_without_a_passwd_entry_has_a_name_a_home_and_executable_scratch(
    docker_sandbox_factory,
):
    expression = (
        "__import__('getpass').getuser(), try_write_file(Path.home() / 'file'), "
        "os.system('cp /bin/ls /tmp/built && /tmp/built'), "
        "socket.gethostbyname(socket.gethostname())"
    )
    assert evaluate_in_sandbox(docker_sandbox_factory(), expression) == [
        "agent",
        "written",
        0,
        "127.0.0.1",
    ]


@pytest.mark.docker
def test_thread_creation_fails_at_the_process_limit(docker_sandbox_factory, unconfined_evaluator):
    assert unconfined_evaluator("count_startable_threads(100)") == 100
    assert (
        40
        < evaluate_in_sandbox(docker_sandbox_factory(processes=50), "count_startable_threads(100)")
        < 50
    )


@pytest.mark.docker
@pytest.mark.parametrize(
    ("allocation_expression", "exit_code"),
    [("b'x' * 400 * MIB", 137), ("allocate_in_child(400 * MIB), os._exit(0)", 0)],
)
def test_exceeding_the_memory_limit_is_reported_for_any_exit_code(
    docker_sandbox_factory, allocation_expression, exit_code
):
    async def run_scenario():
        async with run_sandbox(docker_sandbox_factory(memory_bytes=200 * MIB)) as sandbox:
            agent_client = await connect_when_ready(sandbox)
            assert await agent_client.evaluate("allocate_in_child(50 * MIB)") == 0
            await agent_client.send_and_receive(allocation_expression)
            assert await wait_for_exit(sandbox) == SandboxStatus(
                SandboxState.OUT_OF_MEMORY, exit_code
            )

    run_with_timeout(run_scenario())


@pytest.mark.docker
def test_cpu_is_limited_and_the_image_health_check_is_disabled(
    docker_sandbox_factory, docker_sdk, sandbox_owner
):
    quota_expression = (
        "[p.read_text().split()[0] for name in ('cpu.max', 'cpu/cpu.cfs_quota_us')"
        " if (p := Path('/sys/fs/cgroup', name)).exists()]"
    )

    async def run_scenario():
        async with run_sandbox(docker_sandbox_factory(cpus=0.9)) as sandbox:
            assert await (await connect_when_ready(sandbox)).evaluate(quota_expression) == ["90000"]
            containers = docker_sdk.containers.list(
                filters={"label": f"{OWNER_LABEL}={sandbox_owner}"}
            )
            assert [container.attrs["State"].get("Health") for container in containers] == [
                None
            ] * 2

    run_with_timeout(run_scenario())


@pytest.mark.parametrize(
    "volumes", [["data"], ["/"], ["/proc/1"], ["//dev/x"], [f"/v{index}" for index in range(17)]]
)
def test_volumes_that_cannot_be_made_read_only_are_rejected(volumes):
    image = {"Id": "sha256:0", "Config": {"Volumes": dict.fromkeys(volumes)}}
    with pytest.raises(InputError, match="VOLUME"):
        create_agent_container_config(image, Resources(), 2, "name", "owner")
