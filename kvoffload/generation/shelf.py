"""Many prompts behind one cache: it is filled from the best of them for a call, and shelved afterwards."""

import bisect
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from itertools import takewhile

from torch import Tensor

from device_maps.errors import KVOffloadError
from kvoffload.cache.step import FEW_TOKENS
from kvoffload.hf.cache import BlockCache
from kvoffload.prefix.archive import Archive, Origin
from kvoffload.prefix.fingerprint import Context
from kvoffload.prefix.index import NEAR_TOKENS, Index, Starts, key_of, num_tokens
from kvoffload.prefix.parts import Head
from kvoffload.prefix.transcript import SAME_KV, Mark, common_lengths
from kvoffload.store import tiers
from kvoffload.store.ledger import Ledger
from kvoffload.store.residents import Residents
from kvoffload.transfer.tensor_file import Stamp

# Computing a token takes about as long as loading this many: SmolLM2 on two CPU cores, from the page cache.
_LOADED_PER_COMPUTED = 64
# The marks and the Python objects of the entries are outside the budget, so they have this bound of their own.
_MOST_BOOKKEEPING = 512 << 20
_BOOKKEEPING_PER_LAYER = 4 << 10


class Shelved:
    """One row of a finished call, as an idle cache that shares its KV with the entries that it came from."""

    def __init__(self, cache: BlockCache, key: bytes, starts: Starts, shelf: "Shelf") -> None:
        self.cache, self.key, self.starts = cache, key, starts
        self.bookkeeping = cache.transcript.marks.nbytes + _BOOKKEEPING_PER_LAYER * len(cache.layers)
        self.is_parked = False
        self.head = _settled(None)
        """Its head in the folder, once that is written."""
        self.mapped: set[Stamp] = set()
        """The files whose pages its KV may lie in."""
        self._shelf = weakref.proxy(shelf)

    @property
    def ledger(self) -> Ledger:
        return self.cache.sequence.ledger

    def loose_tensors(self) -> list[Tensor]:
        return [*self.cache.sequence.loose_tensors(), *_checkpoint_tensors(self.cache)]

    def park(self) -> None:
        self.is_parked = True
        self.cache.sequence.park()

    def wait(self) -> None:
        self.head.result()

    def evict(self) -> None:
        self._shelf.index.discard(self)
        self._shelf.bookkeeping -= self.bookkeeping
        self.cache.close()


class _Inherited:
    """Follows the lent cache, to know how many of its tokens are still those that it was filled with."""

    length = 0

    def truncate(self, length: int) -> None:
        self.length = min(self.length, length)

    def select_rows(self, indices: list[int]) -> None:
        pass


class Shelf:
    """`begin` and `end` go around each call on `cache`, and prefill calls `fill` once it knows the prompt.

    The shelf only proposes KV. Prefill checks it against the prompt and the model, as for any cache.
    """

    def __init__(self, cache: BlockCache, archive: Archive | None) -> None:
        self.cache, self.archive = cache, archive
        self.residents = Residents[Shelved](cache.sequence.ledger, lambda: _checkpoint_tensors(cache))
        self.index = Index[Shelved]()
        self.bookkeeping = 0
        self._inherited = _Inherited()
        self._source = _settled(None)
        self._mapped: set[Stamp] = set()
        self._all_mapped: set[Stamp] = set()
        self._offered = self._prompt_end = 0
        self._context: Context | None = None
        self._key = b""
        self._key_in_folder: bytes | None = None
        cache.sequence.followers.append(self._inherited)
        if archive is not None:
            self.residents.room_on_disk = archive.room_to_spill

    def begin(self) -> None:
        self._offered = self._inherited.length = self._prompt_end = 0
        self._source, self._mapped = _settled(None), set()
        self._let_go_of_changed_files()
        self.cache.count_call(0, 0)
        self.cache.supplier = self.fill

    def fill(self, marks: Tensor, context: Context, cut: Callable[[int], int]) -> int:
        """Makes the empty cache the stored prompt that can supply the most tokens to every row of a new one.

        Returns the most tokens that any has in common with it, which is a good place for a checkpoint.
        """
        self._prompt_end = shared = marks.shape[1]
        if len(marks) > 1:
            shared = int(common_lengths(marks[..., SAME_KV], marks[0, :, SAME_KV]).min())
        self._context, self._key = context, key_of(str(context), marks[0, :shared])
        self._key_in_folder = self.archive.key(self._key, context) if self.archive else None
        self.residents.expect_rows(len(marks))
        usable, entry = self.index.best(self._key, cut)
        common = self.index.most_in_common(self._key)
        if cut(shared) > usable + FEW_TOKENS:
            common = max(common, self._load_if_better(usable, cut))
        if entry is not None and usable > FEW_TOKENS and not self._offered and entry in self.residents:
            self._take(entry, usable)
        self._inherited.length = self._offered
        return cut(common)

    def end(self, has_failed: bool) -> None:
        """Shelves what the cache holds, which after a failure is the chunks that were finished, and empties it."""
        cache = self.cache
        cache.supplier = None
        try:
            was_refused = not self._inherited.length and cache.transcript.context == self._context
            if was_refused and not has_failed and self._offered > 2 * NEAR_TOKENS:
                self._forget_stale()
            if self._is_worth_keeping():
                with self.residents.lock:
                    for row in self._distinct_rows():
                        self._shelve(row)
        finally:
            cache.reset()
            self.residents.expect_rows(0)

    def close(self) -> None:
        if self.archive is not None:
            self.archive.close()
        for entry in self.residents.oldest_first():
            self.residents.evict(entry)
        self.cache.close()

    def _load_if_better(self, usable: int, cut: Callable[[int], int]) -> int:
        """Fills the cache from the folder if that beats `usable` tokens in memory. Returns the most in common there."""
        archive, key = self.archive, self._key_in_folder
        if archive is None or key is None:
            return 0
        failed = None
        while True:  # A head that turns out to be damaged leaves the index, and the next best is tried.
            with archive.folder.index() as index:
                (more, head), common = index.best(key, cut), index.most_in_common(key)
            if head is None or head is failed:
                return common
            if more - usable <= max(FEW_TOKENS, num_tokens(head.key) // _LOADED_PER_COMPUTED):
                return common
            if (mapped := archive.load(self.cache.saveable(), head)) is not None:
                self._offered, self._source, self._mapped = more, _settled(head), mapped
                self._all_mapped |= mapped
                return common
            failed = head

    def _take(self, entry: Shelved, usable: int) -> None:
        with self.residents.lock:
            self._touch(entry)
            self._offered, self._source, self._mapped = usable, entry.head, entry.mapped
            self.cache.take(entry.cache)
            if entry.is_parked and (state := self.cache.sequence.state):
                state.move(to_host=False)
            self.residents.make_room_everywhere()
            self.residents.promote(usable)

    def _touch(self, entry: Shelved) -> None:
        self.residents.touch(entry)
        if self.archive is not None and entry.head.done() and (head := entry.head.result()):
            self.archive.folder.touch(head)

    def _let_go_of_changed_files(self) -> None:
        """A damaged file is no longer the KV that was checked, and a removed one keeps its room while it is mapped."""
        if changed := {stamp for stamp in self._all_mapped if not stamp.is_current()}:
            for entry in self.residents.oldest_first():
                if entry.mapped & changed:
                    self.residents.evict(entry)
            self._all_mapped -= changed

    def _forget_stale(self) -> None:
        """The model has changed in a way that only its behaviour shows. Prompts like the one offered are as stale."""

        def is_alike(found: tuple[int, object]) -> bool:
            return found[0] >= self._offered // 2

        for _, entry in list(takewhile(is_alike, self.index.nearest(self._key))):
            self.residents.evict(entry)
        if self.archive is not None and self._key_in_folder is not None:
            with self.archive.folder.index() as index:
                for _, head in list(takewhile(is_alike, index.nearest(self._key_in_folder))):
                    index.discard(head)

    def _is_worth_keeping(self) -> bool:
        transcript = self.cache.transcript
        try:
            self.cache.sequence.check_room(0)
        except KVOffloadError:  # A step was interrupted, and no checkpoint came before it.
            return False
        is_repeatable = transcript.context is not None and transcript.context.regime is not None
        return is_repeatable and transcript.handmade_from is None and transcript.length > FEW_TOKENS

    def _distinct_rows(self) -> Iterable[int]:
        """One of each set of beams or samples. A padded row would match only a prompt with the same padding."""
        marks = self.cache.transcript.marks[:, : self._prompt_end or None]
        rows = {marks[row].numpy().tobytes(): row for row in reversed(range(len(marks)))}.values()
        return [row for row in rows if marks[row, 0, Mark.ROLE] % 2] or rows

    def _shelve(self, row: int) -> None:
        cache, residents, context = self.cache, self.residents, self.cache.transcript.context
        assert context is not None
        key, starts = key_of(str(context), cache.transcript.marks[row, : cache.sequence.length]), _starts_of(cache)
        if (covering := self.index.covering(key, starts)) is not None:
            self._touch(covering)
            if covering.head.done():  # Its write may have failed, or its files have made room for others.
                self._save(covering, Origin(covering.head, num_tokens(covering.key)), unless_there=True)
            return
        residents.make_room_everywhere(copies=2)  # A fork copies the state.
        twin = cache.fork()
        twin.sequence.select_rows([row])
        twin.sequence.ledger.free_staging()
        entry = Shelved(twin, key, starts, self)
        if any(map(tiers.is_adopted, (segment for store in twin.sequence.stores for segment in store.segments))):
            entry.mapped = self._mapped
        replaced = self.index.replaced_by(entry)
        residents.add(entry)
        self.index.add(entry)
        self.bookkeeping += entry.bookkeeping
        self._save(entry, Origin(self._source, self._inherited.length))
        for older in replaced:
            if older.head.done():  # Or else the next turn replaces it.
                residents.evict(older)
        while self.bookkeeping > _MOST_BOOKKEEPING:
            residents.evict(residents.oldest_first()[0])

    def _save(self, entry: Shelved, origin: Origin, *, unless_there: bool = False) -> None:
        archive, context = self.archive, entry.cache.transcript.context
        if archive is None or context is None or (key := archive.key(entry.key, context)) is None:
            return
        if not (unless_there and archive.has(key, entry.starts)):
            entry.head = archive.save(entry.cache.saveable(), key, entry.starts, origin)


def _starts_of(cache: BlockCache) -> Starts:
    sequence, known = cache.sequence, cache.transcript.length
    earliest = bisect.bisect_left(range(sequence.length + 1), True, lo=1, key=sequence.can_rewind)
    starts = [*((each.earliest, each.length) for each in cache.checkpoints.held), (earliest, sequence.length)]
    return [(earliest, min(latest, known)) for earliest, latest in starts if earliest <= known]


def _checkpoint_tensors(cache: BlockCache) -> list[Tensor]:
    return [checkpoint.contents.memory for checkpoint in cache.checkpoints.held]


def _settled(head: Head | None) -> Future[Head | None]:
    future = Future[Head | None]()
    future.set_result(head)
    return future
