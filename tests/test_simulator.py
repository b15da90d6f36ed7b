"""The other GPU tests mean something only if the simulator can fail. These show that it does."""

import mmap
from contextlib import nullcontext

import psutil
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.simulator import Machine, RaceError

aten = torch.ops.aten


@pytest.fixture
def machine():
    with Machine() as machine:
        yield machine


def pinned(*shape):
    return torch.zeros(shape, pin_memory=True)


def kinds(machine):
    return [launch.kind for launch in machine.log]


# Races. Each scenario is correct if `ordered`, and lacks exactly one wait if not.


def read_after_write(side, buffer, ordered):
    with torch.cuda.stream(side):
        buffer.copy_(pinned(8), non_blocking=True)
    if ordered:
        torch.cuda.current_stream().wait_stream(side)
    buffer.sum()


def write_after_read(side, buffer, ordered):
    buffer.sum()
    if ordered:
        side.wait_event(torch.cuda.current_stream().record_event())
    with torch.cuda.stream(side):
        buffer.zero_()


def interleaved_writes(side, buffer, ordered):
    buffer[::2] = 1
    with torch.cuda.stream(side):
        buffer.view(torch.uint8)[4 if ordered else 3 :: 8] = 1


def event_recorded_too_early(side, buffer, ordered):
    early = side.record_event()
    with torch.cuda.stream(side):
        buffer.zero_()
    (side.record_event() if ordered else early).wait()
    buffer[0].item()


def numpy_during_download(side, buffer, ordered):
    host = pinned(8).copy_(buffer, non_blocking=True)
    (torch.cuda.current_stream() if ordered else side).synchronize()
    host[2:4].numpy()


def host_write_during_upload(side, buffer, ordered):
    host = pinned(16)
    buffer.copy_(host[:8], non_blocking=True)
    host[8 if ordered else 7 :].fill_(1)


def strided_upload_ignores_the_stream(side, buffer, ordered):
    host = pinned(8).copy_(buffer, non_blocking=True)
    buffer[:4].copy_(host[:4] if ordered else host[::2], non_blocking=True)


def freed_while_in_use(side, buffer, ordered):
    temporary = buffer + 1
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        temporary.sum()
    if ordered:
        temporary.record_stream(side)
    del temporary
    torch.empty(8, device=0)


def write_to_recycled_memory(side, buffer, ordered):
    buffer.exp()
    fresh = torch.empty(8, device=0)
    if ordered:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        fresh.zero_()


def peer_copy_fences_only_current_streams(side, buffer, ordered):
    with torch.cuda.stream(side):
        buffer.zero_()
    with torch.cuda.stream(side if ordered else None):
        buffer.to(1).sum()


@pytest.mark.parametrize(
    "scenario",
    [
        read_after_write,
        write_after_read,
        interleaved_writes,
        event_recorded_too_early,
        numpy_during_download,
        host_write_during_upload,
        strided_upload_ignores_the_stream,
        freed_while_in_use,
        write_to_recycled_memory,
        peer_copy_fences_only_current_streams,
    ],
)
@pytest.mark.parametrize("ordered", [True, False])
def test_a_race_is_caught_and_its_ordered_twin_is_not(scenario, ordered):
    with nullcontext() if ordered else pytest.raises(RaceError, match="1 race"), Machine():
        buffer = torch.ones(8, device=0)
        torch.cuda.synchronize()
        scenario(torch.cuda.Stream(), buffer, ordered)


# Memory and the log


def test_memory_is_counted_and_capped(machine):
    machine.set_memory(1, 4096)
    view = torch.empty(768, device=1)[:1]
    assert torch.cuda.mem_get_info(1) == (1024, 4096)
    with pytest.raises(torch.OutOfMemoryError):
        view.repeat(257)
    with pytest.raises(torch.OutOfMemoryError):
        torch.zeros(2**40, device=1)
    del view
    assert (torch.cuda.memory_allocated(1), torch.cuda.max_memory_allocated(1)) == (0, 3072)
    assert torch.cuda.memory_reserved(1) == 3072
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info(1) == (4096, 4096)


def test_pinned_memory_is_rounded_and_capped(machine):
    machine.pin_limit = 2048
    view = torch.ones(129).pin_memory()[5:]
    assert view.is_pinned()
    assert not view.clone().is_pinned()
    assert machine.pinned_bytes == 1024
    with pytest.raises(RuntimeError, match="out of memory"):
        pinned(257)
    del view
    assert machine.pinned_bytes == 0


@pytest.mark.parametrize("place", [{"device": "cuda"}, {"pin_memory": True}])
def test_unwritten_memory_is_nan(machine, place):
    assert torch.empty(8, dtype=torch.uint8, **place).view(torch.bfloat16).isnan().all()


def test_the_log_holds_launches_and_their_order(machine):
    buffer, host = torch.empty(2, 4, device=0), pinned(2, 8)
    machine.label = "layer 0"
    with torch.cuda.stream(torch.cuda.Stream()):
        buffer[0].copy_(host[0, :4], non_blocking=True)
    torch.ones(1, device=0).view(1, 1).unsqueeze_(0)
    torch.cuda.synchronize()
    host[:, :4].copy_(buffer, non_blocking=True)

    assert kinds(machine) == ["upload", "kernel", "sync", "download", "sync"]
    upload, kernel, _, download, _ = machine.log
    assert (upload.nbytes, upload.pinned, upload.dense, upload.blocking) == (16, True, True, False)
    assert (download.dense, download.blocking, download.label) == (False, True, "layer 0")
    assert download.after(upload)
    assert not kernel.after(upload)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "read",
    [bool, torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.cpu, torch.nonzero, lambda x: x[x > 0]],
)
def test_reading_a_value_is_a_sync(machine, mode, read):
    with mode():
        read(torch.ones(1, device=0))
    assert kinds(machine).count("sync") == 1


def test_an_event_belongs_to_one_device_and_times_only_finished_work(machine):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    pinned(1024).to(0, non_blocking=True)
    end.record()
    with pytest.raises(RuntimeError, match="completed"):
        start.elapsed_time(end)
    assert [end.query(), end.query()] == [False, True]
    assert start.elapsed_time(end) > 0
    with pytest.raises(RuntimeError, match="does not match"):
        end.record(torch.cuda.Stream(1))


def test_devices_do_not_mix(machine):
    for other in (torch.ones(2), torch.ones(2, device=1)):
        with pytest.raises(RuntimeError, match="same device"):
            torch.ones(2, device=0) + other
    with pytest.raises(RuntimeError, match="same device"):
        torch.add(torch.ones((), device=0), 1, out=torch.ones(()))


def test_out_arguments_are_resized(machine):
    out = torch.empty(0, device=0)
    torch.cat([torch.ones(200, device=0)] * 2, out=out)
    assert out.tolist() == [1] * 400
    assert torch.cuda.memory_allocated() == 2048


def test_freed_pinned_memory_is_kept_and_missing_from_free_memory(machine):
    machine.set_host_memory(10_000)
    pinned(300), pinned(300)
    pinned(300)
    assert (machine.pinned_bytes, machine.host_bytes, psutil.virtual_memory().available) == (0, 4096, 5904)


def registered(size):
    tensor = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
    return tensor, int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), size, 0))


def test_a_refused_registration_is_reported_again_by_the_next_kernel(machine):
    machine.pin_limit = 5000
    (first, success), (second, failure) = registered(3000), registered(3000)
    assert (first.is_pinned(), success, second.is_pinned(), failure) == (True, 0, False, 2)
    with pytest.raises(RuntimeError, match="out of memory"):
        torch.ones(1, device=0)
    assert torch.ones(1, device=0).item() == 1


def test_unregistering_during_a_copy_is_a_race(machine):
    tensor, _ = registered(64)
    tensor.to(0, non_blocking=True)
    torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())
    assert "was unregistered while upload" in machine.races.pop()


# Extension points


@torch.library.custom_op("simulator_test::stage", mutates_args=["buffer"])
def stage(buffer: torch.Tensor) -> torch.Tensor:
    buffer.copy_(torch.ones(len(buffer), pin_memory=True), non_blocking=True)
    return buffer.to(1) * 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_custom_op_runs_op_by_op(machine, mode):
    with mode():
        result = stage(torch.empty(2, device=0))
    assert kinds(machine) == ["upload", "peer", "kernel"]
    assert machine.log[0].pinned
    assert result.tolist() == [2, 2]


class LazyOnes(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        args = [torch.ones(1, 1, 2, 8, device=1) if isinstance(arg, cls) else arg for arg in args]
        return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise AssertionError(op)


def test_a_foreign_subclass_goes_first(machine):
    lazy = torch.Tensor._make_wrapper_subclass(LazyOnes, (1, 1, 2, 8), device="cuda:1")
    scaled_dot_product_attention(lazy, lazy, lazy)
    assert [launch.name for launch in machine.log] == ["ones"] * 3 + ["scaled_dot_product_attention"]
    assert lazy.tolist() == torch.ones(1, 1, 2, 8).tolist()


def test_everything_is_restored():
    before = (torch.cuda.is_available(), torch.cuda.Stream, torch.Event, torch.cuda.is_initialized())
    for _ in range(2):
        with pytest.raises(ZeroDivisionError), Machine():
            1 / int(torch.zeros(1, device="cuda"))
    assert before == (torch.cuda.is_available(), torch.cuda.Stream, torch.Event, torch.cuda.is_initialized())
    if not torch.cuda.is_available():
        with pytest.raises((AssertionError, RuntimeError), match=r"not compiled with CUDA|driver"):
            torch.ones(1, device="cuda")

    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    assert len(graphs) == 1


# CUDA graphs


@pytest.mark.parametrize(
    "forbidden",
    [
        lambda x: x.item(),
        lambda x: x.copy_(torch.ones(1), non_blocking=True),
        lambda x: torch.tensor([1], device=x.device),
        lambda x: torch.cuda.current_stream().wait_stream(torch.cuda.default_stream()),
    ],
)
def test_capture_refuses_what_cuda_would(machine, forbidden):
    buffer = torch.ones(1, device=0)
    with pytest.raises(RuntimeError, match="captur"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        forbidden(buffer)


@pytest.mark.parametrize("joined", [True, False])
def test_a_stream_forked_during_capture_must_be_joined(machine, joined):
    buffer, side = torch.ones(1, device=0), torch.cuda.Stream()
    outcome = nullcontext() if joined else pytest.raises(RuntimeError, match="unjoined")
    with outcome, torch.cuda.graph(torch.cuda.CUDAGraph()):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            buffer.copy_(pinned(1), non_blocking=True)
        if joined:
            torch.cuda.current_stream().wait_stream(side)
    assert buffer.item() == 1


def test_replay_on_a_freed_input_is_reported(machine):
    buffer, graph = torch.ones(1, device=0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        buffer.exp().exp()
    graph.replay()
    assert not machine.races
    del buffer
    graph.replay()
    assert "freed" in machine.races.pop()
