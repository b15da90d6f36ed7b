"""Messages between the ranks of a pipeline. Sends are asynchronous, and no rank waits for one that has failed.

The channel has a gloo group of its own. A rank that fails closes it, which its peers see at once, as they do
when it is killed. They close theirs in turn. Tensors on GPUs travel by NCCL, behind a header on that group.
Every wait goes through `Lifelines`, and so also ends when the peer's host goes silent.
"""

import enum
import functools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from device_maps.errors import KVOffloadError
from kvoffload.pipeline.lifelines import Lifelines, Result

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8)
_HEADER_LENGTH = 8
_CPU = torch.device("cpu")
_UNUSED_TAG = 1
_NCCL_POLL_SECONDS = 50e-6


class Message(enum.IntEnum):
    """Lets a rank notice that its peer is doing something else."""

    HIDDEN_STATES = enum.auto()
    RESULT = enum.auto()
    VOTE = enum.auto()


class Channel:
    """One rank's end of the pipeline. Messages to a peer arrive in the order in which they were sent."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.last = self.size - 1
        self._group = group
        self._has_nccl = "nccl" in dist.get_backend(group)
        self._own: Any = None
        self._peers = [peer for peer in range(self.size) if peer != self.rank]
        self._lifelines: Lifelines
        self._closed_lifelines: Lifelines | None = None
        self._sending: dict[int, deque[tuple[dist.Work, Tensor]]] = defaultdict(deque)
        self._is_open = False
        self._is_in_nccl = False
        """Whether this rank is now waiting for NCCL, or gave up doing so."""

    @contextmanager
    def open(self) -> Iterator[None]:
        """All messages go inside this. After a failure, the next use connects again."""
        try:
            if not self._is_open:
                self._connect()
            yield
        except BaseException:
            if self._is_open:
                self._close()
            raise

    def send(self, kind: Message, tensor: Tensor, peer: int) -> None:
        by_nccl = self._has_nccl and tensor.is_cuda
        fields = [kind, by_nccl, _DTYPES.index(tensor.dtype), *tensor.shape]
        header = torch.tensor(fields + [-1] * (_HEADER_LENGTH - len(fields)), device=_CPU)
        tensor = tensor.detach().contiguous() if by_nccl else tensor.detach().cpu().contiguous()
        sending = self._sending[peer]
        with self._hearing_from(peer):
            sending.append((self._own.send([header], peer, 0), header))
            if by_nccl:
                sending.append((self._start_nccl(self._group.send, tensor, peer), tensor))
            else:
                sending.append((self._own.send([tensor], peer, 0), tensor))
            # Enough for a group of rows on every stage. More would only hold memory.
            self._wait_for_sends(peer, leaving=2 * (self.size + 1))

    def receive(self, kind: Message, peer: int, device: torch.device = _CPU) -> Tensor:
        header = torch.empty(_HEADER_LENGTH, dtype=torch.int64, device=_CPU)
        with self._hearing_from(peer):
            self._finish(self._own.recv([header], peer, 0), header, peer)
        sent_kind, by_nccl, dtype, *sizes = header.tolist()
        if sent_kind != kind:
            raise self.disagreement(peer, f"sent {Message(sent_kind).name.lower()} in place of {kind.name.lower()}")
        shape = [size for size in sizes if size >= 0]
        tensor = torch.empty(shape, dtype=_DTYPES[dtype], device=device if by_nccl else _CPU)
        with self._hearing_from(peer):
            work = self._start_nccl(self._group.recv, tensor, peer) if by_nccl else self._own.recv([tensor], peer, 0)
            self._finish(work, tensor, peer)
        return tensor.to(device)

    def from_last(self, tensor: Tensor | None, device: torch.device = _CPU, *, wait: bool = True) -> Tensor:
        """The last rank's `tensor`, on every rank. Unless it `wait`s, that rank goes on before they have it."""
        if self.rank != self.last:
            return self.receive(Message.RESULT, self.last, device)
        assert tensor is not None
        for peer in range(self.last):
            self.send(Message.RESULT, tensor, peer)
        for peer in range(self.last if wait else 0):
            with self._hearing_from(peer):
                self._wait_for_sends(peer, leaving=0)
        return tensor

    def least(self, value: int) -> int:
        """The smallest of the ranks' values. It goes down the pipeline, as every other message does."""
        if self.rank:
            value = min(value, int(self.receive(Message.VOTE, self.rank - 1)))
        if self.rank != self.last:
            self.send(Message.VOTE, torch.tensor(value, device=_CPU), self.rank + 1)
        return int(self.from_last(torch.tensor(value, device=_CPU)))

    def disagreement(self, peer: int, detail: str) -> KVOffloadError:
        return KVOffloadError(
            f"Rank {self.rank} is out of step with rank {peer}, which {detail}. Every rank must make the same "
            "calls with the same arguments."
        )

    def _connect(self) -> None:
        shared = self._group.get_group_store()
        try:
            self._lifelines, self._is_open = Lifelines(self._closed_lifelines), True
            # A new prefix each time, since the addresses of earlier connections stay in the store.
            count = self._lifelines.wait(lambda: shared.add(f"kvoffload/opened/{self.rank}", 1), self._peers)
            store = dist.PrefixStore(f"kvoffload/{count}", shared)
            self._lifelines.connect(store, self.rank, self._peers)
            gloo = functools.partial(dist.ProcessGroupGloo, store, self.rank, self.size, dist.default_pg_timeout)
            self._own = self._lifelines.wait(gloo, self._peers)
        except (OSError, RuntimeError) as error:
            raise KVOffloadError(f"Rank {self.rank} could not connect to the other ranks: {error}") from error

    def _close(self) -> None:
        # Tracebacks can keep the group alive, but gloo closes all its connections when any wait times out.
        for peer in self._peers if self._own else ():
            with suppress(RuntimeError):
                self._own.recv([torch.empty(1, device=_CPU)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        sends = (send for queue in self._sending.values() for send in queue)
        if self._is_in_nccl or any(tensor.is_cuda and not work.is_completed() for work, tensor in sends):
            self._group.abort()  # NCCL's kernels would spin on the GPU, and block whatever next waits for it.
        self._lifelines.close()
        self._sending.clear()
        self._own, self._closed_lifelines, self._is_open, self._is_in_nccl = None, self._lifelines, False, False

    def _start_nccl(self, start: Callable[[list[Tensor], int, int], dist.Work], tensor: Tensor, peer: int) -> dist.Work:
        stream = torch.cuda.current_stream(tensor.device)

        def on_the_callers_stream() -> dist.Work:
            with torch.cuda.stream(stream):
                return start([tensor], peer, 0)

        # The first message between two ranks blocks until NCCL has connected them.
        return self._wait_for_nccl(on_the_callers_stream, peer)

    def _finish(self, work: dist.Work, tensor: Tensor, peer: int) -> None:
        if not tensor.is_cuda:
            self._lifelines.wait(work.wait, [peer])
            return
        # NCCL's `wait` only holds the stream back. The host would then block in CUDA, where it cannot give up.
        self._wait_for_nccl(functools.partial(_poll, work), peer)
        work.wait()

    def _wait_for_nccl(self, call: Callable[[], Result], peer: int) -> Result:
        self._is_in_nccl = True
        result = self._lifelines.wait(call, [peer])
        self._is_in_nccl = False
        return result

    def _wait_for_sends(self, peer: int, leaving: int) -> None:
        while len(self._sending[peer]) > leaving:
            self._finish(*self._sending[peer].popleft(), peer)

    @contextmanager
    def _hearing_from(self, peer: int) -> Iterator[None]:
        try:
            yield
        except TimeoutError as error:
            raise KVOffloadError(
                f"Rank {self.rank} lost rank {peer}: {error}. The network between them is down, or that rank or its "
                "machine has failed."
            ) from error
        except RuntimeError as error:
            raise KVOffloadError(
                f"Rank {self.rank} lost rank {peer}, which has failed, was killed or has lost another rank. The "
                "output of the rank that failed first has the cause."
            ) from error


def _poll(work: dist.Work) -> None:
    while not work.is_completed():
        time.sleep(_NCCL_POLL_SECONDS)
