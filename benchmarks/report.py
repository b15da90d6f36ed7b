"""Runs suites, each a function that yields rows and whose docstring is its title, and reports them."""

import importlib
import json
import os
import platform
import re
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from llvmlite.binding import get_host_cpu_name

from benchmarks.timing import Timing
from benchmarks.workloads import Row

Suite = Callable[[], Iterator[Row]]
UNFINISHED = "did not finish"


def find(table: str) -> dict[str, Any]:
    """The suites that this package's modules list, by name, in a dictionary called `table`."""
    suites = {}
    for path in sorted(Path(__file__).parent.glob("*.py")):
        # Only modules with such a table are imported, since others may need packages that are optional.
        if re.search(rf"^{table}\b", path.read_text("utf-8"), re.MULTILINE):
            suites |= getattr(importlib.import_module(f"benchmarks.{path.stem}"), table)
    return suites


def machine() -> dict[str, Any]:
    return {
        "cpu": f"{platform.machine()} {get_host_cpu_name()}",
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "RAM GiB": round(psutil.virtual_memory().total / 2**30),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }


def run(suites: dict[str, Suite], path: Path) -> dict[str, Any]:
    """Goes on past a failure. Each row is printed, and saved to the JSON at `path`, as it comes."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results: dict[str, Any] = {}
    for name, suite in suites.items():
        result = results[name] = unfinished(suite) | {"machine": machine()}
        save(path, name, result)
        start = time.perf_counter()
        try:
            with torch.no_grad():
                for row in suite():
                    result["rows"].append(row)
                    save(path, name, result | {"seconds": round(time.perf_counter() - start)})
                    print(f"{name}: " + ", ".join(f"{key} {_cell(value)}" for key, value in row.items()), flush=True)
            result["failure"] = None
        except Exception as error:
            traceback.print_exc()
            result |= {"failure": repr(error)[:200], "traceback": traceback.format_exc()}
        result["seconds"] = round(time.perf_counter() - start)
        save(path, name, result)
    return results


def unfinished(suite: Callable[..., object]) -> dict[str, Any]:
    """What the file says of a suite until it has ended."""
    return {"title": getattr(suite, "func", suite).__doc__, "rows": [], "failure": UNFINISHED, "seconds": 0}


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def save(path: Path, name: str, result: dict[str, Any]) -> None:
    """Other suites' results stay, and the file is whole whenever the process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    draft.write_text(json.dumps(load(path) | {name: result}, indent=1, default=str))
    draft.replace(path)


def tables(results: dict[str, Any]) -> str:
    """As Markdown. A timing is its median, and half its range as a share of that."""
    lines = []
    for name, result in results.items():
        columns = list(dict.fromkeys(column for row in result["rows"] for column in row))
        cells = [columns, ["---"] * len(columns)] + [[_cell(row.get(c)) for c in columns] for row in result["rows"]]
        lines += [f"{name}: {result['title']} ({result['seconds']} s)", ""]
        lines += [f"| {' | '.join(row)} |" for row in cells if row]
        lines += [f"FAILED: {result['failure']}", ""] if result["failure"] else [""]
    return "\n".join(lines)


def _cell(value: Any) -> str:
    if isinstance(value, list) and [type(each) for each in value] == [float] * 3:  # As JSON holds a timing.
        value = Timing(*value)
    if isinstance(value, Timing):
        return f"{_cell(value.median)} ±{(value.high - value.low) / 2 / value.median:.0%}"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{value:,}" if type(value) is int else "" if value is None else str(value)
