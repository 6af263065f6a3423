"""The smoke test of a submission's agent, which runs in a task process or a simulator pod."""

from pathlib import Path

from duplex_sim.audio import SAMPLE_RATE_HZ, read_audio, to_pcm
from duplex_sim.errors import InputError, PlatformError
from duplex_sim.session.duplex import DuplexScript
from duplex_sim.session.turns import ScriptedTurn, TurnScript
from orchestrator.paths import DEMO_SET
from orchestrator.runs.agent_factory import AgentSpec
from orchestrator.runs.shard import run_in_real_time
from orchestrator.runs.supervisor import AgentUnreachableError, Supervisor, SupervisorConfig
from scoring.common.enums import Modes

SMOKE_CLIP_PATH, SMOKE_CLIP_DURATION_S = DEMO_SET / "follow_up-1.flac", 3
"""The clip is public, so the outcome of a smoke test can be shown to the team in any round."""

SMOKE_SESSION_ALLOWANCE_S = 240
"""The time limit is the start timeout plus this time for a slow handshake, reply and close."""


def run_smoke_test(
    agent: AgentSpec,
    config: SupervisorConfig,
    mode: Modes,
    concurrency: int,
    output_directory: Path,
) -> None:
    """Start the agent, and run one short session in each mode that the round uses.

    Raises `InputError` if the agent fails, and `PlatformError` if the simulator ran late.
    """
    # An agent that served fewer than `concurrency` sessions would have more GPU capacity per
    # session than other agents, and so an unfairly low latency.
    if (session_limit := agent.connection_config.limit_concurrency(concurrency)) < concurrency:
        raise InputError(
            f"This round plays {concurrency} sessions at once, and the image serves "
            f"{session_limit} (the label duplex-arena.sessions). Serve more sessions, and raise "
            "the label."
        )
    pcm = to_pcm(read_audio(SMOKE_CLIP_PATH)[: SMOKE_CLIP_DURATION_S * SAMPLE_RATE_HZ])
    scripts: list[DuplexScript | TurnScript] = [DuplexScript(pcm)] * (mode != "turns")
    if mode != "duplex":
        agent.connection_config.require_turns()
        scripts.append(TurnScript([ScriptedTurn(pcm, wants_audio=True)]))
    time_limit_s = config.start_timeout_s + SMOKE_SESSION_ALLOWANCE_S

    async def run_sessions() -> None:
        supervisor = Supervisor(agent, config, time_limit_s, output_directory / "logs")
        try:
            for script in scripts:
                if (log := (await supervisor.run_session(script)).log).fault:
                    break
        except AgentUnreachableError as error:
            raise InputError(
                f"The smoke test failed ({error.cause.fault}). {error.cause}"
            ) from None
        finally:
            await supervisor.stop()
        if log.fault and log.is_platform_fault:
            raise PlatformError("The machine was too busy for a fair smoke test.")
        if log.fault:
            raise InputError(f"The smoke test failed ({log.fault}). {log.fault_message}")

    run_in_real_time(run_sessions())
