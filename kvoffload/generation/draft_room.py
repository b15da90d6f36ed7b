"""What drafting needs of a cache: room in the budget, and a way to take tokens back."""

from collections import Counter
from contextlib import suppress

import torch

from device_maps.errors import BudgetError, KVOffloadError
from kvoffload.attention.working_set import WorkingSet, token_bytes
from kvoffload.generation.draft_policy import MAX_DRAFT
from kvoffload.hf.cache import BlockCache
from kvoffload.records import Tier
from kvoffload.store import lending
from kvoffload.store.pool import CPU
from kvoffload.store.store import Store
from kvoffload.transfer.read_ahead import NUM_SLOTS

# Of a layer's share. The rest is for new tokens on their way to the next tier.
_LENT_PART = 0.88
# A working set of more than a sixth of the tokens guesses little better, and slows every draft step.
_TOKENS_PER_CHOSEN, _ALWAYS_WORTH_CHOOSING = 6, 512


def offloaded_bytes(store: Store) -> int:
    return sum([segment.used * segment.token_bytes for segment in store.segments if segment.tier is not Tier.DEVICE])


class DraftRoom:
    """Between `open` and `close`, the cache may hold tokens beyond `length`, which `settle` takes back."""

    def __init__(self, cache: BlockCache) -> None:
        self._cache, self._sequence = cache, cache.sequence
        self.working_sets: dict[int, WorkingSet] = {}
        self.max_draft = 0
        self.length: int | None = None
        """The tokens that the decoding loop has given the model. `None` while closed."""
        self._lenders: list[Store] = []
        self._is_cropping = False

    def open(self) -> None:
        """Raises `BudgetError` if the budget has no room for drafting."""
        ledger, stores = self._sequence.ledger, self._stores()
        allowed = {store: int(ledger.shares.room(store).share * _LENT_PART) for store in stores}
        # Recurrent layers keep their state after each drafted token, which the layers with KV make room for.
        state = Counter[torch.device]()
        for of_layer in ledger.shares.other_state().values():
            state.update(of_layer)
        on_device = Counter(store.device for store in stores)
        history = {store: -(-state[store.device] // on_device[store.device]) for store in stores}
        # A draft takes two slots a token, for itself and the one before, and may have half of the room.
        max_draft = min(MAX_DRAFT, *(allowed[s] // (4 * token_bytes(s)[1] + 2 * history[s]) - 1 for s in stores))
        if max_draft < 1:
            raise BudgetError("The budget leaves no room for drafting. Raise it, or leave out draft=True.")
        num_new, chosen, sizes = 2 * (max_draft + 1), {}, {}
        for store in stores:
            chosen_bytes, new_bytes = token_bytes(store)
            fixed = (num_new + 1) * new_bytes + (max_draft + 1) * history[store]
            seen = store.length - store.window_start(store.length)
            wanted = min(max(seen // _TOKENS_PER_CHOSEN, _ALWAYS_WORTH_CHOOSING), seen)
            chosen[store] = max(1, min(wanted, (allowed[store] - fixed) // chosen_bytes))
            sizes[store] = fixed + chosen[store] * chosen_bytes
        self._lenders = stores
        self._record(max_draft)
        try:
            lending.lend(ledger, sizes)
        except BudgetError as error:
            raise BudgetError(f"draft=True moves resident KV on, to make room for working sets. {error}") from error
        for store in stores:
            ledger.pool.make_room(store.device, sizes[store])
            self.working_sets[store.index] = WorkingSet(store, chosen[store], num_new)
            store.lent_in_use = sizes[store]
        ledger.shares.forget()

    def open_for_timing(self) -> None:
        """For one draft step that sees only its own token, which moves no KV."""
        self._record(1)
        self.working_sets = {store.index: WorkingSet(store, 0, 1) for store in self._stores()}

    def num_cpu_runs(self) -> int:
        """In about how many runs a pass reads the offloaded KV of the layers that the CPU computes."""
        size = sum(offloaded_bytes(store) for store in self._sequence.stores if store.device == CPU)
        return size and size * NUM_SLOTS // self._sequence.ledger.shares.staging.get(CPU, size)

    def settle(self) -> None:
        assert self.length is not None
        if self._is_cropping:  # Interrupted, with some layers cropped and others not.
            if self._sequence.state:
                self._sequence.mark_broken()
            self._sequence.rewind(min(self.length, self._sequence.length))
        self._is_cropping = True
        self._sequence.crop(max(self._sequence.length - self.length, 0))
        self._is_cropping = False

    def close(self, *, refills: bool = True) -> None:
        """It may be called again, and finishes what an interruption left undone."""
        if self.length is None:
            return
        self.working_sets = {}
        with suppress(KVOffloadError):  # A pass that could not be undone has left the cache unusable until `reset`.
            self.settle()
        is_usable, self._is_cropping = not self._is_cropping, False
        if self._lenders:
            lending.take_back(self._sequence.ledger, self._lenders, refills=refills and is_usable)
        self.length, self._lenders = None, []
        self._cache.activate_past_recording(recurrent_states_to_keep=0)
        self._cache.stop_recording()
        for store in self._sequence.stores:
            store.records_briefly = False

    def _stores(self) -> list[Store]:
        """A sliding layer that is resident drafts from all of its window."""
        return [s for s in self._sequence.stores if s.length and (s.window is None or offloaded_bytes(s))]

    def _record(self, max_draft: int) -> None:
        self.max_draft, self._is_cropping = max_draft, False
        for store in self._sequence.stores:
            store.records_briefly = True
        self._cache.activate_past_recording(recurrent_states_to_keep=max_draft + 1)
        self.length = self._sequence.length
