"""What `update` returns inside a model: the deferred keys and values of one layer in one step."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kvoffload.adapter import ops
from kvoffload.adapter.deferred import Deferred, device_move
from kvoffload.attention.device import Scoring
from kvoffload.records import Piece

if TYPE_CHECKING:
    from kvoffload.adapter.layer import BlockLayer


class Update:
    """Eager code appends at once and holds the `pieces`. Traced code leaves that to the op that attends."""

    def __init__(self, layer: "BlockLayer", keys: Tensor, values: Tensor, pieces: list[Piece] | None) -> None:
        self.layer = layer
        self.keys, self.values = keys, values
        self.pieces = pieces
        self.is_appended = pieces is not None
        self.tensors: tuple[Tensor, Tensor] | None = None

    def attend(self, query: Tensor, scoring: Scoring, dense_mask: Tensor | None = None) -> Tensor:
        if self.pieces is not None:
            return self.layer.attend(self.pieces, query, scoring)
        append, self.is_appended = not self.is_appended, True
        return ops.attend(self.layer, query, self.keys, self.values, scoring, dense_mask, append=append)

    @torch.compiler.disable
    def whole(self) -> tuple[Tensor, Tensor]:
        if self.tensors is None:
            if self.pieces is None:
                self.pieces = self.layer.step(self.keys, self.values, append=not self.is_appended)
                self.is_appended = True
            self.tensors = self.layer.read_whole(self.pieces, self.keys, self.values)
        return self.tensors


class DeferredStates(Deferred):
    def __init__(self, update: Update, *, is_values: bool) -> None:
        self.update = update
        self.is_values = is_values

    def tensor(self) -> Tensor:
        return self.update.whole()[self.is_values]

    @property
    def shape(self) -> torch.Size:
        if (pieces := self.update.pieces) is None:
            return self.tensor().shape
        batch_size, heads, _, width = self._new.shape
        return torch.Size((batch_size, heads, pieces[-1].end - pieces[0].start, width))

    @property
    def dtype(self) -> torch.dtype:
        return self._new.dtype

    @property
    def device(self) -> torch.device:
        return self._new.device

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return self if device_move(args, kwargs) == self.device else self.tensor().to(*args, **kwargs)

    @property
    def _new(self) -> Tensor:
        return self.update.values if self.is_values else self.update.keys
