"""Checks that an agent starts, works within the sandbox's restrictions, and keeps
serving sessions.
"""

from collections.abc import Iterator

from duplex_sim.errors import Fault
from duplex_sim.recording import SessionLog
from orchestrator.agent_check.probe_sessions import ProbeRun, ProbeStep, is_wrong_path
from orchestrator.agent_check.results import (
    AgentCheckResult,
    CheckTopic,
    create_ok_result,
    create_problem_result,
    create_skipped_result,
    find_log_evidence,
)
from orchestrator.runs.agent_factory import AgentSpec
from orchestrator.sandboxes.interface import SandboxState

SANDBOX_RESTRICTIONS = {
    CheckTopic.NETWORK: ("needs_network", "The agent runs without a network."),
    CheckTopic.ROOT: ("needs_root", "The agent runs as an unprivileged user."),
    CheckTopic.WRITABLE_PATHS: (
        "needs_writable_path",
        "The agent runs on a read-only file system.",
    ),
}
"""Maps each sandbox restriction to its key in causes.toml and the message for a passed check.

Violations are inferred from the agent's log, because the sandbox is never relaxed to test for them.
"""

FAULT_DIAGNOSES = {
    Fault.NOT_READY: (CheckTopic.HANDSHAKE, "no_handshake"),
    Fault.DISCONNECTED: (CheckTopic.SESSIONS, "hung_up"),
    Fault.STALLED: (CheckTopic.REAL_TIME, "falls_behind"),
}
"""Maps a session fault to the topic that reports it and to its key in causes.toml."""


def check_startup(probe_run: ProbeRun, agent: AgentSpec, timeout_s: float) -> AgentCheckResult:
    """Check that the agent accepted a websocket within `timeout_s`, or report why it did not."""
    if probe_run.startup_duration_s is not None:
        return create_ok_result(
            CheckTopic.START,
            f"The agent accepted a websocket after {probe_run.startup_duration_s:.1f} s.",
        )
    if probe_run.status.state is not SandboxState.RUNNING:
        return _diagnose_exit(CheckTopic.START, probe_run, "before it listened")
    port, is_at_url = agent.connection_config.port, agent.identity.kind == "url"
    if is_wrong_path(probe_run.connection_error):
        location = agent.identity.name if is_at_url else agent.connection_config.path
        cause, detail = (
            "wrong_path",
            f"There is no websocket at {location}: {probe_run.connection_error}.",
        )
    elif is_at_url:
        cause, detail = (
            "unreachable",
            f"No server responds at the URL ({probe_run.connection_error}).",
        )
    elif probe_run.listening_ports and port not in probe_run.listening_ports:
        port_list = ", ".join(map(str, probe_run.listening_ports))
        cause = "wrong_port"
        detail = f"After {timeout_s:g} s the agent listens on {port_list}, not on {port}."
    else:
        cause, detail = "slow_start", f"The agent accepted no websocket within {timeout_s:g} s."
    return create_problem_result(CheckTopic.START, cause, detail, fatal=True)


def check_serving(probe_run: ProbeRun) -> Iterator[AgentCheckResult]:
    """Check that the agent served consecutive sessions without a fault.

    `behavior_checks` reports a fault in the turn-based session, unless the agent exited because of
    it.
    """
    logs = {step: session.recording.log for step, session in probe_run.sessions.items()}
    if not logs:
        return
    step, last_log = list(logs.items())[-1]
    has_exited_cleanly = (
        probe_run.status.state is SandboxState.EXITED and probe_run.status.exit_code == 0
    )
    served_count = sum(not log.fault for log in logs.values())
    if probe_run.status.state is not SandboxState.RUNNING and not has_exited_cleanly:
        yield _diagnose_exit(CheckTopic.SESSIONS, probe_run, "while it was serving sessions")
    elif served_count and (has_exited_cleanly or probe_run.connection_error):
        yield create_problem_result(
            CheckTopic.SESSIONS, "one_session", "The agent stopped accepting sessions.", fatal=True
        )
    elif last_log.fault and step is not ProbeStep.DIALOGUE:
        yield _diagnose_fault(last_log.fault, last_log)
    elif served_count > 1:
        yield create_ok_result(
            CheckTopic.SESSIONS, f"The agent served {served_count} sessions in a row."
        )


def _diagnose_fault(fault: Fault, log: SessionLog) -> AgentCheckResult:
    message = log.fault_message or ""
    topic, cause = FAULT_DIAGNOSES.get(fault, (CheckTopic.SESSIONS, "broke_protocol"))
    if "sample_rate" in message:
        topic, cause = CheckTopic.SAMPLE_RATE, "wrong_sample_rate"
    elif not log.duration_s:
        topic = CheckTopic.HANDSHAKE
    return create_problem_result(topic, cause, message, fatal=True)


def check_sandbox_restrictions(probe_run: ProbeRun, has_failed: bool) -> Iterator[AgentCheckResult]:
    """Check the log for operations that the sandbox denied.

    `has_failed` is whether another check has failed. If it is not set, a denied operation is only a
    warning, because an agent can recover from it.
    """
    for topic, (cause, success_detail) in SANDBOX_RESTRICTIONS.items():
        if evidence := find_log_evidence(cause, probe_run.log):
            yield create_problem_result(topic, cause, evidence, fatal=has_failed)
        elif has_failed:
            yield create_skipped_result(
                topic, "The agent's log shows no violation of this restriction."
            )
        else:
            yield create_ok_result(topic, success_detail)


def _diagnose_exit(topic: CheckTopic, probe_run: ProbeRun, phase: str) -> AgentCheckResult:
    """Return a failure with the probable cause of the agent's exit.

    `phase` is the phrase that tells when the agent exited, such as "before it listened".
    """
    if probe_run.status.state is SandboxState.OUT_OF_MEMORY:
        return create_problem_result(
            topic, "out_of_memory", f"The agent ran out of memory {phase}.", fatal=True
        )
    detail = f"The agent exited with code {probe_run.status.exit_code} {phase}."
    for cause in ("wrong_platform", "newer_cuda", "bad_command", "needs_gpu"):
        if evidence := find_log_evidence(cause, probe_run.log):
            return create_problem_result(topic, cause, f"{detail} {evidence}", fatal=True)
    return create_problem_result(topic, "crashed", detail, fatal=True)
