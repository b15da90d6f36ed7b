"""Layers that are more than a store, or less."""

import copy
import weakref
from typing import Any

from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DummyLayer, LinearAttentionLayer

from kvoffload.adapter.layer import BlockLayer
from kvoffload.adapter.traits import Traits
from kvoffload.store.store import Store


class HybridLayer(BlockLayer, LinearAttentionLayer):
    """A layer with both attention and recurrent state, as in Falcon-H1 and Zamba."""

    device: Any = None  # The recurrent half assigns its own.

    def __init__(self, store: Store, traits: Traits, sliding_window: int | None, number_of_states: int) -> None:
        BlockLayer.__init__(self, store, traits, sliding_window)
        LinearAttentionLayer.__init__(self, number_of_states)

    def lazy_initialization(self, *states: Tensor, **recurrent: Any) -> None:
        if states:
            BlockLayer.lazy_initialization(self, *states)
        else:
            LinearAttentionLayer.lazy_initialization(self, **recurrent)

    def activate_past_recording(self, **kwargs: Any) -> None:
        LinearAttentionLayer.activate_past_recording(self, **kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        BlockLayer.crop(self, tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)
        BlockLayer.reorder_cache(self, beam_idx)

    def reset(self) -> None:
        BlockLayer.reset(self)
        LinearAttentionLayer.__init__(self, self.number_of_states)

    def take_recurrent_state(self, source: "HybridLayer") -> None:
        for name in vars(LinearAttentionLayer(self.number_of_states)):
            setattr(self, name, copy.deepcopy(getattr(source, name)))


class RemoteLayer(DummyLayer, CacheLayerMixin):
    """A layer on another rank. Masks are made for it all the same, so it knows the length."""

    def __init__(self, index: int, contents: Any, sliding_window: int | None) -> None:
        super().__init__()
        self.index, self.sliding_window = index, sliding_window
        self._contents = weakref.proxy(contents)

    def get_seq_length(self) -> int:
        return int(self._contents.length)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._contents.traits.mask_sizes(self.index, self.sliding_window, self.get_seq_length(), query_length)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """There is nothing to hold."""
