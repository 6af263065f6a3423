"""The imports and cached setup that the fork server runs once on behalf of all tasks."""

from contextlib import suppress

from duplex_sim.errors import ArenaError
from orchestrator.sandboxes.docker import relay_image, sandbox  # noqa: F401
from orchestrator.worker import task_process  # noqa: F401
from scoring.suites import list_suites

# Errors are ignored here, because a job that needs a failed step repeats it and reports the error.
with suppress(ArenaError):
    list_suites()
    relay_image.assemble_relay_image()
