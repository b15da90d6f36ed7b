"""Lets users edit `layers[i].keys` and `.values` in place, wherever the KV lies and whoever shares it."""

import weakref

from torch import Tensor

from device_maps.compat import times_written


class Loan:
    """A copy of a layer's keys or values in a user's hands. If it is written to, the layer stores it before next use.

    Once the user has dropped it unchanged, it holds no memory.
    """

    def __init__(self, states: Tensor) -> None:
        self.lent = weakref.ref(states)
        # An alias counts the same writes, and outlives a temporary such as `layer.values.zero_()`.
        self._aliases = aliases = [states.detach()]
        self._writes = writes = times_written(states)

        def let_go_if_unchanged() -> None:
            if times_written(aliases[0]) == writes:
                aliases.clear()

        weakref.finalize(states, let_go_if_unchanged)

    def edited(self) -> Tensor | None:
        return next((alias for alias in self._aliases if times_written(alias) != self._writes), None)
