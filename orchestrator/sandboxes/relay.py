"""Relay from a unix socket to a loopback TCP port: `python relay.py SOCKET PORT`.

The relay runs next to the agent, in an image that contains only the modules that it imports, so it
uses only the standard library. It never parses the forwarded bytes, so an agent has no parser to
attack.
"""

import os
import select
import socket
import sys
from collections.abc import Callable
from typing import Any

READ_BUFFER_BYTES = 32 * 1024
"""The buffer size of one direction. Nothing more is read until the buffer has been forwarded."""
SOCKET_BUFFER_BYTES = 64 * 1024
"""The fixed socket buffer size.

Auto-tuned buffers grow to megabytes, which would delay the detection of an agent that stops
reading.
"""
LISTEN_BACKLOG = 4096
"""The maximum number of connections that wait to be accepted.

A run opens all its sessions at once, and a unix socket refuses connections beyond its backlog.
"""


class RelayEndpoint:
    """One of the two sockets of a forwarded connection."""

    def __init__(self, sock: socket.socket, is_simulator: bool = False) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SOCKET_BUFFER_BYTES)
        self.socket = sock
        self.is_simulator = is_simulator
        self.peer: RelayEndpoint | None = None
        self.pending_data = b""
        """The bytes that were received from `peer` and are not yet sent on `socket`."""
        self.event_mask = 0
        """The epoll events for which `socket` is registered, or 0 if it is not registered."""


class Relay:
    """Forwards connections from the bound socket `listener` to `port` on the loopback interface.

    `is_allowed_peer` receives each client's address and returns whether to accept the connection.
    """

    def __init__(
        self,
        listener: socket.socket,
        port: int,
        is_allowed_peer: Callable[[Any], bool] = lambda _: True,
    ) -> None:
        self._port = port
        self._is_allowed_peer = is_allowed_peer
        self._endpoints: dict[int, RelayEndpoint] = {}
        self._epoll = select.epoll()
        self._listener = listener
        self._listener.listen(LISTEN_BACKLOG)
        self._epoll.register(self._listener, select.EPOLLIN)

    def run(self) -> None:
        while True:
            for descriptor, events in self._epoll.poll():
                if descriptor == self._listener.fileno():
                    self._accept_connection()
                elif endpoint := self._endpoints.get(descriptor):
                    self._handle_events(endpoint, events)

    def _accept_connection(self) -> None:
        sock, address = self._listener.accept()
        if self._is_allowed_peer(address):
            self._update_event_mask(RelayEndpoint(sock, is_simulator=True))
        else:
            sock.close()

    def _handle_events(self, endpoint: RelayEndpoint, events: int) -> None:
        if (
            endpoint.is_simulator
            and events & select.EPOLLHUP
            and endpoint.peer
            and endpoint.peer.pending_data
        ):
            # The pair is closed at once, because abandoned sessions of an agent that never reads
            # would otherwise accumulate.
            self._close_pair(endpoint)
            return
        if endpoint.pending_data:
            self._send_pending_data(endpoint)
        if not (endpoint.peer and endpoint.peer.pending_data):
            try:
                self._forward_data(endpoint)
            except BlockingIOError:
                pass
            except OSError:
                self._close_pair(endpoint)
                return
        self._update_event_mask(endpoint)
        if endpoint.peer:
            self._update_event_mask(endpoint.peer)

    def _forward_data(self, endpoint: RelayEndpoint) -> None:
        data = endpoint.socket.recv(READ_BUFFER_BYTES)
        if not data:
            raise ConnectionResetError
        # The relay connects to the agent only when data arrives, so that the sandbox's health
        # checks of the relay are invisible to the agent.
        peer = endpoint.peer or self._connect_to_agent(endpoint)
        peer.pending_data = data
        self._send_pending_data(peer)

    def _connect_to_agent(self, client: RelayEndpoint) -> RelayEndpoint:
        agent = RelayEndpoint(socket.socket(socket.AF_INET))
        agent.peer, client.peer = client, agent
        agent.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A refused connection raises an error at the next read of the socket.
        agent.socket.connect_ex(("127.0.0.1", self._port))
        return agent

    def _send_pending_data(self, endpoint: RelayEndpoint) -> None:
        try:
            endpoint.pending_data = endpoint.pending_data[
                endpoint.socket.send(endpoint.pending_data) :
            ]
        except BlockingIOError:
            pass
        except OSError:
            # Data that this endpoint sent before it disconnected must still be read. The read that
            # reaches the end of that data closes the pair.
            endpoint.pending_data = b""

    def _update_event_mask(self, endpoint: RelayEndpoint) -> None:
        required_mask = select.EPOLLHUP if endpoint.is_simulator else 0
        if endpoint.pending_data:
            required_mask |= select.EPOLLOUT
        if not (endpoint.peer and endpoint.peer.pending_data):
            required_mask |= select.EPOLLIN
        if required_mask == endpoint.event_mask:
            return
        descriptor = endpoint.socket.fileno()
        if not required_mask:
            # With an empty mask, epoll would still report EPOLLHUP on every call.
            self._epoll.unregister(descriptor)
        elif endpoint.event_mask:
            self._epoll.modify(descriptor, required_mask)
        else:
            self._epoll.register(descriptor, required_mask)
            self._endpoints[descriptor] = endpoint
        endpoint.event_mask = required_mask

    def _close_pair(self, endpoint: RelayEndpoint) -> None:
        for side in (endpoint, endpoint.peer):
            if side:
                self._endpoints.pop(side.socket.fileno(), None)
                side.socket.close()
                side.peer = None


if __name__ == "__main__":
    unix_socket = socket.socket(socket.AF_UNIX)
    # The simulator runs as a different user. The permissions of the socket's parent directories
    # exclude all other users.
    os.umask(0)
    unix_socket.bind(sys.argv[1])
    Relay(unix_socket, int(sys.argv[2])).run()
