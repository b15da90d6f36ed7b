"""Compiles the kernel's entry points as C functions of a job's address, through Numba's disk cache."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

from numba import cfunc, types
from numba.core.caching import FunctionCache

from kvoffload.host_kernel.codegen import FEATURES, HAS_FAST_BFLOAT16_DOT, OPTIONS
from kvoffload.host_kernel.job import BFLOAT16, FLOAT32, INT8, EntryPoint
from kvoffload.host_kernel.kernel import merge_chunks, run_tasks


def operand_for(element: int, query_element: int) -> int:
    """The type that the products run on: bfloat16 where it is faster, and holds the records and queries exactly."""
    return BFLOAT16 if HAS_FAST_BFLOAT16_DOT and query_element == BFLOAT16 and element in (BFLOAT16, INT8) else FLOAT32


@functools.cache
def task_runner(element: int, operand: int) -> EntryPoint:
    """`run_tasks` for one type of record and of operand."""
    return _compile(lambda job: run_tasks(element, operand, job), f"run_tasks_{element}_{operand}")


@functools.cache
def chunk_merger() -> EntryPoint:
    """`merge_chunks`, which serves every type of record."""
    return _compile(lambda job: merge_chunks(job), "merge_chunks")


def _compile(function: Callable[[int], None], name: str) -> EntryPoint:
    # Numba names cache files after the function and notices edits to this file only. A name for each
    # variant covers the other files, and keeps processes that compile different variants off one index.
    source = _digest(Path(__file__).parent, "*.py", ",".join(FEATURES))
    function.__qualname__ = f"{name}_{source.hex()[:16]}"
    signature = types.void(types.int64)
    try:
        folder = Path(FunctionCache(function).cache_path)
        # Numba trusts its files: a damaged one would fail for ever, or run as machine code.
        checksum, files = folder / f"{function.__qualname__}.sha256", f"*.{function.__qualname__}-*.nb[ci]"
        if not checksum.exists() or checksum.read_bytes() != _digest(folder, files):
            for path in folder.glob(files):
                path.unlink(missing_ok=True)
        compiled = cfunc(signature, cache=True, **OPTIONS)(function)
        if not compiled.cache_hits:
            checksum.write_bytes(_digest(folder, files))
        return compiled
    except (RuntimeError, OSError):  # no folder for the cache can be written
        return cfunc(signature, **OPTIONS)(function)


def _digest(folder: Path, pattern: str, extra: str = "") -> bytes:
    digest = hashlib.sha256(extra.encode())
    for path in sorted(folder.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.digest()
