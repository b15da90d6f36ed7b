"""Runs a compiled function on torch's own OpenMP threads.

Those threads spin for a while after each matmul, so a second pool would compete with them for the cores.
Numba's pools are also unsuitable: one sets the process's OpenMP thread count, another is not thread-safe.
"""

import ctypes
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from device_maps.compat import torch_extension_path


class EntryPoint(Protocol):
    """A Numba `cfunc` of one address."""

    address: int
    ctypes: Callable[[int], None]


@functools.cache
def _openmp_parallel() -> Callable[..., None] | None:
    """The call behind `#pragma omp parallel`, which the GNU, LLVM and Intel runtimes all export."""
    try:
        # A lookup through torch's extension searches the libraries that it links to.
        parallel = ctypes.CDLL(torch_extension_path).GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    parallel.restype = None
    return parallel


def run_on_threads(function: EntryPoint, argument: int, num_threads: int) -> None:
    """Call `function` on up to `num_threads` threads, without the GIL, and wait."""
    if num_threads == 1:
        function.ctypes(argument)
    elif parallel := _openmp_parallel():
        parallel(function.address, argument, num_threads, 0)
    else:
        with ThreadPoolExecutor(num_threads) as pool:
            pool.map(function.ctypes, [argument] * num_threads)
