"""One prompt as several files, so that prompts share those of a common prefix. docs/many-documents.md has the format.

A *head* is a saved cache, less what it can share: *parts* hold the KV and the marks of ranges of its tokens, and each
checkpoint has a file. No file ever changes.
"""

import json
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from device_maps.errors import KVOffloadError
from kvoffload.prefix import files
from kvoffload.prefix.index import Starts
from kvoffload.prefix.saved_layers import record_names
from kvoffload.records import BLOCK_BYTES, Tier, bytes_of, runs_of
from kvoffload.store import sizing
from kvoffload.store.quantized import QuantizedStore
from kvoffload.store.store import Store
from kvoffload.transfer.link import wait_until_written
from kvoffload.transfer.tensor_file import Entry, Stamp, TensorFile

HEAD, PART = ".v1.head", ".v1.part"
# Loading opens all the parts of a prompt at once. Beyond this many, the last are written again as one.
_MOST_SPANS = 48
# A prompt that needs less than this fraction of a part does not keep all of it on the disk.
_LEAST_USE = 1 / 8
# Where the CPU computes, it reads a part of this size in the page cache. Filling new memory would take far longer
# than the first token does.
MAPPED_BYTES = 64 << 20


class Span(NamedTuple):
    """The tokens that a prompt takes from a part, which holds those from `start` to `held_end`."""

    name: str
    start: int
    end: int
    held_end: int


@dataclass(frozen=True, eq=False)
class Head:
    """What is known of a prompt in the folder without reading its KV."""

    name: str
    key: bytes
    starts: Starts
    spans: list[Span]
    checkpoints: dict[int, str]
    """The file of each, by its length."""

    @property
    def parts(self) -> list[str]:
        return [*(span.name for span in self.spans), *self.checkpoints.values()]

    @classmethod
    def read(cls, path: Path) -> Self:
        """The checksum is left until the prompt is loaded, so anything in the header may be wrong."""
        with path.open("rb") as opened:
            try:
                file = TensorFile(opened)
                starts, spans, checkpoints = (json.loads(file.metadata[name]) for name in ("starts", "spans", "files"))
                return cls(
                    path.name,
                    bytes(bytes_of(file.read("key", 0, path.stat().st_size))),
                    [(int(earliest), int(latest)) for earliest, latest in starts],
                    [Span(Path(name).name, *map(int, bounds)) for name, *bounds in spans],
                    {int(length): Path(name).name for length, name in checkpoints.items()},
                )
            except (KeyError, ValueError, TypeError, AttributeError, IndexError, RuntimeError) as error:
                raise Damaged(path) from error


class Damaged(KVOffloadError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is missing, truncated or damaged.")
        self.name = path.name


class NewFile(NamedTuple):
    name: str
    entries: dict[str, Entry]
    metadata: dict[str, str]


def split(
    cache: files.Saveable, digest: str, key: bytes, starts: Starts, spans: list[Span], checkpoints: Mapping[int, str]
) -> tuple[Head, list[NewFile]]:
    """The files that a cache of one row needs, the head last. It has `spans` and `checkpoints` on the disk already."""
    entries, metadata = files.contents(cache, digest)
    sequence, growing = cache.sequence, dict[str, Store]()
    end = min(sequence.length, cache.transcript.length)
    for store in sequence.stores + sequence.cross_stores:
        position, is_int8 = store.first, isinstance(store, QuantizedStore)
        for name in filter(entries.__contains__, record_names(store.index)):
            entries[name] = _records(store, position, position := position + entries[name].shape[0], entries[name])
        if store.window is None and store.length == sequence.length and store not in sequence.cross_stores:
            name = record_names(store.index)[not is_int8]  # Exact tokens behind 8-bit ones are not final.
            growing[name], end = store, min(end, entries[name].shape[0] if name in entries else 0)
    spans = _kept(spans, end)
    start, new = spans[-1].end if spans else 0, []
    marks = {name: next(iter(entries[name].parts)).T for name in files.MARKS}
    if start < end:
        body = {name: _records(store, start, end, entries[name]) for name, store in growing.items()}
        new.append(NewFile(_new_name(PART), body | {name: Entry.of(marks[name][start:end]) for name in marks}, {}))
        spans = [*spans, Span(new[0].name, start, end, end)]
    for name in growing.keys() & entries.keys():
        entries[name] = _records(growing[name], end, entries[name].shape[0], entries[name])
    entries |= {name: Entry.of(mark[end:]) for name, mark in marks.items()}
    names = {}
    for length in (checkpoint.length for checkpoint in cache.checkpoints.held):
        own = {name: entries.pop(name) for name in list(entries) if name.startswith(f"checkpoints.{length}.")}
        names[length] = checkpoints.get(length) or _new_name(PART)
        new += [] if length in checkpoints else [NewFile(names[length], own, {})]
    head = Head(_new_name(HEAD), key, starts, spans, names)
    entries["key"] = Entry.of(torch.frombuffer(bytearray(key), dtype=torch.uint8))
    metadata |= {"format": f"{files.FORMAT}-head"}
    metadata |= {"starts": json.dumps(starts), "spans": json.dumps(spans), "files": json.dumps(names)}
    return head, [*new, NewFile(head.name, entries, metadata)]


def _new_name(suffix: str) -> str:
    return uuid.uuid4().hex + suffix


def _kept(spans: list[Span], end: int) -> list[Span]:
    """Those of `spans` that are worth referring to, for the tokens before `end`."""
    spans = clipped(spans, end)
    if spans and spans[-1].end - spans[-1].start < _LEAST_USE * (spans[-1].held_end - spans[-1].start):
        spans.pop()
    if len(spans) >= _MOST_SPANS:
        del spans[-sizing.num_to_merge([span.end - span.start for span in spans]) :]
    return spans


def clipped(spans: list[Span], end: int) -> list[Span]:
    return [span._replace(end=min(span.end, end)) for span in spans if span.start < end]


def _records(store: Store, start: int, end: int, like: Entry) -> Entry:
    """Some tokens of the store's one row. It takes no staging, which is the running call's to use."""

    def parts() -> Iterator[Tensor]:
        for run in runs_of([piece.between(start, end) for piece in store.pieces(start)], BLOCK_BYTES):
            if run.tier is Tier.HOST:
                wait_until_written(run)
            records, (row,) = run.on_disk.map(run.records) if run.on_disk else run.records, run.rows or (0,)
            yield records[:, row : row + 1].cpu()

    return Entry((end - start, *like.shape[1:]), like.dtype, parts())


class Joined:
    """Reads a head and its parts as the one saved cache that they stand for."""

    def __init__(self, head: TensorFile, spans: list[tuple[TensorFile, int]], others: list[TensorFile]) -> None:
        """Each of `spans` is a part, and how many of its tokens are used."""
        self.metadata = head.metadata
        self.mapped: set[Stamp] = set()
        """The files that `views` has given views of."""
        self._sources: dict[str, list[tuple[TensorFile, int]]] = {}
        for file in (head, *others):
            for name in file:
                earlier = [(part, count) for part, count in spans if name in part and name != "checksum"]
                self._sources[name] = [*earlier, (file, len(file.describe(name)))]

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def describe(self, name: str) -> Tensor:
        sources = self._sources[name]
        last = sources[-1][0].describe(name)
        whole = torch.empty((sum(count for _, count in sources), *last.shape[1:]), dtype=last.dtype, device="meta")
        return whole.T if name in files.MARKS else whole

    def views(self, name: str) -> Iterator[Tensor]:
        for file, count in self._sources[name][:-1]:
            if (view := next(file.views(name), None)) is None:
                return
            self.mapped.add(file.stamp)
            yield view[:count]

    def read(self, name: str, start: int = 0, end: int | None = None) -> Tensor:
        sources, bounds = self._sources[name], [0]
        for _, count in sources:
            bounds.append(bounds[-1] + count)
        end = bounds[-1] if end is None else end
        runs = [
            file.read(name, max(start, low) - low, min(end, high) - low)
            for (file, _), (low, high) in zip(sources, pairwise(bounds), strict=True)
            if max(start, low) < min(end, high)
        ] or [sources[-1][0].read(name, 0, 0)]
        whole = runs[0] if len(runs) == 1 else torch.cat(runs)
        return whole.T if name in files.MARKS else whole


@contextmanager
def joined(folder: Path, head: Head) -> Iterator[Joined]:
    """Checks every byte first. A file that is open stays whole, whatever another process removes meanwhile."""
    with ExitStack() as stack:
        opened = {}
        try:
            for name in (head.name, *head.parts):
                opened[name] = TensorFile(stack.enter_context((folder / name).open("rb")))
            for name in opened:
                opened[name].verify()
        except (FileNotFoundError, KVOffloadError) as error:
            raise Damaged(folder / name) from error
        spans = [(opened[span.name], span.end - span.start) for span in head.spans]
        for part, _ in spans:
            if part.stamp.size >= MAPPED_BYTES and sys.platform != "win32":  # There it could not be removed.
                part.map()
        yield Joined(opened[head.name], spans, [opened[name] for name in head.checkpoints.values()])
