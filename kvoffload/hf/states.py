"""What `update` returns inside a model: the deferred keys and values of one layer in one step."""

from typing import Any

import torch
from torch import Tensor

from kvoffload.attention.device import Scoring
from kvoffload.hf import ops
from kvoffload.hf.deferred import Deferred, device_move
from kvoffload.hf.layer import BlockLayer
from kvoffload.hf.sparse import SparseLayer
from kvoffload.records import Piece


class Update:
    """Eager code appends at once and holds the `pieces`. Traced code leaves that to the op that attends."""

    def __init__(self, layer: BlockLayer, keys: Tensor, values: Tensor, pieces: list[Piece] | None) -> None:
        self.layer = layer
        self.keys, self.values = keys, values
        self.pieces = pieces
        self.is_appended = pieces is not None
        self.end = pieces[-1].end if pieces else None
        """The layer's length, unless the step is traced."""
        self.tensors: tuple[Tensor, Tensor] | None = None

    def like(self, is_values: bool) -> Tensor:
        """A tensor with the heads, width, dtype and device of the keys or the values."""
        return self.values if is_values else self.keys

    def attend(self, query: Tensor, scoring: Scoring) -> Tensor | None:
        """The output of attention, or `None` where the model needs real tensors after all."""
        assert self.pieces is not None
        return self.layer.attend(self.pieces, query, scoring)

    def attend_in_graph(self, query: Tensor, scoring: Scoring, dense_mask: Tensor | None = None) -> Tensor | None:
        append, self.is_appended = not self.is_appended, True
        return ops.attend(self.layer, query, self.keys, self.values, scoring, dense_mask, append=append)

    @torch.compiler.disable
    def whole(self) -> tuple[Tensor, Tensor]:
        if self.tensors is None:
            if self.pieces is None:
                self.pieces = self.layer.traced_pieces(self.keys, self.values, append=not self.is_appended)
                self.is_appended = True
            self.tensors = self.layer.read_whole(self.pieces, self.keys, self.values)
        return self.tensors


class DeferredStates(Deferred):
    """Stands for all of a layer's keys, or all of its values."""

    def __init__(self, update: Update, is_values: bool) -> None:
        self.update = update
        self.is_values = is_values

    def tensor(self) -> Tensor:
        return self.update.whole()[self.is_values]

    @property
    def shape(self) -> torch.Size:
        layer, pieces, (batch_size, _, num_new, _) = self.update.layer, self.update.pieces, self.update.keys.shape
        if pieces is not None:
            length = pieces[-1].end - pieces[0].start
        elif isinstance(layer, SparseLayer):
            length = layer.length_in_graph(num_new)
        else:
            return self.tensor().shape
        _, heads, _, width = self.update.like(self.is_values).shape
        return torch.Size((batch_size, heads, length, width))

    @property
    def dtype(self) -> torch.dtype:
        return self.update.like(self.is_values).dtype

    @property
    def device(self) -> torch.device:
        return self.update.keys.device

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return self if device_move(args, kwargs) == self.device else self.tensor().to(*args, **kwargs)


def stand_ins(layer: BlockLayer, keys: Tensor, values: Tensor, pieces: list[Piece] | None) -> tuple[Any, Any]:
    update = Update(layer, keys, values, pieces)
    return DeferredStates(update, False), DeferredStates(update, True)


def untouched_update(keys: object, values: object) -> Update | None:
    """The update that these are the stand-ins of, unless the model has had the real tensors to change."""
    if not (isinstance(keys, DeferredStates) and isinstance(values, DeferredStates)):
        return None
    is_pair = keys.update is values.update and values.is_values and not keys.is_values
    return keys.update if is_pair and keys.update.tensors is None else None
