"""The host kernel against attention computed in float64."""

import ctypes
import math
import mmap
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from kvoffload import host_kernel
from kvoffload.host_kernel import build
from kvoffload.records import Layout, Piece

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.int8]
LAYOUT = Layout(2, 4, 4, torch.float32, torch.float32)


@pytest.fixture(autouse=True)
def _seed_and_restore_threads():
    torch.manual_seed(0)
    num_threads = torch.get_num_threads()
    yield
    torch.set_num_threads(num_threads)


def make_records(tokens, rows, heads, width, dtype):
    shape = (tokens, rows, heads)
    if dtype != torch.int8:
        return torch.randn(*shape, width).to(dtype)
    values = torch.randint(-128, 128, (*shape, width), dtype=dtype)
    scales = (torch.rand(*shape, 2) + 0.5) / 64
    return torch.cat([values, values.new_zeros(*shape, -width % 4), scales.view(dtype)], dim=-1)


def layout_of(query, pieces, value_width, value_in_key=False):
    return Layout(pieces[0].records.shape[2], query.shape[3], value_width, query.dtype, query.dtype, value_in_key)


def attend(query, pieces, value_width, value_in_key=False, **options):
    return host_kernel.attend(query, pieces, layout_of(query, pieces, value_width, value_in_key), **options)


def keys_and_values(piece, key_width, value_width, value_in_key):
    records = piece.records if piece.rows is None else piece.records[:, list(piece.rows)]
    keys, values = records[..., :key_width], records.narrow(-1, 0 if value_in_key else key_width, value_width)
    if records.dtype != torch.int8:
        return keys.double(), values.double()
    scales = records[..., -8:].clone(memory_format=torch.contiguous_format).view(torch.float32)
    return keys.double() * scales[..., :1], values.double() * scales[..., 1:]


def scores_and_values(query, pieces, value_width, value_in_key=False, *, scale, position, **masks):
    """Scores `[batch, query, kv_head, member of the group, token]`, values, and the tokens' positions."""
    window, softcap, padding = map(masks.get, ("window", "softcap", "padding"))
    _, _, num_queries, key_width = query.shape
    halves = (keys_and_values(piece, key_width, value_width, value_in_key) for piece in pieces)
    keys, values = map(torch.cat, zip(*halves, strict=True))
    positions = torch.cat([piece.start + torch.arange(len(piece.records)) for piece in pieces])
    scores = torch.einsum("bhgqd,tbhd->bqhgt", query.double().unflatten(1, (keys.shape[2], -1)), keys) * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    age = (position + torch.arange(num_queries))[:, None, None, None] - positions
    visible = (age >= 0) & (age < (window or math.inf))
    if padding is not None:
        visible = visible & padding[:, None, None, None, positions]
    return scores.masked_fill(~visible, -math.inf), values, positions


def reference(query, *arguments, **options):
    """The output, the log-sum-exp, and by how much rounding the weights to bfloat16 could move the output."""
    scores, values, _ = scores_and_values(query, *arguments, **options)
    weights = scores.softmax(-1).nan_to_num()
    output, size = (torch.einsum("bqhgt,tbhd->bqhgd", weights, each).flatten(2, 3) for each in (values, values.abs()))
    return output, scores.logsumexp(-1).flatten(2), size * (2**-8 if query.dtype == torch.bfloat16 else 0)


def assert_matches(actual, expected, tolerance=3e-6):
    (output, lse), (wanted, wanted_lse, rounding) = actual, expected
    assert output.dtype == lse.dtype == torch.float32
    torch.testing.assert_close(lse.double(), wanted_lse, rtol=tolerance, atol=tolerance)
    nearest = output.double().clamp(wanted - rounding, wanted + rounding)
    torch.testing.assert_close(output.double(), nearest, rtol=tolerance, atol=tolerance)


def check(query, pieces, value_width, value_in_key=False, **options):
    options.setdefault("scale", query.shape[-1] ** -0.5)
    expected = reference(query, pieces, value_width, value_in_key, **options)
    assert_matches(attend(query, pieces, value_width, value_in_key, **options), expected)


def check_importance(query, pieces, value_width, value_in_key=False, **options):
    """Also that asking for it leaves the output right, and that entries only rise."""
    arguments, options = (query, pieces, value_width, value_in_key), {"scale": query.shape[-1] ** -0.5, **options}
    scores, _, positions = scores_and_values(*arguments, **options)
    baseline = torch.randn(scores.shape[:4]).masked_fill(torch.rand(scores.shape[:4]) < 0.3, math.inf)
    tokens = torch.randn(len(query), scores.shape[2], int(positions.max()) + 3) - 2
    expected = tokens.double()
    expected[..., positions] = expected[..., positions].maximum((scores - baseline[..., None]).amax((1, 3)))
    actual = attend(*arguments, importance=host_kernel.Importance(tokens, baseline.flatten(2)), **options)
    assert_matches(actual, reference(*arguments, **options))
    torch.testing.assert_close(tokens.double(), expected, rtol=1e-5, atol=1e-5)


def check_random_call(seed, dtypes, check=check, query_dtypes=DTYPES[:3]):
    """Every feature at once: odd widths, gaps, shared and unread rows, strided inputs and all the masks."""
    pick = random.Random(seed)
    torch.manual_seed(seed)
    batch, heads, group = pick.randint(1, 4), pick.randint(1, 3), pick.choice([1, 2, 3, 4, 7, 8])
    key_width, value_width = pick.choices([1, 7, 16, 24, 64, 80, 99, 128], k=2)
    value_in_key = value_width <= key_width and pick.random() < 0.3
    num_queries = pick.choice([1, 1, 2, 5, 37])
    pieces, end = [], 0
    for _ in range(pick.randint(1, 4)):
        stored_rows = pick.randint(1, 4)
        rows = pick.choice([None, tuple(pick.choices(range(stored_rows), k=batch))])
        shape = (pick.choice([1, 3, 32, 65, 200]), stored_rows if rows else batch, heads)
        records = make_records(*shape, key_width + (0 if value_in_key else value_width), pick.choice(dtypes))
        pieces.append(Piece(records, end + pick.choice([0, 0, 9]), rows))
        end = pieces[-1].start + len(records)
    pick.shuffle(pieces)
    query = torch.randn(batch, num_queries, heads * group, key_width).transpose(1, 2)
    holes = (torch.rand(batch, 2 * end + 3) < 0.7)[:, 1::2]
    left_padding = torch.arange(end) >= torch.randint(end + 1, (batch, 1))
    check(
        query.to(pick.choice(query_dtypes)),
        pieces,
        value_width,
        value_in_key,
        position=max(end - num_queries + pick.choice([0, 0, -20, 20]), 0),
        window=pick.choice([None, None, 1, 50]),
        softcap=pick.choice([None, None, 0.05, 50.0]),
        padding=pick.choice([None, holes, left_padding]),
    )


def check_every_float16():
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    records = torch.cat([values.new_zeros(1), values]).view(1, 1, 1, -1)
    output, _ = attend(torch.ones(1, 1, 1, 1), [Piece(records, 0)], len(values), scale=1.0, position=0)
    torch.testing.assert_close(output.flatten(), values.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(120))
def test_random_calls(seed):
    torch.set_num_threads([1, 2, 13][seed % 3])
    check_random_call(seed, DTYPES)


@pytest.mark.parametrize("seed", range(120, 200))
def test_random_calls_in_bfloat16(seed):
    torch.set_num_threads([1, 2, 13][seed % 3])
    check_random_call(seed, [torch.bfloat16, torch.int8], query_dtypes=[torch.bfloat16])


@pytest.mark.parametrize("seed", range(200, 260))
def test_importance_in_random_calls(seed):
    torch.set_num_threads([1, 2, 13][seed % 3])
    check_random_call(seed, DTYPES, check_importance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("query_heads", "num_queries"), [(16, 1), (20, 3), (128, 1)])
def test_latent_attention(dtype, query_heads, num_queries):
    torch.set_num_threads(2)
    query = torch.randn(2, query_heads, num_queries, 576).to(torch.bfloat16 if dtype == torch.int8 else dtype)
    check(query, [Piece(make_records(333, 2, 1, 576, dtype), 0)], 512, True, position=333 - num_queries)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(("group", "num_queries", "spread"), [(7, 1, 1), (8, 1, 4), (4, 17, 1), (3, 64, 4)])
def test_half_precision_is_as_accurate_as_torch(dtype, group, num_queries, spread):
    records = make_records(1500, 1, 2, 128, dtype)
    query, pieces = (spread * torch.randn(1, 2 * group, num_queries, 64)).to(dtype), [Piece(records, 0)]
    options = {"scale": 0.125, "position": 1500}
    expected = reference(query, pieces, 64, **options)[0]
    stock = scaled_dot_product_attention(query, *records.permute(1, 2, 0, 3).chunk(2, dim=3), enable_gqa=True)
    actual = attend(query, pieces, 64, dtype=dtype, **options)[0]
    assert torch.equal(actual, attend(query, pieces, 64, **options)[0].to(dtype))
    assert (actual - expected).norm() <= 1.1 * (stock.transpose(1, 2) - expected).norm()


def test_every_float16_is_widened_exactly():
    check_every_float16()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("num_threads", "batch"), [(1, 1), (2, 5), (64, 1), (64, 5)])
def test_long_contexts(dtype, num_threads, batch):
    torch.set_num_threads(num_threads)
    tokens = 3001 // batch
    pieces = [Piece(make_records(tokens, batch, 8, 256, dtype), 0)]
    padding = torch.arange(tokens) >= 70 * torch.arange(batch)[:, None]
    query = torch.randn(batch, 16, 1, 128)
    check(query, pieces, 128, position=tokens - 1, padding=padding)
    assert torch.get_num_threads() == num_threads


def test_samples_share_a_prompt_and_merge_on_threads():
    torch.set_num_threads(16)
    prompt = Piece(make_records(700, 1, 2, 128, torch.bfloat16), 0, (0,) * 8)
    tails = [Piece(make_records(3, 8, 2, 128, torch.bfloat16), 700 + 3 * index) for index in range(30)]
    check(torch.randn(8, 8, 4, 64), [prompt, *tails], 64, position=786)


@pytest.mark.parametrize("group", [8, 16])
@pytest.mark.parametrize("slope", [-1.0, 0.01, 0.05, 4.0])
def test_scores_that_keep_rising_or_falling(group, slope):
    torch.set_num_threads(1)
    records, query = make_records(512, 1, 1, 32, torch.bfloat16), torch.zeros(1, group, 1, 16).bfloat16()
    records[:, 0, 0, 0], query[:, ::3, :, 0] = torch.arange(512) // 2, slope
    check(query, [Piece(records, 0)], 16, position=511, scale=1.0)


def test_scores_beyond_the_range_of_exp():
    # Small integers make the scores exact, so only the softmax is under test.
    records = torch.randint(-8, 9, (500, 1, 2, 32)).float()
    check(torch.randint(-8, 9, (1, 4, 1, 16)).float(), [Piece(records, 0)], 16, position=499, scale=4.0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("query_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("group", [1, 4])
def test_hidden_nans_change_nothing(dtype, query_dtype, group):
    records, query = make_records(100, 1, 2, 48, dtype), torch.randn(2, 2 * group, 3, 24).to(query_dtype)
    padding = torch.ones(2, 100, dtype=torch.bool)
    padding[0, 60] = False
    options = {"scale": 0.2, "position": 95, "window": 50, "padding": padding, "softcap": 30.0}
    expected = reference(query, [Piece(records, 0, (0, 0))], 24, **options)
    # Before the window, padded, and in the future, for row 0's first two queries only.
    records.view(torch.uint8)[[45, 60, 97, 99]] = 255
    actual = attend(query, [Piece(records, 0, (0, 0))], 24, **options)
    assert_matches([part[0, :2] for part in actual], [part[0, :2] for part in expected])
    assert actual[0][0, 2].isnan().all()
    assert actual[0][1].isnan().all()


@pytest.mark.parametrize("softcap", [None, 30.0])
@pytest.mark.parametrize("where", ["query", "key", "value"])
@pytest.mark.parametrize("group", [2, 16])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_visible_nan_shows(where, softcap, group, dtype):
    records, query = make_records(3000, 1, 1, 64, torch.bfloat16), torch.randn(1, group, 1, 32).to(dtype)
    {"query": query[..., 3], "key": records[40, ..., 3], "value": records[40, ..., 35]}[where].fill_(math.nan)
    output, lse = attend(query, [Piece(records, 0)], 32, scale=1.0, position=2999, softcap=softcap, dtype=dtype)
    assert output[..., 3].isnan().all()
    assert lse.isnan().all() == (where != "value")


@pytest.mark.parametrize(("tokens", "start", "shown"), [(0, 0, True), (5, 10, True), (5, 0, False)])
def test_no_visible_key(tokens, start, shown):
    pieces = [Piece(make_records(tokens, 1, 1, 8, torch.bfloat16), start)]
    padding = torch.full((1, 1), shown).expand(1, 15)
    output, lse = attend(torch.randn(1, 2, 1, 4), pieces, 4, scale=1.0, position=4, padding=padding)
    assert not output.any()
    assert lse.isneginf().all()


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("key_width", "value_width"), [(3, 2), (17, 67), (64, 64)])
@pytest.mark.parametrize("group", [1, 8, 16])
def test_records_may_end_at_unmapped_memory(dtype, key_width, value_width, group):
    source = make_records(5, 1, 1, key_width + value_width, dtype)
    memory = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=torch.uint8)
    guard = ctypes.c_void_p(memory.data_ptr() + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    records = memory[mmap.PAGESIZE - source.nbytes : mmap.PAGESIZE].view(dtype).view(source.shape)
    check(torch.randn(1, group, 1, key_width).bfloat16(), [Piece(records.copy_(source), 0)], value_width, position=4)


@pytest.mark.parametrize("seed", range(260, 300))
def test_nothing_is_read_before_it_is_written_or_written_outside_a_buffer(seed, monkeypatch):
    fenced = []

    def between_fences(like, shape, dtype=None):
        shape = shape if isinstance(shape, tuple) else (shape,)
        whole = torch.full((math.prod(shape) + 2048,), math.nan, dtype=dtype or like.dtype)
        fenced.append(whole)
        return whole[1024:-1024].view(shape)

    torch.set_num_threads([1, 2][seed % 2])
    monkeypatch.setattr(torch.Tensor, "new_empty", between_fences)
    check_random_call(seed, DTYPES)
    assert fenced
    assert all(whole[:1024].isnan().all() and whole[-1024:].isnan().all() for whole in fenced)


@pytest.mark.parametrize("query_heads", [4, 600])
def test_long_steps_are_attended_to_in_parts(query_heads):
    num_queries, records = 1500 // query_heads, make_records(400, 2, 2, 32, torch.float32)
    query, pieces, position = torch.randn(2, query_heads, num_queries, 16), [Piece(records, 0)], 400 - num_queries
    expected = reference(query, pieces, 16, scale=0.25, position=position)
    importance = host_kernel.Importance(torch.full((2, 2, 400), -math.inf), expected[1].float())
    layout = layout_of(query, pieces, 16)
    assert_matches(
        host_kernel.attend(query, pieces, layout, scale=0.25, position=position, importance=importance), expected
    )
    weights = scores_and_values(query, pieces, 16, scale=0.25, position=position)[0].softmax(-1)
    torch.testing.assert_close(importance.tokens.exp(), weights.amax((1, 3)).float())


@pytest.mark.parametrize(
    ("piece", "padding"),
    [
        (Piece(torch.zeros(4, 2, 2, 7), 0), None),
        (Piece(torch.zeros(4, 2, 3, 8), 0), None),
        (Piece(torch.zeros(4, 1, 2, 8), 0), None),
        (Piece(torch.zeros(4, 2, 2, 16)[..., :8], 0), None),
        (Piece(torch.zeros(4, 2, 2, 8, dtype=torch.float64), 0), None),
        (Piece(torch.zeros(4, 2, 2, 8, dtype=torch.int8), 0), None),
        (Piece(torch.zeros(4, 2, 2, 8), 0, (0, 2)), None),
        (Piece(torch.zeros(4, 2, 2, 8), 0, (0,)), None),
        (Piece(torch.zeros(4, 2, 2, 8), 0), torch.ones(2, 3, dtype=torch.bool)),
        (Piece(torch.zeros(4, 2, 2, 8), 0), torch.ones(2, 4)),
    ],
)
def test_malformed_arguments_are_refused(piece, padding):
    with pytest.raises(ValueError, match=r"Expected|cannot read"):
        host_kernel.attend(torch.zeros(2, 4, 1, 4), [piece], LAYOUT, scale=1.0, position=3, padding=padding)


@pytest.mark.parametrize(
    ("tokens", "baseline"),
    [
        (torch.zeros(2, 2, 3), torch.zeros(2, 1, 4)),
        (torch.zeros(1, 2, 4).expand(2, 2, 4), torch.zeros(2, 1, 4)),
        (torch.zeros(2, 2, 4).half(), torch.zeros(2, 1, 4)),
        (torch.zeros(2, 2, 4), torch.zeros(2, 1, 2)),
    ],
)
def test_malformed_importance_is_refused(tokens, baseline):
    pieces, importance = [Piece(torch.zeros(4, 2, 2, 8), 0)], host_kernel.Importance(tokens, baseline)
    with pytest.raises(ValueError, match=r"Expected.*(importance|baseline)"):
        host_kernel.attend(torch.zeros(2, 4, 1, 4), pieces, LAYOUT, scale=1.0, position=3, importance=importance)


@pytest.mark.parametrize("openmp", [True, False])
def test_concurrent_calls_give_identical_results(openmp, monkeypatch):
    if not openmp:
        monkeypatch.setattr(host_kernel, "_openmp_parallel", lambda: None)
    torch.set_num_threads(3)
    pieces, query = [Piece(make_records(4000, 2, 2, 128, torch.bfloat16), 0)], torch.randn(2, 8, 1, 64)

    def call(_):
        torch.set_num_threads(3)
        return attend(query, pieces, 64, scale=0.1, position=3999)

    with ThreadPoolExecutor(2) as pool:
        first, *others = pool.map(call, range(20))
    assert_matches(first, reference(query, pieces, 64, scale=0.1, position=3999))
    assert all(torch.equal(first[0], output) and torch.equal(first[1], lse) for output, lse in others)


def run_python(code, folder=None, **environment):
    """Run `code` in a new process, with this module as `t` and `folder` first on its path."""
    preamble = "import torch, tests.test_host_kernel as t; from kvoffload.host_kernel import build, job\n"
    root = Path(__file__).parents[1]
    environment = {**os.environ, "PYTHONPATH": str(root), **environment}
    subprocess.run([sys.executable, "-c", preamble + code], cwd=folder or root, env=environment, check=True)


def test_a_second_process_compiles_nothing():
    check_random_call(0, [torch.bfloat16], query_dtypes=[torch.bfloat16])
    run_python("""
assert build.task_runner(job.BFLOAT16, build.operand_for(job.BFLOAT16, job.BFLOAT16)).cache_hits
assert build.chunk_merger().cache_hits
""")


@pytest.mark.parametrize("suffix", ["nbi", "nbc", "sha256"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data.replace(data[-30:-20], bytes(10), 1)],
    ids=["emptied", "cut", "overwritten"],
)
def test_a_damaged_cache_compiles_again(suffix, damage, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def load():
        return build._compile(lambda job: None, "nothing")

    assert [load().cache_hits, load().cache_hits] == [0, 1]
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert [load().cache_hits, load().cache_hits] == [0, 1]


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the other tests cover AVX2")
def test_avx2(tmp_path):
    code = """
for seed in range(40):
    t.check_random_call(seed, [torch.bfloat16, torch.int8], t.check_importance if seed % 2 else t.check)
assembly = build.task_runner(job.BFLOAT16, job.FLOAT32)._library.get_asm_str()
assert "ymm" in assembly and "vfmadd" in assembly and "zmm" not in assembly
"""
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    run_python(code, NUMBA_CACHE_DIR=str(tmp_path), **target)


def test_a_baseline_cpu_with_nowhere_to_write_a_cache(tmp_path):
    """On x86 this is SSE2, without F16C. The two cases share a process to save a compilation."""
    package = tmp_path / "kvoffload"
    shutil.copytree(Path(host_kernel.__file__).parents[1], package, ignore=shutil.ignore_patterns("__py*"))
    # A file in place of a folder stops even root from writing.
    blocker = package / "host_kernel" / "__pycache__"
    blocker.touch()
    code = f"""
assert build.__file__.startswith({str(package)!r})
t.check_every_float16()
for seed in range(20):
    t.check_random_call(seed, [torch.float16])
"""
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocker))
    run_python(code, tmp_path, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="", **folders)
    assert not list(tmp_path.rglob("*.nbi"))
