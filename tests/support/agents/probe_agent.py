"""A WebSocket server that echoes binary messages and evaluates text messages as Python.

If an expression is passed as an argument, the script prints its value and exits. A test can then
evaluate the same expression in a container that has no sandbox restrictions.
"""

import asyncio
import contextlib
import errno
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import websockets

MIB = 2**20


def can_connect(host, port):
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError:
        return False
    return True


def try_write_file(path, size=1):
    """Write `size` zero bytes to `path`, and return "written" or the name of the error code."""
    try:
        Path(path).write_bytes(bytes(size))
    except OSError as error:
        return errno.errorcode[error.errno]
    return "written"


def read_process_status(*names):
    lines = Path("/proc/self/status").read_text().splitlines()
    fields = dict(line.split(":", 1) for line in lines)
    return [fields[name].strip() for name in names]


def count_startable_threads(requested_count):
    """Start up to `requested_count` concurrent threads, and return how many started."""
    done = threading.Event()
    try:
        for count in range(requested_count):
            try:
                threading.Thread(target=done.wait).start()
            except RuntimeError:
                return count
        return requested_count
    finally:
        done.set()


def allocate_in_child(size):
    """Run a child process that allocates `size` bytes, and return its exit status."""
    return subprocess.call([sys.executable, "-c", f"b'x' * {size}"])


def evaluate_to_json(expression):
    return json.dumps(eval(expression))


async def serve():
    async def handle_connection(websocket):
        with contextlib.suppress(websockets.ConnectionClosed):
            async for message in websocket:
                await websocket.send(
                    evaluate_to_json(message) if isinstance(message, str) else message
                )

    host, port = os.environ["ARENA_HOST"], int(os.environ["ARENA_PORT"])
    async with websockets.serve(
        handle_connection, host, port, compression=None, backlog=1024
    ) as server:
        await server.serve_forever()


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(evaluate_to_json(sys.argv[1]))
    else:
        asyncio.run(serve())
