"""Layers that are more than a store, or less."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DummyLayer, LinearAttentionLayer

from kvoffload.cache.sequence import Sequence
from kvoffload.hf.layer import BlockLayer, Shared
from kvoffload.hf.mask import mask_sizes
from kvoffload.store.store import Store


class HybridLayer(BlockLayer, LinearAttentionLayer):
    """A layer with both attention and recurrent state."""

    device: Any = None  # The recurrent half assigns its own.

    def __init__(self, store: Store, shared: Shared, sliding_window: int | None, number_of_states: int) -> None:
        BlockLayer.__init__(self, store, shared, sliding_window)
        LinearAttentionLayer.__init__(self, number_of_states)

    def lazy_initialization(self, *states: Any, **recurrent: Any) -> None:
        if states:
            BlockLayer.lazy_initialization(self, *states)
        else:
            LinearAttentionLayer.lazy_initialization(self, **recurrent)

    def activate_past_recording(self, *args: Any, **kwargs: Any) -> None:
        LinearAttentionLayer.activate_past_recording(self, *args, **kwargs)


class RemoteLayer(DummyLayer, CacheLayerMixin):
    """A layer that another process holds. Masks are made for it all the same, so it knows the length."""

    def __init__(self, index: int, sequence: Sequence, sliding_window: int | None) -> None:
        super().__init__()
        self.index, self.sliding_window, self._sequence = index, sliding_window, sequence

    def get_seq_length(self) -> int:
        return self._sequence.length_for_model(None)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return mask_sizes(self._sequence, self.index, self.sliding_window, self.get_seq_length(), query_length)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """There is nothing to hold."""
