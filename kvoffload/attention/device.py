"""One step's queries, attending to pieces that are on their device."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from device_maps.footprint import WINDOW_TILE
from kvoffload.attention import kernels
from kvoffload.attention.lens import Lens
from kvoffload.attention.partial import MASKED, Merger, Partial, Stack, join_queries, merge
from kvoffload.records import Layout, Piece, runs_of
from kvoffload.transfer.link import gather_rows

# The memory-efficient kernel indexes with 32 bits.
_MAX_FUSED_BYTES = 1 << 31
# Bounds the copies that some pieces need: widened to fp32, or gathered by row.
_MAX_COPIED_BYTES = 16 << 20


class Scoring(NamedTuple):
    """Which keys the queries of a step see, and how they are scored. Attention is always causal."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    padding: Tensor | None = None
    """`[batch, positions]`, true where a key may be seen."""
    sinks: Tensor | None = None
    """`[query_heads]`, a logit that takes part in the softmax and has no value."""
    lens: Lens | None = None
    """How the records are read, if not as the keys and values that were stored."""
    selected: Tensor | None = None
    """`[batch, queries, positions]`, true where sparse attention lets a query see a key. It implies causality."""
    indices: Tensor | None = None
    """The same as `[batch, queries, selected]` positions, or -1. A sparse layer turns them into the other fields."""
    is_chunked: bool = False
    """Whether `window` is the size of fixed chunks, and does not slide. A layer turns that into plain steps."""


class Queries:
    """Attends to one piece after another, with the kernel and the mask that each needs."""

    def __init__(self, query: Tensor, position: int, layout: Layout, scoring: Scoring) -> None:
        """`query` is `[batch, query_heads, queries, width]`, the first of them at `position`."""
        self._stored, layout = layout, layout if scoring.lens is None else scoring.lens.layout
        query = query.to(layout.dtype)
        self._backends = kernels.backends_for(query, layout.value_width)
        self._query = query.to(self._backends.dtype).contiguous().unflatten(1, (layout.heads, -1))
        self._position = position
        self._length = query.shape[2]
        self._layout = layout
        self._scoring = scoring
        padding = scoring.padding
        self._bias = None if padding is None else kernels.bias_from(padding, self._backends.dtype).unsqueeze(1)
        has_bias = padding is not None or scoring.selected is not None
        self._is_fused = kernels.is_fused(self._backends, has_bias=has_bias, softcap=scoring.softcap)
        self._kernel = functools.partial(kernels.attend, self._backends, scoring.scale, scoring.softcap)
        expands = scoring.lens is not None and scoring.lens.expand is not None
        self._decodes_plainly = self._length == 1 and self._is_fused and scoring.selected is None and not expands

    def attend(self, piece: Piece, merger: Merger) -> None:
        """Gives `merger` results that together cover `piece`."""
        records, lens = piece.records, self._scoring.lens
        is_ready = piece.rows is None and records.dtype == self._backends.dtype and records.nbytes <= _MAX_FUSED_BYTES
        if self._decodes_plainly and is_ready and records.nbytes:  # One kernel, as for most runs of most steps.
            bias = None if self._bias is None else self._bias_of(piece)
            merger.add(*self._kernel(self._query, *self._layout.split(records), bias, False))
        elif lens is None or not lens.converts(piece):
            self._attend_piece(piece, merger)
        else:
            for run in lens.runs(piece, self._stored, self._position):
                self._attend_piece(run, converted := Merger(eager=False))
                del run
                # All query heads are one group of the stored head, however many heads it was expanded to.
                by_stored_head = (self._stored.heads, -1)
                merger.add(Partial(*(part.flatten(1, 2).unflatten(1, by_stored_head) for part in converted.result())))
                del converted

    def _attend_piece(self, piece: Piece, merger: Merger) -> None:
        if (selected := self._scoring.selected) is not None:
            for run in runs_of([piece], self._max_bytes(piece)):
                bias = kernels.bias_from(selected[:, :, run.start : run.end], self._backends.dtype)
                merger.add(*self._attend(self._query, run, bias, causal=False))
            return
        if self._length > 1 and piece.start < self._position < piece.end:
            self._attend_piece(piece.between(piece.start, self._position), merger)
            piece = piece.between(self._position, piece.end)
        window = self._scoring.window
        if self._length > 1 and window is not None and piece.start <= self._position + self._length - 1 - window:
            merger.add(self._through_window(piece, window))
        elif self._length > 1 and piece.start == self._position:
            merger.add(*self._attend(self._query, piece, self._bias_of(piece), causal=True))
        else:
            for run in self._runs(piece):
                merger.add(*self._attend(self._query, run, self._bias_of(run), causal=False))

    def _runs(self, piece: Piece) -> Iterator[Piece]:
        for run in runs_of([piece], self._max_bytes(piece)):
            while self._bias is None and (step := kernels.cudnn_tokens(self._backends, self._length, len(run.records))):
                yield run.between(run.start, run.start + step)
                run = run.between(run.start + step, run.end)
            if run.start < run.end:
                yield run

    def _max_bytes(self, piece: Piece) -> int:
        is_gathered = piece.rows is not None and _repeated_rows(piece.rows) is None
        is_copied = is_gathered or piece.records.dtype != self._backends.dtype or not self._is_fused
        return _MAX_COPIED_BYTES if is_copied else _MAX_FUSED_BYTES

    def _bias_of(self, piece: Piece) -> Tensor | None:
        return None if self._bias is None else self._bias[:, :, piece.start : piece.end]

    def _through_window(self, piece: Piece, window: int) -> Partial:
        tiles = []
        for offset in range(0, self._length, WINDOW_TILE):
            query = self._query[:, :, :, offset : offset + WINDOW_TILE]
            first, count = self._position + offset, query.shape[3]
            seen = piece.between(first - window + 1, first + count)
            if seen.start >= seen.end:
                lse = query.new_full(query.shape[:4], MASKED, dtype=torch.promote_types(query.dtype, torch.float32))
                tiles.append(Partial(query.new_zeros((*query.shape[:4], self._layout.value_width)), lse))
                continue
            diagonal = first - seen.start
            band = query.new_ones((count, seen.end - seen.start), dtype=torch.bool)
            visible = band.tril_(diagonal).triu_(diagonal - window + 1).unsqueeze(0)
            if self._scoring.padding is not None:
                visible = visible & self._scoring.padding[:, None, seen.start : seen.end]
            tiles.append(merge(self._attend(query, seen, kernels.bias_from(visible, query.dtype), causal=False)))
        return join_queries(tiles)

    def _attend(self, query: Tensor, piece: Piece, bias: Tensor | None, *, causal: bool) -> list[Partial | Stack]:
        records, repeats = piece.records, 1
        if piece.rows is not None:
            if repeated := _repeated_rows(piece.rows):
                stored, repeats = repeated
                records = records[:, stored]
            else:
                records = gather_rows(piece)
        keys, values = self._layout.split(records)

        def run(query: Tensor, bias: Tensor | None) -> list[Partial | Stack]:
            return self._kernel(query, keys, values, bias, causal)

        if repeats == 1:
            return run(query, bias)
        if bias is None:
            # Batch rows that share a stored row form one larger group, so that its KV is read once.
            shared = merge(run(query.unflatten(0, (-1, repeats)).transpose(1, 2).flatten(2, 3), None))
            return [Partial(*(part.unflatten(2, (repeats, -1)).transpose(1, 2).flatten(0, 1) for part in shared))]
        bias = bias.expand(query.shape[0], -1, -1)
        each = [merge(run(query[turn::repeats], bias[turn::repeats])) for turn in range(repeats)]
        return [Partial(*(torch.stack(parts, dim=1).flatten(0, 1) for parts in zip(*each, strict=True)))]


def _repeated_rows(rows: tuple[int, ...]) -> tuple[slice, int] | None:
    """`rows` as evenly spaced stored rows that are each read by the same number of neighbours, if it is so."""
    repeats = rows.count(rows[0])
    stored = range(rows[0], rows[-1] + 1, max(1, rows[repeats] - rows[0]) if repeats < len(rows) else 1)
    if rows != tuple(row for row in stored for _ in range(repeats)):
        return None
    return slice(stored.start, stored.stop, stored.step), repeats
