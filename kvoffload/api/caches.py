"""The two public caches."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self, get_args

from torch import nn

from kvoffload.attention.route import Decode
from kvoffload.generation import hooks
from kvoffload.hf.cache import BlockCache
from kvoffload.hf.conversion import Options
from kvoffload.hf.model import ModelView, pretrained_in
from kvoffload.hf.seq2seq import Seq2SeqCache
from kvoffload.pipeline.ranks import ranks_of
from kvoffload.store.limits import Budget
from kvoffload.store.pool import Pool


class _AttachedCache(BlockCache):
    """A cache whose model carries our wrappers for as long as it exists."""

    def __new__(cls, model: nn.Module, **options: Any) -> Any:
        cache = super().__new__(cls)
        if not pretrained_in(model).config.is_encoder_decoder:
            return cache
        cls.__init__(cache, model, **options)
        return Seq2SeqCache(cache)

    def __init__(self, model: nn.Module, *, folder: Path | None = None, **options: Any) -> None:
        view = ModelView(model)
        super().__init__(view, Options(**options, own_layers=ranks_of(view.model).own_layers()), Pool(folder))
        self._detach = hooks.attach(self)

    def blank(self) -> Self:
        twin = super().blank()
        twin._detach = hooks.attach(twin)
        return twin

    def close(self) -> None:
        super().close()
        self._detach()


class ResidentCache(_AttachedCache):
    """Keeps each layer's KV on that layer's device.

    Args:
        model: The model that will use the cache.
        max_cache_len: Fixes the capacity and the addresses, as CUDA graphs need. By default the cache grows.
    """

    def __init__(self, model: nn.Module, *, max_cache_len: int | None = None) -> None:
        if max_cache_len is not None and (type(max_cache_len) is not int or max_cache_len < 1):
            raise ValueError(f"max_cache_len must be a positive integer or None, not {max_cache_len!r}.")
        super().__init__(model, capacity=max_cache_len)


class OffloadedCache(_AttachedCache):
    """Fills the device budget with KV, then pinned host memory, then `offload_folder`.

    Args:
        model: The model that will use the cache.
        budget: The most bytes that the cache may hold, staging included: `"auto"`, one size for each compute
            device, or a dict like `{0: "2GiB", "cpu": "32GiB"}` whose missing keys are automatic.
        decode: How host-held KV is attended to: `"prefetch"` streams it to the GPU, `"host"` reads it with the
            CPU, and `"auto"` does both at once.
        offload_folder: Where KV goes that fits nowhere else. Without it nothing is written to disk.
        kv_dtype: `"int8"` stores all but the newest tokens in 8 bits. `None` is exact.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        budget: Budget = "auto",
        decode: Decode = "auto",
        offload_folder: str | os.PathLike[str] | None = None,
        kv_dtype: Literal["int8"] | None = None,
    ) -> None:
        if decode not in get_args(Decode):
            raise ValueError(f"decode must be one of {get_args(Decode)}, not {decode!r}.")
        if kv_dtype not in (None, "int8"):
            raise ValueError(f"kv_dtype must be None or 'int8', not {kv_dtype!r}.")
        folder = None if offload_folder is None else Path(offload_folder).expanduser().absolute()
        super().__init__(model, folder=folder, budget=_given(budget), decode=decode, int8=kv_dtype == "int8")


def temporary_cache(model: nn.Module, budget: Budget) -> BlockCache | Seq2SeqCache:
    """For one call, so it keeps no transcript."""
    return _AttachedCache(model, budget=_given(budget), remembers=False)


def _given(budget: Budget) -> Budget:
    """Inside, `None` stands for a cache that never offloads."""
    if budget is None:
        raise ValueError("budget must be 'auto', a size or a dict of sizes, not None.")
    if isinstance(budget, Mapping) and "disk" in budget:
        raise ValueError("Only a PrefixStore has a budget for 'disk'. A cache takes what it needs in offload_folder.")
    return budget
