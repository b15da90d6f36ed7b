"""Chunked attention, in which a query sees only its own chunk. A row's chunks begin after its left padding."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from kvoffload.attention.device import Scoring
from kvoffload.records import Piece


def within_chunks(
    pieces: list[Piece], query: Tensor, scoring: Scoring
) -> Iterator[tuple[list[Piece], Tensor, Scoring]]:
    """The step as steps of plain causal attention, cut wherever a row begins a chunk of `scoring.window` tokens."""
    size, padding, end = scoring.window, scoring.padding, pieces[-1].end
    assert size is not None
    position, plain = end - query.shape[2], scoring._replace(window=None, is_chunked=False)
    left = None if padding is None else (padding.cumsum(dim=1) == 0).sum(dim=1, keepdim=True)
    # One query is never cut, so decoding need not wait for the padding.
    offsets = [0] if left is None or position + 1 == end else left.view(-1).tolist()
    cuts = {cut for offset in offsets for cut in range(position + (offset - position) % size, end, size)}
    for start, stop in pairwise(sorted({position, end, *cuts})):
        first = start - start % size
        if padding is not None and left is not None:
            first, positions = start - size + 1, torch.arange(padding.shape[1], device=padding.device)
            plain = plain._replace(padding=padding & (positions >= start - (start - left) % size))
        seen = [piece.between(first, stop) for piece in pieces if piece.end > first and piece.start < stop]
        yield seen, query[:, :, start - position : stop - position], plain
