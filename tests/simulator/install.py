"""Every change that a machine makes to the process, each paired with its undoing."""

import ctypes
import os
import sys
import threading
from pathlib import Path
from unittest import mock

import torch
import torch._dynamo  # It builds tables of torch's functions on import, and must see the real ones.
from transformers.utils import import_utils

from . import active
from .cuda_api import replacements
from .dispatch import simulating

# Positions in c10's DeviceType enum.
CUDA, META = 1, 14
# What these modules have cached about one machine is wrong for the next.
REMEMBER_HARDWARE = ("kvoffload.attention.kernels", "kvoffload.transfer.host_memory")


def install(machine, undo):
    """Switch `machine` on, pushing onto the ExitStack `undo` whatever switches it off."""
    # Dynamo cannot trace through the modes, so compiled functions run as written.
    undo.enter_context(torch.compiler.set_stance("force_eager"))
    # Otherwise loading a model onto "cuda" asks the Hub for kernels.
    undo.enter_context(mock.patch.dict(os.environ, USE_HUB_KERNELS="NO"))
    _forget_hardware_probes()
    undo.callback(_forget_hardware_probes)
    _lend_device_guard(undo)
    undo.callback(_require_cuda_init)

    _replace(undo, active, "machine", machine)
    for owner, attributes in replacements(machine).items():
        for name, value in attributes.items():
            _replace(undo, owner, name, value)
    _replace(undo, threading.Thread, "start", _simulating_start(threading.Thread.start))
    undo.enter_context(simulating())


def _replace(undo, owner, name, value):
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def _simulating_start(start):
    """Modes belong to a thread, and transformers loads weights in threads of its own."""

    def simulating_start(thread):
        thread.run = simulating()(thread.run)
        start(thread)

    return simulating_start


def _forget_hardware_probes():
    for name, probe in vars(import_utils).items():
        if hasattr(probe, "cache_clear") and any(word in name for word in ("cuda", "gpu", "bf16", "tf32")):
            probe.cache_clear()
    for module in filter(None, map(sys.modules.get, REMEMBER_HARDWARE)):
        for probe in vars(module).values():
            if hasattr(probe, "cache_clear"):
                probe.cache_clear()


def _torch_library(name):
    return ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob(f"lib{name}.*"))))


def _lend_device_guard(undo):
    """Indexing and `.to` open a C++ device guard. Give CUDA the meta device's, which does nothing."""
    guards = (ctypes.c_void_p * (META + 1)).in_dll(_torch_library("c10"), "_ZN3c104impl26device_guard_impl_registryE")
    undo.callback(guards.__setitem__, CUDA, guards[CUDA])
    guards[CUDA] = guards[META]


def _require_cuda_init():
    """torch's C++ side remembers having called `_lazy_init`, though it called only the stand-in."""
    library = _torch_library("torch_python")
    library._ZN5torch5utils24set_requires_device_initEN3c1010DeviceTypeEb(CUDA, True)
