"""Sparse attention's selected tokens, copied out of a layer's pieces so that nothing else is read."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from kvoffload.records import Piece, Tier
from kvoffload.transfer.link import Fetch, send, wait_until_written


class Selection(NamedTuple):
    """A short sequence of its own, with a row for each query."""

    pieces: list[Piece]
    padding: Tensor
    """`[rows, tokens]`, false for the slots that only make the rows equally long."""
    uploaded_bytes: int


def selection_mask(indices: Tensor, length: int) -> Tensor:
    """`[..., length]` from `[..., selected]` positions, of which those outside `[0, length)` mean nothing."""
    slots = indices.long().where((indices >= 0) & (indices < length), length)
    return indices.new_zeros((*indices.shape[:-1], length + 1), dtype=torch.bool).scatter_(-1, slots, True)[
        ..., :length
    ]


def select(pieces: list[Piece], indices: Tensor, *, stays_on_host: bool) -> Selection:
    """The tokens at `indices`, `[batch, queries, selected]`. Offloaded ones go to its device, unless they stay."""
    device, (batch_size, num_queries, _) = indices.device, indices.shape
    wanted = on_host = indices.flatten(0, 1).long()
    is_resident = all(piece.tier is Tier.DEVICE for piece in pieces)
    if not (wanted.is_cpu or is_resident):
        (on_host,) = Fetch(wanted).result()
    ordered = on_host.sort(dim=1).values if on_host.is_cpu else wanted
    parts: dict[tuple[bool, torch.dtype], list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for piece in pieces:
        is_offloaded = piece.tier is not Tier.DEVICE
        tokens, is_real = _within(piece, ordered) if is_offloaded or wanted.is_cpu else _masked(piece, wanted)
        if tokens.numel():
            rows = torch.tensor(piece.rows or range(batch_size), device="cpu").repeat_interleave(num_queries)
            records = _records(piece, tokens, rows if tokens.is_cpu else send(rows, device))
            parts[is_offloaded and not wanted.is_cpu, records.dtype].append((records, is_real))
    chosen, paddings, uploaded = list[Piece](), [], 0
    for (is_on_host, _), alike in sorted(parts.items(), key=lambda item: not item[0][0]):
        records = alike[0][0] if len(alike) == 1 else torch.cat([records for records, _ in alike])
        padding, start = torch.cat([is_real for _, is_real in alike], dim=1), chosen[-1].end if chosen else 0
        paddings.append(send(padding, device) if is_on_host else padding)
        if is_on_host and stays_on_host:  # An event that was never recorded has nothing to wait for.
            chosen.append(Piece(records, start, None, Tier.HOST, torch.cuda.Event()))
        else:
            chosen.append(Piece(send(records, device) if is_on_host else records, start))
            uploaded += records.nbytes * is_on_host
    return Selection(chosen, torch.cat(paddings, dim=1), uploaded)


def _within(piece: Piece, ordered: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's tokens in `piece`, counted from its start, and which of them are not filler."""
    bounds = ordered.new_tensor([piece.start, piece.end]).repeat(len(ordered), 1)
    first, end = torch.searchsorted(ordered, bounds).split(1, dim=1)
    # A step whose queries are all padding selects nothing, and attention needs some slot.
    columns = first + torch.arange(max(int((end - first).max()), piece.start == 0), device="cpu")
    tokens = ordered.gather(1, columns.clamp_max(ordered.shape[1] - 1)) - piece.start
    return tokens.clamp(0, len(piece.records) - 1), columns < end


def _masked(piece: Piece, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The same without counting them, for which the host would have to wait for the GPU."""
    tokens, count = wanted - piece.start, len(piece.records)
    if count <= wanted.shape[1]:
        return torch.arange(count, device=wanted.device).expand(len(wanted), -1), selection_mask(tokens, count)
    return tokens.clamp(0, count - 1), (tokens >= 0) & (tokens < count)


def _records(piece: Piece, tokens: Tensor, rows: Tensor) -> Tensor:
    """`[tokens, rows, kv_heads, width]`"""
    flat, places = piece.records.flatten(0, 1), (tokens.T * piece.records.shape[1] + rows).flatten()
    if piece.on_disk is not None:
        distinct, places = places.unique(return_inverse=True)
        flat = piece.on_disk.read_some(flat, distinct.tolist())
    elif piece.tier is Tier.HOST:
        wait_until_written(piece)
    return flat.index_select(0, places).unflatten(0, (-1, len(rows)))
