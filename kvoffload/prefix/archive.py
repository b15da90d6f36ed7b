"""One model's use of a folder: loads prompts from it, and writes them to it in the background."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel

from device_maps.errors import KVOffloadError
from kvoffload.prefix import files, parts
from kvoffload.prefix.fingerprint import Context, context_of, weights_digest
from kvoffload.prefix.folder import Folder
from kvoffload.prefix.index import Starts, rescoped
from kvoffload.prefix.parts import Damaged, Head, Span
from kvoffload.store.parked import Parked
from kvoffload.transfer.tensor_file import Stamp

_logger = logging.getLogger("kvoffload")
# On a core that the model is using, the writer then gets 3% of the time.
_NICENESS = 15


class Origin(NamedTuple):
    """The prompt that a cache took its first `length` tokens from, once that is written.

    Only KV that a cache has inherited is shared on the disk. Equal tokens are not enough: hooks may have differed.
    """

    head: Future[Head | None]
    length: int

    def spans(self) -> list[Span]:
        return parts.clipped(head.spans, self.length) if (head := self.head.result()) else []


class Archive:
    """Nothing that goes wrong with the folder fails a call: the prompt is then computed, or kept only in memory."""

    def __init__(self, folder: Folder, model: PreTrainedModel, is_int8: bool) -> None:
        self.folder, self._model, self._is_int8 = folder, model, is_int8
        self._writer = ThreadPoolExecutor(1, "kvoffload-writer", _give_way)
        self._process = os.getpid()
        self._checkpoint_files: WeakKeyDictionary[Parked, str] = WeakKeyDictionary()
        self._has_warned = False
        self._weights = self._digest = ""
        self._read_weights()
        if not folder.has_room_to_spill(0):  # It was filled under a larger budget.
            with folder.locked():
                folder.make_room_to_spill(0)

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise KVOffloadError("This PrefixStore belongs to the parent process. Make a new one on the same folder.")

    def key(self, key: bytes, context: Context) -> bytes | None:
        """The key of the same tokens in the folder, or `None` if the weights are no longer those of `context`."""
        if context.weights != self._weights:
            self._read_weights()
        scope = f"{self._digest} {context.settings} {context.regime} {self._is_int8}"
        return rescoped(key, scope) if context.weights == self._weights else None

    def load(self, cache: files.Saveable, head: Head) -> set[Stamp] | None:
        """Fills an empty cache, and returns the files that it maps, or `None` if it fails."""
        try:
            with parts.joined(self.folder.path, head) as file:
                files.load_from(cache, file, self.folder.path / head.name, self._digest, self._weights)
        except Damaged as error:
            with self.folder.index() as index:
                index.discard(head)
            if head.name in self.folder:  # Or else another process has just removed it, as it may.
                _logger.warning(f"A stored prompt is dropped: {error}")
                self._writer.submit(self._remove, error.name)
            return None
        except (KVOffloadError, OSError) as error:
            _logger.warning(f"A stored prompt cannot be loaded, and is computed again: {error}")
            return None
        self._note_checkpoints(cache, head)
        self.folder.touch(head)
        return file.mapped

    def save(self, cache: files.Saveable, key: bytes, starts: Starts, origin: Origin | None) -> Future[Head | None]:
        """Starts writing a cache of one row, which must not change until that is done."""
        gpus = [device for device in cache.sequence.ledger.usage().device_bytes if device.type == "cuda"]
        computed = {gpu: torch.cuda.current_stream(gpu).record_event() for gpu in gpus}
        return self._writer.submit(self._write, cache, self._digest, key, starts, origin, computed)

    @contextmanager
    def room_to_spill(self, size: int, evict: Callable[[], bool]) -> Iterator[None]:
        """While the spill file grows. Idle KV in it goes first, by `evict`, since the folder has that too."""
        while True:
            with self.folder.locked():
                if self.folder.has_room_to_spill(size):
                    yield
                    return
            if not evict():
                break
        with self.folder.locked():
            self.folder.make_room_to_spill(size)
            yield

    def has(self, key: bytes, starts: Starts) -> bool:
        with self.folder.index() as index:
            return index.covering(key, starts) is not None

    def flush(self) -> None:
        """Waits for the writes so far."""
        self._writer.submit(int).result()

    def close(self) -> None:
        self._writer.shutdown()

    def _read_weights(self) -> None:
        if (weights := context_of(self._model, None).weights) != self._weights:
            self._digest, self._weights = weights_digest(self._model, files.VERSION), weights

    def _write(
        self,
        cache: files.Saveable,
        digest: str,
        key: bytes,
        starts: Starts,
        origin: Origin | None,
        computed: dict[torch.device, torch.cuda.Event],
    ) -> Head | None:
        folder = self.folder
        try:
            with ExitStack() as stack:
                for gpu, event in computed.items():  # On streams of its own, so that decoding does not wait for it.
                    event.synchronize()
                    stack.enter_context(torch.cuda.stream(torch.cuda.Stream(gpu)))
                stack.enter_context(folder.locked())
                spans = list(takewhile(lambda span: span.name in folder, origin.spans() if origin else ()))
                names = {each.length: self._checkpoint_files.get(each.contents, "") for each in cache.checkpoints.held}
                names = {length: name for length, name in names.items() if name in folder}
                head, new = parts.split(cache, digest, key, starts, spans, names)
                folder.add(head, new)
        except Exception as error:
            if not self._has_warned:
                _logger.warning(f"A prompt was not written to {folder.path}, and stays only in memory. {error}")
            self._has_warned = True
            return None
        self._has_warned = False
        self._note_checkpoints(cache, head)
        return head

    def _note_checkpoints(self, cache: files.Saveable, head: Head) -> None:
        self._checkpoint_files.update({each.contents: head.checkpoints[each.length] for each in cache.checkpoints.held})

    def _remove(self, name: str) -> None:
        with suppress(OSError), self.folder.locked():
            self.folder.remove([name])


def _give_way() -> None:
    """Only on Linux has a thread a priority of its own."""
    if sys.platform == "linux":
        with suppress(OSError):
            thread = threading.get_native_id()
            os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + _NICENESS)
