"""The few tokens of a layer that a draft attends to, and how a verifying pass chooses them."""

import math

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad

from kvoffload.attention.device import Scoring
from kvoffload.records import Layout, Piece, allocate, allocate_records, runs_of
from kvoffload.store.store import Store
from kvoffload.transfer.link import gather_rows, send

# Tuned on granite-4.0-350m at 16,000 tokens. Weights are logarithms of softmax weights.
_RECENT_TOKENS = 128
# Quotations move forward, so a token lends part of its weight to those that follow.
_LENT_TO = 24
_LENT = math.log(0.03)
# What a chosen token loses at each pass that does not weigh it as much again.
_FADING = 1.0
_ALWAYS = 1e4
# Empty slots count up from here, so that every head fills them in the same order and one mask serves all.
_EMPTY = -4e6
_BOOKKEEPING_BYTES = 8
_MAX_SCORES = 1 << 22
_MAX_COPIED_BYTES = 32 << 20


def _is_quantized(store: Store) -> bool:
    """Twice the tokens in 8 bits guess better, but only the host kernel reads them without making a wider copy."""
    layout = store.layout
    is_latent = layout.key_width != layout.value_width  # Its records are read as one key, which two scales prevent.
    return store.device.type == "cpu" and layout.dtype != torch.float64 and not is_latent


def token_bytes(store: Store) -> tuple[int, int]:
    """What a chosen token of a working set takes, and what a new one does, over all rows and heads."""
    layout = store.layout
    exact = layout.width * layout.dtype.itemsize
    chosen = (layout.quantized_width if _is_quantized(store) else exact) + _BOOKKEEPING_BYTES
    return store.batch_size * (layout.heads * chosen + 1), store.batch_size * (layout.heads * exact + 1)


class WorkingSet:
    """Copies of the tokens that each KV head weighed most, and of those that are new since, on the layer's device.

    A draft step attends to `with_new` alone. A verifying pass calls `begin`, then `offer` for each run of the layer's
    KV while it has that at hand, and then `end`. Nothing here can change an answer, only how good the drafts are.
    """

    def __init__(self, store: Store, num_chosen: int, num_new: int) -> None:
        """It takes one more new token's room, for the writes that a GPU cannot skip."""
        layout, device, heads = store.layout, store.device, (store.batch_size, store.layout.heads)
        self._layout, self._uploads, self._num_chosen = layout, store.ledger.uploads, num_chosen
        if _is_quantized(store):
            self._records = allocate_records((num_chosen, *heads, layout.quantized_width), torch.int8, device)
            self._new = allocate((num_new, *heads, layout.width), layout.dtype, device=device)
        else:  # In one buffer, which one kernel attends to.
            self._records = allocate_records((num_chosen + num_new + 1, *heads, layout.width), layout.dtype, device)
            self._new = self._records[num_chosen:-1]
        self._records.zero_()
        self._visible = allocate((store.batch_size, num_chosen + num_new), torch.bool, device=device).fill_(True)
        self._positions = torch.full((*heads, num_chosen), -1, dtype=torch.int32, device=device)
        self._weights = torch.arange(num_chosen, dtype=torch.float32, device=device).add_(_EMPTY).repeat(*heads, 1)
        self._new_start = store.length
        self._is_filled = False

    def with_new(self, pieces: list[Piece], count: int, scoring: Scoring) -> tuple[list[Piece], Scoring]:
        """Adds the last `count` tokens of `pieces`, and returns what their queries see in place of those."""
        start = pieces[-1].end - count
        if not 0 <= start - self._new_start <= len(self._new) - count:
            self._new_start = start  # The model has read this layer's last pass whole, and so past `end`.
        num_new, records = start - self._new_start + count, self._records
        self._new[num_new - count : num_new].copy_(pieces[-1].records[-count:])
        if self._is_filled and records.dtype != torch.int8:
            seen = [Piece(records[: self._num_chosen + num_new], 0)]
        else:
            seen = [Piece(records, 0)] * self._is_filled + [Piece(self._new[:num_new], self._num_chosen)]
        return seen, scoring._replace(window=None, padding=None if scoring.padding is None else self._visible)

    def begin(self, position: int) -> None:
        """For a pass whose first query is at `position`."""
        self._position = position
        if self._is_filled and position != self._new_start:  # Not for a later layer that reads the same KV.
            # A weight above 1 shows a baseline that was too low, as that of the first pass is by far.
            self._weights -= self._weights.amax(dim=2, keepdim=True).clamp_(min=0).add_(_FADING)

    def weigh(self, piece: Piece, query: Tensor, baseline: Tensor, scoring: Scoring) -> None:
        """`offer` for a piece on the device. `baseline` is about each query's log-sum-exp, as in a `Partial`."""
        layout = self._layout if scoring.lens is None else scoring.lens.layout
        grouped = (query.to(layout.dtype) * scoring.scale).reshape(len(query), layout.heads, -1, layout.key_width)
        baseline = baseline.flatten(2).unsqueeze(3).to(layout.dtype)
        step = max(1, _MAX_SCORES // baseline.numel())
        for run in runs_of([piece.between(0, self._position)], _MAX_COPIED_BYTES):
            run, tiles = Piece(_exact(gather_rows(run), self._layout), run.start), []
            for keys in layout.split(run.records)[0].split(step, dim=2):
                scores = grouped @ keys.mT
                if scoring.softcap is not None:
                    scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
                tiles.append(scores.sub_(baseline).amax(dim=2))
            weights = torch.cat(tiles, dim=2).float()
            if scoring.padding is not None:
                weights.masked_fill_(~scoring.padding[:, None, run.start : run.end], -math.inf)
            self.offer([run], weights)

    def offer(self, pieces: list[Piece], weights: Tensor) -> None:
        """Takes the tokens that outweigh those it has.

        `weights` is `[rows, kv_heads, tokens]` from the first piece's start, and -inf for tokens that are not offered.
        """
        start, device = pieces[0].start, self._records.device
        weights = weights[:, :, : max(self._position - start, 0)]
        if not weights.shape[2]:
            return
        slots = self._admit(start, weights if weights.device == device else send(weights, device))
        slots = slots.permute(2, 0, 1).to(pieces[0].records.device)
        for piece in pieces:
            piece = piece.between(0, self._position)
            self._copy(piece, slots[piece.start - start : piece.end - start])

    def end(self, pieces: list[Piece], count: int) -> None:
        """The pass's own `count` tokens become the first new ones. Those that are taken back are written over."""
        self._new_start, self._is_filled = self._position, True
        self._new[:count].copy_(pieces[-1].records[-count:])
        self._visible[:, : self._num_chosen] = self._positions[:, 0] >= 0

    def _admit(self, start: int, weights: Tensor) -> Tensor:
        """The slot for each offered token, or -1. All shapes are fixed, so that the host does not wait for a GPU."""
        count, size = weights.shape[2], self._num_chosen
        lent = max_pool1d(pad(weights, (_LENT_TO, 0), value=-math.inf), _LENT_TO + 1, stride=1).add_(_LENT)
        # One more column, for the slots whose tokens are elsewhere.
        weights = pad(torch.where(weights > -math.inf, weights.maximum(lent), weights), (0, 1), value=-math.inf)
        held = (self._positions - start).clamp_(-1, count).remainder_(count + 1).long()
        ranks = torch.cat((self._weights.maximum(weights.gather(2, held)), weights.scatter(2, held, -math.inf)), dim=2)
        offered = torch.arange(start, start + count + 1, dtype=torch.int32, device=weights.device)
        positions = torch.cat((self._positions, offered.expand_as(weights)), dim=2)
        is_recent = positions >= max(self._position - min(_RECENT_TOKENS, size // 4), 0)
        best = ranks.add(is_recent, alpha=_ALWAYS).topk(size, dim=2, sorted=False).indices
        is_kept = torch.zeros_like(is_recent).scatter_(2, best, True)
        # The n-th token that comes takes the slot of the n-th that goes. Place 0 is for all the others.
        goes, comes = ~is_kept[:, :, :size], is_kept[:, :, size:-1]
        going, coming = goes.cumsum(2).mul_(goes), comes.cumsum(2).mul_(comes)
        numbers = torch.arange(size + count, device=weights.device).expand(*weights.shape[:2], -1)
        freed = numbers.new_zeros((*weights.shape[:2], size + 1)).scatter_(2, going, numbers[:, :, :size])
        arrived = torch.zeros_like(freed).scatter_(2, coming, numbers[:, :, size:])
        sources = torch.where(goes, arrived.gather(2, going), numbers[:, :, :size])
        self._weights, self._positions = ranks.gather(2, sources), positions.gather(2, sources)
        return freed.gather(2, coming).masked_fill_(~comes, -1)

    def _copy(self, piece: Piece, slots: Tensor) -> None:
        """`slots` is `[tokens, rows, kv_heads]`, and lies where `piece` does."""
        target, records = self._records, piece.records
        if not records.is_cpu:
            rows, heads = (torch.arange(size, device=target.device) for size in target.shape[1:3])
            target[slots, rows[:, None], heads] = records
            return
        tokens, rows, heads = (slots >= 0).nonzero(as_tuple=True)
        stored = rows if piece.rows is None else torch.tensor(piece.rows, device="cpu")[rows]
        places = (slots[tokens, rows, heads] * target.shape[1] + rows) * target.shape[2] + heads
        taken = records.flatten(0, 2).index_select(0, (tokens * records.shape[1] + stored) * records.shape[2] + heads)
        self._uploads.bytes += 0 if target.is_cpu else taken.nbytes
        taken = taken.to(target.device)[:, None, None]
        if taken.dtype != target.dtype:
            taken = self._layout.quantize(taken) if target.dtype == torch.int8 else _exact(taken, self._layout)
        target.flatten(0, 2).index_copy_(0, places.to(target.device), taken.flatten(0, 2))


def _exact(records: Tensor, layout: Layout) -> Tensor:
    return layout.pack(*layout.split(records)) if records.dtype == torch.int8 else records
