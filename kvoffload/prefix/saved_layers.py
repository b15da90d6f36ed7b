"""The layers' records on their way into a file, and back into a sequence's tiers."""

import json
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from kvoffload.cache.sequence import Sequence
from kvoffload.prefix.probe import on_host
from kvoffload.records import BLOCK_BYTES, Layout, Piece, runs_of
from kvoffload.store import tiers
from kvoffload.store.pool import CPU
from kvoffload.store.store import Store
from kvoffload.transfer.link import gather_rows, send
from kvoffload.transfer.tensor_file import Entry, Tensors

_RECORDS = ("quantized", "records")
Runs = list[tuple[int, list[int]]]
"""Runs of tokens, each as its end and, for each row, the first row that has the same KV up to there."""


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


def shared_runs(sequence: Sequence) -> Runs:
    """Where rows share the KV of all full layers. A file has a copy for each row, which loading must not make."""
    by_layer = [store.pieces() for store in sequence.stores if store.length and store.window is None]
    ends = sorted({piece.end for pieces in by_layer for piece in pieces if piece.rows})
    runs: dict[tuple[int, ...], int] = {}
    paths: list[tuple[int, ...]] = [()] * sequence.batch_size
    for start, end in pairwise([0, *ends]):
        maps = {p.rows or range(len(paths)) for pieces in by_layer for p in pieces if p.start < end and p.end > start}
        paths = [(paths.index(path), *(rows[row] for rows in maps)) for row, path in enumerate(paths)]
        if len(set(paths)) < len(paths):
            runs[tuple(map(paths.index, paths))] = end
    return [(end, list(leaders)) for leaders, end in runs.items()]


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
    spans = [(end - start, len(set(leaders))) for start, (end, leaders) in zip(starts, runs, strict=False)]
    layouts = {layer.store.index: layer.layout for layer in layers}
    sequence.ledger.check_fits(spans, layouts, state_bytes)


def fill(sequence: Sequence, file: Tensors, runs: Runs, layers: list[SavedLayer]) -> None:
    ledger, tokens = sequence.ledger, runs[-1][0]
    ledger.expect(tokens + min(tokens // 8, 1024))  # Room for a question and its answer.
    full = [layer for layer in layers if layer.store.window is None and layer.store in sequence.stores]
    stored: list[int] = []
    for number, (end, leaders) in enumerate(runs, 1):
        rows = sorted(set(leaders))
        if stored:
            ledger.select_rows([stored[row] for row in rows])
        stored, is_last = [rows.index(leader) for leader in leaders], number == len(runs)
        for store, layout, batch_size, length, names in layers if is_last else full:
            if not store.length:
                store.place(layout, batch_size if is_last else len(rows), ledger.resolver.best_guess(store.index))
                store.start_at(length - sum(len(file.describe(name)) for name in names))
        for layer in layers if is_last else full:
            _read_records(file, layer, layer.length if is_last else end, None if is_last else tuple(rows))
    sequence.lead = next((store for store in sequence.stores if store.length), sequence.lead)


def _read_records(file: Tensors, layer: SavedLayer, end: int, rows: tuple[int, ...] | None) -> None:
    """Extends the layer's store to `end` tokens, with the file's `rows`."""
    store, position = layer.store, layer.length - sum(len(file.describe(name)) for name in layer.names)
    for name in layer.names:
        whole = Piece(file.describe(name), position)
        if store.device == CPU and rows is None and store.length == position:
            tiers.adopt(store.ledger, store, file.views(name))
        for run in runs_of([whole.between(store.length, end)], BLOCK_BYTES):
            records = gather_rows(Piece(file.read(name, run.start - position, run.end - position), run.start, rows))
            store.extend(Piece(send(records, store.device), run.start))
        position = whole.end
