import contextlib
import gc
import os
import sys

os.environ.setdefault("USE_HUB_KERNELS", "NO")  # Loading onto "cuda" would ask the Hub for kernels.

import pytest
import torch

from tests.simulator import PROFILES, Machine

# peft imports it on first use. Inside a Machine it would look for CUDA's libraries.
with contextlib.suppress(ImportError), pytest.MonkeyPatch.context() as patch:
    patch.setitem(sys.modules, "kernels", None)  # With that package it would ask the Hub for a kernel.
    import bitsandbytes  # noqa: F401


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def machine():
    """Four simulated GPUs. A race fails the test on the way out."""
    with Machine(num_gpus=4) as machine:
        yield machine


@pytest.fixture(params=PROFILES, ids=lambda profile: profile.name)
def profile(request):
    """Each of the simulated machines that users own, to pass to `Machine`."""
    return request.param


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
