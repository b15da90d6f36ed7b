"""Exact KV caching for transformers across GPUs, host memory and disk."""

from device_maps.errors import BudgetError, KVOffloadError, UnsupportedModelError
from kvoffload.api.caches import OffloadedCache, ResidentCache
from kvoffload.api.enable import enable
from kvoffload.api.generate import generate
from kvoffload.api.prefix_store import PrefixStore
from kvoffload.api.score import score

__all__ = [
    "BudgetError",
    "KVOffloadError",
    "OffloadedCache",
    "PrefixStore",
    "ResidentCache",
    "UnsupportedModelError",
    "enable",
    "generate",
    "score",
]
