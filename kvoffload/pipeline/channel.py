"""Messages between the ranks of a pipeline. Sends are asynchronous, and no rank waits for one that has failed.

The channel has a gloo group of its own. A rank that fails closes it, which its peers see at once, as they do
when it is killed. They close theirs in turn. Tensors on GPUs travel by NCCL, behind a header on that group.
"""

import enum
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from device_maps.errors import KVOffloadError

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8)
_HEADER_LENGTH = 8
_CPU = torch.device("cpu")


class Kind(enum.IntEnum):
    """Lets a rank notice that its peer is doing something else."""

    HIDDEN_STATES = enum.auto()
    RESULT = enum.auto()
    VOTE = enum.auto()


class Channel:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.last = self.size - 1
        self._group = group
        self._has_nccl = "nccl" in dist.get_backend(group)
        self._own: Any = None
        self._sending: dict[int, deque[tuple[Any, Tensor]]] = defaultdict(deque)

    @contextmanager
    def open(self) -> Iterator[None]:
        """All messages go inside this. After a failure, the next use connects again."""
        if self._own is None:
            store = self._group.get_group_store()
            # A new prefix each time, since the addresses of earlier connections stay in the store.
            store = dist.PrefixStore(f"kvoffload/{store.add(f'kvoffload/opened/{self.rank}', 1)}", store)
            self._own = dist.ProcessGroupGloo(store, self.rank, self.size, dist.default_pg_timeout)
        try:
            yield
        except BaseException:
            self._sending.clear()
            self._own = None
            raise

    def send(self, kind: Kind, tensor: Tensor, peer: int) -> None:
        by_nccl = self._has_nccl and tensor.is_cuda
        fields = [kind, by_nccl, _DTYPES.index(tensor.dtype), *tensor.shape]
        header = torch.tensor(fields + [-1] * (_HEADER_LENGTH - len(fields)), device=_CPU)
        tensor = tensor.detach().contiguous() if by_nccl else tensor.detach().cpu().contiguous()
        sending = self._sending[peer]
        with self._hearing_from(peer):
            sending.append((self._own.send([header], peer, 0), header))
            if by_nccl:
                sending.append((dist.isend(tensor, group=self._group, group_dst=peer), tensor))
            else:
                sending.append((self._own.send([tensor], peer, 0), tensor))
            # Enough for a group of rows on every stage. More would only hold memory.
            self._wait_for_sends(peer, leaving=2 * (self.size + 1))

    def receive(self, kind: Kind, peer: int, device: torch.device = _CPU) -> Tensor:
        header = torch.empty(_HEADER_LENGTH, dtype=torch.int64, device=_CPU)
        with self._hearing_from(peer):
            self._own.recv([header], peer, 0).wait()
        sent_kind, by_nccl, dtype, *sizes = header.tolist()
        if sent_kind != kind:
            raise self.disagreement(peer, f"sent {Kind(sent_kind).name.lower()} in place of {kind.name.lower()}")
        shape = [size for size in sizes if size >= 0]
        tensor = torch.empty(shape, dtype=_DTYPES[dtype], device=device if by_nccl else _CPU)
        with self._hearing_from(peer):
            if by_nccl:
                dist.recv(tensor, group=self._group, group_src=peer)
            else:
                self._own.recv([tensor], peer, 0).wait()
        return tensor.to(device)

    def from_last(self, tensor: Tensor | None, device: torch.device = _CPU, *, wait: bool = True) -> Tensor:
        """The last rank's `tensor`, on every rank. Unless it `wait`s, that rank goes on before they have it."""
        if self.rank != self.last:
            return self.receive(Kind.RESULT, self.last, device)
        assert tensor is not None
        for peer in range(self.last):
            self.send(Kind.RESULT, tensor, peer)
        for peer in range(self.last if wait else 0):
            with self._hearing_from(peer):
                self._wait_for_sends(peer, leaving=0)
        return tensor

    def least(self, value: int) -> int:
        """The smallest of the ranks' values. It goes down the pipeline, as every other message does."""
        if self.rank:
            value = min(value, int(self.receive(Kind.VOTE, self.rank - 1)))
        if self.rank != self.last:
            self.send(Kind.VOTE, torch.tensor(value, device=_CPU), self.rank + 1)
        return int(self.from_last(torch.tensor(value, device=_CPU)))

    def disagreement(self, peer: int, detail: str) -> KVOffloadError:
        return KVOffloadError(
            f"Rank {self.rank} is out of step with rank {peer}, which {detail}. Every rank must make the same "
            "calls with the same arguments."
        )

    def _wait_for_sends(self, peer: int, leaving: int) -> None:
        while len(self._sending[peer]) > leaving:
            self._sending[peer].popleft()[0].wait()

    @contextmanager
    def _hearing_from(self, peer: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise KVOffloadError(
                f"Rank {self.rank} lost rank {peer}, which has failed, was killed or has lost another rank. The "
                "output of the rank that failed first has the cause."
            ) from error
