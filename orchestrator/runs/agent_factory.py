"""Creation of an agent specification from a URL, a command or a container image."""

import hashlib
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from duplex_sim.adapters.connection_config import (
    DEFAULT_CONNECTION_CONFIG,
    ConnectionConfig,
    WireProtocol,
)
from duplex_sim.errors import InputError
from orchestrator.runs.run_directory import AgentIdentity
from orchestrator.sandboxes.interface import Resources, Sandbox
from orchestrator.sandboxes.process import ProcessSandbox
from orchestrator.sandboxes.remote import RemoteAgent, redact_url


@dataclass(frozen=True)
class AgentSpec:
    """Everything that a supervisor needs to start an agent and connect to it."""

    identity: AgentIdentity
    create_sandbox: Callable[[Resources], Sandbox]
    remove_orphaned_resources: Callable[[], None] = lambda: None
    """Removes the containers and volumes that a killed run in the same directory left behind."""
    connection_config: ConnectionConfig = DEFAULT_CONNECTION_CONFIG
    on_restart_refunded: Callable[[], None] = lambda: None
    """Called when the agent died in a session in which the simulator ran late.

    The next start then does not count against the restart limit.
    """


def resolve_agent(
    url: str | None,
    image: str | None,
    command: str | None,
    run_directory: Path,
    protocol: WireProtocol | None = None,
    port: int | None = None,
) -> AgentSpec:
    """Return the agent for whichever of `url`, `image` and `command` is set.

    For `image`, the call blocks until the image has been loaded or pulled.
    """
    if image is not None:
        return create_image_agent(image, run_directory, protocol, port)
    connection_config = ConnectionConfig.from_protocol(protocol, port)
    if url is None:
        uses_assigned_port = port is None and connection_config == DEFAULT_CONNECTION_CONFIG
        return create_command_agent(
            command or "", None if uses_assigned_port else connection_config
        )
    if port is not None:
        raise InputError("--port is for --image and --command. Put the port in the URL.")
    return create_url_agent(url, connection_config)


def create_url_agent(
    url: str, connection_config: ConnectionConfig = DEFAULT_CONNECTION_CONFIG
) -> AgentSpec:
    """Return an agent that already runs at `url`. Its name omits any secrets in the URL."""
    identity = AgentIdentity(
        kind="url",
        name=redact_url(url),
        digest=_hash_text(url),
        protocol=connection_config.protocol,
    )
    return AgentSpec(
        identity, lambda _: RemoteAgent(url, connection_config), connection_config=connection_config
    )


def create_command_agent(
    command: str, connection_config: ConnectionConfig | None = None
) -> AgentSpec:
    """Return an agent that is started by `command`, which is split as a shell would split it."""
    try:
        return create_process_agent(shlex.split(command), command, connection_config)
    except ValueError as error:
        raise InputError(f"--command cannot be split into words: {error}.") from error


def create_process_agent(
    arguments: Sequence[str], name: str, connection_config: ConnectionConfig | None = None
) -> AgentSpec:
    """Return an agent that runs as a local process.

    Without `connection_config`, the process is assigned a free port in `ARENA_PORT`.
    """
    create_sandbox = partial(ProcessSandbox, arguments, connection_config=connection_config)
    connection_config = connection_config or DEFAULT_CONNECTION_CONFIG
    identity = AgentIdentity(
        kind="command", name=name, digest=_hash_text(name), protocol=connection_config.protocol
    )
    return AgentSpec(identity, create_sandbox, connection_config=connection_config)


def create_image_agent(
    reference_or_archive: str,
    run_directory: Path,
    protocol: WireProtocol | None = None,
    port: int | None = None,
) -> AgentSpec:
    """Load or pull an image, and return an agent whose containers belong to `run_directory`."""
    # The Docker SDK is slow to import, and only images need it.
    from orchestrator.images.docker_store import resolve_image

    image_id = resolve_image(reference_or_archive)
    return create_docker_agent(
        image_id, reference_or_archive, str(run_directory.resolve()), protocol, port
    )


def create_docker_agent(
    image_id: str,
    name: str,
    owner: str,
    protocol: WireProtocol | None = None,
    port: int | None = None,
) -> AgentSpec:
    """Return an agent that runs the loaded image `image_id` in containers labelled with `owner`.

    The image's labels configure the connection, unless `protocol` or `port` overrides them.
    """
    from orchestrator.images.docker_store import get_image_labels
    from orchestrator.sandboxes.docker.sandbox import DockerSandbox, remove_orphaned_resources

    connection_config = ConnectionConfig.from_labels(get_image_labels(image_id), protocol, port)
    return AgentSpec(
        AgentIdentity(
            kind="image", name=name, digest=image_id, protocol=connection_config.protocol
        ),
        lambda resources: DockerSandbox(image_id, resources, owner, connection_config),
        partial(remove_orphaned_resources, owner),
        connection_config,
    )


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
