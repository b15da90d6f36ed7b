"""Wrappers that a model's methods carry while one of our caches for it exists."""

import functools
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

_LOCK = threading.RLock()  # Re-entrant: a cache can be collected while another is being attached.
_COPIED = ("__module__", "__name__", "__qualname__", "__doc__")  # Annotations could not be pickled with the model.
_ATTACHED: "weakref.WeakKeyDictionary[nn.Module, Wrappers]" = weakref.WeakKeyDictionary()


class Wrappers(ExitStack):
    """Those of one model. A wrapper acts only on calls with one of our caches, and passes all others on."""

    def __init__(self) -> None:
        super().__init__()
        self.num_owners = 0

    def wrap(self, module: nn.Module, name: str, function: Callable[..., Any]) -> None:
        """Makes the method, if there is one, call `function(module, method, ...)`."""
        with _LOCK:
            inner = method = getattr(module, name, None)
            while inner is not None and getattr(inner, "func", None) is not function:
                inner = getattr(inner, "__wrapped__", None)
            if method is None or inner is not None:  # A copy of a wrapped model is wrapped already.
                return
            was_own = name in vars(module)
            wrapper = functools.update_wrapper(functools.partial(function, module, method), method, _COPIED)
            setattr(module, name, wrapper)

        @self.callback
        def unwrap() -> None:
            if vars(module).get(name) is wrapper:
                setattr(module, name, method) if was_own else delattr(module, name)


def attach(model: nn.Module, owner: object, install: Callable[[Wrappers], None]) -> Callable[[], object]:
    """Keeps what `install` wraps until `owner` is dropped or the returned function is called."""
    with _LOCK:
        wrappers = _ATTACHED.setdefault(model, Wrappers())
        wrappers.num_owners += 1
        install(wrappers)
    return weakref.finalize(owner, _detach, model)


def wrappers_of(model: nn.Module) -> Wrappers:
    return _ATTACHED[model]


def _detach(model: nn.Module) -> None:
    with _LOCK:
        _ATTACHED[model].num_owners -= 1
        if not _ATTACHED[model].num_owners:
            _ATTACHED.pop(model).close()
