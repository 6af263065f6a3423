"""This module runs the server and its worker until the process is interrupted."""

import gc
import logging
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import uvicorn
from sqlalchemy.exc import SQLAlchemyError

from duplex_sim.errors import InputError, PlatformError
from orchestrator.server.api.middleware import HeaderLimitedHttpProtocol
from orchestrator.server.app import create_app
from orchestrator.server.model.settings import WorkerSettings
from orchestrator.server.services import accounts
from orchestrator.server.store import Store
from orchestrator.server.store.database import convert_database_errors
from orchestrator.server.store.pairing import PairingLostError
from orchestrator.worker.loop import Worker

log = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT_S = 5
"""The time that running requests have to finish at shutdown. Uploads can be resumed later."""
KEEP_ALIVE_TIMEOUT_S = 75
"""The time after which the server closes an idle connection.

It exceeds the 5 s of httpx and the 60 s of most proxies, so that no client reuses a connection
while the server closes it.
"""
CHECKPOINT_INTERVAL_S = 5.0
"""The time between calls of `Store.record_checkpoint`.

It also limits how long a process runs after its database or storage is replaced.
"""


def run_server(
    store: Store,
    host: str,
    port: int,
    worker: WorkerSettings | None,
    on_listening: Callable[[str, str | None], None],
    new_organiser: bool | None = None,
) -> None:
    """Serve HTTP on `host` and `port` until interrupted, with a worker if `worker` is set.

    `on_listening` receives the server's URL, and the token of an organiser if one was created.
    `new_organiser` says whether to create one. If it is None, one is created only if none exists.
    """
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Use another --port."
        ) from error
    # Connections inherit TCP_NODELAY, which avoids a 40 ms delay between a response's headers and
    # its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        create_app(store),
        log_config=None,
        access_log=False,
        http=HeaderLimitedHttpProtocol,
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_TIMEOUT_S,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_S,
    )
    server = uvicorn.Server(config)

    def stop_serving() -> None:
        server.should_exit = True

    with (
        listener,
        _monitor_pairing(store, stop_serving),
        _run_worker_thread(store, worker, stop_serving),
        suppress(KeyboardInterrupt),
    ):
        with convert_database_errors(), store.begin_write() as tx:
            needs_organiser = (
                not accounts.has_organiser(tx) if new_organiser is None else new_organiser
            )
            token = accounts.create_organiser(tx) if needs_organiser else None
        url_host = f"[{host}]" if ":" in host else host
        on_listening(f"http://{url_host}:{listener.getsockname()[1]}", token)
        # Without `gc.freeze`, a full garbage collection would scan the objects of all imported
        # modules, and would sometimes delay a request.
        gc.freeze()
        server.run([listener])


def run_worker(store: Store, settings: WorkerSettings) -> None:
    """Run a worker without an HTTP server until it is interrupted or fails."""
    exit_event = threading.Event()
    with (
        _monitor_pairing(store, exit_event.set),
        _run_worker_thread(store, settings, exit_event.set),
        suppress(KeyboardInterrupt),
    ):
        log.info("The worker %s is running.", settings.name)
        exit_event.wait()


@contextmanager
def _monitor_pairing(store: Store, on_loss: Callable[[], None]) -> Iterator[None]:
    """Record storage checkpoints periodically in a thread.

    If the database or the storage is replaced, call `on_loss`, and raise `PairingLostError` when
    the `with` block exits.
    """
    stop_event = threading.Event()
    errors: list[PairingLostError] = []

    def record_checkpoints() -> None:
        while not stop_event.wait(CHECKPOINT_INTERVAL_S):
            try:
                store.record_checkpoint()
            except PairingLostError as error:
                errors.append(error)
                on_loss()
                break
            except (PlatformError, OSError, SQLAlchemyError) as error:
                log.warning("The storage checkpoint will be recorded later: %s", error)

    threading.Thread(target=record_checkpoints, name="checkpoints", daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()
    if errors:
        raise errors[0]


@contextmanager
def _run_worker_thread(
    store: Store, settings: WorkerSettings | None, on_exit: Callable[[], None]
) -> Iterator[None]:
    """Run a worker in a thread, so that Ctrl-C never interrupts its state updates.

    When the worker exits, `on_exit` is called. A failure ends the process, so that an operator can
    detect it and restart the process. If `settings` is None, no worker runs.
    """
    if settings is None:
        yield
        return
    worker, stop_event = Worker(store, settings), threading.Event()
    with ThreadPoolExecutor(1, "worker") as executor:
        future = executor.submit(worker.run, stop_event)
        future.add_done_callback(lambda _: on_exit())
        try:
            yield
        finally:
            stop_event.set()
    if error := future.exception():
        if isinstance(error, PlatformError):
            raise error
        log.error("The worker failed.", exc_info=error)
        raise PlatformError(f"The worker failed ({error}). Its jobs resume at the next start.")
