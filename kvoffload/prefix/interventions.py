"""Tells the forward hooks that change what a model computes from those that only look, by watching them run.

A hook on a few tokens leaves alone those that `probe` computes again, so KV is also tied to the hooks that changed
something while it was computed.
"""

import functools
import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from device_maps import compat
from device_maps.resolver import modules_in
from kvoffload.prefix.fingerprint import tensor_digest

UNHOOKED_AT: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
"""How many hooks torch had ever made when each decoder was last seen to have none of the user's."""
_LOCK = threading.Lock()
_MAX_DEPTH = 3
# Their hooks move, shard or record tensors, as a part of how the model is run.
_LIBRARIES = ("accelerate.", "kvoffload.", "torch.", "transformers.")


class _Watched:
    """Takes a hook's place for as long as any thread watches."""

    def __init__(self, hook: Callable[..., Any], place: int) -> None:
        self.hook, self.place = hook, place
        self.watchers: dict[int, set[str] | None] = {}
        """Where each thread collects digests, until it has this one."""

    def __call__(self, module: nn.Module, *values: Any) -> Any:
        if torch.compiler.is_compiling() or (found := self.watchers.get(threading.get_ident())) is None:
            return self.hook(module, *values)
        tensors = [each for each in compat.tree_leaves(values) if isinstance(each, Tensor)]
        writes, copies = _writes(tensors), _copies(tensors)
        result = self.hook(module, *values)
        returned = (each for each in compat.tree_leaves(result) if isinstance(each, Tensor))
        is_written = _writes(tensors) != writes or not all(torch.equal(*pair) for pair in copies)
        if is_written or not set(map(id, returned)) <= set(map(id, tensors)):
            self.watchers[threading.get_ident()] = None
            found.add(hashlib.sha256(repr((self.place, _described(self.hook, _MAX_DEPTH))).encode()).hexdigest()[:16])
        return result


@contextmanager
def watching_hooks(modules: Iterable[nn.Module]) -> Iterator[set[str]]:
    """Collects a digest of each hook of `modules` that changes something in this thread. Any process gets the same."""
    found, thread, entries = set[str](), threading.get_ident(), []
    with _LOCK:
        for place, table, key, hook in _users_hooks(modules):
            table[key] = watched = hook if isinstance(hook, _Watched) else _Watched(hook, place)
            watched.watchers[thread] = found
            entries.append((table, key, watched))
    try:
        yield found
    finally:
        with _LOCK:
            for table, key, watched in entries:
                watched.watchers.pop(thread, None)
                if not watched.watchers and table.get(key) is watched:
                    table[key] = watched.hook


def worth_watching(decoder: nn.Module) -> list[nn.Module]:
    """Its modules, or none if they had no hook of the user's and no hook has been made since."""
    if UNHOOKED_AT.get(decoder) == (count := RemovableHandle.next_id):
        return []
    if any(_users_hooks(modules := modules_in(decoder))):
        return modules
    UNHOOKED_AT[decoder] = count
    return []


def _users_hooks(modules: Iterable[nn.Module]) -> Iterator[tuple[int, dict[int, Any], int, Any]]:
    """Each with its module's place, the table that holds it, and its key there."""
    for place, tables in enumerate(map(compat.forward_hooks, modules)):
        for table in filter(None, tables):
            for key, hook in list(table.items()):
                if isinstance(hook, _Watched) or not str(getattr(hook, "__module__", "")).startswith(_LIBRARIES):
                    yield place, table, key, hook


def _writes(tensors: list[Tensor]) -> list[int]:
    return [compat.times_written(tensor) for tensor in tensors if not tensor.is_inference()]


def _copies(tensors: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each tensor of inference mode, where writes are not counted, with a copy of it as it is now."""
    return [(each, each.clone()) for each in tensors if each.is_inference() and type(each) is Tensor]


def _described(value: object, depth: int) -> object:
    """A hook's code, and the numbers and tensors that it can reach, such as a strength or a span of tokens."""
    if isinstance(value, Tensor):
        return value.is_meta or tensor_digest(value)
    if value is None or isinstance(value, int | float | str | slice | range):
        return value
    parts: Iterable[object] = ()
    if isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
    elif (code := getattr(value, "__code__", None)) is not None:
        function: Any = value
        cells = [cell.cell_contents for cell in function.__closure__ or () if "empty" not in repr(cell)]
        named = [function.__globals__.get(name) for name in code.co_names]
        owner = getattr(value, "__self__", None)
        parts = [code.co_code.hex(), *code.co_consts, *(function.__defaults__ or ()), *cells, *named, owner]
    elif not isinstance(value, type | nn.Module | type(torch)):
        parts = getattr(value, "__dict__", {}).values()
    return [_described(part, depth - 1) for part in parts] if depth else None
