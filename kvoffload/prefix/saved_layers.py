"""The layers' records on their way into a file, and back into a sequence's tiers."""

import json
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from kvoffload.cache.sequence import Runs, Sequence
from kvoffload.prefix.probe import on_host
from kvoffload.records import BLOCK_BYTES, Layout, Piece, runs_of
from kvoffload.store import tiers
from kvoffload.store.pool import CPU
from kvoffload.store.store import Store
from kvoffload.transfer.link import gather_rows, send
from kvoffload.transfer.tensor_file import Entry, Tensors

_RECORDS = ("quantized", "records")


def record_names(index: int) -> list[str]:
    """Of a layer's 8-bit records, and of the exact ones that follow them."""
    return [f"layers.{index}.{kind}" for kind in _RECORDS]


def record_entries(store: Store) -> Iterator[tuple[str, Entry]]:
    pieces = store.pieces(store.first)
    for kind in _RECORDS:
        if chosen := [piece for piece in pieces if (piece.records.dtype == torch.int8) == (kind == "quantized")]:
            records = chosen[0].records
            shape = (chosen[-1].end - chosen[0].start, store.batch_size, *records.shape[2:])
            yield f"layers.{store.index}.{kind}", Entry(shape, records.dtype, on_host(store, chosen))


class SavedLayer(NamedTuple):
    store: Store
    layout: Layout
    batch_size: int
    length: int
    names: list[str]


def layers_in(sequence: Sequence, file: Tensors) -> list[SavedLayer]:
    stores = {store.index: store for store in sequence.stores + sequence.cross_stores}
    layers = []
    for index, (length, key_width, value_width, *dtypes) in json.loads(file.metadata["layers"]).items():
        names = [name for name in record_names(index) if name in file]
        _, batch_size, heads, _ = file.describe(names[0]).shape
        layout = Layout(heads, key_width, value_width, *(getattr(torch, dtype) for dtype in dtypes))
        layers.append(SavedLayer(stores[int(index)], layout, batch_size, length, names))
    return layers


def check_fits(sequence: Sequence, runs: Runs, layers: list[SavedLayer], state: dict[str, Tensor]) -> None:
    state_bytes: dict[int, int] = {}
    for name, tensor in state.items():
        index = int(name.split(".")[1])
        state_bytes[index] = state_bytes.get(index, 0) + tensor.nbytes
    starts = [0, *(end for end, _ in runs)]
    # Rows that are shared to their end must have room to part.
    spans = [(max(end - start, 1), len(set(leaders))) for start, (end, leaders) in zip(starts, runs, strict=False)]
    layouts = {layer.store.index: layer.layout for layer in layers}
    sequence.ledger.check_fits(spans, layouts, state_bytes)


def fill(sequence: Sequence, file: Tensors, runs: Runs, layers: list[SavedLayer]) -> None:
    ledger, tokens = sequence.ledger, runs[-1][0]
    ledger.expect(tokens + min(tokens // 8, 1024))  # Room for a question and its answer.
    full = [layer for layer in layers if layer.store.window is None and layer.store in sequence.stores]
    for layer in layers:  # All at once, since a layer that has no place yet is given as large a share as any.
        rows = len(set(runs[0][1])) if layer in full and len(runs) > 1 else layer.batch_size
        layer.store.place(layer.layout, rows, ledger.resolver.best_guess(layer.store.index))
    ledger.shares.state_rows = len(runs[-1][1])  # The state is loaded already.
    try:
        for (end, leaders), (_, later) in pairwise(runs):
            stored = sorted(set(leaders))
            for layer in full:
                _read_records(file, layer, end, tuple(stored))
            ledger.select_rows([stored.index(leaders[row]) for row in sorted(set(later))])
        for layer in layers:
            _read_records(file, layer, layer.length, None)
    finally:
        ledger.shares.state_rows = 0
    sequence.lead = next((store for store in sequence.stores if store.length), sequence.lead)


def _read_records(file: Tensors, layer: SavedLayer, end: int, rows: tuple[int, ...] | None) -> None:
    """Extends the layer's store to `end` tokens, with the file's `rows`."""
    store, position = layer.store, layer.length - sum(len(file.describe(name)) for name in layer.names)
    if not store.length:
        store.start_at(position)
    for name in layer.names:
        whole = Piece(file.describe(name), position)
        if store.device == CPU and rows is None and store.length == position:
            tiers.adopt(store.ledger, store, file.views(name))
        for run in runs_of([whole.between(store.length, end)], BLOCK_BYTES):
            records = gather_rows(Piece(file.read(name, run.start - position, run.end - position), run.start, rows))
            store.extend(Piece(send(records, store.device), run.start))
        position = whole.end
