"""A probe of whether the kubelet limits a pod's processes, which the Kubernetes API does not
expose.

    python -m orchestrator.sandboxes.kubernetes.pid_limit_probe MAX_THREADS

It exits with `PROBE_FAILED_EXIT_CODE` if it can start more than MAX_THREADS threads. It uses
pthreads directly, because they need a fraction of the time and memory of Python threads.
"""

import ctypes
import os
import sys

from orchestrator.sandboxes.kubernetes.labels import PROBE_FAILED_EXIT_CODE

PTHREAD_ATTR_BYTES = 256
"""A buffer size that exceeds the size of `pthread_attr_t` on every platform."""


def can_start_threads(thread_count: int) -> bool:
    """Return whether `thread_count` threads can be started. They sleep until the process exits."""
    libc = ctypes.CDLL(None)
    attributes, thread = ctypes.create_string_buffer(PTHREAD_ATTR_BYTES), ctypes.c_ulong()
    libc.pthread_attr_init(attributes)
    stack_bytes = max(2**16, os.sysconf("SC_THREAD_STACK_MIN"))
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(stack_bytes))
    # With guard pages, the limit on memory mappings could be reached before the PID limit.
    libc.pthread_attr_setguardsize(attributes, ctypes.c_size_t(0))
    return not any(
        libc.pthread_create(ctypes.byref(thread), attributes, libc.pause, None)
        for _ in range(thread_count)
    )


if __name__ == "__main__":
    sys.exit(PROBE_FAILED_EXIT_CODE if can_start_threads(int(sys.argv[1]) + 1) else 0)
