"""Exact KV caching for transformers across GPUs, host memory and disk."""

from device_maps.errors import BudgetError, KVOffloadError, UnsupportedModelError
from kvoffload.api.caches import OffloadedCache, ResidentCache
from kvoffload.api.generate import generate

__all__ = [
    "BudgetError",
    "KVOffloadError",
    "OffloadedCache",
    "ResidentCache",
    "UnsupportedModelError",
    "generate",
]
