"""Copies between the host and a GPU, or between two GPUs, by the rules of torch's CUDA copy."""

import torch

from .kernels import allocate, run_kernel
from .memory import block_of
from .tensor import DeviceTensor, backing_of
from .timeline import Launch

aten = torch.ops.aten


def to_copy(machine, source, device=None, non_blocking=False, pin_memory=None, **options):
    on_device = isinstance(source, DeviceTensor)
    device = device or source.device
    gpu = machine.index_of(device) if device.type == "cuda" else None
    if on_device and gpu == source.gpu:
        return run_kernel(machine, "_to_copy", aten._to_copy.default, (source,), options)
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")

    template = torch.empty_like(backing_of(source), device="meta", **options)
    if device.type == "meta":
        return template
    if gpu is not None:
        target = allocate(machine, template, gpu)
    else:
        target = torch.empty_like(template, device="cpu")
        if non_blocking or pin_memory:
            machine.pin(target)
    return copy(machine, target, source, non_blocking, name="_to_copy")


def copy(machine, target, source, non_blocking=False, name="copy_"):
    to_device, from_device = isinstance(target, DeviceTensor), isinstance(source, DeviceTensor)
    if target.is_meta or target.numel() == 0:
        return target
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if to_device and from_device and target.gpu == source.gpu:
        return run_kernel(machine, name, aten.copy_.default, (target, source), {}, written=[target])

    if to_device and from_device:
        _copy_between_gpus(machine, name, target, source)
    elif to_device:
        _copy_with_host(machine, "upload", name, target, source, non_blocking)
    else:
        _copy_with_host(machine, "download", name, source, target, non_blocking)
    return target


def _copy_between_gpus(machine, name, target, source):
    sender, receiver = machine.current_stream(source.gpu), machine.current_stream(target.gpu)
    dense = _is_one_memcpy(target.backing, source.backing)
    launch = Launch("peer", name, source.gpu, sender, target.nbytes, dense=dense)
    sender.wait_stream(receiver)
    _transfer(machine, launch, target.backing, source.backing, [source.backing], [target.backing])
    receiver.wait_stream(sender)


def _copy_with_host(machine, kind, name, on_device, on_host, non_blocking):
    stream, backing, uploading = machine.current_stream(on_device.gpu), on_device.backing, kind == "upload"
    target, source = (backing, on_host) if uploading else (on_host, backing)
    pinned = block_of(on_host) is not None
    dense = _is_one_memcpy(target, source)
    # Otherwise the host side goes through an unpinned temporary, which the CPU fills or drains itself.
    direct = pinned and (dense or (on_host.is_contiguous() and on_host.shape == target.shape))
    # The driver stages an unpinned upload and returns, but has to wait for an unpinned download.
    blocking = not non_blocking or not (direct or uploading)
    if blocking or not direct:
        machine.refuse_during_capture(f"a blocking or unpinned {kind}")

    nbytes = target.numel() * on_host.itemsize
    if not dense and not (backing.is_contiguous() and backing.dtype == on_host.dtype):
        machine.memory[on_device.gpu].make_room(nbytes)
    if uploading and not direct:
        machine.touch_on_host(name, on_host, writes=False)
    host_side = [on_host] if direct else []
    reads, writes = (host_side, [backing]) if uploading else ([backing], host_side)
    launch = Launch(kind, name, on_device.gpu, stream, nbytes, pinned, dense, blocking)
    _transfer(machine, launch, target, source, reads, writes)
    if blocking:
        machine.sync(f"blocking {kind}", stream)
    if not uploading and not direct:
        machine.touch_on_host(name, on_host, writes=True)


def _transfer(machine, launch, target, source, reads, writes):
    def move(target, source):
        if not source.is_meta:
            target.copy_(source)
        elif launch.blocking:
            target.zero_()  # The caller is about to look at it.

    capture = launch.stream.capture
    if capture is not None:
        capture.save(writes)
    move(target, source)
    machine.launch(launch, reads, writes)
    if capture is not None:
        capture.record(launch, move, (target, source), {}, [], reads, writes)


def _is_one_memcpy(target, source):
    """Whether both are one gapless run of the same type, with their elements in the same order."""
    if target.dtype != source.dtype or target.numel() != source.numel():
        return False
    dims = sorted(zip(target.stride(), source.expand_as(target).stride(), target.shape, strict=True))
    run = 1
    for target_stride, source_stride, size in dims:
        if size > 1 and not target_stride == source_stride == run:
            return False
        run *= size
    return True
