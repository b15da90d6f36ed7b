"""Compiles the kernel's entry points as C functions of a job's address, through Numba's disk cache."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import cfunc, types

from kvoffload.host_kernel.codegen import FEATURES, OPTIONS
from kvoffload.host_kernel.kernel import merge_chunks, run_tasks


@functools.cache
def task_runner(element: int) -> Any:
    """`run_tasks` for one type of record."""
    return _compile(lambda job: run_tasks(element, job), f"run_tasks_{element}")


@functools.cache
def chunk_merger() -> Any:
    """`merge_chunks`, which serves every type of record."""
    return _compile(lambda job: merge_chunks(job), "merge_chunks")


def _compile(function: Callable[[int], None], name: str) -> Any:
    # Numba names cache files after the function and notices edits to this file only. A name for each
    # variant covers the other files, and keeps processes that compile different variants off one index.
    digest = hashlib.sha256(",".join(FEATURES).encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    function.__qualname__ = f"{name}_{digest.hexdigest()[:16]}"
    signature = types.void(types.int64)
    try:
        return cfunc(signature, cache=True, **OPTIONS)(function)
    except (RuntimeError, OSError):  # no folder for the cache can be written
        return cfunc(signature, **OPTIONS)(function)
