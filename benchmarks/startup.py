"""What a new process pays before its first token."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

import torch

import device_maps
from benchmarks.processes import in_fresh_process
from benchmarks.timing import interleave, seconds
from benchmarks.workloads import LLAMA_8B, SMOLLM2, Row, llama, prompt
from kvoffload import ResidentCache

_STOCK_SCRIPT = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained("{SMOLLM2}"), AutoModelForCausalLM.from_pretrained("{SMOLLM2}")
messages = [dict(role="user", content="Count to 50.")]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=32)))
"""
_COMMANDS = {
    "import transformers": ["-c", "from transformers import PreTrainedModel"],
    "import kvoffload": ["-c", "import kvoffload"],
    "a stock script, 32 tokens": ["-c", _STOCK_SCRIPT],
    "kvoffload generate": ["-m", "kvoffload", "generate", SMOLLM2, "--prompt", "Count to 50.", "--max-new-tokens=32"],
}


def fresh_processes() -> Iterator[Row]:
    """Starting up, seconds"""
    run = partial(subprocess.run, check=True, capture_output=True)
    timings = interleave({name: partial(run, [sys.executable, *words]) for name, words in _COMMANDS.items()}, 2)
    with tempfile.TemporaryDirectory() as folder:
        for name in ("first step, compiling the host kernel", "first step, loading it"):
            timings[name] = in_fresh_process(first_step, NUMBA_CACHE_DIR=folder)
    config, memory = llama(device="meta", **LLAMA_8B).config, dict.fromkeys([*range(4), "cpu"], "24GiB")
    plan = partial(device_maps.plan, config, tokens=128_000, max_memory=memory)
    timings |= interleave({"plan, 8B on four GPUs": plan}, 3)
    return ({"what": name, "seconds": timing} for name, timing in timings.items())


def first_step() -> float:
    model = llama(dtype=torch.bfloat16)
    return seconds(partial(model, **prompt(model, 1), cache=ResidentCache(model)))


SUITES = {"startup": fresh_processes}
