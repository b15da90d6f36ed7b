"""The prompts in a folder, which several processes and models may share, kept within one budget."""

import os
import re
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from device_maps.errors import BudgetError
from device_maps.sizes import format_size
from kvoffload.prefix.index import Index
from kvoffload.prefix.parts import HEAD, PART, Damaged, Head, NewFile
from kvoffload.transfer import tensor_file

# Nothing else in the folder is ever read, counted or removed.
_OURS = re.compile(rf"\.?[0-9a-f]{{32}}({re.escape(HEAD)}|{re.escape(PART)})(\.\w+\.partial)?")


class Folder:
    """Knows the heads in a folder, and adds and removes files.

    Whoever changes the folder is `locked`, and writes a head after its parts. So to the holder of the lock, any file
    that no head names is left from a process that was killed. Readers take no lock.
    """

    def __init__(self, path: Path, budget: int | None, spilled: Callable[[], int]) -> None:
        """`spilled` gives the bytes of this process's spill file, which count in `budget` too."""
        self.path, self._budget, self._spilled = path, budget, spilled
        self._file_lock = FileLock(path / "kvoffload.lock", mode=0o600)
        with tempfile.TemporaryFile(dir=path) as file:  # A network's file system may know us by another number.
            self._user = os.fstat(file.fileno()).st_uid
        self._lock = threading.RLock()  # For what follows, which the writing thread changes too.
        self._index = Index[Head]()
        self._names: set[str] = set()
        self._sizes: dict[str, int] = {}
        self._heads: dict[str, Head] = {}
        self._unreadable: set[str] = set()
        self._refresh()

    def __contains__(self, name: str) -> bool:
        return name in self._sizes

    @contextmanager
    def index(self) -> Iterator[Index[Head]]:
        """Of the heads that are there now. One that is discarded from it is not offered again, but stays."""
        with self._lock:
            self._refresh()
            yield self._index

    def nbytes(self) -> int:
        with self.index():
            return sum(self._sizes.values())

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)  # The user may have removed it to free the space.
        with self._file_lock:
            self._refresh()
            yield

    def touch(self, head: Head) -> None:
        """A head's time of modification is that of its last use."""
        with suppress(OSError):
            os.utime(self.path / head.name)

    # These need `locked`.

    def add(self, head: Head, new: list[NewFile]) -> None:
        """Writes a prompt's new files, in place of the least recently used prompts and of those that it extends."""
        size = sum(tensor_file.size_of(file.entries, file.metadata) for file in new)
        free = shutil.disk_usage(self.path).free
        limit = (free + self.nbytes()) // 2 if self._budget is None else self._budget - self._spilled()
        try:
            if not self._make_room(limit - size, head.parts):
                raise BudgetError(
                    f"Its {format_size(size)} do not fit in the {format_size(max(limit, 0))} that the budget and the "
                    "disk allow."
                )
            for file in new:
                tensor_file.write(self.path / file.name, file.entries, file.metadata, in_background=True)
            with self.index() as index:
                replaced = [other for other in index.replaced_by(head) if other.name != head.name]
            self.remove([other.name for other in replaced])
        finally:
            self._remove_orphans(())

    def has_room_to_spill(self, size: int) -> bool:
        return self.nbytes() <= self._limit_after_spilling(size)

    def make_room_to_spill(self, size: int) -> None:
        """Removes the least recently used prompts. Without a budget, it is left to the disk to refuse."""
        if not self._make_room(self._limit_after_spilling(size), ()) and self._budget is not None:
            raise BudgetError(
                f"This call needs {format_size(self._spilled() + size)} of KV on disk, but the budget allows "
                f"{format_size(self._budget)}. Raise the budget for 'disk', or ask for fewer tokens."
            )

    def remove(self, names: Collection[str]) -> None:
        """Removes these files, and the heads that need them."""
        with self._lock:
            heads = [head.name for head in self._heads.values() if any(part in names for part in head.parts)]
        for name in (*heads, *names):
            self._unlink(name)

    def _limit_after_spilling(self, size: int) -> int:
        if self._budget is None:
            return self.nbytes() + shutil.disk_usage(self.path).free - size
        return self._budget - self._spilled() - size

    def _make_room(self, limit: int, kept: Collection[str]) -> bool:
        """Leaves at most `limit` bytes, or, if the `kept` parts alone are more, everything."""
        uses = self._remove_orphans(kept)
        with self._lock:
            total, heads = sum(self._sizes.values()), list(self._heads.values())
            if total <= limit or sum(self._sizes.get(name, 0) for name in kept) > limit:
                return total <= limit
        for head in sorted(heads, key=self._last_used):
            if total <= limit:
                break
            uses.subtract(head.parts)
            total -= sum(map(self._unlink, [head.name, *(name for name in head.parts if not uses[name])]))
        return total <= limit

    def _remove_orphans(self, kept: Collection[str]) -> Counter[str]:
        """Returns how many heads use each part."""
        with self.index():
            uses = Counter([*kept, *(name for head in self._heads.values() for name in head.parts)])
            orphans = self._sizes.keys() - uses.keys() - self._heads.keys()
            if self._unreadable:  # Any part may be theirs.
                orphans = {name for name in orphans - self._unreadable if not name.endswith(PART)}
        for name in orphans:
            self._unlink(name)
        return uses

    def _last_used(self, head: Head) -> int:
        with suppress(OSError):
            return (self.path / head.name).stat().st_mtime_ns
        return 0

    def _unlink(self, name: str) -> int:
        """Returns the bytes that it has freed."""
        size = self._sizes.get(name, 0)
        try:
            (self.path / name).unlink(missing_ok=True)
        except OSError:  # Windows keeps a file that a reader has open.
            return 0
        with self._lock:
            self._forget(name)
        return size

    def _refresh(self) -> None:
        """No file ever changes, so only new names are looked at."""
        with self._lock:
            try:
                names = set(os.listdir(self.path))
            except FileNotFoundError:
                names = set()
            for name in self._names - names | self._unreadable:
                self._forget(name)
            for name in filter(_OURS.fullmatch, names - self._names):
                self._note(name)
            self._names = names

    def _note(self, name: str) -> None:
        try:
            status = (self.path / name).stat()
            if status.st_uid != self._user:  # Its KV could be made to say anything.
                return
            self._sizes[name] = status.st_size
            if name.endswith(HEAD):
                self._heads[name] = Head.read(self.path / name)
                self._index.add(self._heads[name])
        except (Damaged, FileNotFoundError):
            pass
        except OSError:
            self._unreadable.add(name)

    def _forget(self, name: str) -> None:
        self._names.discard(name)
        self._unreadable.discard(name)
        self._sizes.pop(name, None)
        if (head := self._heads.pop(name, None)) is not None:
            self._index.discard(head)
