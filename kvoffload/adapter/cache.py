"""What `ResidentCache` and `OffloadedCache` have in common: transformers' `Cache` interface, and our additions."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import Cache

from device_maps.errors import KVOffloadError, UnsupportedModelError
from kvoffload.adapter import hooks, interfaces, saving, stock
from kvoffload.adapter.contents import Contents, Options, StepFilled
from kvoffload.adapter.special_layers import RemoteLayer
from kvoffload.adapter.stats import Stats
from kvoffload.adapter.steps import Steps
from kvoffload.store.pool import Pool

Self = TypeVar("Self", bound="BlockCache")


class BlockCache(Cache):
    def __init__(self, model: Any, options: Options, pool: Pool | None = None) -> None:
        stock.check_wrapper(model)
        model = stock.pretrained_in(model)
        self._contents = contents = Contents(model, options, pool)
        self._steps = Steps(contents)
        super().__init__(layers=contents.layers)
        self._invites_compilation = (
            options.max_length is not None
            and model._can_compile_fullgraph
            and model._supports_attention_backend
            and contents.has_only_blocks
            and not stock.is_pipelined(model)
        )
        interfaces.install()
        self._detach = hooks.attach(model, self)

    def stats(self) -> Stats:
        return Stats.of(int(self.get_seq_length()), self._contents.ledger)

    def fork(self: Self) -> Self:
        """An independent cache with the same contents and options. What is stored so far is shared."""
        twin = self._empty_twin()
        twin._contents.take(self._contents)
        return twin

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the cache to a safetensors file, which replaces `path` only once it is complete."""
        saving.save(self._steps.idle(), Path(path).expanduser())

    def load(self: Self, path: str | os.PathLike[str]) -> Self:
        """Replaces the contents with those of a file that `save` wrote for the same model."""
        saving.load(self._steps.idle(), Path(path).expanduser())
        return self

    def reset(self) -> None:
        """Empties the cache for any new use, also after a failure."""
        self._steps.reset()

    def close(self) -> None:
        """Frees everything now. Dropping the cache does the same."""
        self._steps.reset()
        self._contents.close()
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
        contents = self._contents
        if not torch.compiler.is_compiling() and contents.stops_when_filled and contents.is_filled_by(layer_idx):
            raise StepFilled
        return states

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        # Layer 0 stands for the whole cache, though it may be recurrent or on another rank.
        if layer_idx == 0 or (not torch.compiler.is_compiling() and self._contents.traits.appears_empty):
            return self._contents.length
        return super().get_seq_length(layer_idx)

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        if isinstance(self.layers[-1 if layer_idx is None else min(layer_idx, len(self) - 1)], RemoteLayer):
            return self.is_initialized
        return super().has_previous_state(layer_idx, state_idx)

    def crop(self, tokens_to_remove: int) -> None:
        self._steps.idle().crop(-int(tokens_to_remove))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._steps.idle().select_rows(beam_idx.tolist())

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.batch_size > 0:
            self.reorder_cache(torch.arange(self.batch_size, device="cpu")[torch.as_tensor(indices).cpu()].view(-1))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._steps.idle().select_rows([row for row in range(self.batch_size) for _ in range(repeats)])

    @property
    def batch_size(self) -> int:
        return self._contents.batch_size

    # transformers would rebuild these three lists for every mask.
    @property
    def is_sliding(self) -> list[bool]:
        return self._contents.is_sliding

    @property
    def is_linear(self) -> list[bool]:
        return self._contents.is_linear

    @property
    def is_dummy(self) -> list[bool]:
        return self._contents.is_dummy

    @property
    def is_initialized(self) -> bool:
        return bool(self.get_seq_length() > 0)

    @property
    def is_compileable(self) -> bool:
        """Whether `generate` should compile by itself, which only a fixed capacity invites."""
        return self._invites_compilation

    def _empty_twin(self: Self) -> Self:
        self._steps.idle()
        twin = object.__new__(type(self))
        BlockCache.__init__(twin, self._contents.model, self._contents.options, self._contents.ledger.pool)
        return twin
