"""Tests of the validation of resource limits."""

import pytest

from duplex_sim.errors import InputError
from orchestrator.sandboxes.interface import Resources


@pytest.mark.parametrize(
    ("name", "value"), [("memory_bytes", 0), ("cpus", 0), ("processes", -1), ("gpus", -1)]
)
def test_value_that_docker_treats_as_unlimited_is_rejected(name, value):
    with pytest.raises(InputError, match=name):
        Resources(**{name: value})


@pytest.mark.parametrize("gpu_id", ["all", "0,1", "", "-1"])
def test_gpu_id_must_identify_exactly_one_device(gpu_id):
    Resources(gpu_ids=("0", "1:2", "GPU-8f6c1a2e-77b0", "MIG-8f6c1a2e-77b0"))
    with pytest.raises(InputError, match="gpu_ids"):
        Resources(gpu_ids=(gpu_id,))
