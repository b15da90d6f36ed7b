"""What each of two hosts does while the cable between them is cut, or one of them pauses.

The ranks meet through a TCP store, as under torchrun, and compare clocks through files, which an outage leaves alone.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
import transformers

from kvoffload import KVOffloadError
from kvoffload.pipeline import lifelines
from kvoffload.pipeline.channel import Channel, Message
from tests.models import offloading, prompt, run
from tests.ranks.hosts import ADDRESSES, CABLE, ip
from tests.ranks.scenarios import matches, models

STORE_PORT = 29500


def longer_than_the_limit():
    return max(3.5 * lifelines.PATIENCE_SECONDS, 8)


def meet(folder, name):
    (folder / f"{name}-{dist.get_rank()}").touch()
    while not (folder / f"{name}-{1 - dist.get_rank()}").exists():
        time.sleep(0.02)


def cut(folder):
    """Rank 1's end goes down. Rank 0 is told nothing, and its packets vanish."""
    (folder / "cut").write_text(str(time.monotonic()))
    ip(f"link set dev {CABLE} down")


def mend(folder, name):
    meet(folder, f"{name}-over")
    ip(f"link set dev {CABLE} up")
    ip("neighbour flush all")
    meet(folder, f"{name}-mended")
    time.sleep(1.1)  # The kernel takes up to a second to notice the carrier.


def seconds_to_raise(folder, call):
    with pytest.raises(KVOffloadError, match="no longer answers"):
        call()
    return time.monotonic() - float((folder / "cut").read_text())


@contextmanager
def in_mid_answer(model, action):
    steps = iter(range(1000))

    def hook(*args):
        if dist.get_rank() == 1 and next(steps) == 4:
            action()

    with model.model.layers[-1].register_forward_hook(hook):
        yield


def listens(folder, whole, model):
    """The addresses of everything that listens, but for torch's store."""
    sockets = psutil.Process().net_connections()
    return [each.laddr.ip for each in sockets if each.status == "LISTEN" and each.laddr.port != STORE_PORT]


def pauses(folder, whole, model, way):
    seconds = longer_than_the_limit()

    def stop():
        with subprocess.Popen(["sh", "-c", f"sleep {seconds}; kill -CONT {os.getpid()}"]):
            os.kill(os.getpid(), signal.SIGSTOP)

    def hold_the_gil():
        ctypes.PyDLL(None).sleep(int(seconds))

    start = time.monotonic()
    with in_mid_answer(model, {"stopped": stop, "gil": hold_the_gil}[way]):
        matches(whole, model, prompt(12))
    return time.monotonic() - start


def cut_in_mid_answer(folder, whole, model):
    with in_mid_answer(model, lambda: cut(folder)):
        seconds = seconds_to_raise(folder, lambda: run(offloading(model), prompt(12), 20))
    mend(folder, "answer")
    matches(whole, model, prompt(12))
    return seconds


def cut_between_calls_and_mended(folder, whole, model):
    meet(folder, "idle")
    if dist.get_rank():
        cut(folder)
    time.sleep(max(1.5 * lifelines.PATIENCE_SECONDS, 6))
    mend(folder, "idle")
    with in_mid_answer(model, lambda: time.sleep(lifelines.PATIENCE_SECONDS + 1)):
        matches(whole, model, prompt(12))
    return "passed"


def cut_in_mid_message_and_called_again(folder, whole, model):
    """gloo cannot be woken from this wait, nor the store from the next. The process must still exit cleanly."""
    channel = Channel(dist.group.WORLD)

    def received():
        return psutil.net_io_counters(pernic=True)[CABLE].bytes_recv

    def cut_once_it_flows(start):
        while received() < start + 100_000:
            time.sleep(0.01)
        cut(folder)

    def transfer():
        with channel.open():
            if dist.get_rank() == 0:
                channel.send(Message.HIDDEN_STATES, torch.zeros(8 << 20), 1)
            else:
                channel.receive(Message.HIDDEN_STATES, 0)
            channel.least(0)

    if dist.get_rank():
        threading.Thread(target=cut_once_it_flows, args=(received(),)).start()
    else:  # Small packets make the message last.
        ip(f"link set dev {CABLE} gso_max_segs 1")
        ip(f"route add {ADDRESSES[1]} dev {CABLE} mtu lock 100")
    first = seconds_to_raise(folder, transfer)
    second = seconds_to_raise(folder, transfer) - first
    meet(folder, "message")
    return [first, second]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    lifelines.PATIENCE_SECONDS = int(sys.argv[2]) or lifelines.PATIENCE_SECONDS
    dist.init_process_group("gloo")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    whole, model = models(folder)
    matches(whole, model, prompt(12))
    report = {}
    for name in sys.argv[3:]:
        function, *arguments = name.split(":")
        report[name] = globals()[function](folder, whole, model, *arguments)
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(report))
