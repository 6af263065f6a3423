"""Fakes of NVIDIA's NVML library and DCGM exporter, for machines without a GPU."""

import subprocess
import threading
from contextlib import contextmanager
from ctypes import CDLL
from pathlib import Path
from wsgiref.simple_server import WSGIRequestHandler, make_server

import pynvml

DCGM_METRICS = """\
DCGM_FI_DEV_GPU_UTIL{gpu="0",UUID="GPU-a",modelName="A6000",Hostname="n1",pod="agent-7-x"} 87
DCGM_FI_DEV_FB_USED{gpu="0",UUID="GPU-a",modelName="A6000",Hostname="n1",pod="agent-7-x"} 12288
DCGM_FI_DEV_FB_FREE{gpu="0",UUID="GPU-a",modelName="A6000",Hostname="n1",pod="agent-7-x"} 36864
DCGM_FI_DEV_GPU_TEMP{gpu="0",UUID="GPU-a",modelName="A6000",Hostname="n1",pod="agent-7-x"} 71
DCGM_FI_DEV_GPU_UTIL{gpu="0",UUID="GPU-b",hostname="n2"} NaN
DCGM_FI_DEV_FB_USED{gpu="0",UUID="GPU-b",hostname="n2"} 0
"""


def build_nvml(directory):
    """Compile the fake NVML library into `directory`, and return `directory`."""
    source = Path(__file__).with_name("nvml.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", directory / "libnvidia-ml.so.1", source], check=True
    )
    return directory


def load_nvml(directory, monkeypatch):
    """Load the fake library from `directory` into this process.

    Setting LD_LIBRARY_PATH would have no effect, because the process has already started.
    """
    monkeypatch.setattr(pynvml, "nvmlLib", CDLL(str(directory / "libnvidia-ml.so.1")))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})


class _SilentRequestHandler(WSGIRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def serve_fake_dcgm_exporter():
    """Run a server that returns `DCGM_METRICS` for every path, and yield its host and port."""

    def serve_metrics(_, start_response):
        start_response("200 OK", [("Content-Type", "text/plain; version=0.0.4")])
        return [DCGM_METRICS.encode()]

    with make_server("127.0.0.1", 0, serve_metrics, handler_class=_SilentRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
