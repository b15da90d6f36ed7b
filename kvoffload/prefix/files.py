"""A sequence and its transcript as a file. docs/reuse.md describes the format."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from device_maps.errors import KVOffloadError
from kvoffload.cache.sequence import Sequence
from kvoffload.prefix import saved_layers
from kvoffload.prefix.checkpoints import Checkpoints
from kvoffload.prefix.fingerprint import UNREPEATABLE, Context, context_of, weights_digest
from kvoffload.prefix.transcript import Mark, MovedPadding, Transcript, Witness
from kvoffload.transfer import tensor_file
from kvoffload.transfer.tensor_file import Entry, TensorFile, Tensors

FORMAT = "kvoffload"
VERSION = 2
MARKS = ("token_ids", "token_roles", "token_positions", "token_given_ids", "token_last_axis")
_STATE = re.compile(r"layers\.\d+\.(conv|recurrent)\.\d+")
_DIGEST_LENGTH = 64


class Saveable(NamedTuple):
    """The parts of a cache that a file describes."""

    model: PreTrainedModel
    sequence: Sequence
    transcript: Transcript
    checkpoints: Checkpoints
    windows: list[int | None]
    """Of every layer, also those that have no store."""
    is_int8: bool


def save(cache: Saveable, path: Path, notes: Mapping[str, str]) -> None:
    # The file names the weights as they are now, so KV from earlier weights must not be vouched for.
    context = cache.transcript.context
    is_current = context is None or context.weights == context_of(cache.model, None).weights
    entries, metadata = contents(cache, weights_digest(cache.model, VERSION), is_current)
    tensor_file.write(path, entries, metadata | {"notes": json.dumps(dict(notes))})


def contents(cache: Saveable, digest: str, is_current: bool = True) -> tuple[dict[str, Entry], dict[str, str]]:
    """What a file holds. `is_current` says whether the weights of this digest are those that computed the KV."""
    sequence = cache.sequence
    entries = {name: Entry.of(state) for name, state in sequence.state.tensors().items()} if sequence.state else {}
    layouts = {}
    for store in sequence.stores + sequence.cross_stores:
        store.catch_up()
        if store.length:
            entries |= saved_layers.record_entries(store)
            layout = store.layout
            dtypes = [str(dtype).removeprefix("torch.") for dtype in (layout.key_dtype, layout.value_dtype)]
            layouts[store.index] = [store.length, layout.key_width, layout.value_width, *dtypes]
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "model": digest,
        "model_type": cache.model.config.model_type,
        "tokens": str(sequence.length),
        "layers": json.dumps(layouts),
        "windows": json.dumps(cache.windows),
    }
    if shared := sequence.shared_runs():  # The file has a copy for each row, which loading must not make.
        metadata["shared"] = json.dumps(shared)
    _add_transcript(cache, entries, metadata, is_current)
    _add_checkpoints(cache.checkpoints, entries, metadata)
    return entries, metadata


def load(cache: Saveable, path: Path) -> None:
    """Everything that can be wrong with the file, or with the room for it, is found before the cache is touched."""
    with _opened(path) as file:
        file.verify()
        digest = weights_digest(cache.model, int(file.metadata["version"]))
        load_from(cache, file, path, digest, context_of(cache.model, None).weights)


def load_from(cache: Saveable, file: Tensors, path: Path, digest: str, weights: str) -> None:
    """Loads a file that has been verified, for weights that have this digest and this `Context.weights`."""
    sequence = cache.sequence
    _check_belongs(cache, file, path, digest)
    tokens, layers = int(file.metadata["tokens"]), saved_layers.layers_in(sequence, file)
    state = {name: file.describe(name) for name in file if _STATE.fullmatch(name)}
    transcript, batch_size = _read_transcript(file, weights), layers[0].batch_size if layers else 1
    runs = [*json.loads(file.metadata.get("shared", "[]")), (tokens, list(range(batch_size)))]
    sequence.check_room(tokens)
    try:
        if layers or state:
            with cache.checkpoints.yielding():
                saved_layers.check_fits(sequence, runs, layers, state)
        sequence.rewind(0)
        try:
            if sequence.state and state:
                sequence.state.fill({name: file.read(name) for name in state}, tokens)
            saved_layers.fill(sequence, file, runs, layers)
            cache.transcript.take(transcript)
            sequence.ledger.expect(0)  # Checkpoints need not leave room for the spare that buffers were sized with.
            _read_checkpoints(cache.checkpoints, file)
        except BaseException:
            sequence.reset()
            raise
    finally:
        sequence.ledger.expect(0)


def read_notes(path: Path) -> dict[str, str]:
    with _opened(path) as file:
        return json.loads(file.metadata.get("notes", "{}"))


def saved_ids(path: Path) -> Tensor | None:
    """The token ids that the file records, `[rows, tokens]`."""
    with _opened(path) as file:
        name = next((name for name in (MARKS[Mark.ID], MARKS[Mark.CONTENT]) if name in file), None)
        return None if name is None else file.read(name)


@contextmanager
def _opened(path: Path) -> Iterator[TensorFile]:
    try:
        with path.open("rb") as opened:
            file = TensorFile(opened)
            if file.metadata.get("format") != FORMAT:
                raise KVOffloadError(
                    f"{path} is not a saved cache, or is damaged: its header does not name the format."
                )
            if (version := file.metadata.get("version", "")) not in map(str, range(1, VERSION + 1)):
                raise KVOffloadError(
                    f"{path} has format version {version}, and this release reads up to {VERSION}. Upgrade kvoffload."
                )
            yield file
    except OSError as error:
        raise KVOffloadError(f"Cannot load {path}: {error.strerror}.") from error


def _add_transcript(cache: Saveable, entries: dict[str, Entry], metadata: dict[str, str], is_current: bool) -> None:
    transcript = cache.transcript
    if transcript.length:
        marks = transcript.marks[:, : cache.sequence.length]
        entries |= {name: Entry.of(mark) for name, mark in zip(MARKS, marks.unbind(2), strict=True)}
    if transcript.handmade_from is not None:
        metadata["handmade_from"] = str(transcript.handmade_from)
    metadata["hooks"] = " ".join(sorted(transcript.hooks))
    if transcript.moved is not None:
        metadata["moved_padding"] = json.dumps(transcript.moved)
    if (context := transcript.context) is not None:
        is_current = is_current and context.regime is not None
        metadata["context"] = f"{metadata['model']}{context.settings}{context.regime}" if is_current else ""
    if (witness := transcript.witness) is not None:
        metadata["witness_end"] = str(witness.end)
        entries |= {f"witness.inputs.{name}": Entry.of(tensor) for name, tensor in witness.inputs.items()}
        entries |= {f"witness.outputs.{index}": Entry.of(tensor) for index, tensor in enumerate(witness.outputs)}


def _read_transcript(file: Tensors, weights: str) -> Transcript:
    transcript, metadata = Transcript(), file.metadata
    if MARKS[0] in file:
        # Version 1 lacks the last two marks. For plain text they equal the first and the third.
        names = MARKS if MARKS[-1] in file else (*MARKS[:3], MARKS[Mark.CONTENT], MARKS[Mark.POSITION])
        transcript.note(0, torch.stack([file.read(name) for name in names], dim=2))
    if (context := metadata.get("context")) is not None:
        settings, regime = context[_DIGEST_LENGTH : 2 * _DIGEST_LENGTH], context[2 * _DIGEST_LENGTH :]
        is_current = context.startswith(metadata["model"])
        transcript.context = Context(weights, settings, regime) if is_current else UNREPEATABLE
    if "handmade_from" in metadata:
        transcript.handmade_from = int(metadata["handmade_from"])
    elif metadata["version"] == "1" and transcript.length < int(metadata["tokens"]):
        transcript.handmade_from = transcript.length  # That version had ids only from `kvoffload.generate`.
    transcript.hooks = frozenset(metadata.get("hooks", "").split())
    if "moved_padding" in metadata:
        transcript.moved = MovedPadding(*json.loads(metadata["moved_padding"]))
    if "witness_end" in metadata:
        inputs = {name.rpartition(".")[2]: file.read(name) for name in file if name.startswith("witness.inputs.")}
        outputs = [file.read(name) for name in file if name.startswith("witness.outputs.")]
        transcript.witness = Witness(int(metadata["witness_end"]), inputs, outputs)
    return transcript


def _add_checkpoints(checkpoints: Checkpoints, entries: dict[str, Entry], metadata: dict[str, str]) -> None:
    metadata["checkpoints"] = json.dumps([(each.length, each.earliest, each.rows) for each in checkpoints.held])
    for each in checkpoints.held:
        entries |= {f"checkpoints.{each.length}.{name}": entry for name, entry in each.contents.entries().items()}


def _read_checkpoints(checkpoints: Checkpoints, file: Tensors) -> None:
    for length, earliest, rows in json.loads(file.metadata.get("checkpoints", "[]")):
        prefix = f"checkpoints.{length}."
        entries = {
            name.removeprefix(prefix): Entry(tuple(like.shape), like.dtype, map(file.read, [name]))
            for name in file
            if name.startswith(prefix) and (like := file.describe(name)) is not None
        }
        checkpoints.add(length, earliest, tuple(rows), entries)


def _check_belongs(cache: Saveable, file: Tensors, path: Path, digest: str) -> None:
    metadata = file.metadata
    if metadata["model"] != digest:
        raise KVOffloadError(
            f"{path} was saved from another model: a {metadata['model_type']} whose weights or dtype differ from "
            "this one's. Load it with that model, or use another file."
        )
    if metadata["windows"] != json.dumps(cache.windows):
        raise KVOffloadError(f"{path} was saved from another model: its layers have other sliding windows.")
    if not cache.is_int8 and any(name.endswith(".quantized") for name in file):
        raise KVOffloadError(f"{path} holds 8-bit KV. Load it into an OffloadedCache with kv_dtype='int8'.")
