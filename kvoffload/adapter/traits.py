"""What all layers of one cache share."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from device_maps.errors import KVOffloadError, over_capacity
from kvoffload.adapter.mask import KVLength
from kvoffload.attention.reader import Reader
from kvoffload.store.store import Store, window_start

INTERRUPTED = "An earlier step on this cache was interrupted and cannot be undone. Call reset() before using it again."


@dataclass(eq=False)
class Traits:
    config: PreTrainedConfig
    module_ids: frozenset[int]
    describes_attention: bool
    """Whether the model also runs on a generic kernel, so that a call's keywords say all that it computes."""
    reader: Reader
    max_length: int | None
    lead: Store | None = None
    """The first store to run in a step."""
    announced: KVLength | None = None
    """Set when the model asks for the sizes of a step's mask, which tells its updates from a user's."""
    refusal: str | None = None
    """Why the cache cannot be used now."""
    appears_empty: bool = False
    """Set while `generate` prepares a prompt of which the cache may hold a prefix."""
    rows: slice | None = None
    """Set while the rows of a batch take a step in groups: those whose turn it is."""

    def mask_sizes(self, layer: int, window: int | None, length: Any, query_length: int) -> tuple[Any, Any]:
        if isinstance(length, Tensor):
            offset = 0 if window is None else (length - window + 1).clamp_min(0)
            return length + query_length - offset, offset
        self.check_room(length + query_length)
        offset = window_start(window, length)
        self.announced = kv_length = KVLength(length + query_length - offset)
        kv_length.layer, kv_length.capacity = layer, self.max_length
        return kv_length, offset

    def check_room(self, length: int) -> None:
        if self.refusal:
            raise KVOffloadError(self.refusal)
        if self.max_length is not None and length > self.max_length:
            raise over_capacity(length, self.max_length)


def another_model() -> KVOffloadError:
    return KVOffloadError("This cache was made for another model. Make one for the model that is called.")
