"""Which processor reads which part of a layer's offloaded KV. It takes numbers and gives a plan."""

from typing import Literal, NamedTuple

Decode = Literal["auto", "prefetch", "host"]


class Plan(NamedTuple):
    """What is brought to the device. The CPU attends to the rest where it lies."""

    host_tokens: int
    """How many of the tokens in host memory, counted from the first."""
    takes_disk: bool


def plan(host_tokens: int, cpu_share: float, *, suits_cpu: bool) -> Plan:
    """`cpu_share` is the part of the tokens in host memory that the CPU should take, if it takes any."""
    if not suits_cpu:
        return Plan(host_tokens, takes_disk=True)
    # The disk is slower than the CPU, so what lies there gains nothing from the link.
    return Plan(host_tokens - int(host_tokens * cpu_share), takes_disk=False)
