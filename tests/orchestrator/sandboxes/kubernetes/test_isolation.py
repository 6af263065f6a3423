"""Tests of an agent's isolation in a real pod, and of the attribution of pod failures."""

import asyncio
import json
import socket
from contextlib import closing

import pytest

from duplex_sim.errors import InputError, PlatformError
from orchestrator.sandboxes.interface import SandboxState, SandboxStatus
from orchestrator.sandboxes.kubernetes import preflight
from orchestrator.sandboxes.kubernetes.client import ResourceKind
from orchestrator.sandboxes.kubernetes.job_handle import KubernetesJob
from orchestrator.sandboxes.kubernetes.labels import AGENT_TERMINATION_LOG, RELAY_PORT, PodRole
from orchestrator.sandboxes.kubernetes.manifests import PodPlacement, create_canary_manifest
from orchestrator.sandboxes.kubernetes.pod_status import ClusterError
from tests.support.agent_client import (
    MIB,
    connect_when_ready,
    run_sandbox,
    run_with_timeout,
    wait_for_exit,
)
from tests.support.images.builder import build_image
from tests.support.images.registry import open_registry
from tests.support.kubernetes import cluster, namespace_fixture
from tests.support.kubernetes.fakes import FAKE_NODE_LABELS, create_fake_nodes
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.docker, pytest.mark.kubernetes]


@pytest.fixture(scope="module")
def sandbox_factory(agent_image):
    with (
        namespace_fixture.open_sandbox_factory(
            cluster.load_image(agent_image), placing_s=10
        ) as create_sandbox,
        closing(preflight.create_worker_listener(create_sandbox.cluster.settings)),
    ):
        yield create_sandbox


def run_concurrently(**scenarios):
    """Run the `scenarios` concurrently, and return the result or the exception of each by name.

    Concurrency saves time, because a pod spends most of its lifetime waiting for Kubernetes.
    """

    async def gather_scenarios():
        return await asyncio.gather(*scenarios.values(), return_exceptions=True)

    return dict(zip(scenarios, run_with_timeout(gather_scenarios()), strict=True))


async def run_until_exit(agent_sandbox, final_expression=None):
    """Start the sandbox, send `final_expression` if there is one, and return the exit
    status and log.
    """
    async with run_sandbox(agent_sandbox):
        if final_expression:
            await (await connect_when_ready(agent_sandbox)).send_and_receive(final_expression)
        return await wait_for_exit(agent_sandbox), await agent_sandbox.read_logs()


@pytest.fixture(scope="module")
def scenario_results(sandbox_factory):
    settings = sandbox_factory.cluster.settings
    small_limits = {"cpus": 0.3, "memory_bytes": 128 * MIB}

    async def probe_restrictions():
        async with run_sandbox(sandbox_factory(scratch_bytes=MIB, **small_limits)) as agent_sandbox:
            agent_client = await connect_when_ready(agent_sandbox)
            pod_ip = agent_sandbox.job_handle.pod["status"]["podIP"]
            relay_expression = f"socket.create_connection(('{pod_ip}', {RELAY_PORT})).recv(1).hex()"
            expressions = {
                "ids": "os.getuid(), os.getgid()",
                "privileges": "read_process_status('CapEff', 'NoNewPrivs', 'Seccomp')",
                "root": "try_write_file('/open/file')",
                "scratch": f"try_write_file('/tmp/small'), try_write_file('/tmp/large', {2 * MIB})",
                "node": (
                    f"try_write_file('{AGENT_TERMINATION_LOG}'), "
                    "os.path.exists('/dev/termination-log')"
                ),
                "token": "os.path.exists('/var/run/secrets')",
                "gpus": "os.environ['NVIDIA_VISIBLE_DEVICES']",
                "relay": relay_expression,
                "worker": f"can_connect('{settings.address}', {settings.port})",
            }
            return {
                name: await agent_client.evaluate(expression)
                for name, expression in expressions.items()
            }

    async def evict_agent():
        async with run_sandbox(sandbox_factory(**small_limits)) as agent_sandbox:
            agent_client = await connect_when_ready(agent_sandbox)
            name = agent_sandbox.job_handle.pod["metadata"]["name"]
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
            sandbox_factory.cluster.api.create(f"{ResourceKind.PODS}/{name}/eviction", eviction)
            while isinstance(await agent_client.send_and_receive(b"still there?"), bytes):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            return await agent_sandbox.get_status()

    def load_image_with_instruction(instruction):
        return cluster.load_image(build_image(f"FROM scratch\nCOPY Dockerfile /\n{instruction}"))

    fake_eviction_expression = (
        "print('The node was low on resource: memory. Evicted'), os._exit(137)"
    )
    minimal_limits = {"cpus": 0.05, "memory_bytes": 64 * MIB}
    with open_registry(cluster.get_host_address()) as registry:
        cluster.trust_registry(registry)
        return run_concurrently(
            restrictions=probe_restrictions(),
            evicted=evict_agent(),
            fake_eviction=run_until_exit(sandbox_factory(**small_limits), fake_eviction_expression),
            out_of_memory=run_until_exit(sandbox_factory(**small_limits), f"b'x' * {256 * MIB}"),
            bad_command=run_until_exit(
                sandbox_factory(load_image_with_instruction('CMD ["/absent"]'), **minimal_limits)
            ),
            no_command=run_until_exit(
                sandbox_factory(load_image_with_instruction(""), **minimal_limits)
            ),
            failed_pull=run_until_exit(sandbox_factory(f"{registry}/absent:1", **minimal_limits)),
            excluded_nodes=run_until_exit(
                sandbox_factory(excluded_nodes=("node0", "node1"), **minimal_limits)
            ),
            unschedulable=run_until_exit(
                sandbox_factory(gpus=1, gpu_product="NVIDIA-H100", **minimal_limits)
            ),
        )


def test_agent_has_no_privileges_no_token_and_limited_scratch_space(scenario_results):
    assert scenario_results["restrictions"] == {
        "ids": [65532, 65532],
        "privileges": ["0" * 16, "1", "2"],
        "root": "EROFS",
        "scratch": ["written", "ENOSPC"],
        "node": ["EACCES", False],
        "token": False,
        "gpus": "void",
        "relay": "",
        "worker": False,
    }


@pytest.mark.parametrize(
    ("cause", "expected_prefix"),
    [
        ("evicted", "The agent's pod on node1 was evicted."),
        ("failed_pull", "The agent's pod on node1 cannot pull an image"),
        ("unschedulable", "No node has capacity for the agent. 0/1 nodes are available"),
    ],
)
def test_cluster_failure_is_a_platform_error_with_a_descriptive_message(
    scenario_results, cause, expected_prefix
):
    error = scenario_results[cause]
    assert isinstance(error, ClusterError), error
    assert (error.cause, str(error)[: len(expected_prefix)]) == (cause, expected_prefix)


def test_pod_evicted_from_a_failed_node_is_reported_as_a_lost_node():
    async def taint_scheduled_node(job_handle, api):
        await job_handle.create()
        taint_patch = {"spec": {"taints": [{"key": "failed", "effect": "NoExecute"}]}}
        api.patch(ResourceKind.NODES, await job_handle.wait_until_scheduled(), taint_patch)
        await job_handle.wait_until_started()

    with (
        namespace_fixture.open_sandbox_factory(
            "absent", node_selector=FAKE_NODE_LABELS
        ) as create_sandbox,
        create_fake_nodes(create_sandbox.cluster.api, 1),
    ):
        error = run_concurrently(
            lost_node=taint_scheduled_node(create_sandbox().job_handle, create_sandbox.cluster.api)
        )["lost_node"]
    assert error.cause == "lost_node"
    assert str(error) == "The node pretend-0 was lost, with the agent's pod."


def test_agent_is_not_scheduled_on_excluded_nodes(scenario_results):
    assert scenario_results["excluded_nodes"].cause == "unschedulable"


def test_agent_cannot_disguise_its_crash_as_an_eviction(scenario_results):
    assert scenario_results["fake_eviction"][0] == SandboxStatus(SandboxState.EXITED, 137)


def test_exceeding_the_memory_limit_is_attributed_to_the_agent(scenario_results):
    assert scenario_results["out_of_memory"][0].state is SandboxState.OUT_OF_MEMORY


def test_image_that_cannot_start_is_attributed_to_the_team_as_in_docker(scenario_results):
    status, logs = scenario_results["bad_command"]
    assert status.state is SandboxState.EXITED
    assert logs.startswith(b"The image's command cannot run")
    assert isinstance(scenario_results["no_command"], InputError)
    assert "has no command" in str(scenario_results["no_command"])


def test_create_succeeds_if_the_job_exists_from_a_request_whose_response_was_lost(sandbox_factory):
    cluster_client = sandbox_factory.cluster
    manifest = create_canary_manifest(
        PodPlacement(cluster_client.settings, "test", 0, None, ()), PodRole.SIMULATOR
    )
    uid = cluster_client.api.create(ResourceKind.JOBS, manifest)["metadata"]["uid"]
    job_handle = KubernetesJob(cluster_client, manifest)

    async def create_again():
        try:
            await job_handle.create("token")
            return cluster.list_objects("secrets", cluster_client.settings.namespace)
        finally:
            await job_handle.remove()

    (secret,) = run_with_timeout(create_again())
    assert secret["metadata"]["ownerReferences"][0]["uid"] == uid


def test_the_canary_passes_when_traffic_is_blocked(sandbox_factory):
    preflight.check_isolation(sandbox_factory.cluster.settings)


def test_node_with_too_high_a_pid_limit_fails_the_check(sandbox_factory):
    """The test node's podPidsLimit is 8,192."""
    with pytest.raises(PlatformError, match="more than 8,000 processes"):
        asyncio.run(preflight.check_process_limit(sandbox_factory.cluster, 8000))


def test_canary_fails_and_no_agent_starts_when_traffic_is_not_blocked(sandbox_factory, monkeypatch):
    extra_listener = socket.create_server((cluster.get_host_address(), 0))
    extra_target = "{}:{}".format(*extra_listener.getsockname())
    settings = sandbox_factory.cluster.settings.model_copy(
        update={"isolating_s": 1, "also_blocked": (extra_target,)}
    )
    monkeypatch.setattr(sandbox_factory.cluster, "settings", settings)
    agent_sandbox = sandbox_factory()
    with extra_listener, cluster.ignore_network_policies(settings.namespace):
        results = run_concurrently(
            canary=preflight.run_canary(sandbox_factory.cluster),
            agent=run_until_exit(agent_sandbox),
        )
    assert isinstance(results["canary"], preflight.NotIsolatedError)
    assert f"NetworkPolicy is not enforced in {settings.namespace}" in str(results["canary"])
    assert f"could still reach {settings.address}:{settings.port}" in str(results["agent"])
    assert extra_target in str(results["agent"])
    assert results["agent"].should_postpone
    assert "waiting" in agent_sandbox.job_handle.pod["status"]["containerStatuses"][0]["state"]
    wait_until(
        lambda: not namespace_fixture.list_remaining_objects(settings),
        cluster.CLUSTER_TIMEOUT_S,
        cluster.POLL_INTERVAL_S,
    )


def test_access_check_lists_the_missing_permissions(sandbox_factory, tmp_path, monkeypatch):
    settings = sandbox_factory.cluster.settings
    preflight.check_access(settings)
    config = json.loads(cluster.run_kubectl("config", "view", "--raw", "-o", "json"))
    token = cluster.run_kubectl("create", "token", "default", "-n", settings.namespace)
    config["users"][0]["user"] = {"token": token.strip()}
    (tmp_path / "config").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    with pytest.raises(
        PlatformError, match=r"may not create jobs, .* get pods/log, .* watch nodes"
    ):
        preflight.check_access(settings)
