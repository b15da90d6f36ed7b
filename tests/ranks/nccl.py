"""One of two ranks under NCCL: `python -m tests.ranks.nccl FOLDER`. Without a GPU it rehearses on gloo."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from kvoffload import KVOffloadError, OffloadedCache
from tests.models import assert_same, offloading, prompt, run
from tests.ranks.scenarios import BATCH, models

folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
backend = "nccl" if torch.cuda.is_available() else "gloo"
dist.init_process_group(backend, (folder / "store").as_uri(), rank=rank, world_size=2)
torch.set_grad_enabled(False)
whole, model = models(folder)
assert model.device.type == ("cuda" if backend == "nccl" else "cpu")
inputs = prompt(60, BATCH)
placed = {name: tensor.to(model.device) for name, tensor in inputs.items()}
for num_beams, budget in [(1, "auto"), (2, "auto"), (1, 60_000)]:
    cache = OffloadedCache(model, budget=budget, offload_folder=folder)
    actual = run(offloading(model), placed, cache=cache, prefill_chunk_size=12, num_beams=num_beams)
    assert_same(actual, run(whole.generate, inputs, num_beams=num_beams))

if rank == 1:
    model.model.layers[-1].register_forward_hook(lambda *args: 1 / 0)
with pytest.raises(ZeroDivisionError if rank == 1 else KVOffloadError):
    run(offloading(model), placed, prefill_chunk_size=12)
if backend == "nccl":
    torch.cuda.synchronize()  # No message is left spinning on the GPU.
