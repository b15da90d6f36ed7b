"""Plans the default config of every causal model type: `python -m tests.plan_scan [TYPE ...]`.

Each must give a plan or one of our own refusals, within the limits below. It takes a few minutes.
"""

import re
import sys
import time
from pathlib import Path

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import device_maps
from device_maps.errors import KVOffloadError

MEMORY = {0: "24GiB", 1: "24GiB", "cpu": "64GiB"}
MOST_SECONDS, MOST_BYTES = 5, 1e9


def outcome(config, tokens=512):
    try:
        device_maps.plan(config, tokens=tokens, max_memory=MEMORY)
    except KVOffloadError as error:
        return f"{type(error).__name__}: {error}"
    return "plan"


def peak_bytes():
    """`getrusage` would count the peak of the process that started this one."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def main(types):
    failures = 0
    for name in types:
        try:
            config = AutoConfig.for_model(name)
        except Exception as error:
            print(f"{name}: has no default config ({type(error).__name__})")
            continue
        start = time.process_time()
        try:
            result, is_clear = outcome(config), True
        except Exception as error:
            result, is_clear = repr(error), False
        seconds, peak = time.process_time() - start, peak_bytes()
        passed = is_clear and seconds < MOST_SECONDS and peak < MOST_BYTES
        failures += not passed
        print(f"{'' if passed else 'FAILED '}{name}: {seconds:.2f} s, {peak / 1e9:.2f} GB, {result}", flush=True)
    print(f"{failures} of {len(types)} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)))
