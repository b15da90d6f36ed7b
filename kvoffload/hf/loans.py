"""Lets users edit `layers[i].keys` and `.values` in place, wherever the KV lies and whoever shares it."""

import weakref

from torch import Tensor

from device_maps.compat import users_of_memory
from kvoffload.prefix.fingerprint import tensor_digest


class Loan:
    """A copy of a layer's keys or values in a user's hands. If it is written to, the layer stores it before next use.

    Once the user has dropped it unchanged, it holds no memory.
    """

    def __init__(self, states: Tensor) -> None:
        self.lent = weakref.ref(states)
        # An alias outlives a temporary such as `layer.values.zero_()`. Writes through `.data` show only in the bytes.
        self._aliases = aliases = [states.detach()]
        self._digest = digest = tensor_digest(states)
        users = users_of_memory(states)

        def let_go_if_unchanged() -> None:
            if users_of_memory(aliases[0]) <= users and tensor_digest(aliases[0]) == digest:
                aliases.clear()

        weakref.finalize(states, let_go_if_unchanged).atexit = False

    def edited(self) -> Tensor | None:
        return next((alias for alias in self._aliases if tensor_digest(alias) != self._digest), None)
