import contextlib
import gc
import os

os.environ.setdefault("USE_HUB_KERNELS", "NO")  # Loading onto "cuda" would ask the Hub for kernels.

import pytest
import torch

from tests.simulator import Machine


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def machine():
    """Four simulated GPUs. A race fails the test on the way out."""
    with Machine(num_gpus=4) as machine:
        yield machine


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpus(request):
    """Runs a test on the simulator, and again on real GPUs. Call it with the number that the test needs."""
    is_simulated = request.param == "simulated" or os.environ.get("KVOFFLOAD_REHEARSAL")
    with Machine(num_gpus=4) if is_simulated else contextlib.nullcontext():

        def need(count):
            if torch.cuda.device_count() < count:
                pytest.skip(f"needs {count} GPU(s)")
            return list(range(count))

        need(1)
        gc.collect()
        yield need
