"""A description of the host's hardware, for the provenance of a run."""

import os
import platform
import re
from pathlib import Path

from pydantic import JsonValue


def describe_hardware() -> dict[str, JsonValue]:
    """Return the operating system, CPU, memory and GPUs of this host."""
    processors = _read_proc_values("cpuinfo", "model name")
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": processors[0] if processors else None,
        "cores": os.cpu_count(),
        "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "gpus": _read_proc_values("driver/nvidia/gpus/*/information", "Model"),
    }


def _read_proc_values(pattern: str, key: str) -> list[JsonValue]:
    """Return the value of each `key: value` line in the `/proc` files that match `pattern`."""
    text = "".join(path.read_text() for path in sorted(Path("/proc").glob(pattern)))
    return re.findall(rf"^{key}\s*:\s*(.+)$", text, re.MULTILINE)
