"""A unix socket proxy for the test Docker engine, which lets a test intercept requests."""

import os
import select
import socket
import socketserver
import tempfile
import threading
from contextlib import contextmanager, suppress


@contextmanager
def serve_docker_proxy(on_request_bytes):
    """Run the proxy and yield its DOCKER_HOST value.

    `on_request_bytes` receives each chunk that a client sends, before the engine receives it.
    """
    engine_socket_path = os.environ["ARENA_TEST_DOCKER_HOST"].removeprefix("unix://")

    class ProxyHandler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.socket(socket.AF_UNIX) as upstream, suppress(ConnectionError):
                upstream.connect(engine_socket_path)
                peers = {self.request: upstream, upstream: self.request}
                while True:
                    source = select.select(list(peers), [], [])[0][0]
                    if not (received := source.recv(2**20)):
                        return
                    if source is self.request:
                        on_request_bytes(received)
                    peers[source].sendall(received)

    with (
        tempfile.TemporaryDirectory() as directory,
        socketserver.ThreadingUnixStreamServer(f"{directory}/proxy", ProxyHandler) as server,
    ):
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"unix://{directory}/proxy"
        finally:
            server.shutdown()
