"""The machines that users own, in the ways in which they differ for attention and for host memory."""

from typing import NamedTuple


class Profile(NamedTuple):
    name: str
    capability: tuple
    multiprocessors: int
    has_flash: bool = True
    has_efficient: bool = True
    prefers_cudnn: bool = False
    is_rocm: bool = False
    pin_limit: int | None = None


A100 = Profile("A100", (8, 0), 108)
T4 = Profile("T4", (7, 5), 40, has_flash=False)
RTX_4090 = Profile("RTX_4090", (8, 9), 128)
WINDOWS = RTX_4090._replace(name="RTX_4090_Windows", has_flash=False)
WSL2 = RTX_4090._replace(name="RTX_4090_WSL2", pin_limit=1 << 29)
H100 = Profile("H100", (9, 0), 132, prefers_cudnn=True)
ROCM = Profile("ROCm_MI210", (9, 0), 104, is_rocm=True)
ROCM_UNFUSED = Profile("ROCm_RX_6800", (10, 3), 30, has_flash=False, has_efficient=False, is_rocm=True)

PROFILES = [T4, RTX_4090, WINDOWS, WSL2, H100, ROCM, ROCM_UNFUSED]
