"""Which of torch's fused attention kernels run on a device. That depends on the build too, so torch is asked."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from device_maps import compat


class Backends(NamedTuple):
    """The kernels for one device, dtype and pair of head widths."""

    dtype: torch.dtype
    """What they compute in. It is fp32 for bf16 on a card that has no bf16 kernel."""
    flash: Callable[..., tuple[Tensor, ...]] | None = None
    """Takes grouped heads, and on a GPU no bias."""
    has_efficient: bool = False
    """Takes a bias, but only equal head counts."""
    prefers_cudnn: bool = False
    multiprocessors: int = 0
    is_nvidia: bool = False
    """Only NVIDIA's flash splits long keys over the GPU, and only NVIDIA's kernels read lengths from the device."""


def backends_for(query: Tensor, value_width: int) -> Backends:
    return _ask(
        query.device,
        query.dtype,
        query.shape[-1],
        value_width,
        # torch's answers follow these switches, so each setting has its own.
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
    )


@functools.cache
def _ask(device: torch.device, dtype: torch.dtype, key_width: int, value_width: int, *switches: bool) -> Backends:
    if device.type == "cpu" and key_width == value_width:
        return Backends(dtype, compat.cpu_flash_attention)
    if device.type != "cuda":
        return Backends(dtype)
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    if key_width % 8 or value_width % 8:  # torch would pad copies of the KV, which the kernels themselves do not.
        return Backends(dtype, multiprocessors=multiprocessors)
    keys, values = (
        torch.empty(width, dtype=dtype, device=device).expand(1, 1, 1024, width) for width in (key_width, value_width)
    )
    params = cuda.SDPAParams(keys, keys, values, None, 0.0, False, False)
    with torch.cuda.device(device):  # torch answers for the current one.
        has_flash, has_efficient = cuda.can_use_flash_attention(params), cuda.can_use_efficient_attention(params)
        prefers_cudnn = cuda.can_use_cudnn_attention(params) and (
            compat.choose_attention(keys, keys, values) == SDPBackend.CUDNN_ATTENTION.value
        )
    if dtype == torch.bfloat16 and not (has_flash or has_efficient):
        return _ask(device, torch.float32, key_width, value_width, *switches)  # fp16 could overflow.
    flash = compat.flash_attention if has_flash else None
    return Backends(dtype, flash, has_efficient, prefers_cudnn, multiprocessors, torch.version.hip is None)
