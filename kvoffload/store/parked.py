"""Tensors that wait in host memory or on disk, unread until they are needed whole."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from kvoffload.records import allocate_records
from kvoffload.store.pool import CPU, Pool
from kvoffload.transfer.disk import Written
from kvoffload.transfer.host_memory import allocate_host
from kvoffload.transfer.tensor_file import Entry

_ALIGNMENT = 16


class Parked:
    """A copy of some named tensors in one buffer. It never changes, so forks and threads can share it."""

    def __init__(self, pool: Pool, entries: Mapping[str, Entry], *, on_disk: bool, gpu: torch.device | None) -> None:
        """The entries' parts may be on GPUs if `gpu` names one of those. The host does not wait for them."""
        self.nbytes = self.size_of(entries)
        self._file = Written(pool.extent(self.nbytes)) if on_disk else None
        pool.make_room(CPU, 0 if on_disk else self.nbytes)
        if on_disk:
            memory = torch.empty(self.nbytes, dtype=torch.uint8, device="meta")
        elif gpu is not None:
            memory = allocate_host((self.nbytes,), torch.uint8, gpu)
        else:
            memory = allocate_records((self.nbytes,), torch.uint8, CPU)
        self.memory = memory
        self._places: dict[str, Tensor] = {}
        self._arrivals: dict[torch.device, torch.cuda.Event] = {}
        for place, (name, entry) in zip(memory.split(list(map(_size, entries.values()))), entries.items(), strict=True):
            self._places[name] = place = place.view(entry.dtype)[: torch.Size(entry.shape).numel()].view(entry.shape)
            for part in entry.parts:
                self._write(pool, part.detach(), place[: len(part)])
                place = place[len(part) :]
        for device, arrival in self._arrivals.items():  # The next step writes over the sources.
            torch.cuda.current_stream(device).wait_event(arrival)

    @staticmethod
    def size_of(entries: Mapping[str, Entry]) -> int:
        return sum(map(_size, entries.values()))

    @property
    def is_on_disk(self) -> bool:
        return self._file is not None

    def entries(self) -> dict[str, Entry]:
        """Each has one part, on the host, which must not be written to."""
        return {name: Entry(tuple(place.shape), place.dtype, self._read(place)) for name, place in self._places.items()}

    def _read(self, place: Tensor) -> Iterator[Tensor]:
        for arrival in self._arrivals.values():
            arrival.synchronize()
        yield place if self._file is None else self._file.map(place)

    def _write(self, pool: Pool, part: Tensor, place: Tensor) -> None:
        if self._file is not None:
            self._file.write(part.cpu().contiguous(), place)
        elif part.is_cuda:
            self._arrivals[part.device] = pool.download(part, place)
        else:
            place.copy_(part)


def _size(entry: Entry) -> int:
    size = torch.Size(entry.shape).numel() * entry.dtype.itemsize
    return size + -size % _ALIGNMENT
