"""The GPU tests and the headline benchmarks, without downloads, in under 8 minutes. It goes on past a failure."""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from benchmarks import gpu, report
from benchmarks.processes import ROOT
from benchmarks.workloads import Row

_TEST_SECONDS = 240
_HEADLINE = ("gpu_decoding", "gpu_prefill")


def gpu_tests(rehearse: bool) -> Iterator[Row]:
    """The tests under the `gpu` marker"""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", "--continue-on-collection-errors"]
    environment = os.environ | ({"KVOFFLOAD_REHEARSAL": "1"} if rehearse else {})
    timeout = None if rehearse else _TEST_SECONDS
    result = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, timeout=timeout)
    print(result.stdout)
    yield {"result": result.stdout.splitlines()[-1]}
    result.check_returncode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("results/gpu-check.json"))
    parser.add_argument("--all", action="store_true", help="add CUDA graphs and 512K tokens, which take longer")
    parser.add_argument("--rehearse", action="store_true", help="at toy size on the simulator; times mean nothing")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        if arguments.rehearse:
            from tests.simulator import Machine

            # transformers' offloaded caches have races of their own.
            stack.callback(stack.enter_context(Machine(num_gpus=1)).races.clear)
        elif not torch.cuda.is_available():
            parser.error("there is no GPU; --rehearse runs on the simulator")
        scale = (
            gpu.TOY if arguments.rehearse else gpu.FULL._replace(trace=arguments.json.with_name("prefetch-trace.json"))
        )
        found = report.find("GPU_SUITES")
        suites = {name: partial(found[name], scale) for name in (found if arguments.all else _HEADLINE)}
        results = report.run({"tests": partial(gpu_tests, arguments.rehearse), **suites}, arguments.json)
        print("SIMULATED: no time below was measured on a GPU" if arguments.rehearse else report.machine())
    print(report.tables(results))
    sys.exit(any(result["failure"] for result in results.values()))


if __name__ == "__main__":
    main()
