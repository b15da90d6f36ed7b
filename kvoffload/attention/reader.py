"""Reads a layer's pieces wherever they lie: by attending to them, or into whole tensors."""

import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor

from device_maps.placement import FEW_TOKENS
from kvoffload.attention import host
from kvoffload.attention.device import Queries, Scoring
from kvoffload.attention.kernels import masked_score
from kvoffload.attention.partial import Merger, Partial
from kvoffload.attention.split import Sample, Split
from kvoffload.records import Piece, Tier
from kvoffload.store.store import Store
from kvoffload.transfer.link import Fetch, gather_rows, send, wait_until_written

Decode = Literal["auto", "prefetch", "host"]


class _Routes(NamedTuple):
    resident: list[Piece]
    streamed: list[Piece]
    """Brought to the device."""
    hosted: list[Piece]
    """Attended to by the CPU."""


class Reader:
    def __init__(self, decode: Decode) -> None:
        self.decode = decode
        self._splits: dict[torch.device, Split] = defaultdict(Split)

    def attend(self, store: Store, pieces: list[Piece], query: Tensor, scoring: Scoring) -> Tensor:
        """`[batch, queries, query_heads, value_width]` for the queries of the last tokens in `pieces`."""
        store.is_read_whole = False
        length, dtype = query.shape[2], store.layout.value_dtype
        position = pieces[-1].end - length
        if query.is_cpu and host.suits(store, length):
            if scoring.sinks is None and all(piece.tier is Tier.DEVICE for piece in pieces):
                return host.attend(store, pieces, query, position, scoring)[0].to(dtype)
            merged = self._on_cpu(store, pieces, query, position, scoring)
        else:
            merged = self._on_device(store, pieces, query, position, scoring)
        output, lse = merged
        if scoring.sinks is not None:
            output = output * torch.sigmoid(lse - scoring.sinks.view(store.layout.heads, -1, 1)).unsqueeze(-1)
        if scoring.padding is not None and length > 1:
            # A padding token sees no key. SDPA gives it zeros, whatever the chunking.
            output = output.masked_fill(lse.unsqueeze(-1) < masked_score(store.layout.dtype) / 2, 0)
        return output.permute(0, 3, 1, 2, 4).to(dtype, memory_format=torch.contiguous_format).flatten(2, 3).contiguous()

    def read_whole(self, store: Store, pieces: list[Piece]) -> tuple[Tensor, Tensor]:
        """Fresh keys and values on the layer's device, exactly as a stock layer would return them."""
        store.is_read_whole = True
        layout, first = store.layout, pieces[0].start if pieces else 0
        num_rows = len(pieces[0].rows) if pieces and pieces[0].rows else store.batch_size
        shape = (num_rows, layout.heads, pieces[-1].end - first if pieces else 0)
        keys = torch.empty((*shape, layout.key_width), dtype=layout.key_dtype, device=store.device)
        values = torch.empty((*shape, layout.value_width), dtype=layout.value_dtype, device=store.device)
        routes = self._route(store, pieces, 0)
        for piece in chain(routes.resident, store.on_device(routes.streamed, self._upcoming(store, 0))):
            for whole, part in zip((keys, values), layout.split(gather_rows(piece)), strict=True):
                whole[:, :, piece.start - first : piece.end - first].copy_(part)
        return keys, values

    def _on_device(self, store: Store, pieces: list[Piece], query: Tensor, position: int, scoring: Scoring) -> Partial:
        length = query.shape[2]
        routes = self._route(store, pieces, length)
        split = self._split_to_sample(store, routes, length)
        upcoming = () if split else self._upcoming(store, length)
        clock = [self._time_when_idle(store)] if split else []
        # Fetched before any attention is queued, so that the CPU works while the link and the GPU do.
        for_host = (query,) if scoring.padding is None else (query, scoring.padding)
        fetch = Fetch(*for_host) if routes.hosted else None
        if split:
            clock.append(self._time_when_idle(store))
        staged = store.on_device(routes.streamed, upcoming)
        queries, merger = Queries(query, position, store.layout, scoring), Merger(eager=length > FEW_TOKENS)
        for piece in chain(routes.resident, staged):
            for partial in queries.attend(piece):
                merger.add(partial)
                del partial  # In prefill it is as large as the queries.
        if fetch is not None:
            if split:
                clock.append(self._time_when_idle(store))
            host_query, *padding = fetch.result()
            host_scoring = scoring._replace(padding=padding[0] if padding else None)
            hosted = self._on_cpu(store, routes.hosted, host_query, position, host_scoring)
            merger.add(Partial(*(send(part, store.device) for part in hosted)))
        if split:
            start, fetched, streamed = clock
            rates = (
                _bytes(routes.streamed) / (streamed - fetched),
                _bytes(routes.hosted) / (time.perf_counter() - streamed),
            )
            split.add(Sample(*rates, 2 * (fetched - start)), _bytes(routes.streamed + routes.hosted))
        return merger.result()

    def _on_cpu(self, store: Store, pieces: list[Piece], query: Tensor, position: int, scoring: Scoring) -> Partial:
        on_disk = [piece for piece in pieces if piece.tier is Tier.DISK]
        in_memory = [piece for piece in pieces if piece.tier is not Tier.DISK]
        read = store.on_host(on_disk, self._upcoming(store, query.shape[2], hosted=True))
        for piece in in_memory:
            if piece.tier is Tier.HOST:
                wait_until_written(piece)
        merger = Merger(eager=query.shape[2] > FEW_TOKENS)
        for group in chain([in_memory] if in_memory else [], ([run] for run in read)):
            merger.add(Partial.from_host(*host.attend(store, group, query, position, scoring), store.layout.heads))
        return merger.result()

    def _route(self, store: Store, pieces: list[Piece], num_queries: int) -> _Routes:
        resident = [piece for piece in pieces if piece.tier is Tier.DEVICE]
        offloaded = [piece for piece in pieces if piece.tier is not Tier.DEVICE]
        if not offloaded or store.is_read_whole or not host.suits(store, num_queries):
            return _Routes(resident, offloaded, [])
        if self.decode == "host" or store.device.type == "cpu":
            return _Routes(resident, [], offloaded)
        if self.decode == "prefetch":
            return _Routes(resident, offloaded, [])
        # The disk is slower than the CPU, so what lies there gains nothing from the link.
        routes = _Routes(resident, [], [piece for piece in offloaded if piece.tier is Tier.DISK])
        if pinned := [piece for piece in offloaded if piece.tier is Tier.HOST]:
            tokens = sum(piece.end - piece.start for piece in pinned)
            for_link = tokens - int(tokens * self._splits[store.device].cpu_share(_bytes(pinned)))
            for piece in pinned:
                cut = min(piece.start + for_link, piece.end)
                for_link -= cut - piece.start
                routes.streamed.extend([piece.between(piece.start, cut)] if cut > piece.start else [])
                routes.hosted.extend([piece.between(cut, piece.end)] if cut < piece.end else [])
        return routes

    def _upcoming(self, store: Store, num_queries: int, *, hosted: bool = False) -> Iterator[Piece]:
        """What the later layers of this device will ask for in this step."""
        for later in cast(list[Store], store.ledger.stores_on(store.device)):
            if later.index > store.index and later.length < store.length:
                pieces = later.pieces(later.window_start(later.length))
                routes = self._route(later, pieces, num_queries or store.length - later.length)
                yield from routes.hosted if hosted else routes.streamed

    def _split_to_sample(self, store: Store, routes: _Routes, num_queries: int) -> Split | None:
        if self.decode != "auto" or not routes.streamed or not host.suits(store, num_queries):
            return None
        if any(piece.tier is Tier.DISK for piece in routes.hosted):
            return None
        split = self._splits[store.device]
        return split if split.wants_sample(_bytes(routes.streamed + routes.hosted)) and routes.hosted else None

    @staticmethod
    def _time_when_idle(store: Store) -> float:
        store.link.drain()
        return time.perf_counter()


def _bytes(pieces: list[Piece]) -> int:
    return sum(piece.records.nbytes for piece in pieces)
