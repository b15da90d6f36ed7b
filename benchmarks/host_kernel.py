"""Attention on the CPU, against a plain read of the same bytes, torch's matrix product and torch's attention."""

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
from kvoffload.host_kernel import Importance, attend
from kvoffload.records import Layout, Piece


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


def _grid_case(dtype: str, group: int, width: int, batch: int, kv_heads: int = 8) -> Case:
    """About 256 MiB of KV, which is beyond most CPUs' caches."""
    token_bytes = batch * kv_heads * 2 * width * getattr(torch, dtype).itemsize
    return Case(dtype, kv_heads * group, kv_heads, width, 2**28 // token_bytes, batch)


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
    return scaled_dot_product_attention(folded, keys, values, mask).view(*query.shape[:3], -1)


def _error_against_torch(
    output: Tensor, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None
) -> float | None:
    """The output's distance from attention in fp32, as a multiple of that of torch's attention in the query's dtype."""
    exact = _folded(query.float(), keys.float(), values.float(), mask).transpose(1, 2)
    stock = _folded(query, keys.to(query.dtype), values.to(query.dtype), mask).transpose(1, 2)
    ours, theirs = (float((each - exact).norm() / exact.norm()) for each in (output, stock))
    if not ours <= (1.5 * theirs or 1e-3):
        raise AssertionError(f"The kernel's error is {ours:.1e} and torch's {theirs:.1e}, on {list(keys.shape)}")
    return ours / theirs if theirs else None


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
        layout=Layout(case.kv_heads, case.width, case.width, dtype, dtype),
        dtype=dtype,
        scale=case.width**-0.5,
        position=case.tokens - 1,
        padding=padding if case.batch > 1 else None,
    )

    keys, values = _head_major(layers[0], case.width)
    error = _error_against_torch(kernel([Piece(layers[0], 0)])[0], query, keys, values, padding[:, None, None])
    del keys, values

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
        "error vs torch's": error,
    }


def headline() -> Iterator[Row]:
    """One step of host attention"""
    return map(_measure, (*HEADLINE, Case("int8"), SMOLLM2))


def by_shape() -> Iterator[Row]:
    """One step of host attention over 256 MiB, by shape"""
    return (_measure(case, repeats=7) for case in GRID)


def large_groups() -> Iterator[Row]:
    """One step of host attention over 256 MiB in bf16, with 7 or 8 query heads on a KV head"""
    for group, width, batch in itertools.product((7, 8), (64, 80, 128, 256), (1, 4)):
        yield _measure(_grid_case("bfloat16", group, width, batch), repeats=41)
    # Qwen2.5's 7B, 0.5B and 3B, and an odd shape. The kernel was not tuned on these.
    others = [(7, 128, 4), (7, 64, 2), (8, 128, 2), (8, 96, 3)]
    for (group, width, kv_heads), batch in itertools.product(others, (1, 3)):
        yield _measure(_grid_case("bfloat16", group, width, batch, kv_heads), repeats=41)


def _measure_rate(layout: Layout, group: int, num_queries: int, repeats: int = 21) -> Row:
    """The last `num_queries` tokens of 256 MiB attend to it, with and without noting each token's importance."""
    tokens, side = 2**28 // (2 * layout.heads * layout.width), 2048
    records = torch.randn(509, 1, layout.heads, layout.width).bfloat16()[torch.arange(tokens) % 509]
    query, matrix = torch.randn(1, layout.heads * group, num_queries, layout.key_width), torch.randn(side, side)
    query, matrix = query.bfloat16(), matrix.bfloat16()
    options = {"scale": layout.key_width**-0.5, "position": tokens - num_queries, "dtype": torch.bfloat16}
    kernel = partial(attend, query, [Piece(records, 0)], layout, **options)
    importance = Importance(torch.full((1, layout.heads, tokens), -torch.inf), kernel()[1])
    contenders = {
        "kernel": kernel,
        "with importance": partial(kernel, importance=importance),
        "matmul": partial(torch.mm, matrix, matrix.T),
        "read": records.view(torch.float32).sum,
    }
    timings = interleave(contenders, repeats)

    start = records[:4096]  # which all the queries see
    output, _ = attend(query, [Piece(start, 0)], layout, **options)
    rate = (
        2 * tokens * query.shape[1] * num_queries * (layout.key_width + layout.value_width) / timings["kernel"].median
    )
    matmul_rate = 2 * side**3 / timings["matmul"].median
    return {
        "queries a head": group * num_queries,
        "heads": f"{layout.heads * group}/{layout.heads}",
        "width": f"{layout.key_width}/{layout.value_width}",
        "ms": timings["kernel"].median * 1e3,
        "GFLOPS": rate / 1e9,
        "matmul GFLOPS": matmul_rate / 1e9,
        "of a matmul": rate / matmul_rate,
        "of a read": speedup(timings, "kernel", "read"),
        "ms with importance": timings["with importance"].median * 1e3,
        "error vs torch's": _error_against_torch(output, query, *(part.contiguous() for part in layout.split(start))),
    }


def many_queries() -> Iterator[Row]:
    """Host attention over 256 MiB in bf16, with many queries on a KV head"""
    for heads, width, group in [
        (8, 128, 4),
        (4, 128, 8),
        (4, 64, 4),
        (2, 256, 8),
        (5, 96, 2),
        (3, 160, 4),
        (12, 80, 1),
    ]:
        for num_slots in (16, 64):
            yield _measure_rate(Layout(heads, width, width, torch.bfloat16, torch.bfloat16), group, num_slots // group)


def latent() -> Iterator[Row]:
    """One step of latent attention over 256 MiB in bf16: one KV head, whose value is the start of its key"""
    for query_heads in (16, 20, 64, 128):
        yield _measure_rate(Layout(1, 576, 512, torch.bfloat16, torch.bfloat16, value_in_key=True), query_heads, 1)


def with_avx2() -> Iterator[Row]:
    """One step of host attention, compiled for AVX2"""
    yield from in_fresh_process(few_shapes, **_AVX2)


def few_shapes() -> list[Row]:
    cases = [Case("bfloat16"), Case("float16"), *(_grid_case("bfloat16", group, 128, 1) for group in (1, 8))]
    return list(map(_measure, cases))


SUITES = {"kernel_groups": large_groups, "kernel_queries": many_queries, "kernel_latent": latent}
