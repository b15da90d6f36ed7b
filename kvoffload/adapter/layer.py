"""A transformers cache layer on top of a store."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from device_maps.errors import KVOffloadError, UnsupportedModelError
from kvoffload.adapter import ops
from kvoffload.adapter.mask import KVLength
from kvoffload.adapter.states import DeferredStates, Update
from kvoffload.adapter.traits import Traits
from kvoffload.attention import counted
from kvoffload.attention.device import Scoring
from kvoffload.records import Layout, Piece, Tier
from kvoffload.store.fixed import FixedStore
from kvoffload.store.store import Store
from kvoffload.transfer.link import is_capturing


class BlockLayer(CacheLayerMixin):
    is_croppable = True

    def __init__(self, store: Store, traits: Traits, sliding_window: int | None) -> None:
        self.store = store
        self.traits = traits
        self.sliding_window = sliding_window
        self.is_sliding = sliding_window is not None
        self.is_reread = False
        """Whether later layers attend to this one's KV, as in Gemma 4."""
        self.handle = ops.new_handle(self)
        self._answered: KVLength | None = None
        self._last_pieces: list[Piece] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if torch.compiler.is_compiling() or (key_states.is_cuda and self._is_traced()):
            update = Update(self, key_states, value_states, None)
        else:
            update = Update(self, key_states, value_states, self._append(key_states, value_states))
            if self._answered is self.traits.announced or not key_states.shape[2]:
                return update.whole()
            self._answered = self.traits.announced
        return DeferredStates(update, is_values=False), DeferredStates(update, is_values=True)

    def step(self, keys: Tensor, values: Tensor, *, append: bool) -> list[Piece]:
        """The pieces that a traced step attends to."""
        if not append:
            return self._last_pieces or self.store.pieces(self.store.window_start(self.store.length - keys.shape[2]))
        self.store.catch_up()
        lead = self.traits.lead
        if lead is not None and lead is not self.store:
            lead.catch_up()
            if lead.length != self.store.length + keys.shape[2] and self.traits.rows is None:
                raise self.out_of_step(self.store.length, lead.length - keys.shape[2])
        pieces = self._append(keys, values)
        # A long step pushes tokens out of the window that its first queries still need.
        self._last_pieces = pieces if self.is_reread and pieces[0].start < self.store.first else []
        return pieces

    def attend(self, pieces: list[Piece], query: Tensor, scoring: Scoring) -> Tensor:
        padding, device_type = scoring.padding, "cpu" if query.is_cpu else "cuda"
        if scoring.window is not None:  # There may be fewer queries than new tokens.
            first = pieces[-1].end - query.shape[2] - scoring.window + 1
            pieces = [piece.between(first, piece.end) for piece in pieces if piece.end > first]
        if padding is not None:
            if padding.shape[1] < pieces[-1].end:  # As in transformers, what a mask leaves out is hidden.
                padding = torch.nn.functional.pad(padding, (0, pieces[-1].end - padding.shape[1]))
            scoring = scoring._replace(padding=padding.to(query.device).expand(query.shape[0], -1))
        if torch.is_grad_enabled() or torch.is_autocast_enabled(device_type):
            with torch.no_grad(), torch.autocast(device_type, enabled=False):
                output = self.traits.reader.attend(self.store, pieces, query.detach(), scoring)
            return _without_backward(output, query)
        return self.traits.reader.attend(self.store, pieces, query, scoring)

    def read_whole(self, pieces: list[Piece], keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        all_keys, all_values = self.traits.reader.read_whole(self.store, pieces)
        return _without_backward(all_keys, keys), _without_backward(all_values, values)

    def counter(self) -> Tensor | None:
        return self.store.counter if isinstance(self.store, FixedStore) else None

    def counted_buffers(self, query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor] | None:
        """The records and the counter, if a graph can append these states on its own. It is then taken to."""
        store = self.store
        if not isinstance(store, FixedStore) or store.buffer is None or store.counter is None:
            return None
        if self.traits.rows is not None:
            return None
        shape = (keys.shape[0], keys.shape[1], keys.shape[3] + values.shape[3])
        if store.buffer.shape[1:] != shape or not store.buffer.dtype == query.dtype == keys.dtype == values.dtype:
            return None
        if not counted.is_supported(store.buffer, query, values.shape[3]):
            return None
        if not torch.compiler.is_compiling():
            store.is_captured = True
        store.graph_has_run = True
        return store.buffer, store.counter

    def get_seq_length(self) -> Any:
        if self._is_traced():
            return ops.length(self)
        self.store.catch_up()
        if (rows := self.traits.rows) is not None and rows.start:
            return self.store.length - 1  # The first group has made room for this step's token.
        return 0 if self.traits.appears_empty else self.store.length

    def get_mask_sizes(self, query_length: int) -> tuple[Any, Any]:
        return self.traits.mask_sizes(self.store.index, self.sliding_window, self.get_seq_length(), query_length)

    def get_max_length(self) -> int:
        return self.traits.max_length or self.sliding_window or -1

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.store.place(Layout.of(key_states, value_states), key_states.shape[0], key_states.device)

    @property
    def is_initialized(self) -> bool:
        return self.get_seq_length() > 0

    @property
    def device(self) -> torch.device:
        return self.store.device

    @property
    def keys(self) -> Tensor | None:
        return self._stored(0)

    @property
    def values(self) -> Tensor | None:
        return self._stored(1)

    @property
    def record_past(self) -> bool:
        return self.store.records_past

    @record_past.setter
    def record_past(self, value: bool) -> None:
        self.store.records_past = value

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.store.records_past = True

    def check_crop(self, tokens_to_remove: int) -> None:
        length = self.get_seq_length()
        if length and not self.store.can_truncate(length + tokens_to_remove):
            raise KVOffloadError(
                f"Cannot crop {-tokens_to_remove} of {length} tokens: layer {self.store.index} slides a window of "
                f"{self.sliding_window} and has dropped those before {self.store.first}. Call "
                "activate_past_recording() before adding tokens that may be cropped."
            )

    def crop(self, tokens_to_remove: int) -> None:
        self.check_crop(tokens_to_remove)
        if tokens_to_remove and self.store.length:
            self.store.truncate(self.store.length + tokens_to_remove)
        self.store.trim_to_window()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.get_seq_length():
            self.store.select_rows(beam_idx.tolist())

    def reset(self) -> None:
        self.store.clear()
        self.store.records_past = False
        self._last_pieces = []

    def out_of_step(self, length: int, expected: int) -> KVOffloadError:
        return KVOffloadError(
            f"Layer {self.store.index} holds {length} tokens where the others hold {expected}: an earlier step "
            "was interrupted. Call reset() before using the cache again."
        )

    @torch.compiler.disable
    def _stored(self, which: int) -> Tensor | None:
        """What a stock layer would hold: a view if it is one resident piece, as cross-attention's usually is."""
        store, length = self.store, self.get_seq_length()
        if not length:
            return None
        pieces = store.pieces(store.first if store.records_past else store.window_start(length))
        layout = store.layout
        if len(pieces) == 1 and pieces[0].tier is Tier.DEVICE and pieces[0].rows is None:
            return layout.split(pieces[0].records)[which].to((layout.key_dtype, layout.value_dtype)[which])
        return self.traits.reader.read_whole(store, pieces)[which]

    def _is_traced(self) -> bool:
        return torch.compiler.is_compiling() or is_capturing(self.store.device)

    def _append(self, keys: Tensor, values: Tensor) -> list[Piece]:
        traits = self.traits
        if traits.appears_empty:  # The model has got past the hook that would have reused a prefix.
            if self.store.length:
                raise UnsupportedModelError("This model does not call its decoder as a module. Call reset() first.")
            traits.appears_empty = False
        traits.check_room(self.get_seq_length() + keys.shape[2])
        if keys.requires_grad or values.requires_grad:
            keys, values = keys.detach(), values.detach()
        if traits.rows is not None:
            return self.store.append_rows(keys, values, traits.rows)
        return self.store.append(keys, values)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, source: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise KVOffloadError("Gradients cannot flow through a kvoffload cache. Train with use_cache=False.")


def _without_backward(result: Tensor, source: Tensor) -> Tensor:
    """Forgetting `no_grad` is harmless, but a backward pass must fail rather than miss the cached tokens."""
    return _NoBackward.apply(result, source) if source.requires_grad and torch.is_grad_enabled() else result
