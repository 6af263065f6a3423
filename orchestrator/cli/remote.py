"""Connects a command to the server, and prints the server's response."""

import json
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator.client.connection import ArenaClient


def create_client() -> ArenaClient:
    """Return a client for the current login that prints its notifications to standard error."""
    from orchestrator.cli.output.terminal import sanitize_text
    from orchestrator.client.connection import ArenaClient

    # `print` is used because Rich moves its output above an active progress bar. Rich does not do
    # that for the output of a second `Console`.
    return ArenaClient(notify=lambda message: print(sanitize_text(message), file=sys.stderr))


def print_response[T](response: T, as_json: bool, view: Callable[[T], None] | str) -> None:
    """Print `response` as JSON if `as_json` is true, and otherwise as text.

    `view` is a function that prints the response, or a message to print instead of it.
    """
    from orchestrator.cli.output.terminal import print_message

    if as_json:
        # The JSON is ASCII, so that no control character in a name reaches the terminal.
        print(json.dumps(response, indent=2))
    elif isinstance(view, str):
        print_message(view)
    else:
        view(response)
