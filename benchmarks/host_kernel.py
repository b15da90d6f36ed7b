"""Decode attention on the CPU, against a plain read of the same bytes and against torch's attention."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.processes import in_fresh_process
from benchmarks.timing import interleave, speedup
from benchmarks.workloads import Row
from kvoffload.host_kernel import attend
from kvoffload.records import Piece


class Case(NamedTuple):
    """One decode step. Batches above 1 get ragged left padding, of up to a quarter of the tokens."""

    dtype: str
    query_heads: int = 32
    kv_heads: int = 8
    width: int = 128
    tokens: int = 65_536
    batch: int = 1
    layers: int = 1
    with_torch: bool = False


def _grid_case(dtype: str, group: int, width: int, batch: int) -> Case:
    """About 256 MiB of KV, which is beyond most CPUs' caches."""
    token_bytes = batch * 8 * 2 * width * getattr(torch, dtype).itemsize
    return Case(dtype, 8 * group, 8, width, 2**28 // token_bytes, batch)


HEADLINE = (Case("bfloat16", with_torch=True), Case("float16", with_torch=True))
SMOLLM2 = Case("bfloat16", 9, 3, 64, tokens=8000, layers=30, with_torch=True)
GRID = tuple(
    itertools.starmap(
        _grid_case,
        itertools.product(("bfloat16", "float16", "float32"), (1, 4, 7, 8), (64, 80, 128, 256), (1, 4, 32)),
    )
)
_AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2"}


def _records(case: Case) -> Tensor:
    """A short random run, repeated: drawing every value would take longer than the measurement."""
    shape = (61, case.batch, case.kv_heads)
    if case.dtype == "int8":
        values = torch.randint(-127, 128, (*shape, 2 * case.width), dtype=torch.int8)
        run = torch.cat([values, (torch.rand(*shape, 2) / 64).view(torch.int8)], dim=-1)
    else:
        run = torch.randn(*shape, 2 * case.width).to(getattr(torch, case.dtype))
    return run[torch.arange(case.tokens) % len(run)]


def _head_major(records: Tensor, width: int) -> list[Tensor]:
    """Keys and values as torch prefers them: contiguous `[batch, kv_heads, tokens, width]`."""
    parts = records[..., : 2 * width].chunk(2, dim=-1)
    if records.dtype == torch.int8:
        scales = records[..., -8:].view(torch.float32).chunk(2, dim=-1)
        parts = tuple(part * scale for part, scale in zip(parts, scales, strict=True))
    return [part.permute(1, 2, 0, 3).contiguous() for part in parts]


def _folded(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Torch's flash op with each group of heads as a run of queries, so that it reads KV once."""
    folded = query.view(*keys.shape[:2], -1, query.shape[-1])
    return scaled_dot_product_attention(folded, keys, values, mask).view(query.shape)


def _each(function: Callable[..., object], layers: Sequence[Sequence[Any]]) -> Callable[[], object]:
    return lambda: [function(*arguments) for arguments in layers]


def _measure(case: Case, repeats: int = 15) -> Row:
    layers = [_records(case) for _ in range(case.layers)]
    dtype = torch.bfloat16 if case.dtype == "int8" else layers[0].dtype
    query = torch.randn(case.batch, case.query_heads, 1, case.width).to(dtype)
    padding = torch.arange(case.tokens) >= torch.arange(case.batch)[:, None] * case.tokens // (4 * case.batch)
    kernel = partial(
        attend,
        query,
        value_width=case.width,
        scale=case.width**-0.5,
        position=case.tokens - 1,
        padding=padding if case.batch > 1 else None,
    )

    keys, values = (part.float() for part in _head_major(layers[0], case.width))
    expected = _folded(query.float(), keys, values, padding[:, None, None]).transpose(1, 2)
    error = float((kernel([Piece(layers[0], 0)])[0] - expected).norm() / expected.norm())
    if not error < 1e-3:
        raise AssertionError(f"The kernel differs from torch by {error:.1e} on {case}")

    contenders = {
        "kernel": _each(kernel, [([Piece(records, 0)],) for records in layers]),
        "read": _each(torch.sum, [(records.view(torch.float32),) for records in layers]),
    }
    if case.with_torch:
        inputs = [(query, *_head_major(records, case.width)) for records in layers]
        contenders["sdpa"] = _each(partial(scaled_dot_product_attention, enable_gqa=True), inputs)
        contenders["folded"] = _each(_folded, inputs)
    timings = interleave(contenders, repeats)

    # The kernel skips padding, so it is credited with the visible bytes only.
    gigabytes = case.layers * layers[0].nbytes / 1e9
    kernel_rate = gigabytes * float(padding.float().mean()) / timings["kernel"].median
    return {
        "dtype": case.dtype,
        "heads": f"{case.query_heads}/{case.kv_heads}",
        **{name: getattr(case, name) for name in ("width", "batch", "tokens")},
        "ms": timings["kernel"].median * 1e3,
        "GB/s": kernel_rate,
        "of a read": kernel_rate * timings["read"].median / gigabytes,
        "vs torch": speedup(timings, "kernel", "sdpa", "folded") if case.with_torch else None,
        "error": error,
    }


def headline() -> Iterator[Row]:
    """One step of host attention"""
    return map(_measure, (*HEADLINE, Case("int8"), SMOLLM2))


def by_shape() -> Iterator[Row]:
    """One step of host attention over 256 MiB, by shape"""
    return (_measure(case, repeats=7) for case in GRID)


def with_avx2() -> Iterator[Row]:
    """One step of host attention, compiled for AVX2"""
    yield from in_fresh_process(few_shapes, **_AVX2)


def few_shapes() -> list[Row]:
    cases = [Case("bfloat16"), Case("float16"), *(_grid_case("bfloat16", group, 128, 1) for group in (1, 8))]
    return list(map(_measure, cases))
