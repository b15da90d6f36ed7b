"""A transformers cache layer on top of a store."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from device_maps.errors import KVOffloadError
from kvoffload.attention import counted, route
from kvoffload.attention.chunks import within_chunks
from kvoffload.attention.device import Scoring
from kvoffload.attention.reader import Reader
from kvoffload.cache.sequence import Sequence
from kvoffload.cache.step import Kind
from kvoffload.hf import ops
from kvoffload.hf.folding import Findings
from kvoffload.hf.loans import Loan
from kvoffload.hf.mask import mask_sizes
from kvoffload.hf.model import ModelView
from kvoffload.prefix.transcript import Transcript
from kvoffload.records import Layout, Piece, Tier
from kvoffload.store.fixed import FixedStore
from kvoffload.store.store import Store
from kvoffload.transfer.link import is_capturing


class Shared(NamedTuple):
    """What all layers of one cache have in common."""

    view: ModelView
    sequence: Sequence
    transcript: Transcript
    reader: Reader


class BlockLayer(CacheLayerMixin):
    """One attention layer's KV, as transformers' `Cache` expects to find it.

    Eager code calls `append` and then `attend` or `read_whole`. A graph does the same through the ops in `ops`.
    """

    is_croppable = True

    def __init__(self, store: Store, shared: Shared, sliding_window: int | None) -> None:
        self.store = store
        self.view, self.sequence, self._transcript, self._reader = shared
        self.sliding_window = sliding_window
        self.is_sliding = sliding_window is not None
        self.is_reread = False
        """Whether later layers attend to this one's KV."""
        self.handle = ops.new_handle(self)
        self.repeated: Tensor | None = None
        """The records that the last step with repeated tokens computed for them."""
        self.findings = Findings()
        self._last_pieces: list[Piece] = []
        self.loans: dict[int, Loan] = {}

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """For KV that comes from outside a forward pass. The cache's own `update` takes that of the model."""
        return self.read_whole(self.append(key_states, value_states), key_states, value_states)

    def append(self, keys: Tensor, values: Tensor, *, is_traced: bool = False) -> list[Piece]:
        """Stores new tokens, and returns all that their queries see."""
        sequence, store, step = self.sequence, self.store, self.sequence.step
        if self.loans:
            self.store_edits()
        store.catch_up()
        if step is None and not is_traced:
            self._transcript.note_handmade(store.length)
        if sequence.lead is None or not sequence.lead.length:
            sequence.lead = store
        if keys.requires_grad or values.requires_grad:
            keys, values = keys.detach(), values.detach()
        if step is not None and step.rows is not None:
            sequence.check_room(self.get_seq_length() + keys.shape[2])
            return store.append_rows(keys, values, step.rows)
        if step is not None and (count := step.repeated):
            # The stored tokens stay as they are, since forks may share them. This pass attends to its own copies.
            own = Piece(store.layout.pack(keys, values), store.length - count)
            self.repeated = own.records[:count].clone()
            pieces = store.append(keys[:, :, count:], values[:, :, count:])
            return [*(piece.between(0, own.start) for piece in pieces if piece.start < own.start), own]
        sequence.check_room(store.length + keys.shape[2])
        return store.append(keys, values)

    def traced_pieces(self, keys: Tensor, values: Tensor, *, append: bool) -> list[Piece]:
        """The pieces that a traced step attends to."""
        store, lead, step = self.store, self.sequence.lead, self.sequence.step
        if not append:
            return self._last_pieces or store.pieces(store.window_start(store.length - keys.shape[2]))
        store.catch_up()
        if (
            lead is not store
            and not (step and step.rows)
            and self.sequence.length not in (0, store.length + keys.shape[2])
        ):
            raise self.out_of_step(store.length, self.sequence.length - keys.shape[2])
        pieces = self.append(keys, values, is_traced=True)
        # A long step pushes tokens out of the window that its first queries still need.
        self._last_pieces = pieces if self.is_reread and pieces[0].start < store.first else []
        return pieces

    def attend(self, pieces: list[Piece], query: Tensor, scoring: Scoring) -> Tensor:
        padding, device_type, step = scoring.padding, "cpu" if query.is_cpu else "cuda", self.sequence.step
        decodes = (Kind.for_tokens(query.shape[2]) if step is None else step.kind) is not Kind.PREFILL
        if scoring.window is not None:  # There may be fewer queries than new tokens.
            first = pieces[-1].end - query.shape[2] - scoring.window + 1
            pieces = [piece.between(first, piece.end) for piece in pieces if piece.end > first]
        if padding is not None:
            if padding.shape[1] < pieces[-1].end:  # As in transformers, what a mask leaves out is hidden.
                padding = torch.nn.functional.pad(padding, (0, pieces[-1].end - padding.shape[1]))
            scoring = scoring._replace(padding=padding.to(query.device).expand(query.shape[0], -1))
        if scoring.is_chunked:
            with self._reader.as_one_read(self.store, pieces):
                return torch.cat([self.attend(*part) for part in within_chunks(pieces, query, scoring)], dim=1)
        if step is not None and step.working_sets and (working := step.working_sets.get(self.store.index)):
            read = self._reader.draft if step.kind is Kind.DRAFT else self._reader.verify
            with torch.autocast(device_type, enabled=False):
                return read(self.store, pieces, query, scoring, working)
        if torch.is_grad_enabled() or torch.is_autocast_enabled(device_type):
            with torch.no_grad(), torch.autocast(device_type, enabled=False):
                output = self._reader.attend(self.store, pieces, query.detach(), scoring, decodes)
            return _without_backward(output, query)
        return self._reader.attend(self.store, pieces, query, scoring, decodes)

    def may_use_host(self, num_queries: int) -> bool:
        """Whether this step is one in which the CPU may attend to offloaded KV."""
        step = self.sequence.step
        return route.is_worth_moving_to(num_queries, step is not None and step.kind is not Kind.PREFILL)

    def read_whole(self, pieces: list[Piece], keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        all_keys, all_values = self._reader.read_whole(self.store, pieces)
        return _without_backward(all_keys, keys), _without_backward(all_values, values)

    def counter(self) -> Tensor | None:
        return self.store.counter if isinstance(self.store, FixedStore) else None

    def lend_to_graph(self, query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor] | None:
        """The records and the counter, if a graph can append these states without Python.

        From then on the store reads its length from the counter, which the graph moves.
        """
        store, step = self.store, self.sequence.step
        if not isinstance(store, FixedStore) or store.buffer is None or store.counter is None:
            return None
        if step is not None and step.rows is not None:
            return None
        shape = (keys.shape[0], keys.shape[1], keys.shape[3] + values.shape[3])
        if store.buffer.shape[1:] != shape or not store.buffer.dtype == query.dtype == keys.dtype == values.dtype:
            return None
        if not counted.is_supported(query):
            return None
        if not torch.compiler.is_compiling():
            store.is_captured = True
        store.graph_has_run = True
        return store.buffer, store.counter

    def get_seq_length(self) -> Any:
        """An integer, or in a graph a tensor."""
        if torch.compiler.is_compiling() or is_capturing(self.store.device):
            return ops.length(self)
        return self.sequence.length_for_model(self.store)

    def get_mask_sizes(self, query_length: int) -> tuple[Any, Any]:
        return mask_sizes(self.sequence, self.store.index, self.sliding_window, self.get_seq_length(), query_length)

    def get_max_length(self) -> int:
        return self.sequence.capacity or self.sliding_window or -1

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.store.place(Layout.of(key_states, value_states), key_states.shape[0], key_states.device)

    @property
    def is_initialized(self) -> bool:
        return self.get_seq_length() > 0

    @property
    def device(self) -> torch.device:
        return self.store.device

    @property
    def keys(self) -> Tensor | None:
        return self._lend(0)

    @keys.setter
    def keys(self, states: Tensor | None) -> None:
        self._assign(0, states)

    @property
    def values(self) -> Tensor | None:
        return self._lend(1)

    @values.setter
    def values(self, states: Tensor | None) -> None:
        self._assign(1, states)

    @property
    def record_past(self) -> bool:
        return self.store.records_past

    @record_past.setter
    def record_past(self, value: bool) -> None:
        self.store.records_past = value

    def activate_past_recording(self, *args: Any, **kwargs: Any) -> None:
        self.store.records_past = True

    def crop(self, *args: Any, **kwargs: Any) -> None:
        raise KVOffloadError("The layers of this cache change together. Call this method on the cache itself.")

    reorder_cache = reset = crop

    def out_of_step(self, length: int, expected: int) -> KVOffloadError:
        return KVOffloadError(
            f"Layer {self.store.index} holds {length} tokens where the others hold {expected}: an earlier step "
            "was interrupted. Call reset() before using the cache again."
        )

    def store_edits(self, *, ends_loans: bool = True) -> None:
        """Stores what the user has written into `keys` or `values`. Later writes count only unless it `ends_loans`."""
        if not self.loans:
            return
        edits = {half: edited for half, loan in self.loans.items() if (edited := loan.edited()) is not None}
        lent = {half: states for half, loan in self.loans.items() if (states := loan.lent()) is not None}
        self.loans = {} if ends_loans else {half: Loan(states) for half, states in lent.items()}
        if edits:
            keys, values = (edits[half] if half in edits else self._held(half) for half in (0, 1))
            self._transcript.note_handmade(0)
            self.sequence.rewrite(self.store, self.store.layout.pack(keys, values))

    def forget_loans(self) -> None:
        self.loans, self._last_pieces = {}, []

    @torch.compiler.disable
    def _lend(self, half: int) -> Tensor | None:
        self.store_edits(ends_loans=False)
        if not self.get_seq_length():
            return None
        if half in self.loans and (lent := self.loans[half].lent()) is not None:
            return lent
        with torch.inference_mode(False):  # An inference tensor does not count its writes.
            # A fixed store is never shared or offloaded, and a graph that replays on it must see an edit at once.
            states = self._held(half, may_share=isinstance(self.store, FixedStore))
        self.loans[half] = Loan(states)
        return states

    def _assign(self, half: int, states: Tensor | None) -> None:
        lent = self._lend(half)
        if lent is None or states is None or getattr(states, "shape", None) != lent.shape:
            raise KVOffloadError(
                "A layer's keys and values can be replaced only by tensors of the same shape. Use the cache's "
                "crop(-n) to remove tokens, batch_select_indices() to choose rows, and update() to add tokens."
            )
        lent.copy_(states)
        self.store_edits(ends_loans=False)

    def _held(self, half: int, *, may_share: bool = False) -> Tensor:
        """What a stock layer would hold."""
        store, layout = self.store, self.store.layout
        pieces = store.pieces(store.first if store.records_past else store.window_start(store.length))
        if may_share and len(pieces) == 1 and pieces[0].tier is Tier.DEVICE and pieces[0].rows is None:
            return layout.split(pieces[0].records)[half].to((layout.key_dtype, layout.value_dtype)[half])
        return self._reader.gather(store, pieces)[half]


class CrossLayer(BlockLayer):
    """The KV of an image or an encoder's output, which the model reads whole at every step and never changes."""

    def append(self, keys: Tensor, values: Tensor, *, is_traced: bool = False) -> list[Piece]:
        return self.store.append(keys.detach(), values.detach())

    def get_max_length(self) -> int:
        return -1

    @torch.compiler.disable
    def _lend(self, half: int) -> Tensor | None:
        return self._held(half, may_share=self.sequence.step is not None) if self.store.length else None


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, source: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise KVOffloadError("Gradients cannot flow through a kvoffload cache. Train with use_cache=False.")


def _without_backward(result: Tensor, source: Tensor) -> Tensor:
    """Forgetting `no_grad` is harmless, but a backward pass must fail rather than miss the cached tokens."""
    return _NoBackward.apply(result, source) if source.requires_grad and torch.is_grad_enabled() else result
