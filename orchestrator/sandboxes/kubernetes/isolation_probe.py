"""The network isolation probe, which runs in canary pods, and in an agent's pod before the agent.

    python -m orchestrator.sandboxes.kubernetes.isolation_probe relay SECONDS ADDRESS PORT TARGET...
    python -m orchestrator.sandboxes.kubernetes.isolation_probe blocked|reachable SECONDS TARGET...

A NetworkPolicy takes effect some time after a pod starts, or never. Kubernetes starts the agent
only after the relay listens, and the relay listens only after all targets are unreachable. This
module starts once per agent instance, so it keeps its imports to a minimum.
"""

import ipaddress
import resource
import signal
import socket
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from orchestrator.sandboxes.kubernetes.labels import (
    AGENT_TERMINATION_LOG,
    PROBE_FAILED_EXIT_CODE,
    RELAY_PORT,
)
from orchestrator.sandboxes.relay import Relay

CONNECT_TIMEOUT_S = 1.25
"""The timeout of one connection attempt.

It allows for TCP's SYN retransmission after 1 s, so that one lost packet is not mistaken for a
NetworkPolicy that blocks the target.
"""
RETRY_INTERVAL_S = 0.1
KEEPALIVE_IDLE_S = 30


def is_reachable(target: str) -> bool:
    host, _, port = target.rpartition(":")
    try:
        socket.create_connection((host, int(port)), CONNECT_TIMEOUT_S).close()
    except OSError:
        return False
    return True


def wait_for_reachability(
    expected_reachable: bool, targets: Sequence[str], timeout_s: float
) -> None:
    """Return once the reachability of all `targets` equals `expected_reachable` in the same
    attempt.

    After `timeout_s` seconds, print the targets that differ and exit with `PROBE_FAILED_EXIT_CODE`.
    """
    deadline = time.monotonic() + timeout_s
    with ThreadPoolExecutor(len(targets)) as executor:
        while True:
            results = zip(targets, executor.map(is_reachable, targets), strict=True)
            if not (
                unexpected_targets := [
                    target for target, is_open in results if is_open != expected_reachable
                ]
            ):
                return
            if time.monotonic() > deadline:
                print(", ".join(unexpected_targets))
                sys.exit(PROBE_FAILED_EXIT_CODE)
            time.sleep(RETRY_INTERVAL_S)


def run_relay(address: str, agent_port: int) -> None:
    """Forward connections from other pods on `address` to the agent's loopback port,
    indefinitely.
    """
    # The kubelet mounts a world-writable termination log of unlimited size from the node into every
    # container. The agent's log is mounted in a directory that only the relay's user can enter.
    Path(AGENT_TERMINATION_LOG).parent.mkdir(mode=0o700, exist_ok=True)
    Path(AGENT_TERMINATION_LOG).touch()
    # The relay needs two file descriptors per session, and some runtimes set a soft limit of 1,024.
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Keepalive drops a session that the simulator has abandoned, even if the agent never reads.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_IDLE_S)
    listener.bind((address, RELAY_PORT))

    def is_external_peer(peer: tuple[str, int]) -> bool:
        """Return whether `peer` is outside the pod.

        An agent that could connect to the relay could exhaust the relay's resources, which would be
        reported as a platform error.
        """
        return peer[0] != address and not ipaddress.ip_address(peer[0]).is_loopback

    Relay(listener, agent_port, is_external_peer).run()


def main(mode: str, timeout_s: str, *arguments: str) -> None:
    # PID 1 of a container ignores signals for which it has no handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    if mode == "relay":
        address, agent_port, *targets = arguments
        wait_for_reachability(False, targets, float(timeout_s))
        run_relay(address, int(agent_port))
    else:
        wait_for_reachability(mode == "reachable", arguments, float(timeout_s))


if __name__ == "__main__":
    main(*sys.argv[1:])
