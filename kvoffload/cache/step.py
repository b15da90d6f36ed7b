"""The record that declares a forward pass."""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from kvoffload.attention.working_set import WorkingSet

# A pass that nobody has declared counts as decoding up to this many tokens.
FEW_TOKENS = 16


class Kind(enum.Enum):
    PREFILL = enum.auto()
    """Reads part of a prompt. Offloaded KV is brought to the device, whose arithmetic is needed."""
    DECODE = enum.auto()
    """Adds a token, or a few. Offloaded KV is read as the cache's `decode` option says."""
    DRAFT = enum.auto()
    """Guesses from the working sets alone. Its KV is not exact, and must be taken back."""
    VERIFY = enum.auto()
    """Checks a draft of any length, and reads KV as decoding does."""

    @classmethod
    def for_tokens(cls, count: int) -> "Kind":
        return cls.DECODE if count <= FEW_TOKENS else cls.PREFILL


class Step(NamedTuple):
    """What one forward pass is for. Whoever starts the pass declares it, and the layers only read it."""

    kind: Kind
    rows: slice | None = None
    """The rows that take part, where a batch takes a step in groups."""
    only_fills: bool = False
    """Whether nobody needs the output, so that the pass may end at its last layer's keys and values."""
    repeated: int = 0
    """How many of its first tokens are stored already. They are computed again only to be compared."""
    ids: Tensor | None = None
    """The token ids that the model was given. Its decoder may get only their embeddings."""
    working_sets: Mapping[int, WorkingSet] | None = None
    """By layer, those that a draft attends to or that a verifying pass chooses again."""


class PassEnded(BaseException):
    """Ends a forward pass that has done all that it was for. No `except Exception` may swallow it."""
