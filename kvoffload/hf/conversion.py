"""Which of our layers, on which kind of store, takes the place of each of transformers' cache layers."""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig
from transformers.cache_utils import (
    DummyLayer,
    DynamicCompressedLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
)

from device_maps import footprint
from kvoffload.attention.route import Decode
from kvoffload.cache.sequence import Sequence
from kvoffload.hf import families
from kvoffload.hf.layer import BlockLayer, CrossLayer, Shared
from kvoffload.hf.sparse import SparseLayer
from kvoffload.hf.special_layers import HybridLayer, RemoteLayer
from kvoffload.hf.stock_state import StockState
from kvoffload.store.fixed import FixedStore
from kvoffload.store.limits import Budget
from kvoffload.store.quantized import QuantizedStore
from kvoffload.store.store import Store

# Exact types are replaced: a subclass adds behaviour that we would lose.
_ATTENTION = (DynamicLayer, DynamicSlidingWindowLayer)
_HYBRID = (LinearAttentionAndFullAttentionLayer, LinearAttentionAndSlidingWindowAttentionLayer)


@dataclass(frozen=True)
class Options:
    budget: Budget | None = None
    """`None` keeps everything on the compute devices."""
    decode: Decode = "auto"
    int8: bool = False
    capacity: int | None = None
    remembers: bool = True
    """False for a cache that ends with its call, which need not know its tokens."""
    own_layers: range | None = None
    """The layers that run on this cache, if not all."""


def has_state(stock: list[Any], config: PreTrainedConfig) -> bool:
    stateless = _ATTENTION + (DynamicCompressedLayer,) * (footprint.index_group_size(config) == 1)
    return not all(type(layer) in stateless or isinstance(layer, DummyLayer) for layer in stock)


def converted(stock: list[Any], shared: Shared, state: StockState, options: Options) -> list[Any]:
    """The sequence gets the stores, and `state` the layers that keep more than KV."""
    sequence, cross, layers = shared.sequence, families.cross_attention_layers(shared.view.model.config), []
    for index, layer in enumerate(stock):
        window = getattr(layer, "sliding_window", None)
        if options.own_layers is not None and index not in options.own_layers:
            layer = RemoteLayer(index, sequence, window)
        elif index in cross:
            layer = cross_layer(index, shared)
        elif type(layer) in _ATTENTION:
            layer = BlockLayer(_add_store(sequence, index, window, options), shared, window)
        elif type(layer) is DynamicCompressedLayer:
            layer = SparseLayer(_add_store(sequence, index, None, options), shared, state, len(stock))
        elif not isinstance(layer, DummyLayer):
            if is_hybrid := type(layer) in _HYBRID:
                store = _add_store(sequence, index, window, options)
                layer = HybridLayer(store, shared, window, layer.number_of_states)
            state.add(index, layer, is_hybrid=is_hybrid)
            sequence.state = state
        layers.append(layer)
    return layers


def cross_layer(index: int, shared: Shared) -> CrossLayer:
    layer = CrossLayer(Store(index, shared.sequence.ledger), shared, None)
    shared.sequence.cross_stores.append(layer.store)
    return layer


def _add_store(sequence: Sequence, index: int, window: int | None, options: Options) -> Store:
    if options.capacity is not None and (window is None or window >= options.capacity):
        store: Store = FixedStore(index, sequence.ledger, options.capacity)
    elif options.int8 and window is None:
        store = QuantizedStore(index, sequence.ledger)
    else:
        store = Store(index, sequence.ledger, window)
    sequence.stores.append(store)
    sequence.lead = sequence.stores[0]
    return store
