"""Prints how much a process grows while it generates with most of its KV on disk. Linux only."""

import json
import re
import sys
from pathlib import Path

from kvoffload import OffloadedCache
from tests.models import assert_same, offloading, prompt, run, tiny_model

BUDGET = 64 << 20


def status(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


shape = {"num_hidden_layers": 32, "num_key_value_heads": 4, "head_dim": 128, "initializer_range": 0.05}
model, inputs = tiny_model(**shape), prompt(2100)
run(offloading(model), prompt(40))  # Loads the kernels.
Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
before = status("VmRSS")
cache = OffloadedCache(model, budget=BUDGET, offload_folder=sys.argv[1])
actual = run(offloading(model), inputs, cache=cache)
growth, stats = status("VmHWM") - before, cache.stats()
assert_same(actual, run(model.generate, inputs))
print(json.dumps({"budget": BUDGET, "kv": stats.tokens * 32 * 4 * 256 * 4, "disk": stats.disk_bytes, "growth": growth}))
