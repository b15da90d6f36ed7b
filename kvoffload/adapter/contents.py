"""A cache's layers, and all that changes them together. The cache classes only give this transformers' names."""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import Cache, PreTrainedModel

from device_maps.errors import KVOffloadError, over_capacity
from device_maps.footprint import activation_bytes
from device_maps.resolver import DeviceResolver, decoder_of
from kvoffload.adapter import stock
from kvoffload.adapter.layer import BlockLayer
from kvoffload.adapter.special_layers import HybridLayer, RemoteLayer
from kvoffload.adapter.stock import has_state
from kvoffload.adapter.traits import INTERRUPTED, Traits
from kvoffload.attention.reader import Decode, Reader
from kvoffload.store.fixed import FixedStore
from kvoffload.store.ledger import Ledger
from kvoffload.store.limits import Budget
from kvoffload.store.pool import Pool
from kvoffload.store.quantized import QuantizedStore
from kvoffload.store.store import Store
from kvoffload.store.transcript import Transcript

_CLOSED = "This cache is closed. Make a new one."
_GENERIC_KERNELS = ("_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn", "_supports_attention_backend")


@dataclass(frozen=True)
class Options:
    budget: Budget | None = None
    """`None` keeps everything on the compute devices."""
    decode: Decode = "auto"
    folder: Path | None = None
    int8: bool = False
    max_length: int | None = None


class StepFilled(BaseException):
    """Ends a forward pass that has done all that it was for. No `except Exception` may swallow it."""


class Contents:
    def __init__(self, model: PreTrainedModel, options: Options, pool: Pool | None = None) -> None:
        self.model, self.options = model, options
        self.transcript: Transcript | None = None
        self.stops_when_filled = False
        self.run_layer: Callable[..., Any] | None = None
        """Set while decoder layers are called through it, to run them compiled."""
        self.layers = layers = stock.stock_layers(model)
        self.cross_layers: list[BlockLayer] = []
        kinds = Cache(layers=layers)
        self.is_sliding, self.is_linear, self.is_dummy = kinds.is_sliding, kinds.is_linear, kinds.is_dummy
        decoder = decoder_of(model)
        contents = weakref.ref(self)  # In a cycle, a dropped cache would keep its KV until the collector runs.
        self.ledger = Ledger(
            pool or Pool(options.folder),
            DeviceResolver(decoder),
            options.budget,
            lambda: stock.other_state(getattr(contents(), "layers", [])),
            activation_bytes(model.config, model.dtype.itemsize),
        )
        self.traits = Traits(
            config=model.config.get_text_config(decoder=True),
            module_ids=frozenset(map(id, model.modules())),
            describes_attention=any(getattr(decoder, flag, getattr(model, flag)) for flag in _GENERIC_KERNELS),
            reader=Reader(options.decode),
            max_length=options.max_length,
        )
        local = stock.local_layers(model, len(layers))
        for index, layer in enumerate(layers):
            window = getattr(layer, "sliding_window", None)
            if index not in local:
                layers[index] = RemoteLayer(index, self, window)
            elif stock.is_replaced(layer):
                layers[index] = stock.replacement(layer, self._new_store(index, window), self.traits)
        self.blocks = [layer for layer in layers if isinstance(layer, BlockLayer)]
        self.traits.lead = self.blocks[0].store if self.blocks else None
        if any(self.is_dummy):
            for layer in {layer.sliding_window: layer for layer in self.blocks}.values():
                layer.is_reread = True

    @property
    def length(self) -> Any:
        """An integer, or in a graph a tensor. A recurrent layer counts on the GPU, so it is asked last."""
        if self.blocks:
            return self.blocks[0].get_seq_length()
        counting = next(filter(has_state, self.layers), None)
        return 0 if counting is None or self.traits.appears_empty else counting.get_seq_length()

    @property
    def batch_size(self) -> int:
        sizes = (layer.store.batch_size for layer in self.blocks if layer.get_seq_length())
        others = (tensor.shape[0] for layer in self.layers for tensor in stock.state_tensors(vars(layer)))
        return next(sizes, None) or next(others, -1)

    @property
    def has_only_blocks(self) -> bool:
        return all(type(layer) is BlockLayer or not has_state(layer) for layer in self.layers)

    def check_usable(self) -> None:
        if self.traits.refusal:
            raise KVOffloadError(self.traits.refusal)

    def expect(self, length: int, at_most: int, batch_size: int = 1) -> None:
        """Sizes new buffers for `length` tokens, and refuses early if `at_most` could not be stored."""
        if self.options.max_length is not None and at_most > self.options.max_length:
            raise over_capacity(at_most, self.options.max_length)
        self.ledger.expect(length)
        if at_most:
            self.ledger.check_fits([(at_most, batch_size)])

    @contextmanager
    def stopping_when_filled(self) -> Iterator[None]:
        """Skips what a forward pass would compute after its last layer's keys and values."""
        self.stops_when_filled = not isinstance(self.layers[-1], RemoteLayer)
        try:
            yield
        except StepFilled:
            pass
        finally:
            self.stops_when_filled = False

    def is_filled_by(self, layer_idx: int) -> bool:
        last = self.blocks[-1] if self.blocks else None
        if type(last) is not BlockLayer or self.layers[layer_idx] is not last:
            return False
        is_even = all(layer.store.length == last.store.length for layer in self.blocks)
        return is_even and not any(map(has_state, self.layers[layer_idx + 1 :]))

    def select_rows(self, indices: list[int]) -> None:
        batch_size = self.batch_size
        if batch_size < 0 or indices == list(range(batch_size)):
            return
        if not indices or not all(0 <= index < batch_size for index in indices):
            raise ValueError(f"Cannot select rows {indices} of a batch of {batch_size}.")
        rows = torch.tensor(indices, device="cpu")
        self.traits.refusal = INTERRUPTED  # Until every layer has the same rows again.
        for layer in self.layers + self.cross_layers:
            layer.reorder_cache(rows)
        if self.transcript is not None:
            self.transcript = self.transcript.with_rows(indices)
        self.traits.refusal = None
        if len(indices) > batch_size:
            self.ledger.rebalance()

    def crop(self, count: int) -> None:
        length = int(self.length)
        if not 0 <= count <= length:
            raise ValueError(
                f"crop({-count}) on a cache of {length} tokens: pass minus the number of tokens to remove, from "
                f"0 to {-length}."
            )
        for layer in self.blocks:
            layer.check_crop(-count)
        # Layers with state of their own go first: they refuse before they change anything.
        for layer in sorted(self.layers, key=lambda layer: type(layer) is BlockLayer):
            layer.crop(-count)
        self.forget_after(length - count)

    def can_rewind(self, length: int) -> bool:
        if length in (0, self.length):
            return True
        return self.has_only_blocks and all(layer.store.can_truncate(length) for layer in self.blocks)

    def rewind(self, length: int) -> None:
        """Keeps the first `length` tokens. Unlike `crop` and `reset`, it leaves past recording as it is."""
        if length == 0 and self.length:
            cache, recording = Cache(layers=self.layers), bool(self.recording_layers)
            to_keep = cache.get_recurrent_states_to_keep()
            self._empty()
            if recording:
                cache.activate_past_recording(recurrent_states_to_keep=to_keep)
        for layer in self.blocks:
            layer.store.truncate(length)
        self.forget_after(length)

    @property
    def recording_layers(self) -> list[Any]:
        """Those that keep what they no longer need until the next crop, as assisted decoding asks them to."""
        return [layer for layer in self.layers if getattr(layer, "record_past", False)]

    def forget_after(self, length: int) -> None:
        if self.transcript is not None:
            self.transcript = self.transcript.truncated(length)

    def reset(self) -> None:
        self._empty()
        self.expect(0, 0)
        if self.traits.refusal != _CLOSED:
            self.traits.refusal = None

    def close(self) -> None:
        for layer in self.blocks + self.cross_layers:
            layer.store.release()
        self.traits.refusal = _CLOSED

    def add_cross_layers(self) -> None:
        """For cross-attention, whose KV shares the decoder's budget and tiers."""
        traits, count = copy.copy(self.traits), len(self.layers)
        traits.max_length = traits.lead = None
        self.cross_layers += [BlockLayer(Store(count + i, self.ledger), traits, None) for i in range(count)]

    def take(self, source: "Contents") -> None:
        """Becomes equal to `source`, sharing what is sealed."""
        self.transcript = source.transcript
        pairs = zip(self.layers + self.cross_layers, source.layers + source.cross_layers, strict=True)
        for index, (layer, original) in enumerate(pairs):
            if isinstance(layer, BlockLayer):
                original.store.catch_up()
                layer.store.take(original.store)
            elif has_state(layer):
                self.layers[index] = copy.deepcopy(original)
            if isinstance(layer, HybridLayer):
                layer.take_recurrent_state(original)

    def _empty(self) -> None:
        self.ledger.clear()
        self.transcript = None
        fresh = None
        for index, layer in enumerate(self.layers + self.cross_layers):
            if isinstance(layer, BlockLayer):
                layer.reset()
            elif has_state(layer):  # A stock layer's own reset keeps its batch size.
                fresh = fresh or stock.stock_layers(self.model)
                self.layers[index] = fresh[index]

    def _new_store(self, index: int, window: int | None) -> Store:
        capacity = self.options.max_length
        if capacity is not None and (window is None or window >= capacity):
            return FixedStore(index, self.ledger, capacity)
        if self.options.int8 and window is None:
            return QuantizedStore(index, self.ledger)
        return Store(index, self.ledger, window)
