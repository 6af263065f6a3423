"""Starts the example challenge server for `arena demo --serve`."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator.cli import server_main
from orchestrator.cli.demo_data import populate_example_challenge
from orchestrator.cli.output.terminal import print_message
from orchestrator.server.model.settings import ServerSettings, WorkerSettings
from orchestrator.server.store import Store
from orchestrator.server.store.state_change_log import start_server_logging


def serve_example(output_directory: Path, agents: Sequence[str], port: int) -> None:
    """Serve an example challenge with the demo runs of `agents`.

    The worker uses no GPU, and runs real submissions if Docker is available.
    """
    start_server_logging()
    print_message("Creating the example challenge.", stderr=True)
    store = Store(ServerSettings(output_directory / "server"))
    tokens = populate_example_challenge(store, {name: output_directory / name for name in agents})

    def print_login_instructions(address: str, _: str | None) -> None:
        token_lines = "\n".join(f"    {role:<10} {token}" for role, token in tokens.items())
        print_message(
            f"\nDuplex Arena is at {address}\n\n{token_lines}\n\nLog in with a token at "
            f"{address}/login, or with: arena login {address}\nPress Ctrl-C to stop the server."
        )

    server_main.run_server(
        store, "127.0.0.1", port, WorkerSettings("demo"), print_login_instructions
    )
