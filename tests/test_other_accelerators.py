"""On Apple's and Intel's GPUs, what cannot work is refused when the cache is made."""

from types import SimpleNamespace

import pytest
import torch

from device_maps.memory import free_bytes
from kvoffload import KVOffloadError, OffloadedCache, ResidentCache
from tests.models import tiny_model


def model_on(device):
    """No such device is at hand, so this is a model whose weights accelerate would bring there."""
    model = tiny_model().to("meta")
    for module in model.modules():
        module._hf_hook = SimpleNamespace(execution_device=device)
    return model


@pytest.mark.parametrize("device", ["mps", "xpu:0"])
def test_a_disk_tier_is_refused_when_the_cache_is_made(device, tmp_path):
    model = model_on(device)
    with pytest.raises(KVOffloadError, match=f"offload_folder.*{device}|{device}.*offload_folder"):
        OffloadedCache(model, offload_folder=tmp_path)
    assert OffloadedCache(model).get_seq_length() == ResidentCache(model).get_seq_length() == 0


def test_an_intel_gpu_has_memory_of_its_own(monkeypatch):
    answers = {"mem_get_info": (600, 1000), "memory_reserved": 300, "memory_allocated": 200}
    for name, answer in (answers | {"get_per_process_memory_fraction": 1.0}).items():
        monkeypatch.setattr(torch.xpu, name, lambda device, answer=answer: answer, raising=False)
    assert free_bytes(torch.device("xpu:0")) == 700
