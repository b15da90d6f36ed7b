"""A cache's contents as a file. docs/reuse.md describes the format."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from device_maps.errors import KVOffloadError, UnsupportedModelError
from kvoffload.adapter.contents import Contents
from kvoffload.adapter.fingerprint import model_fingerprint
from kvoffload.adapter.layer import BlockLayer
from kvoffload.adapter.special_layers import HybridLayer
from kvoffload.adapter.stock import has_state
from kvoffload.records import BLOCK_BYTES, Layout, Piece, Tier, runs_of
from kvoffload.store.store import Store
from kvoffload.store.transcript import Transcript
from kvoffload.transfer import tensor_file
from kvoffload.transfer.link import gather_rows, send, wait_until_written
from kvoffload.transfer.tensor_file import Entry, TensorFile

FORMAT = "kvoffload"
VERSION = 1
_MARKS = ("token_ids", "token_roles", "token_positions")
_RECORDS = ("quantized", "records")


def save(contents: Contents, path: Path) -> None:
    _check_layers(contents)
    length = int(contents.length)
    entries: dict[str, Entry] = {}
    layouts = {}
    for index, layer in enumerate(contents.layers):
        if isinstance(layer, BlockLayer) and layer.get_seq_length():
            store, layout = layer.store, layer.store.layout
            pieces = store.pieces(store.first)
            dtypes = [str(dtype).removeprefix("torch.") for dtype in (layout.key_dtype, layout.value_dtype)]
            layouts[index] = [store.length, layout.key_width, layout.value_width, *dtypes]
            for kind in _RECORDS:
                if chosen := [p for p in pieces if (p.records.dtype == torch.int8) == (kind == "quantized")]:
                    records = chosen[0].records
                    shape = (chosen[-1].end - chosen[0].start, store.batch_size, *records.shape[2:])
                    entries[f"layers.{index}.{kind}"] = Entry(shape, records.dtype, _on_host(store, chosen))
        if isinstance(layer, LinearAttentionLayer):
            for kind, states in (("conv", layer.conv_states), ("recurrent", layer.recurrent_states)):
                present = {number: state for number, state in states.items() if state is not None}
                entries |= {f"layers.{index}.{kind}.{number}": Entry.of(state) for number, state in present.items()}
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "model": model_fingerprint(contents.model),
        "model_type": contents.model.config.model_type,
        "tokens": str(length),
        "layers": json.dumps(layouts),
        "windows": _windows(contents),
    }
    if (transcript := contents.transcript) is not None:
        entries |= {name: Entry.of(marks) for name, marks in zip(_MARKS, transcript.marks.unbind(2), strict=True)}
        metadata["context"] = transcript.context
    tensor_file.write(path, entries, metadata)


def load(contents: Contents, path: Path) -> None:
    """Everything that can be wrong with the file is found before the cache is touched."""
    _check_layers(contents)
    try:
        with path.open("rb") as opened:
            file = TensorFile(opened)
            _check_file(contents, file, path)
            _check_room(contents, file)
            contents.reset()
            try:
                _fill(contents, file)
            except BaseException:
                contents.reset()
                raise
    except OSError as error:
        raise KVOffloadError(f"Cannot load {path}: {error.strerror}.") from error


def _windows(contents: Contents) -> str:
    return json.dumps([getattr(layer, "sliding_window", None) for layer in contents.layers])


def _check_layers(contents: Contents) -> None:
    for index, layer in enumerate(contents.layers):
        if has_state(layer) and type(layer) not in (BlockLayer, HybridLayer, LinearAttentionLayer):
            raise UnsupportedModelError(
                f"The file format has no place for layer {index}, a {type(layer).__name__}. Use fork() to keep "
                "this cache within a process."
            )


def _check_file(contents: Contents, file: TensorFile, path: Path) -> None:
    metadata = file.metadata
    if metadata.get("format") != FORMAT:
        raise KVOffloadError(f"{path} is not a saved cache, or is damaged: its header does not name the format.")
    if metadata.get("version") != str(VERSION):
        raise KVOffloadError(
            f"{path} has format version {metadata.get('version')}, and this release reads up to {VERSION}. "
            "Upgrade kvoffload."
        )
    file.verify()
    if metadata["model"] != model_fingerprint(contents.model):
        raise KVOffloadError(
            f"{path} was saved from another model: a {metadata['model_type']} whose weights or dtype differ from "
            "this one's. Load it with that model, or use another file."
        )
    if metadata["windows"] != _windows(contents):
        raise KVOffloadError(f"{path} was saved from another model: its layers have other sliding windows.")
    if not contents.options.int8 and any(f"layers.{index}.quantized" in file for index in range(len(contents.layers))):
        raise KVOffloadError(f"{path} holds 8-bit KV. Load it into an OffloadedCache with kv_dtype='int8'.")


def _check_room(contents: Contents, file: TensorFile) -> None:
    tokens, layouts, batch_size = int(file.metadata["tokens"]), {}, 1
    if contents.options.max_length is not None:
        contents.expect(0, tokens)
    for index, (_, *widths, key_dtype, value_dtype) in json.loads(file.metadata["layers"]).items():
        name = next(name for kind in _RECORDS if (name := f"layers.{index}.{kind}") in file)
        _, batch_size, heads, _ = file.describe(name).shape
        dtypes = getattr(torch, key_dtype), getattr(torch, value_dtype)
        layouts[int(index)] = Layout(heads, widths[0], widths[1], *dtypes)
    contents.ledger.check_fits([(tokens, batch_size)], layouts)


def _placed_stores(contents: Contents, file: TensorFile) -> Iterator[tuple[Store, int]]:
    for index, (length, *widths, key_dtype, value_dtype) in json.loads(file.metadata["layers"]).items():
        name = next(name for kind in _RECORDS if (name := f"layers.{index}.{kind}") in file)
        _, batch_size, heads, _ = file.describe(name).shape
        store = contents.layers[int(index)].store
        layout = Layout(heads, widths[0], widths[1], getattr(torch, key_dtype), getattr(torch, value_dtype))
        store.place(layout, batch_size, contents.ledger.resolver.best_guess(int(index)))
        yield store, length


def _fill(contents: Contents, file: TensorFile) -> None:
    tokens = int(file.metadata["tokens"])
    for index, layer in enumerate(contents.layers):
        if isinstance(layer, LinearAttentionLayer):
            _fill_recurrent(layer, file, index, tokens, contents.ledger.resolver.best_guess(index))
    contents.ledger.expect(tokens + min(tokens // 8, 1024))  # Room for a question and its answer.
    for store, length in _placed_stores(contents, file):
        names = [name for kind in _RECORDS if (name := f"layers.{store.index}.{kind}") in file]
        store.first = store.length = position = length - sum(file.describe(name).shape[0] for name in names)
        for name in names:
            whole = Piece(file.describe(name), position)
            for run in runs_of([whole], BLOCK_BYTES):
                records = file.read(name, run.start - position, run.end - position)
                store.extend(Piece(send(records, store.device), run.start))
            position = whole.end
    contents.ledger.expect(0)
    if "context" in file.metadata:
        marks = torch.stack([file.read(name) for name in _MARKS], dim=2)
        contents.transcript = Transcript(marks, file.metadata["context"])


def _fill_recurrent(layer: Any, file: TensorFile, index: int, tokens: int, device: torch.device) -> None:
    for number in range(layer.number_of_states):
        if (name := f"layers.{index}.conv.{number}") in file:
            layer.update_conv_state(file.read(name).to(device), number)
        if (name := f"layers.{index}.recurrent.{number}") in file:
            layer.update_recurrent_state(file.read(name).to(device), number)
    layer.cumulative_length_linear.fill_(tokens)


def _on_host(store: Store, pieces: list[Piece]) -> Iterator[Tensor]:
    for piece in pieces:
        if piece.tier is Tier.HOST:
            wait_until_written(piece)
        staged = store.on_host([piece], ()) if piece.tier is Tier.DISK else [piece]
        for run in runs_of(staged, BLOCK_BYTES):
            yield gather_rows(run).cpu()
