"""What `ResidentCache` and `OffloadedCache` have in common."""

import copy
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import Cache

from device_maps.errors import KVOffloadError, UnsupportedModelError, over_capacity
from device_maps.footprint import activation_bytes
from device_maps.resolver import DeviceResolver
from kvoffload.adapter import hooks, interfaces, saving, stock
from kvoffload.adapter.layer import BlockLayer, HybridLayer, Traits
from kvoffload.adapter.stats import Stats
from kvoffload.adapter.steps import Steps, has_state
from kvoffload.attention.reader import Decode, Reader
from kvoffload.records import Tier
from kvoffload.store.fixed import FixedStore
from kvoffload.store.ledger import CPU, Ledger
from kvoffload.store.limits import Budget, Limits
from kvoffload.store.quantized import QuantizedStore
from kvoffload.store.store import Store
from kvoffload.store.tiers import Tiers
from kvoffload.store.transcript import Transcript

Self = TypeVar("Self", bound="BlockCache")
_CLOSED = "This cache is closed. Make a new one."
_GENERIC_KERNELS = (
    "_supports_sdpa",
    "_supports_flash_attn",
    "_supports_flex_attn",
    "_supports_attention_backend",
)


@dataclass(frozen=True)
class Options:
    budget: Budget | None = None
    """`None` keeps everything on the compute devices."""
    decode: Decode = "auto"
    folder: Path | None = None
    int8: bool = False
    max_length: int | None = None


class StepFilled(BaseException):
    """Ends a forward pass whose only purpose was to fill the cache. No `except Exception` may swallow it."""


class BlockCache(Cache):
    def __init__(self, model: Any, options: Options) -> None:
        self._model = model = stock.pretrained_in(model)
        self._options = options
        self._transcript: Transcript | None = None
        self._stops_when_filled = False
        layers, decoder = stock.stock_layers(model), model.get_decoder()
        self._cross_layers: list[BlockLayer] = []
        ledger = Ledger(
            DeviceResolver(decoder),
            None if options.budget is None else Limits(options.budget),
            functools.partial(stock.other_state, layers),
            activation_bytes(model.config, model.dtype.itemsize),
            has_disk=options.folder is not None,
        )
        self._tiers = Tiers(ledger, options.folder)
        self._traits = traits = Traits(
            config=model.config.get_text_config(decoder=True),
            module_ids=frozenset(map(id, model.modules())),
            describes_attention=any(getattr(decoder, flag, getattr(model, flag)) for flag in _GENERIC_KERNELS),
            reader=Reader(options.decode),
            max_length=options.max_length,
        )
        for index in self._local_indices(len(layers)):
            if stock.is_replaced(layers[index]):
                store = self._new_store(index, getattr(layers[index], "sliding_window", None))
                layers[index] = stock.replacement(layers[index], store, traits)
        super().__init__(layers=layers)
        self._kinds = super().is_sliding, super().is_linear, super().is_dummy
        self._blocks = [layer for layer in layers if isinstance(layer, BlockLayer)]
        traits.lead = self._blocks[0].store if self._blocks else None
        if not all(map(has_state, layers)):
            for layer in {layer.sliding_window: layer for layer in self._blocks}.values():
                layer.is_reread = True
        self._steps = Steps(layers, traits, self._tiers)
        self._invites_compilation = (
            options.max_length is not None
            and model._can_compile_fullgraph
            and model._supports_attention_backend
            and self._has_only_blocks()
        )
        interfaces.install()
        self._detach = hooks.attach(model, self)

    def stats(self) -> Stats:
        ledger, links = self._tiers.ledger, self._tiers.links.values()
        tokens, device_bytes = int(self.get_seq_length()), ledger.device_bytes()
        return Stats(
            tokens=tokens,
            device_bytes={str(device): size for device, size in device_bytes.items()},
            host_bytes=ledger.stored_bytes(Tier.HOST),
            pinned_bytes=ledger.pinned_bytes() + (0 if CPU in device_bytes else ledger.staging.get(CPU, 0)),
            disk_bytes=ledger.stored_bytes(Tier.DISK),
            uploaded_bytes=sum(link.uploaded_bytes for link in links),
            downloaded_bytes=sum(link.downloaded_bytes for link in links),
        )

    def fork(self: Self) -> Self:
        """An independent cache with the same contents and options. What is stored so far is shared."""
        twin = self._empty_twin()
        twin._take_layers_of(self)
        return twin

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the cache to a safetensors file, which replaces `path` only once it is complete."""
        saving.save(self, Path(path).expanduser())

    def load(self: Self, path: str | os.PathLike[str]) -> Self:
        """Replaces the contents with those of a file that `save` wrote for the same model."""
        saving.load(self, Path(path).expanduser())
        return self

    def close(self) -> None:
        """Frees everything now. Dropping the cache does the same."""
        self.reset()
        for layer in self._blocks + self._cross_layers:
            layer.store.release()
        self._traits.refusal = _CLOSED
        self._detach()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        return self.fork()

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise KVOffloadError("This cache cannot be pickled or shallow-copied. Use save(path) or fork().")

    def __iter__(self) -> Iterator[tuple[Tensor | None, ...]]:
        for layer in self.layers:
            window = getattr(layer, "sliding_window", None)
            yield layer.keys, layer.values, None if window is None else torch.tensor(window)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.stats()})"

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if layer_idx >= len(self.layers):
            raise UnsupportedModelError(
                f"The model updates cache layer {layer_idx}, but the config of the model that this cache was "
                f"made for describes {len(self.layers)}."
            )
        states = self.layers[layer_idx].update(key_states, value_states, *args, **kwargs)
        if not torch.compiler.is_compiling() and self._stops_when_filled and self._is_filled_by(layer_idx):
            raise StepFilled
        return states

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        # Layer 0 stands for the whole cache. It may be recurrent, whose count is on the GPU, or on another rank.
        if layer_idx == 0 and self._blocks:
            return self._blocks[0].get_seq_length()
        return 0 if self._traits.appears_empty else super().get_seq_length(layer_idx)

    # transformers rebuilds these three lists for every mask.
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

    def reset(self) -> None:
        """Empties the cache for any new use, also after a failure."""
        self._steps.forget()
        self._empty()
        self._expect(0, 0)
        if self._traits.refusal != _CLOSED:
            self._traits.refusal = None

    def crop(self, tokens_to_remove: int) -> None:
        self._check_usable()
        count, length = -int(tokens_to_remove), int(self.get_seq_length())
        if not 0 <= count <= length:
            raise ValueError(
                f"crop({-count}) on a cache of {length} tokens: pass minus the number of tokens to remove, from "
                f"0 to {-length}."
            )
        for layer in self._blocks:
            layer.check_crop(-count)
        # Layers with state of their own go first: they refuse before they change anything.
        for layer in sorted(self.layers, key=lambda layer: type(layer) is BlockLayer):
            layer.crop(-count)
        if self._transcript is not None:
            self._transcript = self._transcript.truncated(length - count)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._select_rows(beam_idx.tolist())

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.batch_size > 0:
            self._select_rows(torch.arange(self.batch_size)[torch.as_tensor(indices).cpu()].view(-1).tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.batch_size > 0:
            self._select_rows([row for row in range(self.batch_size) for _ in range(repeats)])

    @property
    def batch_size(self) -> int:
        sizes = (layer.store.batch_size for layer in self._blocks if layer.get_seq_length())
        others = (tensor.shape[0] for layer in self.layers for tensor in stock.state_tensors(vars(layer)))
        return next(sizes, None) or next(others, -1)

    def _select_rows(self, indices: list[int]) -> None:
        self._check_usable()
        batch_size = self.batch_size
        if batch_size < 0 or indices == list(range(batch_size)):
            return
        if not indices or not all(0 <= index < batch_size for index in indices):
            raise ValueError(f"Cannot select rows {indices} of a batch of {batch_size}.")
        for layer in self.layers + self._cross_layers:
            layer.reorder_cache(torch.tensor(indices))
        if self._transcript is not None:
            self._transcript = self._transcript.with_rows(indices)
        if len(indices) > batch_size:
            self._rebalance()

    def _rebalance(self) -> None:
        """Moves KV on where layers' shares have shrunk since it was placed."""
        for layer in self._blocks:
            if layer.store.length and self._tiers.ledger.spills(layer.store.device):
                layer.store.fit_share(spare_block=False)

    def _expect(self, length: int, at_most: int) -> None:
        """Sizes new buffers for `length` tokens, and refuses early if `at_most` could not be stored."""
        if self._options.max_length is not None and at_most > self._options.max_length:
            raise over_capacity(at_most, self._options.max_length)
        ledger = self._tiers.ledger
        ledger.expected_length, ledger.required_length = length, at_most
        if at_most and self._blocks and self._blocks[0].store.length:
            ledger.check_fits(self._blocks[0].store)

    def _can_rewind(self, length: int) -> bool:
        if length == self.get_seq_length():
            return True
        return self._has_only_blocks() and all(layer.store.can_truncate(length) for layer in self._blocks)

    def _rewind(self, length: int) -> None:
        """Keeps the first `length` tokens. Unlike `crop` and `reset`, it leaves past recording as it is."""
        if length == 0 and self.get_seq_length():
            recording = any(map(self.is_recording_past, range(len(self))))
            to_keep = self.get_recurrent_states_to_keep()
            self._empty()
            if recording:
                self.activate_past_recording(recurrent_states_to_keep=to_keep)
        for layer in self._blocks:
            layer.store.truncate(length)
        if self._transcript is not None:
            self._transcript = self._transcript.truncated(length)

    def _empty(self) -> None:
        self._tiers.clear()
        self._transcript = None
        fresh = None
        for index, layer in enumerate(self.layers + self._cross_layers):
            if isinstance(layer, BlockLayer):
                layer.reset()
            elif has_state(layer):  # A stock layer's own reset keeps its batch size.
                fresh = fresh or stock.stock_layers(self._model)
                self.layers[index] = fresh[index]

    def _has_only_blocks(self) -> bool:
        return all(type(layer) is BlockLayer or not has_state(layer) for layer in self.layers)

    def _check_usable(self) -> None:
        if self._traits.refusal:
            raise KVOffloadError(self._traits.refusal)

    def _is_filled_by(self, layer_idx: int) -> bool:
        last = self._blocks[-1] if self._blocks else None
        if type(last) is not BlockLayer or self.layers[layer_idx] is not last:
            return False
        is_even = all(layer.store.length == last.store.length for layer in self._blocks)
        return is_even and not any(map(has_state, self.layers[layer_idx + 1 :]))

    def _local_indices(self, num_layers: int) -> range:
        return range(num_layers)

    def _new_store(self, index: int, window: int | None) -> Store:
        capacity = self._options.max_length
        if capacity is not None and (window is None or window >= capacity):
            return FixedStore(index, self._tiers, capacity)
        if self._options.int8 and window is None:
            return QuantizedStore(index, self._tiers)
        return Store(index, self._tiers, window)

    def _empty_twin(self: Self) -> Self:
        self._check_usable()
        twin = object.__new__(type(self))
        BlockCache.__init__(twin, self._model, self._options)
        return twin

    def _take_layers_of(self, source: "BlockCache") -> None:
        """Makes this cache's contents those of `source`, sharing what is sealed."""
        self._transcript = source._transcript
        pairs = zip(self.layers + self._cross_layers, source.layers + source._cross_layers, strict=True)
        for index, (layer, original) in enumerate(pairs):
            if not isinstance(layer, BlockLayer):
                self.layers[index] = copy.deepcopy(original)
                continue
            original.store.catch_up()
            layer.store.take(original.store)
            if isinstance(layer, HybridLayer):
                layer.take_recurrent_state(original)
