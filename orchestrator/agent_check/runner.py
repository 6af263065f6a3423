"""The entry point of `arena check`, which probes an agent and reports problems with
remediations.
"""

import platform
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from duplex_sim.adapters.connection_config import LABEL_PREFIX, ConnectionConfig, LabelError
from duplex_sim.errors import InputError, PlatformError
from duplex_sim.recording import StoredRecording
from duplex_sim.session.duplex import DuplexScript
from duplex_sim.session.turns import TurnScript
from orchestrator.agent_check import behavior_checks, probe_scripts, startup_checks
from orchestrator.agent_check.probe_sessions import ProbeRun, ProbeStep, run_probe_sessions
from orchestrator.agent_check.results import (
    MAX_LOG_LINE_LENGTH,
    AgentCheckReport,
    AgentCheckResult,
    CheckOutcome,
    CheckTopic,
    create_ok_result,
    create_problem_result,
    create_skipped_result,
)
from orchestrator.images.archive import WrongPlatformError
from orchestrator.images.docker_store import get_image_labels
from orchestrator.runs.agent_factory import AgentSpec
from orchestrator.runs.shard import run_in_real_time
from orchestrator.runs.supervisor import MAX_LOG_LINES_SHOWN, SupervisorConfig
from scoring.common.enums import Modes

OPTIONAL_REPLY_TIMEOUT_S, REQUIRED_REPLY_TIMEOUT_S = 8.0, 24.0
"""The reply timeouts for the turn-based session, when it is optional and when it is required.

They are shorter than a round's reply timeout, which is longer than the whole check. An agent
without turn support never replies, so the check waits for the full timeout.
"""

TURN_BASED_MODES = ("turns", "both")
ROUND_ARCHITECTURE = "x86_64"


def check_agent(
    name: str,
    resolve_agent_spec: Callable[[], AgentSpec],
    supervisor_config: SupervisorConfig,
    mode: Modes | None = None,
    output_directory: Path | None = None,
    session_count: int = 1,
) -> AgentCheckReport:
    """Probe the agent that `resolve_agent_spec` returns, and return the report.

    If `mode` is None, both modes are probed and only duplex must work. `session_count` is the
    number of sessions that a round runs concurrently. The log and the recordings are saved in
    `output_directory`, if there is one.
    """
    probe_run = ProbeRun()
    try:
        agent = resolve_agent_spec()
    except (WrongPlatformError, LabelError) as error:
        return _create_rejection_report(name, error)
    if mode in TURN_BASED_MODES:
        agent.connection_config.require_turns()
    limits = supervisor_config.session_limits
    reply_timeout_s = min(
        limits.reply_timeout_s,
        REQUIRED_REPLY_TIMEOUT_S if mode in TURN_BASED_MODES else OPTIONAL_REPLY_TIMEOUT_S,
    )
    supervisor_config = replace(
        supervisor_config, session_limits=replace(limits, reply_timeout_s=reply_timeout_s)
    )
    sandbox = agent.create_sandbox(supervisor_config.resources)
    try:
        run_in_real_time(
            run_probe_sessions(probe_run, sandbox, _create_scripts(agent, mode), supervisor_config)
        )
    except InputError as error:
        if agent.identity.kind != "image":
            raise
        return _create_rejection_report(name, error)
    if output_directory:
        _save_recordings(probe_run, output_directory)
    results = [
        startup_checks.check_startup(probe_run, agent, supervisor_config.start_timeout_s),
        *_check_behavior(probe_run, mode),
    ]
    results += startup_checks.check_serving(probe_run)
    if agent.identity.kind == "image":
        results += [
            _check_image(agent, session_count),
            *startup_checks.check_sandbox_restrictions(probe_run, _has_failure(results)),
        ]
    else:
        sandbox_topics = (CheckTopic.IMAGE, *startup_checks.SANDBOX_RESTRICTIONS)
        results += (
            create_skipped_result(topic, "Only an image runs in the sandbox.")
            for topic in sandbox_topics
        )
    if probe_run.has_timed_out:
        return _create_report(
            name, results, "The check timed out.", probe_run.log, is_complete=False
        )
    if not agent.connection_config.supports_turns:
        results.append(
            create_skipped_result(
                CheckTopic.TURNS, f"The {agent.connection_config.protocol} protocol has no turns."
            )
        )
    return _create_report(name, results, "This was not checked.", probe_run.log)


def _create_scripts(
    agent: AgentSpec, mode: Modes | None
) -> dict[ProbeStep, DuplexScript | TurnScript]:
    if mode == "turns":
        return {
            ProbeStep.OPENING: TurnScript([]),
            ProbeStep.DIALOGUE: probe_scripts.create_dialogue_script(),
        }
    scripts: dict[ProbeStep, DuplexScript | TurnScript] = {
        ProbeStep.OPENING: probe_scripts.create_silence_script(),
        ProbeStep.CONVERSATION: probe_scripts.create_interruption_script(),
    }
    if mode != "duplex" and agent.connection_config.supports_turns:
        scripts[ProbeStep.DIALOGUE] = probe_scripts.create_dialogue_script()
    return scripts


def _check_behavior(probe_run: ProbeRun, mode: Modes | None) -> Iterator[AgentCheckResult]:
    fault_free_sessions = {
        step: session
        for step, session in probe_run.sessions.items()
        if not session.recording.log.fault
    }
    greeting_result = None
    if opening := fault_free_sessions.get(ProbeStep.OPENING):
        yield create_ok_result(
            CheckTopic.HANDSHAKE,
            "The agent completed the handshake and closed the session cleanly.",
        )
        if mode != "turns":
            yield (greeting_result := behavior_checks.check_silent_session(opening.recording))
    if conversation := fault_free_sessions.get(ProbeStep.CONVERSATION):
        yield from behavior_checks.check_conversation(
            conversation, bool(greeting_result and greeting_result.cause)
        )
    if dialogue := probe_run.sessions.get(ProbeStep.DIALOGUE):
        yield from behavior_checks.check_dialogue(
            dialogue.recording, is_required=mode in TURN_BASED_MODES
        )


def _check_image(agent: AgentSpec, session_count: int) -> AgentCheckResult:
    """Check the image's architecture and labels against what a round requires.

    The image's architecture equals this machine's, because an image for any other architecture is
    rejected before the agent starts.
    """
    connection_config, architecture = agent.connection_config, platform.machine()
    if architecture != ROUND_ARCHITECTURE:
        cause = "wrong_platform"
        detail = f"The image is built for {architecture}, not {ROUND_ARCHITECTURE}."
    elif connection_config != ConnectionConfig.from_labels(get_image_labels(agent.identity.digest)):
        label_line = (
            f"LABEL {LABEL_PREFIX}protocol={connection_config.protocol} "
            f"{LABEL_PREFIX}port={connection_config.port}"
        )
        cause = "unlabelled"
        detail = (
            f"The agent was reached with --protocol or --port, and its image lacks `{label_line}`."
        )
    elif connection_config.limit_concurrency(session_count) < session_count:
        cause = "too_few_sessions"
        detail = (
            f"The round runs {session_count} concurrent sessions, and the agent accepts only "
            f"{connection_config.sessions}."
        )
    else:
        return create_ok_result(
            CheckTopic.IMAGE,
            f"The image is built for {architecture}, and uses the {connection_config.protocol} "
            f"protocol on port {connection_config.port}.",
        )
    return create_problem_result(CheckTopic.IMAGE, cause, detail, fatal=True)


def _create_rejection_report(name: str, error: InputError) -> AgentCheckReport:
    cause = "wrong_platform" if isinstance(error, WrongPlatformError) else "bad_image"
    if cause == "wrong_platform" and (architecture := platform.machine()) != ROUND_ARCHITECTURE:
        raise PlatformError(
            f"This machine is {architecture}, and cannot run {name}. Check the image on an "
            f"{ROUND_ARCHITECTURE} machine, or check its program here with --command."
        )
    return _create_report(
        name,
        [create_problem_result(CheckTopic.IMAGE, cause, str(error), fatal=True)],
        "This was not checked.",
        "",
    )


def _has_failure(results: Iterable[AgentCheckResult]) -> bool:
    return any(result.outcome is CheckOutcome.FAILED for result in results)


def _create_report(
    name: str,
    results: list[AgentCheckResult],
    skipped_detail: str,
    log: str,
    is_complete: bool = True,
) -> AgentCheckReport:
    """Return the report. If two results have the same topic, the later one is used.

    A topic without a result is reported as skipped, with `skipped_detail` as the reason. The report
    passes only if `is_complete` is set and no result is a failure.
    """
    results_by_topic = {result.check: result for result in results}
    return AgentCheckReport(
        agent=name,
        passed=is_complete and not _has_failure(results_by_topic.values()),
        findings=[
            results_by_topic.get(topic) or create_skipped_result(topic, skipped_detail)
            for topic in CheckTopic
        ],
        log_tail=[line[:MAX_LOG_LINE_LENGTH] for line in log.splitlines()[-MAX_LOG_LINES_SHOWN:]],
    )


def _save_recordings(probe_run: ProbeRun, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "check.log").write_text(probe_run.log, "utf-8")
    for step, session in probe_run.sessions.items():
        StoredRecording(output_directory / f"check-{step.name.lower()}").save(session.recording)
