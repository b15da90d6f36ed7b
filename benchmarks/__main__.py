"""`python -m benchmarks [SUITE ...]`. By default every suite that needs no GPU."""

import argparse
import sys
from pathlib import Path

from benchmarks import calls, compiling, decoding, gpu, host_kernel, pipeline, report, reuse, startup, tiers

ON_THE_CPU = {
    "kernel": host_kernel.headline,
    "kernel_shapes": host_kernel.by_shape,
    "kernel_avx2": host_kernel.with_avx2,
    "decoding": decoding.on_smollm2,
    "context": decoding.by_context,
    "shapes": decoding.by_shape,
    "calls": calls.on_smollm2,
    "prefill_shapes": calls.by_shape,
    "capacity": compiling.by_capacity,
    "compiled": compiling.compiled,
    "cold_compile": compiling.cold_start,
    "reuse": reuse.second_question,
    "samples": reuse.eight_samples,
    "disk": tiers.from_disk,
    "int8": tiers.int8_quality,
    "pipeline": pipeline.two_ranks,
    "startup": startup.fresh_processes,
} | report.find("SUITES")
ON_A_GPU = {name: gpu.at_this_machines_scale(suite) for name, suite in report.find("GPU_SUITES").items()}


def main() -> None:
    suites = ON_THE_CPU | ON_A_GPU
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of: {', '.join(suites)}")
    parser.add_argument("--json", type=Path, default=Path("results/benchmarks.json"))
    parser.add_argument("--plot", type=Path, help="where to draw the `memory` and `context` suites")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(suites):
        parser.error(f"no such suite: {', '.join(unknown)}")
    results = report.run({name: suites[name] for name in arguments.suites or ON_THE_CPU}, arguments.json)
    print(report.machine(), report.tables(results), sep="\n\n")
    if arguments.plot:
        from benchmarks.plots import draw

        draw(arguments.json, arguments.plot)
    sys.exit(any(result["failure"] for result in results.values()))


if __name__ == "__main__":
    main()
