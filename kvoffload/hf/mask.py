"""The deferred attention mask: a description that costs nothing until a model needs the tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.masking_utils import causal_mask_function

from device_maps.compat import stock_mask_functions
from kvoffload.cache.sequence import Sequence
from kvoffload.hf.deferred import Deferred, device_move
from kvoffload.store.store import window_start

_ALL = slice(None)


class KVLength(int):
    """A length from one of our caches. It is how a mask function, which never sees the cache, knows them."""

    layer: int
    capacity: int | None


def mask_sizes(sequence: Sequence, layer: int, window: int | None, length: Any, query_length: int) -> tuple[Any, Any]:
    """How many keys a layer's new queries can see, and the position of the first. In a graph `length` is a tensor."""
    if isinstance(length, Tensor):
        offset = 0 if window is None else (length - window + 1).clamp_min(0)
        return length + query_length - offset, offset
    sequence.check_room(length + query_length)
    offset = 0 if window is None else window_start(window, length)
    kv_length = KVLength(length + query_length - offset)
    kv_length.layer, kv_length.capacity = layer, sequence.capacity
    return kv_length, offset


def mask_or_stand_in(name: str, *args: Any, **arguments: Any) -> Any:
    """Takes the place of transformers' mask function `name`, and defers the masks that are for our caches."""
    build, kv_length = stock_mask_functions[name], arguments.get("kv_length")
    if isinstance(arguments.get("attention_mask"), DeferredMask):  # `generate` made it ahead of the model.
        return arguments["attention_mask"]
    # In a graph our lengths are tensors, which a stock cache's are only under `torch.jit.trace`.
    if args or not (isinstance(kv_length, KVLength) or (isinstance(kv_length, Tensor) and not torch.jit.is_tracing())):
        return build(*args, **arguments)
    mask = DeferredMask(build, arguments, plain=_is_plain(arguments))
    if mask.padding is not None and isinstance(kv_length, KVLength):
        # One shape for every step, so that a compiled step is recorded once.
        width = kv_length.capacity or kv_length + arguments["kv_offset"]
        if mask.padding.shape[1] < width:
            mask.padding = torch.nn.functional.pad(mask.padding, (0, width - mask.padding.shape[1]))
    return mask


class DeferredMask(Deferred):
    """Stands for the mask of one kind of layer in one pass."""

    def __init__(self, build: Callable[..., Any], arguments: dict[str, Any], *, plain: bool) -> None:
        """`build(**arguments)` is the mask that the model would have had."""
        self.build = build
        self.arguments = arguments
        self.num_queries: int = arguments["q_length"]
        self.is_plain = plain
        """Whether it is causal, with padding and a window or chunks at most."""
        self.window: int | None = arguments.get("local_size")
        self.is_chunked = self.window is not None and self.window == _chunk_size(arguments)
        self.padding: Tensor | None = arguments.get("attention_mask")
        self.causal_step: tuple[int, int] | None = None
        """The length after the step and its number of queries, if each sees all earlier tokens but padding."""
        if plain and self.window is None and isinstance(arguments["kv_length"], KVLength):
            self.causal_step = self.end, self.num_queries
        self.built: dict[bool, Any] = {}
        self.moved: dict[torch.device, DeferredMask] = {}

    @property
    def end(self) -> int:
        """The position after the last query."""
        return self.arguments["q_offset"] + self.num_queries

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple) and len(index) == 4 and all(isinstance(part, slice) for part in index):
            start = index[2].start
            if isinstance(start, int) and start <= 0 and index == (_ALL, _ALL, slice(start, None), _ALL):
                count = min(-start or self.num_queries, self.num_queries)  # Some models keep only the last queries.
                return self.with_arguments(q_offset=self.end - count, q_length=count, allow_is_causal_skip=False)
        return self.tensor()[index]

    def with_arguments(self, **changes: Any) -> "DeferredMask":
        mask = DeferredMask(self.build, self.arguments | changes, plain=self.is_plain)
        mask.padding = changes.get("attention_mask", self.padding)
        return mask

    def for_step(self, cache: Cache, batch_size: int, num_queries: int, padding: Tensor | None) -> "DeferredMask":
        """The same pattern for the next `num_queries` tokens after those in `cache`."""
        layer = self.arguments["kv_length"].layer
        kv_length, kv_offset = cache.get_mask_sizes(num_queries, layer)
        sizes = {"kv_length": kv_length, "kv_offset": kv_offset, "q_offset": cache.get_query_offset(layer)}
        return self.with_arguments(batch_size=batch_size, q_length=num_queries, attention_mask=padding, **sizes)

    def sees_next(self) -> Tensor:
        """`[batch, queries - 1]`: whether each query attends to the token after it."""
        device = self.arguments["device"]
        rows = torch.arange(self.arguments["batch_size"], device=device)[:, None]
        positions = torch.arange(self.end - self.num_queries, self.end - 1, device=device)[None]
        return self.arguments["mask_function"](rows, torch.zeros_like(rows), positions, positions + 1)

    def for_attention(self) -> Any:
        """What the model's attention function would have got, which may be `None`."""
        return self._built(may_skip=True)

    def tensor(self) -> Tensor:
        return self._built(may_skip=False)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        device = device_move(args, kwargs)
        if device is None:
            return self.tensor().to(*args, **kwargs)
        if self.is_plain and self.padding is None and torch.compiler.is_compiling():
            return self
        if device not in self.moved:
            # Once per device and step, however many layers ask: a copy between GPUs fences both.
            moved = self.with_arguments(target=device)
            moved.padding = None if self.padding is None else self.padding.to(device)
            self.moved[device] = moved
        return self.moved[device]

    @torch.compiler.disable
    def _built(self, *, may_skip: bool) -> Any:
        if may_skip not in self.built:
            arguments = self.arguments | {
                name: int(self.arguments[name]) for name in ("kv_length", "kv_offset", "q_offset")
            }
            target = arguments.pop("target", None)
            if not may_skip:
                arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
            mask = self.build(**arguments)
            if mask is None and not may_skip:  # Flash attention's masks are only the padding.
                shape = (arguments["batch_size"], arguments["kv_length"])
                mask = torch.ones(shape, dtype=torch.bool, device=arguments["device"])
            self.built[may_skip] = mask if mask is None or target is None else mask.to(target)
        return self.built[may_skip]


def without_counts(masks: object, end: int) -> object:
    """The padding of `end` tokens, if `masks` are only that as sparse attention counts it, which cannot be cut."""
    if not (isinstance(masks, dict) and isinstance(counts := masks.get("indexed_attention"), Tensor)):
        return masks
    others = (mask for mask in masks.values() if mask is not counts)
    if counts.ndim != 2 or not all(isinstance(mask, DeferredMask) and mask.is_plain for mask in others):
        return masks
    return counts[:, -end - 1 :].diff(dim=1)


def _is_plain(arguments: dict[str, Any]) -> bool:
    function, window = arguments["mask_function"], arguments.get("local_size")
    if window is None:
        return function is causal_mask_function
    # Overlays from the model turn vmap on or wrap the function in `or_masks`.
    slides = window == getattr(arguments["config"], "sliding_window", None)
    return (
        function.__name__ == "and_mask"
        and not arguments.get("use_vmap")
        and "allow_is_bidirectional_skip" not in arguments
        and slides != (window == _chunk_size(arguments))
    )


def _chunk_size(arguments: dict[str, Any]) -> int | None:
    return getattr(arguments.get("config"), "attention_chunk_size", None)
