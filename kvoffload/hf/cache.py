"""transformers' `Cache` interface on top of a `Sequence`, and our additions to it."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.cache_utils import (
    DummyLayer,
)

from device_maps import compat
from device_maps.errors import KVOffloadError, UnsupportedModelError
from kvoffload.attention.reader import Reader
from kvoffload.cache.sequence import Sequence
from kvoffload.cache.step import Kind, PassEnded, Step
from kvoffload.hf import conversion, interfaces
from kvoffload.hf.conversion import Options
from kvoffload.hf.direct import DirectUpdate
from kvoffload.hf.layer import BlockLayer, CrossLayer, Shared
from kvoffload.hf.mask import mask_sizes
from kvoffload.hf.model import ModelView
from kvoffload.hf.sparse import SparseLayer
from kvoffload.hf.special_layers import HybridLayer, RemoteLayer
from kvoffload.hf.states import DeferredStates, stand_ins
from kvoffload.hf.stats import Stats, Tally
from kvoffload.hf.stock_state import StockState
from kvoffload.prefix import files
from kvoffload.prefix.checkpoints import Checkpoints
from kvoffload.prefix.fingerprint import Context
from kvoffload.prefix.transcript import Transcript
from kvoffload.store.ledger import Ledger
from kvoffload.store.pool import Pool
from kvoffload.store.store import Store
from kvoffload.transfer.link import is_capturing

_PLAIN_STEPS = Step(Kind.DECODE)[:4], Step(Kind.PREFILL)[:4]


class BlockCache(compat.UsersCache, Cache):
    """What `ResidentCache` and `OffloadedCache` have in common.

    `sequence` holds the KV, and `transcript` says which tokens it is of. `layers` show both to transformers.
    """

    layers: list[Any]

    def __init__(self, view: ModelView, options: Options, pool: Pool) -> None:
        layers: list[Any] = view.stock_layers()
        super().__init__(layers=layers)
        self.view, self.options = view, options
        # transformers would rebuild these three lists for every mask.
        self._kinds = super().is_sliding, super().is_linear, super().is_dummy
        self._windows = [getattr(layer, "sliding_window", None) for layer in layers]
        self.has_state = conversion.has_state(layers, view.config)
        """Whether any layer, in any process, keeps more than KV."""
        self._state = state = StockState(view.resolver)
        ledger = Ledger(pool, view.resolver, options.budget, state.bytes_by_layer, view.activation_bytes)
        self.sequence = Sequence(ledger, options.capacity)
        self.transcript = Transcript()
        self.checkpoints = Checkpoints(self.sequence)
        self.sequence.followers += [self.transcript, self.checkpoints]
        self.images: dict[bytes, Any] = {}
        """What the vision encoder made of recent images. Forks share it."""
        self.tally = Tally()
        self.supplier: Callable[[Tensor, Context, Callable[[int], int]], int] | None = None
        """Fills the empty cache once prefill knows the prompt, as `Shelf.fill` describes."""
        self._shared = Shared(view, self.sequence, self.transcript, Reader(options.decode))
        self.layers = layers = conversion.converted(layers, self._shared, state, options)
        self.cross_layers = [layer for layer in layers if isinstance(layer, CrossLayer)]
        self._blocks = [layer for layer in layers if isinstance(layer, BlockLayer)]
        if any(self.is_dummy):  # Layers without KV of their own read that of the last layer of their kind.
            for layer in {layer.sliding_window: layer for layer in self._blocks}.values():
                layer.is_reread = True
        self._blocks += [layer.index.layer for layer in layers if isinstance(layer, SparseLayer) and layer.index]
        is_plain = self.sequence.state is None and not self.cross_layers and options.own_layers is None
        self._invites_compilation = options.capacity is not None and is_plain and compat.compiles_whole(view.model)
        interfaces.install()

    def stats(self) -> Stats:
        return Stats.of(self.sequence, self.tally, self._shared.reader.num_passes)

    def fork(self) -> Self:
        """An independent cache with the same contents and options. What is stored so far is shared."""
        twin = self.blank()
        twin.take(self)
        return twin

    def save(self, path: str | os.PathLike[str], *, notes: Mapping[str, str] | None = None) -> None:
        """Writes the cache to a safetensors file, which replaces `path` only once it is complete."""
        if not isinstance(notes, Mapping | None):
            raise ValueError(f"notes must be a dict of strings, not a {type(notes).__name__}.")
        with self.idle():
            files.save(self.saveable(), Path(path).expanduser(), notes or {})

    def load(self, path: str | os.PathLike[str]) -> Self:
        """Replaces the contents with those of a file that `save` wrote for the same model."""
        with self.idle():
            files.load(self.saveable(), Path(path).expanduser())
        return self

    def reset(self) -> None:
        """Empties the cache for any new use, also after a failure."""
        self.sequence.reset()
        self.stop_recording()
        for layer in self._blocks:
            layer.forget_loans()

    def close(self) -> None:
        """Frees everything now. Dropping the cache does the same."""
        self.sequence.close()
        for layer in self._blocks:
            layer.forget_loans()
        self.images = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self.fork()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise KVOffloadError("This cache cannot be pickled or shallow-copied. Use save(path) or fork().")

    def __iter__(self) -> Iterator[tuple[Tensor | None, ...]]:
        for layer, window in zip(self.layers, self._windows, strict=True):
            yield layer.keys, layer.values, None if window is None else torch.tensor(window)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.stats()})"

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        """Inside a model it returns stand-ins, so that attention can read the KV where it lies."""
        if layer_idx >= len(self.layers):
            raise UnsupportedModelError(
                f"The model updates cache layer {layer_idx}, but the config of the model that this cache was "
                f"made for describes {len(self.layers)}."
            )
        layer = self.layers[layer_idx]
        if type(layer) is BlockLayer or type(layer) is HybridLayer or type(layer) is SparseLayer:
            if torch.compiler.is_compiling() or (key_states.is_cuda and is_capturing(key_states.device)):
                return stand_ins(layer, key_states, value_states, None)
            step, lead = self.sequence.step, self.sequence.lead
            is_plain = step is not None and step[:4] in _PLAIN_STEPS and type(layer) is not SparseLayer
            is_plain = is_plain and self.options.capacity is None and not layer.loans
            if is_plain and lead and (segment := layer.store.append_directly(key_states, value_states, lead)):
                update = DirectUpdate(layer, key_states, value_states, segment)
                return DeferredStates(update, False), DeferredStates(update, True)
            # Attention modules pass `kwargs`, which tells them from a user when a part of a model is called alone.
            if (step is not None or "kwargs" in kwargs) and key_states.shape[2]:
                pieces = layer.append(key_states, value_states)
                if step is not None and step.only_fills and self._is_filled_by(layer):
                    raise PassEnded
                return stand_ins(layer, key_states, value_states, pieces)
        return layer.update(key_states, value_states, *args, **kwargs)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """Layer 0 stands for the whole cache, though it may be recurrent, unused or in another process."""
        if layer_idx:
            return super().get_seq_length(layer_idx)
        if self.sequence.lead is not None:
            return self.layers[self.sequence.lead.index].get_seq_length()
        return next((layer.get_seq_length() for layer in self.layers if not isinstance(layer, DummyLayer)), 0)

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        """Masks are also asked for layers that hold nothing, such as one that was removed from the model."""
        if torch.compiler.is_compiling():
            return self.get_seq_length(layer_idx)
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        if layer_idx and isinstance(layer, BlockLayer) and not layer.store.length:
            return self.sequence.length_for_model(None)
        return self.get_seq_length(layer_idx)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[Any, Any]:
        if layer_idx < len(self.layers) and isinstance(self.layers[layer_idx], BlockLayer | RemoteLayer):
            if torch.compiler.is_compiling() and type(layer := self.layers[layer_idx]) is SparseLayer:
                return layer.length_in_graph(query_length), 0
            length = self.get_query_offset(layer_idx)
            return mask_sizes(self.sequence, layer_idx, self._windows[layer_idx], length, query_length)
        return super().get_mask_sizes(query_length, layer_idx)

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        if isinstance(self.layers[-1 if layer_idx is None else min(layer_idx, len(self) - 1)], RemoteLayer):
            return self.is_initialized
        return super().has_previous_state(layer_idx, state_idx)

    def crop(self, tokens_to_remove: int) -> None:
        with self.idle():
            self.sequence.crop(-int(tokens_to_remove))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        with self.idle():
            self.sequence.select_rows(beam_idx.tolist())

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.batch_size > 0:
            self.reorder_cache(torch.arange(self.batch_size, device="cpu")[torch.as_tensor(indices).cpu()].view(-1))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(max(self.batch_size, 0), device="cpu").repeat_interleave(repeats))

    @property
    def batch_size(self) -> int:
        return self.sequence.batch_size

    @property
    def is_sliding(self) -> list[bool]:
        return self._kinds[0]

    @property
    def is_linear(self) -> list[bool]:
        return self._kinds[1]

    @property
    def is_dummy(self) -> list[bool]:
        return self._kinds[2]

    @property
    def is_initialized(self) -> bool:
        return bool(self.get_seq_length() > 0)

    @property
    def is_compileable(self) -> bool:
        """Whether `generate` should compile by itself, which only a fixed capacity invites."""
        return self._invites_compilation

    # What follows is for the packages above, not for users.

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Keeps other threads out, with any edits of the user's stored."""
        with self.sequence.reserved():
            for layer in self._blocks:
                layer.store_edits()
            yield

    def blank(self) -> Self:
        """An empty cache with the same options, on the same pool."""
        twin = object.__new__(type(self))
        BlockCache.__init__(twin, self.view, self.options, self.sequence.ledger.pool)
        twin.images = self.images
        return twin

    def take(self, source: "BlockCache") -> None:
        with source.idle():
            self.sequence.take(source.sequence)
            self.transcript.take(source.transcript)
            self.checkpoints.share(source.checkpoints)

    def add_cross_layer(self, index: int) -> CrossLayer:
        """Its KV shares the decoder's budget and tiers."""
        self.cross_layers.append(layer := conversion.cross_layer(index, self._shared))
        return layer

    @property
    def own_modules(self) -> list[nn.Module]:
        """The decoder layers that run on this cache."""
        layers = list(self.view.layers)
        return [layers[index] for index in self.options.own_layers or range(len(layers))]

    @property
    def is_recording(self) -> bool:
        """Whether layers keep what they no longer need until the next crop, as assisted decoding asks them to."""
        return any(getattr(layer, "record_past", False) for layer in self.layers)

    def set_aside(self, guest: "BlockCache", sizes: dict[torch.device, int]) -> None:
        """Leaves `guest` this much of the budget for as long as it lives."""
        if sizes:
            self._state.set_aside[guest.sequence] = sizes
            self.sequence.ledger.free_staging()
            self.sequence.ledger.rebalance()

    def take_repeated(self) -> list[tuple[Store, Tensor]]:
        """The records that each layer computed for the repeated tokens of the last step."""
        taken = [(layer.store, layer.repeated) for layer in self._blocks if layer.repeated is not None]
        for layer in self._blocks:
            layer.repeated = None
        return taken

    def count_call(self, reused_tokens: int, computed_tokens: int) -> None:
        tally = self.tally
        tally.reused_tokens, tally.computed_tokens = reused_tokens, computed_tokens
        tally.earlier_passes = self._shared.reader.num_passes

    def recover(self) -> None:
        """Clears up after a call. An interrupted cache goes back some tokens, which only `generate` would notice."""
        while self._state.set_aside:  # The traceback of a failed call keeps its assistant's cache alive.
            self._state.set_aside.popitem()[0].close()
        if self.transcript.handmade_from is None:
            self.checkpoints.recover()

    def end_call(self) -> None:
        """Gives back what was set aside for a call of `generate`."""
        if not self.options.remembers:  # It is about to be closed.
            return
        self.recover()
        self.sequence.ledger.expect(0)
        self.transcript.collect()
        self.stop_recording()  # Sliding layers would otherwise grow in later calls.

    def stop_recording(self) -> None:
        for layer in self.layers:
            if getattr(layer, "record_past", False):
                layer.record_past = False

    def saveable(self) -> files.Saveable:
        parts = self.view.model, self.sequence, self.transcript, self.checkpoints
        return files.Saveable(*parts, self._windows, self.options.int8)

    def _is_filled_by(self, layer: BlockLayer) -> bool:
        """Whether nothing in the rest of the pass would be stored."""
        if layer is not self._blocks[-1] or type(layer) is not BlockLayer:
            return False
        later = self.layers[layer.store.index + 1 :]
        is_even = all(store.length == layer.store.length for store in self.sequence.stores)
        return is_even and all(type(other) is DummyLayer for other in later)


def own_cache(cache: object) -> BlockCache | None:
    """`cache` if it is ours, or the part of it that is, for an encoder-decoder model."""
    cache = getattr(cache, "self_attention_cache", cache)
    return cache if isinstance(cache, BlockCache) else None
