"""Our caches for encoder-decoder models, which check for transformers' `EncoderDecoderCache`."""

import os
from typing import Any

from torch import Tensor
from transformers import Cache, EncoderDecoderCache

from device_maps.errors import UnsupportedModelError
from kvoffload.hf.cache import BlockCache
from kvoffload.hf.stats import Stats


class Seq2SeqCache(EncoderDecoderCache):
    """The cross-attention KV shares the decoder's budget and tiers. Models read it as whole tensors."""

    self_attention_cache: BlockCache  # type: ignore[assignment]
    is_updated: dict[int, bool]

    def __init__(self, cache: BlockCache) -> None:
        count = len(cache.layers)
        super().__init__(cache, Cache(layers=[cache.add_cross_layer(count + index) for index in range(count)]))

    @property
    def is_compileable(self) -> bool:
        return False

    def stats(self) -> Stats:
        return self.self_attention_cache.stats()

    def fork(self) -> "Seq2SeqCache":
        twin = Seq2SeqCache(self.self_attention_cache.blank())
        twin.self_attention_cache.take(self.self_attention_cache)
        twin.is_updated = dict(self.is_updated)
        return twin

    def save(self, path: str | os.PathLike[str]) -> None:
        raise _no_files()

    def load(self, path: str | os.PathLike[str]) -> "Seq2SeqCache":
        raise _no_files()

    def reset(self) -> None:
        self.self_attention_cache.reset()
        self.is_updated = dict.fromkeys(self.is_updated, False)

    def close(self) -> None:
        self.self_attention_cache.close()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.self_attention_cache.reorder_cache(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.self_attention_cache.batch_repeat_interleave(repeats)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.self_attention_cache.batch_select_indices(indices)

    def __enter__(self) -> "Seq2SeqCache":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Seq2SeqCache":
        return self.fork()


def _no_files() -> UnsupportedModelError:
    return UnsupportedModelError(
        "An encoder-decoder model's cache is tied to one encoder output, so it cannot be saved or loaded. Keep "
        "`encoder_outputs` to skip the encoder instead."
    )
