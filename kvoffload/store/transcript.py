"""What a cache remembers of the inputs behind its KV, so that a later prompt can reuse a prefix."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Transcript:
    marks: Tensor
    """`[rows, tokens, 3]` integers on the CPU: the token, its part in the mask, and its position."""
    context: str
    """A digest of all else that the KV depends on, such as weights and adapters."""

    @property
    def length(self) -> int:
        return self.marks.shape[1]

    def truncated(self, length: int) -> "Transcript":
        return replace(self, marks=self.marks[:, :length])

    def with_rows(self, indices: list[int]) -> "Transcript":
        return replace(self, marks=self.marks[indices])

    def extended(self, marks: Tensor) -> "Transcript":
        return replace(self, marks=torch.cat((self.marks, marks), dim=1))

    def best_match(self, row: Tensor) -> tuple[int, int]:
        """The most tokens that one of the rows has in common with the start of `row`, and that row."""
        lengths = common_lengths(self.marks, row)
        return int(lengths.max()), int(lengths.argmax())


def common_lengths(rows: Tensor, row: Tensor) -> Tensor:
    """For each of `rows`, the length of its common prefix with `row`."""
    length = min(rows.shape[1], row.shape[0])
    return (rows[:, :length] == row[:length]).all(dim=2).cumprod(dim=1).sum(dim=1)
