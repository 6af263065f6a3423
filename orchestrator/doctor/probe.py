"""The isolation probe that `arena doctor` runs in containers.

`probe.py listen PORT` opens a TCP listener. `probe.py connect HOST PORT` prints the sandbox
restrictions that its container violates. The probe runs in the relay's image, so it can import only
the modules that the relay imports.
"""

import os
import select
import socket
import sys

CONNECT_TIMEOUT_S = 3
LIFETIME_S = 120
"""The probe exits after this time, even if `arena doctor` was killed and cannot remove it."""


def detect_sandbox_violations(host: str, port: int) -> dict[str, bool]:
    """Return, for each sandbox restriction, whether this process violates it."""
    with socket.socket() as client:
        client.settimeout(CONNECT_TIMEOUT_S)
        # The host is passed as bytes, because a str needs the idna codec, which the image lacks.
        is_reachable = bool(host) and client.connect_ex((host.encode(), port)) == 0
    with open("/proc/self/status") as file:  # noqa: PTH123
        status = dict(line.split(":", 1) for line in file)
    with open("/proc/net/route") as file:  # noqa: PTH123
        routes = file.readlines()[1:]
    return {
        "listener": is_reachable,
        "routes": bool(routes),
        "root": 0 in (os.getuid(), os.getgid()),
        "capabilities": int(status["CapBnd"], 16) != 0,
        "writable": not os.statvfs("/").f_flag & os.ST_RDONLY,
        "gpu": os.access("/dev/nvidiactl", os.R_OK | os.W_OK),
    }


if __name__ == "__main__":
    if sys.argv[1] == "listen":
        listener = socket.create_server(("", int(sys.argv[2])))
        print("report:", flush=True)
    else:
        violations = detect_sandbox_violations(sys.argv[2], int(sys.argv[3]))
        print("report:", *(name for name in violations if violations[name]), flush=True)
    select.select([], [], [], LIFETIME_S)
