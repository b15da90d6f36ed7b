"""Sparse attention on the block path: a small indexer selects the tokens that each query attends to."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCompressedLayer

from device_maps import footprint
from device_maps.errors import UnsupportedModelError
from device_maps.resolver import META
from kvoffload.attention.device import Scoring
from kvoffload.attention.selection import select, selection_mask
from kvoffload.hf import index_keys, ops
from kvoffload.hf.index_keys import IndexKeys
from kvoffload.hf.index_scores import DeferredKeys
from kvoffload.hf.layer import BlockLayer, Shared
from kvoffload.hf.stock_state import StockState
from kvoffload.records import Piece
from kvoffload.store.index import IndexStore
from kvoffload.store.store import Store
from kvoffload.transfer.link import is_capturing

_STREAM = "indexer"
# Of the tokens that several queries have selected, this much is copied out at a time.
_SELECTED_BYTES = 16 << 20


class SparseLayer(BlockLayer, DynamicCompressedLayer):  # type: ignore[override]
    """KV in an ordinary store, and the indexer's keys in a second one. The stock class is only for `isinstance`."""

    def __init__(self, store: Store, shared: Shared, state: StockState, num_layers: int) -> None:
        BlockLayer.__init__(self, store, shared, None)
        if (capacity := self.sequence.capacity) is not None:
            self.max_compression_len = capacity  # So that the indexer's tensors keep their shapes.
        self.index: IndexKeys | None = None
        """`None` in a layer that uses the selection of an earlier one."""
        config, ledger = self.view.config, self.sequence.ledger
        if footprint.borrows_selection(config, store.index):
            return
        expected = footprint.index_bytes(config, self.view.model.dtype.itemsize)
        keys = IndexStore(num_layers + store.index, ledger, expected)
        self.sequence.stores.append(keys)
        if (device := ledger.resolver.best_guess(store.index)) != META:
            ledger.resolver.place(keys.index, device)
        group_size = footprint.index_group_size(config)
        self.index = IndexKeys(BlockLayer(keys, shared, None), group_size, None)
        if group_size > 1:
            self.index.state = index_keys.new_state()
            state.add(store.index, self.index.state, is_hybrid=False)
            self.sequence.state = state

    @property
    def compression_tails(self) -> dict[str, Tensor | None]:
        return {_STREAM: None if self.index is None else self.index.tail}

    def update_compressed_states(
        self,
        states: Tensor,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = _STREAM,
        tail: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Any:
        has_usual_tail = tail is None or 1 < group_size == tail.shape[1]
        is_usual = name == _STREAM and has_usual_tail and attention_mask.ndim == 2
        if self.index is None or group_size != self.index.group_size or not is_usual:
            raise UnsupportedModelError(
                f"Layer {self.store.index} caches a stream {name!r} in groups of {group_size} that its config does "
                "not describe, or was given packed sequences. Use transformers' own cache."
            )
        if torch.compiler.is_compiling() or is_capturing(states.device):
            count = index_keys.num_groups(attention_mask, group_size)
            return ops.index(self, states, attention_mask, query_length, count, tail, groups)
        parts = self.index.update(states, attention_mask, query_length, tail, groups, False)
        if states.is_cpu and self.sequence.step is not None and self.may_use_host(query_length):
            return DeferredKeys(parts)
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def length_in_graph(self, num_new: int) -> int:
        """The indexer's shapes depend on it, so unlike other lengths in a graph it is not a tensor."""
        return self.sequence.capacity or self.store.length + num_new

    def attend(self, pieces: list[Piece], query: Tensor, scoring: Scoring) -> Tensor:
        if (indices := scoring.indices) is None:
            return super().attend(pieces, query, scoring)
        (batch_size, num_queries, num_selected), length = indices.shape, pieces[-1].end
        scoring = scoring._replace(indices=None)
        # Queries that select more than the layer holds between them are better served by one pass over it.
        self.store.is_prefetched = num_queries * num_selected >= length or not self.may_use_host(num_queries)
        if self.store.is_prefetched:
            mask = selection_mask(indices, length)
            scoring = scoring._replace(padding=mask[:, 0]) if num_queries == 1 else scoring._replace(selected=mask)
            return super().attend(pieces, query, scoring)
        step = max(1, _SELECTED_BYTES // (num_selected * self.store.token_bytes))
        outputs = []
        with self._reader.as_one_read(self.store, pieces):
            for some, selected in zip(query.split(step, dim=2), indices.split(step, dim=1), strict=True):
                chosen, padding, uploaded = select(pieces, selected, stays_on_host=self._reader.router.decode == "host")
                self.sequence.ledger.uploads.bytes += uploaded
                as_rows = some.transpose(1, 2).flatten(0, 1).unsqueeze(2)
                output = super().attend(chosen, as_rows, scoring._replace(padding=padding))
                outputs.append(output.view(batch_size, -1, *output.shape[2:]))
        return torch.cat(outputs, dim=1)

    @property
    def record_past(self) -> bool:
        return self.store.records_past

    @record_past.setter
    def record_past(self, value: bool) -> None:
        self.store.records_past = value
        if self.index is not None and (state := self.index.state) is not None:
            state.record_past = value

    def activate_past_recording(self, *args: Any, **kwargs: Any) -> None:
        self.record_past = True
