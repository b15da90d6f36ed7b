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


_NO_MARKS = torch.empty((1, 0, len(Mark)), dtype=torch.long, device="cpu")
# Added to the content of a token that no prompt should match.
_SPOILED = 1 << 62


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
        self._marks = _NO_MARKS
        self._pending: list[tuple[int, Fetch | list[Tensor]]] = []
        """What was noted since `collect`: each start, with its marks and any `num_seen`."""

    @property
    def marks(self) -> Tensor:
        """On the CPU. It is never changed in place, so forks share it."""
        self.collect()
        return self._marks

    def collect(self) -> None:
        """Waits for the marks that are on their way from a GPU, and joins all parts."""
        if not self._pending:
            return
        parts = [(start, part.result() if isinstance(part, Fetch) else part) for start, part in self._pending]
        marks = torch.cat([self._marks] * bool(self._marks.shape[1]) + [part[0] for _, part in parts], dim=1)
        if counted := [(start, part[1]) for start, part in parts if len(part) > 1]:
            starts = torch.tensor([start for start, _ in counted], device="cpu")
            expected = (marks[..., Mark.ROLE] % 2).cumsum(dim=1)[:, starts - 1]
            marks[:, starts, Mark.CONTENT] += _SPOILED * (torch.stack([seen for _, seen in counted], dim=1) != expected)
        self._marks, self._pending = marks, []

    def note(self, start: int, marks: Tensor, num_seen: Tensor | None = None) -> None:
        """Records the tokens from `start` on, unless some before them are unknown.

        `num_seen` counts, for each row, the earlier tokens that the mask showed. If it hid any that were recorded as
        text, or showed padding, the new KV is not that of any prompt.
        """
        if start < self.length:
            self.truncate(start)
        if start == self.length and (not start or len(marks) == self._num_rows):
            self._num_rows = len(marks)
            if len(self._pending) >= _MAX_PARTS:
                self.collect()
            part = [marks] if num_seen is None or not start else [marks, num_seen.to(marks.device)]
            self._pending.append((start, Fetch(*part) if marks.is_cuda else list(map(Tensor.cpu, part))))
            self.length += marks.shape[1]

    def note_generated(self, ids: Tensor, last_positions: Tensor) -> None:
        """Records plain text that follows the known tokens."""
        positions = last_positions + torch.arange(1 - ids.shape[1], 1, device=ids.device)
        self.note(self.length, text_marks(ids, positions, torch.ones_like(ids)))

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
        self._marks, self._pending = source.marks, []
        self.length, self.context, self.witness = source.length, source.context, source.witness
        self.handmade_from, self._num_rows = source.handmade_from, source._num_rows
        self.hooks, self.moved = source.hooks, source.moved

    def truncate(self, length: int) -> None:
        if length < self.length:
            self._marks, self._pending, self.length = self.marks[:, :length] if length else _NO_MARKS, [], length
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
            self._marks, self._num_rows = self.marks[indices], len(indices)


def text_marks(ids: Tensor, positions: Tensor, roles: Tensor) -> Tensor:
    """Of tokens that have nothing but an id and a position."""
    positions = positions.to(ids.device).expand_as(ids)
    return torch.stack((ids, roles.to(ids.device), positions, ids, positions), dim=2).long()


def num_shown(mask: Tensor | None, end: int, like: Tensor) -> Tensor:
    """For each row of `like`, how many of the first `end` tokens `mask` shows."""
    return like.new_full(like.shape[:1], end, dtype=torch.long) if mask is None else mask[:, :end].count_nonzero(dim=1)


def common_lengths(rows: Tensor, row: Tensor) -> Tensor:
    """For each of `rows`, the length of its common prefix with `row`."""
    length = min(rows.shape[1], row.shape[0])
    return (rows[:, :length] == row[:length]).all(dim=2).cumprod(dim=1).sum(dim=1)
