"""The command that checks a machine or a cluster before it runs a challenge."""

import json

import typer

from orchestrator.cli.commands.server import (
    ClusterSettingsOption,
    DatabaseUrlOption,
    DataDirectoryOption,
    ImageRegistryOption,
    MinFreeSpaceOption,
    StorageUrlOption,
)
from orchestrator.cli.options import AsJson, JudgeModel, JudgeUrl
from orchestrator.server.model.settings import GB, ServerSettings


def run_doctor(
    data: DataDirectoryOption = ServerSettings.data_directory,
    database: DatabaseUrlOption = None,
    storage: StorageUrlOption = None,
    registry: ImageRegistryOption = None,
    cluster: ClusterSettingsOption = None,
    min_free_gb: MinFreeSpaceOption = ServerSettings.min_free_bytes / GB,
    judge_url: JudgeUrl = None,
    judge_model: JudgeModel = None,
    as_json: AsJson = False,
) -> None:
    """Check the engine or cluster, GPUs, isolation, storage, database, judge and clock."""
    from orchestrator.cli.output.terminal import print_message
    from orchestrator.cli.settings import build_judge_settings
    from orchestrator.doctor.runner import run_doctor_checks
    from orchestrator.sandboxes.kubernetes.settings import read_cluster_settings

    judge = build_judge_settings(judge_url, judge_model, None)
    cluster_settings = read_cluster_settings(cluster) if cluster else None
    server_settings = ServerSettings(
        data, database, min_free_bytes=round(min_free_gb * GB), storage=storage, registry=registry
    )
    checks = []
    for name, finding in run_doctor_checks(server_settings, cluster_settings, judge):
        checks.append({"check": name} | finding.model_dump())
        if not as_json:
            print_message(f"{finding.status:<8} {name:<10} {finding.found}")
            if finding.fix:
                print_message(f"{'':<8} {'fix':<10} {finding.fix}")
    has_passed = all(check["status"] != "failed" for check in checks)
    if as_json:
        print(json.dumps({"ok": has_passed, "checks": checks}, indent=2))
    raise typer.Exit(0 if has_passed else 1)
