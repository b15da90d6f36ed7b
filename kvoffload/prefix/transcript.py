"""What a cache remembers of the inputs behind its KV."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from kvoffload.prefix.fingerprint import Context
from kvoffload.transfer.link import Fetch

# Marks that wait on a GPU are collected this seldom, so that decoding does not wait for them.
_MAX_PARTS = 256


class Mark(enum.IntEnum):
    """The integers that describe a token. Marks are tensors of `[rows, tokens, len(Mark)]`."""

    CONTENT = 0
    """The id, or a hash of the embedding, mixed with any other input that the token has."""
    ROLE = 1
    """1 unless the token is padding, plus 2 if it attends to the next token, as inside some images."""
    POSITION = 2
    """Or a hash of it, where positions have several axes."""
    ID = 3
    """-1 where only an embedding was given."""
    LAST_AXIS = 4
    """Of the position. The positions of later text follow on from it."""


SAME_KV = slice(Mark.CONTENT, Mark.POSITION + 1)
"""The marks that must be equal, in a token and all before it, for its KV to be."""


class Witness(NamedTuple):
    """The first few tokens of a row as the decoder got them, and what each layer made of them."""

    end: int
    inputs: dict[str, Tensor]
    outputs: list[Tensor]


class MovedPadding(NamedTuple):
    """The rows' left padding is stored behind their first `start` tokens. No token from `end` on has moved."""

    start: int
    end: int
    is_cut: bool = False
    """Whether the sequence was cut before `end`, so that its rows are no longer prefixes of the user's."""


class Transcript:
    """Which tokens a sequence holds, and under which model they were computed. It follows the sequence's changes.

    It can be shorter than the sequence: a compiled graph adds tokens unseen. Those are never reused.
    """

    def __init__(self) -> None:
        self.length = 0
        self.context: Context | None = None
        """`None` while the sequence is so short that computing it again costs less than checking the model."""
        self.witness: Witness | None = None
        self.handmade_from: int | None = None
        """Where KV begins that the user has written or edited, and that no prompt accounts for."""
        self.hooks = frozenset[str]()
        """The digests of the hooks that changed something while the KV was computed."""
        self.moved: MovedPadding | None = None
        self._num_rows = 0
        self._parts: list[Tensor | Fetch] = []

    @property
    def marks(self) -> Tensor:
        """On the CPU. It is never changed in place, so forks share it."""
        self.collect()
        return self._parts[0] if self._parts else torch.empty((1, 0, len(Mark)), dtype=torch.long, device="cpu")  # type: ignore[return-value]

    def collect(self) -> None:
        """Waits for the marks that are on their way from a GPU, and joins all parts."""
        if len(self._parts) > 1 or (self._parts and isinstance(self._parts[0], Fetch)):
            parts = [part.result()[0] if isinstance(part, Fetch) else part for part in self._parts]
            self._parts = [torch.cat(parts, dim=1)]

    def note(self, start: int, marks: Tensor) -> None:
        """Records the tokens from `start` on, unless some before them are unknown."""
        if start < self.length:
            self.truncate(start)
        if start == self.length and (not start or len(marks) == self._num_rows):
            self._num_rows = len(marks)
            if len(self._parts) >= _MAX_PARTS:
                self.collect()
            self._parts.append(Fetch(marks) if marks.is_cuda else marks.cpu())
            self.length += marks.shape[1]

    def note_generated(self, ids: Tensor, last_positions: Tensor) -> None:
        """Records plain text that follows the known tokens."""
        positions = last_positions + torch.arange(1 - ids.shape[1], 1, device=ids.device)
        self.note_text(self.length, ids, positions, None)

    def note_text(self, start: int, ids: Tensor, positions: Tensor, shown: Tensor | None) -> None:
        """`note` for tokens that have nothing but an id and a position. `shown` is 0 at padding."""
        roles = torch.ones_like(ids) if shown is None else shown.to(ids.device) != 0
        positions = positions.to(ids.device).expand_as(ids)
        self.note(start, torch.stack((ids, roles, positions, ids, positions), dim=2).long())

    def note_handmade(self, start: int) -> None:
        self.handmade_from = start if self.handmade_from is None else min(start, self.handmade_from)

    def best_matches(self, rows: Tensor, compared: slice) -> tuple[int, list[int]]:
        """How many first tokens each of `rows` has in common with a recorded row, and which recorded rows."""
        if not self.length:
            return 0, [0] * len(rows)
        recorded = self.marks[..., compared]
        lengths = torch.stack([common_lengths(recorded, row) for row in rows])
        return int(lengths.amax(dim=1).min()), lengths.argmax(dim=1).tolist()

    def take(self, source: "Transcript") -> None:
        self._parts = [source.marks] if source.length else []
        self.length, self.context, self.witness = source.length, source.context, source.witness
        self.handmade_from, self._num_rows = source.handmade_from, source._num_rows
        self.hooks, self.moved = source.hooks, source.moved

    def truncate(self, length: int) -> None:
        if length < self.length:
            self._parts, self.length = [self.marks[:, :length]] if length else [], length
        if not length:
            self.context, self.hooks = None, frozenset()
        if self.moved is not None and length < self.moved.end:
            self.moved = self.moved._replace(is_cut=True) if length else None
        if self.witness is not None and length < self.witness.end:
            self.witness = None
        if self.handmade_from is not None and length <= self.handmade_from:
            self.handmade_from = None

    def select_rows(self, indices: list[int]) -> None:
        if self.length:
            self._parts, self._num_rows = [self.marks[indices]], len(indices)


def common_lengths(rows: Tensor, row: Tensor) -> Tensor:
    """For each of `rows`, the length of its common prefix with `row`."""
    length = min(rows.shape[1], row.shape[0])
    return (rows[:, :length] == row[:length]).all(dim=2).cumprod(dim=1).sum(dim=1)
