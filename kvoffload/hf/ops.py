"""The compile boundary: append-and-attend as opaque ops, with every stream, event and length inside.

A graph names a layer by a *handle*, a CPU tensor that holds its id. Being an input, it lets one graph serve
every cache; being declared as mutated, it keeps the op from being dropped or reordered.
"""

from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from device_maps.errors import KVOffloadError
from kvoffload.attention import counted
from kvoffload.attention.device import Scoring
from kvoffload.attention.lens import Lens
from kvoffload.hf.folding import is_rounding
from kvoffload.hf.model import ModelView
from kvoffload.records import Layout, Piece, allocate
from kvoffload.store.store import Store
from kvoffload.transfer.link import is_capturing


class Layer(Protocol):
    """What the ops need of a cache layer."""

    store: Store
    view: ModelView
    handle: Tensor
    sliding_window: int | None

    def counter(self) -> Tensor | None: ...
    def get_seq_length(self) -> int: ...
    def lend_to_graph(self, query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor] | None: ...
    def traced_pieces(self, keys: Tensor, values: Tensor, *, append: bool) -> list[Piece]: ...
    def attend(self, pieces: list[Piece], query: Tensor, scoring: Scoring) -> Tensor: ...
    def read_whole(self, pieces: list[Piece], keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]: ...


_LAYERS: WeakValueDictionary[int, Layer] = WeakValueDictionary()

# `torch.library.custom_op` adds tens of microseconds to each call, and there is one per layer and token.
_LIBRARY = torch.library.Library("kvoffload", "DEF")
_LIBRARY.define("length(Tensor handle) -> Tensor", tags=torch.Tag.cudagraph_unsafe)
# An op, because Inductor would inline a plain read into kernels that run after the counter has moved on.
_LIBRARY.define("counted_length(Tensor counter) -> Tensor")
_LIBRARY.define(
    "attend(Tensor(a!) handle, Tensor query, Tensor keys, Tensor values, Tensor? mask, Tensor? sinks, "
    "Tensor? indices, float scale, float? softcap, bool is_chunked, bool append, bool folded) -> Tensor",
    tags=torch.Tag.cudagraph_unsafe,
)
_LIBRARY.define(
    "attend_counted(Tensor(a!) records, Tensor(b!) counter, Tensor query, Tensor keys, Tensor values, "
    "Tensor? padding, float scale, bool append, bool folded) -> Tensor"
)
_LIBRARY.define(
    "index(Tensor(a!) handle, Tensor keys, Tensor counts, SymInt num_tokens, SymInt num_groups, Tensor? tail, "
    "Tensor? groups) -> Tensor",
    tags=torch.Tag.cudagraph_unsafe,
)
_LIBRARY.define("require_fold(Tensor(a!) handle, Tensor error) -> ()", tags=torch.Tag.cudagraph_unsafe)


def new_handle(layer: Layer) -> Tensor:
    _LAYERS[id(layer)] = layer
    return allocate((), torch.int64, device="cpu").fill_(id(layer))


def length(layer: Layer) -> Tensor:
    """The layer's length as a tensor, so that a graph does not depend on its value."""
    if (counter := layer.counter()) is not None:
        return torch.ops.kvoffload.counted_length(counter)
    return torch.ops.kvoffload.length(layer.handle)


def attend(
    layer: Layer,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scoring: Scoring,
    dense_mask: Tensor | None,
    *,
    append: bool,
) -> Tensor:
    states = query.detach(), keys.detach(), values.detach()
    flags = append, scoring.lens is not None  # A graph never expands.
    is_simple = dense_mask is None and scoring.softcap is None and scoring.sinks is None and scoring.indices is None
    if is_simple and query.shape[2] == 1 and (buffers := layer.lend_to_graph(query, keys, values)):
        return torch.ops.kvoffload.attend_counted(*buffers, *states, scoring.padding, scoring.scale, *flags)
    mask = scoring.padding if dense_mask is None else dense_mask
    sinks = None if scoring.sinks is None else scoring.sinks.detach()
    settings = scoring.scale, scoring.softcap, scoring.is_chunked
    return torch.ops.kvoffload.attend(layer.handle, *states, mask, sinks, scoring.indices, *settings, *flags)


def index(layer: Layer, keys: Tensor, counts: Tensor, num_tokens: int, num_groups: int, *raw: Tensor | None) -> Tensor:
    """`IndexKeys.update` of a sparse layer."""
    detached = (None if states is None else states.detach() for states in raw)
    return torch.ops.kvoffload.index(layer.handle, keys.detach(), counts, num_tokens, num_groups, *detached)


@torch.library.impl(_LIBRARY, "index", "CompositeExplicitAutograd")
def _index(
    handle: Tensor,
    keys: Tensor,
    counts: Tensor,
    num_tokens: int,
    num_groups: int,
    tail: Tensor | None,
    groups: Tensor | None,
) -> Tensor:
    layer: Any = _LAYERS[int(handle)]
    _refuse_capture(layer, keys.device)
    return torch.cat(layer.index.update(keys, counts, num_tokens, tail, groups, True), dim=1)


def require_fold(layer: Layer, error: Tensor) -> None:
    """A graph cannot choose the whole-layer path while it runs, so where no eager step has chosen, it must refuse."""
    torch.ops.kvoffload.require_fold(layer.handle, error)


@torch.library.impl(_LIBRARY, "require_fold", "CompositeExplicitAutograd")
def _require_fold(handle: Tensor, error: Tensor) -> None:
    layer = _LAYERS[int(handle)]
    if not is_rounding(error, layer.view.compute_dtype):
        raise KVOffloadError(
            f"Layer {layer.store.index} does not expand its latents by a linear map, so it needs real "
            "keys and values, which this graph does not build. Call reset(), and read the prompt without compiling."
        )


@torch.library.impl(_LIBRARY, "length", "CompositeExplicitAutograd")
def _length(handle: Tensor) -> Tensor:
    layer = _LAYERS[int(handle)]
    _refuse_capture(layer, layer.store.device)
    return torch.tensor(layer.get_seq_length(), device="cpu")


@torch.library.impl(_LIBRARY, "counted_length", "CompositeExplicitAutograd")
def _counted_length(counter: Tensor) -> Tensor:
    return counter[0].long()


@torch.library.impl(_LIBRARY, "attend", "CompositeExplicitAutograd")
def _attend(
    handle: Tensor,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    indices: Tensor | None,
    scale: float,
    softcap: float | None,
    is_chunked: bool,
    append: bool,
    folded: bool,
) -> Tensor:
    layer = _LAYERS[int(handle)]
    _refuse_capture(layer, query.device)
    pieces = layer.traced_pieces(keys, values, append=append)
    if mask is None or mask.ndim == 2:
        lens = Lens(Layout.of(keys, values).folded) if folded else None
        scoring = Scoring(scale, layer.sliding_window, softcap, mask, sinks, lens, None, indices, is_chunked)
        return layer.attend(pieces, query, scoring)
    keys, values = layer.read_whole(pieces, keys, values)
    if folded:
        keys, values = torch.cat((keys, values), dim=3), keys
    output = torch.nn.functional.scaled_dot_product_attention(
        query, keys, values, mask[..., : keys.shape[2]], scale=scale, enable_gqa=True
    )
    return output.transpose(1, 2).contiguous()


_LIBRARY.impl("attend_counted", counted.append_and_attend, "CompositeExplicitAutograd")


def _refuse_capture(layer: Layer, device: torch.device) -> None:
    if is_capturing(device):
        raise KVOffloadError(
            f"Layer {layer.store.index} cannot be captured in a plain CUDA graph. That needs "
            "ResidentCache(max_cache_len=...), an eager prefill first, one token a step, and attention without "
            "a window, an indexer, soft-capping or sinks. torch.compile(mode='reduce-overhead') has no such limits."
        )


def _output_like(query: Tensor, keys: Tensor, values: Tensor, folded: bool) -> Tensor:
    batch_size, heads, num_queries, _ = query.shape
    return values.new_empty((batch_size, num_queries, heads, (keys if folded else values).shape[3]))


@torch.library.register_fake("kvoffload::length", lib=_LIBRARY)
def _(handle: Tensor) -> Tensor:
    return torch.empty_like(handle)


@torch.library.register_fake("kvoffload::counted_length", lib=_LIBRARY)
def _(counter: Tensor) -> Tensor:
    return counter.new_empty((), dtype=torch.int64)


@torch.library.register_fake("kvoffload::attend", lib=_LIBRARY)
def _(handle: Tensor, query: Tensor, keys: Tensor, values: Tensor, *rest: Any) -> Tensor:
    return _output_like(query, keys, values, rest[-1])


@torch.library.register_fake("kvoffload::index", lib=_LIBRARY)
def _(handle: Tensor, keys: Tensor, counts: Tensor, num_tokens: int, num_groups: int, *raw: Any) -> Tensor:
    return keys.new_empty((keys.shape[0], num_groups, keys.shape[2]))


@torch.library.register_fake("kvoffload::require_fold", lib=_LIBRARY)
def _(handle: Tensor, error: Tensor) -> None:
    return None


@torch.library.register_fake("kvoffload::attend_counted", lib=_LIBRARY)
def _(records: Tensor, counter: Tensor, query: Tensor, keys: Tensor, values: Tensor, *rest: Any) -> Tensor:
    return _output_like(query, keys, values, rest[-1])
