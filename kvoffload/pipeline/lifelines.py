"""Tells a rank that is cut off from one that is only slow.

Each rank holds an idle TCP connection to every other, which carries no data. The kernels at its ends keep it alive,
so it lasts while a peer computes, holds the GIL or is stopped, and breaks when the peer's host stops answering.
"""

import os
import socket
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

import psutil
import torch.distributed as dist

PATIENCE_SECONDS = 20
"""A lifeline breaks after this much silence, and is then dialled again for as long."""
_DIAL_SECONDS = 3
_CHECK_SECONDS = 0.5
_KEEPALIVE_PROBES = 4
_KEEPALIVE_IDLE = getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", 0)  # Its name on macOS.

Result = TypeVar("Result")
_Jobs = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class Lifelines:
    """One rank's lifelines, and a way to wait that ends when one of them cannot be restored.

    `earlier` are those of a connection that failed. They say where the peers were, until `connect` has met them again.
    """

    def __init__(self, earlier: "Lifelines | None" = None) -> None:
        self._addresses: dict[int, tuple[str, int]] = dict(earlier._addresses) if earlier else {}
        self._has_met = False
        self._lines: dict[int, socket.socket] = {}
        # Nothing is ever accepted or read: the kernel keeps a connection alive in the listener's queue too.
        self._listener = _listen_where_gloo_does()
        self._jobs: _Jobs = SimpleQueue()
        self._waiter = threading.Thread(target=_run, args=(self._jobs,), name="kvoffload-waiter", daemon=True)
        self._waiter.start()
        self._release = weakref.finalize(self, _release, self._listener, self._lines, self._jobs)

    def connect(self, store: dist.Store, rank: int, peers: list[int]) -> None:
        """Waits for every peer to do the same."""
        host, port, *_ = self._listener.getsockname()

        def exchange() -> list[bytes]:
            store.set(f"lifeline/{rank}", f"{host} {port}")
            return [store.get(f"lifeline/{peer}") for peer in peers]

        published = (address.decode().split() for address in self.wait(exchange, peers))
        self._addresses = {peer: (host, int(port)) for peer, (host, port) in zip(peers, published, strict=True)}
        self._has_met = True
        for peer in peers:
            if not self._answers(peer):  # gloo may still work, as it connects each pair in one direction only.
                warnings.warn(
                    f"Rank {rank} cannot connect to rank {peer} at {self._addresses.pop(peer)}, so it will not notice "
                    "if that rank goes silent. Check the firewall, and GLOO_SOCKET_IFNAME on that rank.",
                    stacklevel=2,
                )

    def wait(self, blocking_call: Callable[[], Result], peers: Iterable[int]) -> Result:
        """The call's result, or `TimeoutError` once one of `peers` is gone.

        The call runs on another thread, because nothing can wake gloo in the middle of a message, or a store.
        """
        future: Future[Result] = Future()
        self._jobs.put((blocking_call, future))
        heard = {peer: time.monotonic() for peer in peers if peer in self._addresses}
        while not _finishes(future):
            for peer in heard:
                asked = time.monotonic()
                if self._answers(peer):
                    heard[peer] = time.monotonic()
                elif asked - heard[peer] > PATIENCE_SECONDS and not future.done():
                    raise TimeoutError(f"rank {peer} at {self._addresses[peer][0]} no longer answers")
        return future.result()

    def close(self) -> None:
        self._release()
        # A call that returned while the interpreter exits would abort the process.
        self._waiter.join(_CHECK_SECONDS)

    def _answers(self, peer: int) -> bool:
        if peer in self._lines:
            try:
                self._lines[peer].recv(1)
            except BlockingIOError:
                return True
            except OSError:
                pass
            # It may have broken long ago, between calls, and the network be back.
            self._lines.pop(peer).close()
        try:
            self._lines[peer] = _dial(self._addresses[peer])
        except ConnectionRefusedError:
            return not self._has_met  # Its host answers. After a failure, a peer is expected to have stopped listening.
        except OSError:
            return False
        return True


def _dial(address: tuple[str, int]) -> socket.socket:
    line = socket.create_connection(address, min(_DIAL_SECONDS, PATIENCE_SECONDS))
    interval = max(1, PATIENCE_SECONDS // (_KEEPALIVE_PROBES + 1))
    line.setsockopt(socket.IPPROTO_TCP, _KEEPALIVE_IDLE, interval)
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _KEEPALIVE_PROBES)
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    line.setblocking(False)
    return line


def _listen_where_gloo_does() -> socket.socket:
    """gloo takes the first address of the interface that it is given, else that of the host's name, else loopback."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        addresses = psutil.net_if_addrs().get(interface, [])
        hosts = [each.address for each in addresses if each.family in (socket.AF_INET, socket.AF_INET6)]
    else:
        hosts = [socket.gethostname(), "127.0.0.1"]
    for host in hosts:
        with suppress(socket.gaierror):
            for family, *_, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
                with suppress(OSError):
                    return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    raise OSError(f"there is no address to listen on (GLOO_SOCKET_IFNAME={interface!r})")


def _finishes(future: Future[Any]) -> bool:
    with suppress(TimeoutError):
        future.exception(_CHECK_SECONDS)
    return future.done()


def _run(jobs: _Jobs) -> None:
    while job := jobs.get():
        call, future = job
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
        del job, call, future  # They hold tensors and gloo's connections.


def _release(listener: socket.socket, lines: dict[int, socket.socket], jobs: _Jobs) -> None:
    for each in (listener, *lines.values()):
        each.close()
    jobs.put(None)
