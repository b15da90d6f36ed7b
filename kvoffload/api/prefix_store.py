"""Many prompts under one budget."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal, NoReturn, Self

from torch import nn

from device_maps.errors import KVOffloadError
from kvoffload import host_kernel
from kvoffload.api.caches import OffloadedCache
from kvoffload.attention.route import Decode
from kvoffload.generation.shelf import Shelf
from kvoffload.hf.cache import BlockCache, own_cache
from kvoffload.hf.seq2seq import Seq2SeqCache
from kvoffload.hf.stats import Stats
from kvoffload.prefix.archive import Archive
from kvoffload.prefix.folder import Folder
from kvoffload.store.limits import Budget, split_disk
from kvoffload.store.pool import CPU


class PrefixStore:
    """Remembers many prompts. Passed as `cache=`, it continues the longest stored prefix of any of them.

    Shared prefixes are stored once. The least recently used prompts move from the GPUs to host memory, and then
    go. Any thread may use the store: calls take turns, and each has the whole budget.

    Args:
        model: The model that will use the store.
        budget: As for `OffloadedCache`, for all prompts together. A dict may also give a size for `"disk"`.
        folder: Where prompts are also written, so that they outlive memory and the process. Without it nothing is
            written to disk.
        decode: As for `OffloadedCache`.
        kv_dtype: As for `OffloadedCache`.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        budget: Budget = "auto",
        folder: str | os.PathLike[str] | None = None,
        decode: Decode = "auto",
        kv_dtype: Literal["int8"] | None = None,
    ) -> None:
        budget, on_disk = split_disk(budget)
        path = None if folder is None else _own_folder(folder)
        self.closing = ExitStack()
        """What `close` undoes."""
        self._shown = OffloadedCache(model, budget=budget, decode=decode, offload_folder=path, kv_dtype=kv_dtype)
        cache = own_cache(self._shown)
        assert cache is not None
        pool, archive = cache.sequence.ledger.pool, None
        if path is not None:
            archive = Archive(Folder(path, on_disk, pool.spilled_bytes), cache.view.model, cache.options.int8)
        if CPU in cache.view.resolver.devices():
            host_kernel.load(cache.view.model.dtype)
        self._shelf = Shelf(cache, archive)
        self._turn = threading.RLock()
        self._is_lent = self._is_closed = False
        self.closing.callback(self._shelf.close)

    def stats(self) -> Stats:
        """What all prompts hold together, and what the last call reused. It does not wait for a call to end."""
        residents = self._shelf.residents
        with residents.lock:
            stats, devices = self._shelf.cache.stats(), self._shelf.cache.view.resolver.devices()
            names = {str(device): device for device in devices}
            on_devices = {
                name: stats.device_bytes.get(name, 0) + residents.idle_bytes(on) for name, on in names.items()
            }
            archive, pool = self._shelf.archive, self._shelf.cache.sequence.ledger.pool
            on_host = 0 if CPU in devices else residents.idle_bytes(CPU)
            return replace(
                stats,
                tokens=self._shelf.index.num_tokens(),
                device_bytes=on_devices,
                host_bytes=stats.host_bytes + on_host,
                pinned_bytes=stats.pinned_bytes + on_host,
                disk_bytes=0 if archive is None else archive.folder.nbytes() + pool.spilled_bytes(),
            )

    def close(self) -> None:
        """Waits for the call and the writes in progress, and frees the memory. The folder stays."""
        with self._turn:
            self._check_not_lent()
            self._is_closed = True
            self.closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.stats()})"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise KVOffloadError("A PrefixStore cannot be copied or pickled. Make another on the same folder.")

    # What follows is for this package, not for users.

    @contextmanager
    def lend(self) -> Iterator[BlockCache | Seq2SeqCache]:
        """An empty cache for one call. Prefill fills it from the store, which takes it back however the call ends."""
        if self._shelf.archive is not None:
            self._shelf.archive.check_process()
        with self._turn:
            self._check_not_lent()
            if self._is_closed:
                raise KVOffloadError("This PrefixStore is closed. Make a new one.")
            has_failed = True
            try:
                self._is_lent = True
                self._shelf.begin()
                yield self._shown
                has_failed = False
            finally:
                self._is_lent = False
                self._shelf.end(has_failed)
                self._shown.reset()

    def flush(self) -> None:
        """Waits for the writes so far."""
        if self._shelf.archive is not None and not self._is_closed:
            self._shelf.archive.flush()

    def is_lent_here(self) -> bool:
        """Whether the calling thread is inside `lend`."""
        if not self._turn.acquire(blocking=False):
            return False
        try:
            return self._is_lent
        finally:
            self._turn.release()

    def _check_not_lent(self) -> None:
        if self._is_lent:
            raise KVOffloadError("This PrefixStore is in use by a call on this thread that has not returned.")


def _own_folder(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder).expanduser().absolute()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise KVOffloadError(f"Cannot use {path} as the folder: {error.strerror}.") from error
    return path
