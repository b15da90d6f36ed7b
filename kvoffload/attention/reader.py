"""Reads a layer's pieces wherever they lie: by attending to them, or into whole tensors."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple, cast

import torch
from torch import Tensor

from kvoffload import host_kernel
from kvoffload.attention.device import Queries, Scoring
from kvoffload.attention.kernels import masked_score
from kvoffload.attention.partial import Merger, Partial
from kvoffload.attention.resident import attend_resident
from kvoffload.attention.route import Decode, Router, Sample, suits_host_kernel
from kvoffload.attention.working_set import WorkingSet
from kvoffload.host_kernel import Importance
from kvoffload.records import Piece, Tier
from kvoffload.store.store import Store
from kvoffload.transfer.link import Fetch, gather_rows, send, wait_until_written


class _Choice(NamedTuple):
    """A working set that is being chosen from the KV as that is read."""

    working_set: WorkingSet
    baseline: Tensor
    """Each query's log-sum-exp over the old working set, which stands in for that over all tokens."""


class Reader:
    """Sends each of a layer's pieces where the `Router` says, and merges the processors' results.

    While it reads one layer, it starts moving what the next layers will ask for.
    """

    def __init__(self, decode: Decode) -> None:
        self.router = Router(decode)
        self._offloaded_reads: Counter[int] = Counter()

    @property
    def num_passes(self) -> int:
        """How often offloaded KV has been read."""
        return max(self._offloaded_reads.values(), default=0)

    @contextmanager
    def as_one_read(self, store: Store, pieces: list[Piece]) -> Iterator[None]:
        """For a layer that attends to `pieces` in several parts."""
        count = self._offloaded_reads[store.index] + any(piece.tier is not Tier.DEVICE for piece in pieces)
        yield
        self._offloaded_reads[store.index] = count

    def attend(
        self,
        store: Store,
        pieces: list[Piece],
        query: Tensor,
        scoring: Scoring,
        decodes: bool,
        choice: _Choice | None = None,
    ) -> Tensor:
        """`[batch, queries, query_heads, value_width]` for the queries of the last tokens in `pieces`."""
        store.is_read_whole = False
        length, dtype = query.shape[2], store.layout.value_dtype
        position = pieces[-1].end - length
        is_resident = all([piece.tier is Tier.DEVICE for piece in pieces])  # noqa: C419
        if not is_resident:
            self._offloaded_reads[store.index] += 1
        # The host kernel takes no mask for each query.
        if query.is_cpu and scoring.selected is None and suits_host_kernel(store, length, decodes):
            if is_resident and scoring.sinks is None and choice is None and not _needs_lens(pieces, scoring):
                return _by_host_kernel(store, pieces, query, position, scoring, dtype)[0]
            output, lse = self._on_cpu(store, pieces, query, position, scoring, decodes, choice)
        else:
            piece, padding = pieces[0], scoring.padding
            is_plain = scoring.softcap is None and scoring.sinks is None and piece.rows is None
            if is_resident and is_plain and length == len(pieces) == 1 and choice is None:
                padding = None if padding is None else padding[:, piece.start : piece.end]
                layout = store.layout if scoring.lens is None else scoring.lens.layout
                keys, values = layout.halves(piece.records.permute(1, 2, 0, 3))
                if (direct := attend_resident(query, keys, values, scoring.scale, padding)) is not None:
                    return direct
            output, lse = self._on_device(store, pieces, query, position, scoring, decodes, choice)
        if scoring.sinks is not None:
            output = output * torch.sigmoid(lse - scoring.sinks.view(store.layout.heads, -1, 1)).unsqueeze(-1)
        if scoring.padding is not None and length > 1:
            # A padding token sees no key. SDPA gives it zeros, whatever the chunking.
            output = output.masked_fill(lse.unsqueeze(-1) < masked_score(store.layout.dtype) / 2, 0)
        return output.permute(0, 3, 1, 2, 4).to(dtype, memory_format=torch.contiguous_format).flatten(2, 3).contiguous()

    def draft(self, store: Store, pieces: list[Piece], query: Tensor, scoring: Scoring, working: WorkingSet) -> Tensor:
        """`attend`, roughly, without reading any offloaded KV."""
        pieces, scoring = working.with_new(pieces, query.shape[2], scoring)
        return self.attend(store, pieces, query, scoring, True)

    def verify(self, store: Store, pieces: list[Piece], query: Tensor, scoring: Scoring, working: WorkingSet) -> Tensor:
        """`attend`, which also chooses the working set again."""
        length = query.shape[2]
        sample, sampled = working.with_new(pieces, length, scoring)
        estimate = self._on_cpu if query.is_cpu and suits_host_kernel(store, length, True) else self._on_device
        baseline = estimate(store, sample, query, sample[-1].end - length, sampled, True, None).lse
        working.begin(pieces[-1].end - length)
        output = self.attend(store, pieces, query, scoring, True, _Choice(working, baseline))
        working.end(pieces, length)
        return output

    def read_whole(self, store: Store, pieces: list[Piece]) -> tuple[Tensor, Tensor]:
        """`gather` for a model that needs real tensors, and will need the next layers' too."""
        store.is_read_whole = True
        self._offloaded_reads[store.index] += any(piece.tier is not Tier.DEVICE for piece in pieces)
        return self.gather(store, pieces, self._upcoming(store, 0, decodes=False))

    def gather(self, store: Store, pieces: list[Piece], upcoming: Iterable[Piece] = ()) -> tuple[Tensor, Tensor]:
        """Fresh keys and values on the layer's device, exactly as a stock layer would return them."""
        layout, first = store.layout, pieces[0].start if pieces else 0
        num_rows = len(pieces[0].rows) if pieces and pieces[0].rows else store.batch_size
        shape = (num_rows, layout.heads, pieces[-1].end - first if pieces else 0)
        keys = torch.empty((*shape, layout.key_width), dtype=layout.key_dtype, device=store.device)
        values = torch.empty((*shape, layout.value_width), dtype=layout.value_dtype, device=store.device)
        offloaded = [piece for piece in pieces if piece.tier is not Tier.DEVICE]
        resident = [piece for piece in pieces if piece.tier is Tier.DEVICE]
        for piece in chain(resident, store.on_device(offloaded, upcoming)):
            for whole, part in zip((keys, values), layout.split(gather_rows(piece)), strict=True):
                whole[:, :, piece.start - first : piece.end - first].copy_(part)
        return keys, values

    def _on_device(
        self,
        store: Store,
        pieces: list[Piece],
        query: Tensor,
        position: int,
        scoring: Scoring,
        decodes: bool,
        choice: _Choice | None,
    ) -> Partial:
        length = query.shape[2]
        resident, streamed, hosted, split = self.router.routes(store, pieces, length, decodes, scoring.selected is None)
        clock = [_time_when_idle(store)] if split else []
        # Fetched before any attention is queued, so that the CPU works while the link and the GPU do.
        fetch = None
        if hosted:
            baseline = choice.baseline if choice else None
            fetch = Fetch(*[tensor for tensor in (query, scoring.padding, baseline) if tensor is not None])
        if split:
            clock.append(_time_when_idle(store))
        staged = store.on_device(streamed, () if split else self._upcoming(store, length, decodes))
        queries, merger = Queries(query, position, store.layout, scoring), Merger(eager=not decodes)
        for piece in chain(resident, staged):
            queries.attend(piece, merger)
            if choice:
                choice.working_set.weigh(piece, query, choice.baseline, scoring)
        if fetch is not None:
            if split:
                clock.append(_time_when_idle(store))
            host_query, *others = fetch.result()
            host_scoring = scoring if scoring.padding is None else scoring._replace(padding=others[0])
            host_choice = choice and choice._replace(baseline=others[-1])
            output, lse = self._on_cpu(store, hosted, host_query, position, host_scoring, decodes, host_choice)
            merger.add(Partial(send(output, store.device), send(lse, store.device)))
        if split:
            start, fetched, uploaded = clock
            rates = _bytes(streamed) / (uploaded - fetched), _bytes(hosted) / (time.perf_counter() - uploaded)
            split.add(Sample(*rates, 2 * (fetched - start)), _bytes(streamed + hosted))
        return merger.result()

    def _on_cpu(
        self,
        store: Store,
        pieces: list[Piece],
        query: Tensor,
        position: int,
        scoring: Scoring,
        decodes: bool,
        choice: _Choice | None,
    ) -> Partial:
        on_disk, in_memory = list[Piece](), list[Piece]()
        for piece in pieces:
            (on_disk if piece.tier is Tier.DISK else in_memory).append(piece)
        read = store.on_host(on_disk, self._upcoming(store, query.shape[2], decodes, hosted=True)) if on_disk else ()
        for piece in in_memory:
            if piece.tier is Tier.HOST:
                wait_until_written(piece)
        merger, heads, importance = Merger(eager=not decodes), store.layout.heads, None
        if choice:
            weights = query.new_full((len(query), heads, position + query.shape[2]), -torch.inf, dtype=torch.float32)
            importance = Importance(weights, choice.baseline.flatten(1, 2).transpose(1, 2).contiguous())
        for group in chain([in_memory] if in_memory else [], ([run] for run in read)):
            calls: Iterable[list[Piece]] = [group]
            if scoring.lens is not None and _needs_lens(group, scoring):
                calls = ([run] for piece in group for run in scoring.lens.runs(piece, store.layout, position))
            for runs in calls:
                result = _by_host_kernel(store, runs, query, position, scoring, torch.float32, importance)
                merger.add(Partial.from_host(*result, heads))
            if choice:
                choice.working_set.offer(group, weights[:, :, group[0].start : group[-1].end])
        return merger.result()

    def _upcoming(self, store: Store, num_queries: int, decodes: bool, *, hosted: bool = False) -> Iterator[Piece]:
        """What the later layers of this device will ask for in this step."""
        for later in cast(list[Store], store.ledger.stores_on(store.device)):
            if later.index > store.index and later.length < store.length and later.is_prefetched:
                pieces = later.pieces(later.window_start(later.length))
                routes = self.router.routes(later, pieces, num_queries or store.length - later.length, decodes, True)
                yield from routes.hosted if hosted else routes.streamed


def _needs_lens(pieces: list[Piece], scoring: Scoring) -> bool:
    return scoring.lens is not None and any(map(scoring.lens.converts, pieces))


def _by_host_kernel(
    store: Store,
    pieces: list[Piece],
    query: Tensor,
    position: int,
    scoring: Scoring,
    dtype: torch.dtype,
    importance: Importance | None = None,
) -> tuple[Tensor, Tensor]:
    return host_kernel.attend(
        query,
        pieces,
        store.layout if scoring.lens is None else scoring.lens.layout,
        scale=scoring.scale,
        position=position,
        window=scoring.window,
        softcap=scoring.softcap,
        padding=scoring.padding,
        importance=importance,
        dtype=dtype,
    )


def _time_when_idle(store: Store) -> float:
    store.link.drain()
    return time.perf_counter()


def _bytes(pieces: list[Piece]) -> int:
    return sum([piece.records.nbytes for piece in pieces])
