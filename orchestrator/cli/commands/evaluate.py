"""The commands that run sessions with an agent: `demo` and `evaluate`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from duplex_sim.errors import InputError
from orchestrator.cli import options
from scoring.common.enums import Timing

_PLAYBACK_PANEL, _SANDBOX_PANEL = "Playback", "Sandbox"

DEMO_PORT = 8080
URL_START_TIMEOUT_S = 10.0
"""The startup timeout for `--url`. It is short because that agent should already be running."""


def run_demo_command(
    out: Annotated[Path, Option(metavar="DIR", help="The directory for the runs.")] = Path(
        "arena-demo"
    ),
    serve: Annotated[
        bool, Option("--serve", help="Afterwards, serve an example challenge with these results.")
    ] = False,
    port: Annotated[
        int | None,
        Option(min=0, max=65535, metavar="N", help="The port for --serve. The default is 8080."),
    ] = None,
    suite: Annotated[
        str | None,
        Option(metavar="NAME", help="Run this suite's example with one reference agent instead."),
    ] = None,
    judge_url: options.JudgeUrl = None,
    judge_model: options.JudgeModel = None,
) -> None:
    """Rank three reference agents on a small synthetic dataset. No setup is required."""
    if serve if suite else judge_url or judge_model:
        raise InputError(
            "--judge-url and --judge-model require --suite, and --serve cannot be combined with "
            "--suite."
        )
    if port is not None and not serve:
        raise InputError("--port applies only with --serve.")
    if suite:
        agent = shlex.join([sys.executable, "-m", "duplex_sim.agents", "polite"])
        flags = options.ScoringFlags(judge_url=judge_url, judge_model=judge_model)
        evaluate_agent(f"example:{suite}", out / suite, command=agent, flags=flags)
        return

    from orchestrator.cli.output import terminal
    from orchestrator.demo import DEMO_CAVEAT, run_demo

    with terminal.show_progress() as progress:
        ranked = run_demo(out, progress)
    terminal.show_ranking(ranked, "Agent")
    terminal.print_message(f"{DEMO_CAVEAT}\nReport: {out / 'report.html'}")
    if serve:
        from orchestrator.cli.commands.demo_server import serve_example

        serve_example(out, [row["team"] for row in ranked], DEMO_PORT if port is None else port)


def evaluate_agent(
    dataset: options.DatasetPath,
    out: options.OutputDirectory,
    *,
    url: options.AgentUrl = None,
    image: options.AgentImage = None,
    command: options.AgentCommand = None,
    protocol: options.AgentProtocol = None,
    port: options.AgentPort = None,
    suite: options.SuiteName = None,
    timing: Annotated[
        Timing | None,
        Option(
            help="The timing of events. The default under the arena rules is anchored.",
            rich_help_panel=_PLAYBACK_PANEL,
        ),
    ] = None,
    end_early: Annotated[
        bool | None,
        Option(
            help="End each session when its verdict is known. This is the default with anchored "
            "timing.",
            rich_help_panel=_PLAYBACK_PANEL,
        ),
    ] = None,
    clean_files: Annotated[
        bool,
        Option(
            "--clean-files",
            help="Play the clean files even if the rules do not require them.",
            rich_help_panel=_PLAYBACK_PANEL,
        ),
    ] = False,
    concurrency: Annotated[
        int,
        Option(
            min=1,
            max=1000,
            metavar="N",
            help="The number of concurrent sessions.",
            rich_help_panel=_PLAYBACK_PANEL,
        ),
    ] = 1,
    seed: Annotated[
        int,
        Option(
            metavar="N",
            help="The seed for the session order and the event offsets.",
            rich_help_panel=_PLAYBACK_PANEL,
        ),
    ] = 0,
    stress: Annotated[
        list[str] | None,
        Option(
            metavar="KIND=LEVELS",
            help="Degrade the user's audio: white, babble or a noise file (SNR in dB), reverb "
            "(ms), distance (m), packet-loss (%), distortion (fraction) or low-pass (Hz). "
            "Several levels, as in white=20,10,0, give a sweep.",
            rich_help_panel=_PLAYBACK_PANEL,
        ),
    ] = None,
    gpus: options.Gpus = 0,
    cpus: options.Cpus = 8,
    memory_gb: options.MemoryGb = 32,
    time_limit: Annotated[
        float | None,
        Option(
            min=1,
            metavar="SECONDS",
            help="The time limit for the whole run. Samples that remain after it fail.",
            rich_help_panel=_SANDBOX_PANEL,
        ),
    ] = None,
    start_timeout: options.StartTimeout = None,
    restarts: Annotated[
        int,
        Option(
            min=0,
            metavar="N",
            help="The maximum number of agent restarts after crashes.",
            rich_help_panel=_SANDBOX_PANEL,
        ),
    ] = 3,
    flags: options.ScoringFlags,
    as_json: options.AsJson = False,
) -> None:
    """Play a dataset to an agent, and score it."""
    options.check_agent_options(url, image, command, gpus)
    if url is not None and time_limit:
        raise InputError(
            "--time-limit applies only to --image and --command, whose agents can be stopped."
        )

    from orchestrator.cli import settings
    from orchestrator.cli.output import terminal
    from orchestrator.runs import agent_factory, evaluation
    from orchestrator.runs.run_directory import check_destination
    from orchestrator.runs.stress import check_sweep_destination, run_sweep
    from orchestrator.runs.supervisor import SupervisorConfig
    from orchestrator.sandboxes.interface import GIB, Resources
    from scoring.dataset import Dataset
    from scoring.duplex.playback import resolve_playback_settings
    from scoring.stress.parsing import parse_stress_conditions
    from scoring.suites import choose_suite, resolve_dataset_path

    path = resolve_dataset_path(dataset)
    conditions = parse_stress_conditions(stress or ())
    is_sweep = len(conditions) > 1
    if is_sweep:
        check_sweep_destination(out, conditions, path)
    else:
        check_destination(out, path)
    dataset_files = Dataset(path)
    selected_suite = choose_suite(dataset_files, suite)
    scoring = settings.build_scoring_settings(selected_suite, flags)
    playback = resolve_playback_settings(
        scoring, timing, end_early, clean_files, seed, *conditions[:1]
    )
    supervisor_config = SupervisorConfig(
        Resources(
            gpus=gpus, cpus=cpus, memory_bytes=round(memory_gb * GIB), time_limit_s=time_limit
        ),
        start_timeout or (URL_START_TIMEOUT_S if url else SupervisorConfig.start_timeout_s),
        restarts,
    )
    with terminal.show_progress() as progress:
        checked_dataset = evaluation.validate_dataset_files(
            dataset_files, selected_suite, playback.clean_files, progress, scoring.options
        )
        terminal.show_dataset_notes(checked_dataset.notes)
        report_image_loaded = progress("Loading the image", 1) if image else lambda: None
        agent = agent_factory.resolve_agent(url, image, command, out, protocol, port)
        report_image_loaded()
        plan = evaluation.Evaluation(
            checked_dataset, agent, out, playback, scoring, supervisor_config, concurrency
        )
        if is_sweep:
            sweep_result = run_sweep(plan, conditions, progress)
        else:
            [result] = evaluation.run_evaluations([plan], progress)
    if not is_sweep:
        terminal.show_result(result, out, as_json)
    elif as_json:
        print(sweep_result.model_dump_json(indent=2))
    else:
        table = sweep_result.to_table()
        terminal.print_table(table.columns, ([str(cell) for cell in row] for row in table.rows))
        terminal.print_message(f"Report: {out / 'report.html'}")
