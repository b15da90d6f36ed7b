"""The store of a sparse layer's index keys."""

import logging

from torch import Tensor

from device_maps import placement
from device_maps.sizes import format_size
from kvoffload.records import Layout, Piece, Tier
from kvoffload.store.ledger import Ledger
from kvoffload.store.store import Store
from kvoffload.transfer.link import gather_rows

_logger = logging.getLogger("kvoffload")


class IndexStore(Store):
    """Every step reads all index keys and little of the KV, so they have the first claim on their device's budget.

    Its records are keys without values. They leave the device only if the budget cannot hold even them.
    """

    is_index = True
    is_prefetched = False

    def __init__(self, index: int, ledger: Ledger, expected_bytes: int) -> None:
        """`expected_bytes` is what a token of one row is taken to need until the first arrives."""
        self._expected_bytes = expected_bytes
        self._has_warned = False
        super().__init__(index, ledger)

    def row_bytes(self, layout: Layout) -> int:
        # Accounts guess at a layer that has not run from another, which here would be the KV.
        return self._expected_bytes if layout.value_width else super().row_bytes(layout)

    def append(self, keys: Tensor, values: Tensor) -> list[Piece]:
        self._admit(keys, values)
        shares, count, tail = self.ledger.shares, keys.shape[2], self._tail()
        is_offloaded = any(segment.tier is not Tier.DEVICE for segment in self.segments)
        if shares.limits is not None and (is_offloaded or tail is None or tail.spare < count):
            shares.expect_index(self.length + count)
            self.ledger.rebalance()
            needed = placement.window_bytes(self.length + count, self.token_bytes)
            if is_offloaded and shares.room(self).share >= needed:
                self._bring_back()
            elif is_offloaded and not self._has_warned and self is shares.index_stores()[0]:
                self._has_warned = True
                _logger.warning(
                    f"The budget on {self.device} cannot hold sparse attention's index keys, {format_size(needed)} a "
                    "layer, so every step fetches them. Raise the budget to decode several times as fast."
                )
        return super().append(keys, values)

    def _bring_back(self) -> None:
        """For keys that were moved on while the sequence was idle, or had a larger batch."""
        pieces, before = self.pieces(), (self.segments, self.first, self.length)
        self.start_at(0)
        try:
            self._tail_slots(0, before[2])
            for piece in pieces:
                for run in [piece] if piece.tier is Tier.DEVICE else self.on_device([piece], ()):
                    self.extend(Piece(gather_rows(run), run.start))
        except BaseException:
            self.segments, self.first, self.length = before
            raise
