"""Ranks on two hosts: one that is cut off is noticed, and one that is slow is waited for."""

import socket
import threading
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from kvoffload import KVOffloadError
from kvoffload.pipeline import lifelines
from kvoffload.pipeline.channel import Channel, Message
from tests.ranks import LOOPBACK
from tests.ranks.hosts import ADDRESSES, NoNamespacesError, launch_on_hosts


def test_a_cut_link_ends_both_ranks_and_a_pause_ends_neither(tmp_path):
    """Each scenario compares logits with the unsplit model's, or expects the error, and would otherwise hang."""
    scenarios = ["listens", "pauses:stopped", "cut_between_calls_and_mended", "cut_in_mid_answer"]
    scenarios += ["cut_in_mid_message_and_called_again"]
    try:
        statuses, reports = launch_on_hosts(tmp_path, *scenarios, patience=1)
    except NoNamespacesError as error:
        pytest.skip(f"cannot make network namespaces: {error}")
    assert statuses == [0, 0]
    for report, address in zip(reports, ADDRESSES, strict=True):
        assert list(report) == scenarios
        assert set(report["listens"]) == {address}


@pytest.fixture
def channels(monkeypatch):
    """Both ends of a pipeline in this process, on real gloo, with a stand-in for NCCL."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])
    monkeypatch.setattr(lifelines, "PATIENCE_SECONDS", 1)
    monkeypatch.setattr(dist, "get_backend", lambda group: "nccl")
    store = dist.HashStore()
    groups = [mock.Mock(rank=lambda rank=rank: rank, size=lambda: 2, get_group_store=lambda: store) for rank in (0, 1)]
    return [(Channel(group), group) for group in groups]


def connect(*channels):
    def open_and_leave(channel):
        with channel.open():
            pass

    other = threading.Thread(target=open_and_leave, args=channels[1:])
    other.start()
    open_and_leave(channels[0])
    other.join()


@pytest.mark.parametrize("arrives", [True, False])
def test_a_receive_by_nccl_holds_the_stream_only_once_it_has_arrived(machine, channels, arrives):
    (sender, senders_group), (receiver, receivers_group) = channels
    connect(sender, receiver)
    aborted, stream, streams = threading.Event(), torch.cuda.Stream(), []
    work = SimpleNamespace(is_completed=lambda: arrives or aborted.is_set(), wait=mock.Mock())
    receivers_group.abort.side_effect = aborted.set
    senders_group.send.return_value.is_completed.return_value = arrives

    def start_receiving(tensors, peer, tag):
        streams.append(torch.cuda.current_stream())
        if not arrives:
            with pytest.raises(ZeroDivisionError), sender.open():
                raise ZeroDivisionError
        return work

    receivers_group.recv.side_effect = start_receiving
    sender.send(Message.HIDDEN_STATES, torch.ones(2, 3, device="cuda"), 1)
    outcome = nullcontext() if arrives else pytest.raises(KVOffloadError, match="lost rank 0")
    with outcome, receiver.open(), torch.cuda.stream(stream):
        assert receiver.receive(Message.HIDDEN_STATES, 0, torch.device("cuda")).shape == (2, 3)
    assert streams == [stream]
    assert work.wait.called == arrives
    assert senders_group.abort.called == receivers_group.abort.called == (not arrives)


def test_a_peer_behind_a_firewall_is_waited_for_with_a_warning(channels, monkeypatch):
    monkeypatch.setattr(socket, "create_connection", mock.Mock(side_effect=TimeoutError))
    (first, _), (last, _) = channels
    with pytest.warns(UserWarning, match="will not notice"):
        connect(first, last)
    threading.Timer(2.5, last.send, (Message.RESULT, torch.tensor(7), 0)).start()
    assert first.from_last(None) == 7


def test_an_unknown_interface_is_named(channels, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such")
    with pytest.raises(KVOffloadError, match="GLOO_SOCKET_IFNAME='no-such'"), channels[0][0].open():
        pass
