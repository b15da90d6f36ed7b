"""The GPU tests and benchmarks, sized to this machine, with no downloads and no installation.

Each part has a process of its own, and each result is printed and saved as it comes. So a failure, a hang or a kill
loses nothing that came before it. The last line names the parts that are left, for another run.
"""

import argparse
import faulthandler
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks import gpu, report
from benchmarks.processes import ROOT

_HEADLINE = (
    "gpu_decoding",
    "gpu_drafting",
    "tests",
    "gpu_prefill",
    "gpu_small_upload",
    "gpu_fragmentation",
    "gpu_resident",
)
_SECONDS = 540
_SECONDS_FOR_ALL = 3600
_SECONDS_FOR_A_TEST = 150
_STDERR_CHARACTERS = 4000
_LEAST_SHARE = 0.05  # Of the whole time. With less than this left, no part is started.


class Recorder:
    """A pytest plugin that saves each test's outcome, and prints its failure, at once."""

    def __init__(self, path: Path) -> None:
        self._path, self._result = path, report.load(path)["tests"]
        self._stderr = os.dup(2)  # pytest captures the original.

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        """An earlier process may have died in a test. This one goes on after it."""
        begun = {row["test"] for row in self._result["rows"]}
        items[:] = [item for item in items if item.nodeid not in begun]

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed and all(row["test"] != report.nodeid for row in self._result["rows"]):
            self._result["rows"].append({"test": report.nodeid})
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._result["rows"].append({"test": nodeid, "outcome": report.UNFINISHED})
        self._save()
        faulthandler.dump_traceback_later(_SECONDS_FOR_A_TEST, exit=True, file=self._stderr)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self._result["rows"][-1]["outcome"] = report.outcome
            if report.failed:
                text = f"{report.longreprtext}\n{report.capstderr[-_STDERR_CHARACTERS:]}"
                self._result.setdefault("tracebacks", {})[report.nodeid] = text
                print(f"\n{report.nodeid}\n{text}", flush=True)
            self._save()
        if report.failed and not _cuda_works():
            os._exit(1)  # After an illegal access, every later test in this process would fail too.

    def pytest_runtest_logfinish(self) -> None:
        faulthandler.cancel_dump_traceback_later()

    def finish(self, status: int) -> None:
        outcomes = [row["outcome"] for row in self._result["rows"]]
        bad = sum(outcome not in ("passed", "skipped") for outcome in outcomes)
        self._result["failure"] = f"{bad} test(s) failed" if bad else None
        if not bad and (status or "passed" not in outcomes):
            self._result["failure"] = f"pytest's status was {status}, and {outcomes.count('passed')} test(s) passed"
        self._save()

    def _save(self) -> None:
        report.save(self._path, "tests", self._result)


def _cuda_works() -> bool:
    with suppress(RuntimeError):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return True
    return False


def files_with_gpu_tests() -> list[Path]:
    """Other files may import packages that only development needs."""
    uses_a_gpu = re.compile(rb"def \w+\([^)]*\bgpus\b|mark\.gpu\b")
    return [path for path in sorted(ROOT.glob("tests/test_*.py")) if uses_a_gpu.search(path.read_bytes())]


def _run_tests(path: Path, rehearse: bool, files: list[Path]) -> None:
    """The tests under the `gpu` marker"""
    import pytest

    os.environ |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | ({"KVOFFLOAD_REHEARSAL": "1"} if rehearse else {})
    files = files or files_with_gpu_tests()
    options = ["-v", "-m", "gpu and not weights", "--tb=short", "--continue-on-collection-errors", "--no-summary"]
    recorder = Recorder(path)
    recorder.finish(int(pytest.main([*options, "-p", "no:cacheprovider", *map(str, files)], [recorder])))


@contextmanager
def _scale(rehearse: bool) -> Iterator[gpu.Scale]:
    if not rehearse:
        yield gpu.Scale.of_this_machine()
        return
    from tests.simulator import Machine

    with Machine(num_gpus=1) as machine:
        yield gpu.TOY
        machine.races.clear()  # transformers' offloaded caches have races of their own.


def _run_part(name: str, arguments: argparse.Namespace, seconds: float) -> None:
    faulthandler.enable()
    if name == "tests":
        _run_tests(arguments.json, arguments.rehearse, arguments.tests)
        return
    faulthandler.dump_traceback_later(0.98 * seconds)  # Shows where it was, before it is stopped.
    with _scale(arguments.rehearse) as scale:
        suite = partial(report.find("GPU_SUITES")[name], scale._replace(folder=arguments.json.parent))
        report.run({name: suite}, arguments.json)


def _in_own_process(name: str, arguments: argparse.Namespace, seconds: float) -> str:
    """Says how the process ended."""
    # A fork saves importing torch again, but real CUDA does not survive one.
    forks = arguments.rehearse and sys.platform == "linux"
    process = multiprocessing.get_context("fork" if forks else "spawn").Process(
        target=_run_part, args=(name, arguments, seconds)
    )
    process.start()
    try:
        process.join(seconds)
        return "stopped at its time limit" if process.is_alive() else f"its process ended with {process.exitcode}"
    finally:
        if process.is_alive():
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()
            process.join(10)


def _check(name: str, suite: Any, arguments: argparse.Namespace, seconds: float) -> dict[str, Any]:
    print(f"\n== {name}, for at most {seconds:.0f} s", flush=True)
    start, result = time.monotonic(), report.unfinished(suite)
    report.save(arguments.json, name, result)
    while True:
        num_rows = len(result["rows"])
        ending = _in_own_process(name, arguments, start + seconds - time.monotonic())
        result = report.load(arguments.json)[name]
        is_unfinished = result["failure"] == report.UNFINISHED
        can_go_on = name == "tests" and len(result["rows"]) > num_rows and time.monotonic() < start + seconds
        if not (is_unfinished and can_go_on):
            break
    result |= {"seconds": round(time.monotonic() - start), "simulated": arguments.rehearse}
    if is_unfinished:
        result["failure"] += f": {ending}"
    report.save(arguments.json, name, result)
    return result


def _without_passed_tests(result: dict[str, Any]) -> dict[str, Any]:
    outcomes = [row["outcome"] for row in result["rows"]]
    counts = [{"test": f"{outcomes.count(outcome)} tests", "outcome": outcome} for outcome in ("passed", "skipped")]
    return result | {"rows": counts + [row for row in result["rows"] if row["outcome"] not in ("passed", "skipped")]}


def main() -> None:
    suites = {"tests": _run_tests} | report.find("GPU_SUITES")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(suites)}")
    parser.add_argument("--all", action="store_true", help=f"every part, not only: {', '.join(_HEADLINE)}")
    parser.add_argument("--json", type=Path, default=Path("results/gpu-check.json"), help="other files go beside it")
    parser.add_argument(
        "--seconds", type=float, help=f"for the whole run: {_SECONDS}, or {_SECONDS_FOR_ALL} with --all"
    )
    parser.add_argument("--tests", type=Path, nargs="+", default=[], metavar="FILE", help="only these files of tests")
    parser.add_argument("--rehearse", action="store_true", help="at toy size on the simulator; times mean nothing")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(suites):
        parser.error(f"no such part: {', '.join(unknown)}")
    if not (arguments.rehearse or torch.cuda.device_count()):
        parser.error("there is no GPU; --rehearse runs on the simulator")
    arguments.json = arguments.json.resolve()
    os.environ |= {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"}

    names = list(dict.fromkeys(arguments.parts or [*_HEADLINE, *(suites if arguments.all else ())]))
    limit = arguments.seconds or (_SECONDS_FOR_ALL if arguments.all else _SECONDS)
    deadline, results = time.monotonic() + limit, {}
    for name in names:
        if (left := deadline - time.monotonic()) < _LEAST_SHARE * limit:
            break
        # A part that hangs leaves half of the time to those after it.
        results[name] = _check(name, suites[name], arguments, left if name == names[-1] else left / 2)

    print("\nSIMULATED: no time below was measured on a GPU" if arguments.rehearse else f"\n{report.machine()}")
    print(report.tables({n: _without_passed_tests(r) if n == "tests" else r for n, r in results.items()}))
    if to_do := [name for name in names if name not in results or results[name]["failure"]]:
        print(f"Failed or not run: python -m benchmarks.gpu_check {' '.join(to_do)}")
    sys.exit(bool(to_do))


if __name__ == "__main__":
    main()
