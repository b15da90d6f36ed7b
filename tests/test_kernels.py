"""Each route to a GPU's attention kernels gives what attention in fp64 gives, on every profile and on a real GPU."""

import math

import pytest
import torch

from kvoffload.attention import counted
from kvoffload.attention.device import Queries, Scoring
from kvoffload.attention.partial import Merger
from kvoffload.attention.resident import attend_resident
from kvoffload.records import Layout, Piece
from tests.simulator import PROFILES, Machine
from tests.simulator.profiles import H100

HEADS, WIDTH, SCALE = 2, 8, 0.6
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
dtypes = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture(params=[*PROFILES, pytest.param(None, marks=pytest.mark.gpu)], ids=lambda p: p.name if p else "real")
def gpu(request):
    if request.param is not None:
        with Machine(num_gpus=1, profile=request.param):
            yield
    elif torch.cuda.is_available():
        yield
    else:
        pytest.skip("needs a GPU")


def operands(dtype, tokens, rows=2, group=3, length=1, padded=False):
    torch.manual_seed(0)
    query = (2 * torch.randn(rows, HEADS * group, length, WIDTH)).to(dtype)
    records = torch.randn(tokens, rows, HEADS, 2 * WIDTH).to(dtype)
    padding = torch.rand(rows, tokens) > 0.2
    padding[0, : tokens // 2], padding[:, -length:] = False, True
    return query, records, padding if padded else None


def assert_attends(output, query, records, padding, softcap=None):
    """`output` is in the order `[batch, query_heads, queries, width]`."""
    group, length = query.shape[1] // HEADS, query.shape[2]
    keys, values = records.double().permute(1, 2, 0, 3).repeat_interleave(group, dim=1).chunk(2, dim=3)
    scores = query.double() @ keys.mT * SCALE
    scores = scores if softcap is None else softcap * (scores / softcap).tanh()
    visible = torch.ones(length, len(records), dtype=torch.bool).tril(len(records) - length)
    visible = visible if padding is None else visible & padding[:, None, None]
    expected = scores.masked_fill_(~visible, -math.inf).softmax(-1) @ values
    atol = TOLERANCES[query.dtype] * expected.abs().max().item()
    torch.testing.assert_close(output.cpu().double().reshape(expected.shape), expected, rtol=0, atol=atol)


def on_gpu(tensor):
    return None if tensor is None else tensor.cuda()


def by_pieces(query, records, padding, softcap=None, rows=None):
    layout, merger = Layout(HEADS, WIDTH, WIDTH, query.dtype, query.dtype), Merger(eager=False)
    scoring = Scoring(SCALE, softcap=softcap, padding=on_gpu(padding))
    queries = Queries(query.cuda(), len(records) - query.shape[2], layout, scoring)
    queries.attend(Piece(records.cuda(), 0, rows), merger)
    return merger.result().output


@dtypes
def test_long_keys_are_split_and_merged(gpu, dtype):
    for tokens, rows, length, padded, softcap in [
        (4096, 1, 1, False, None),
        (4133, 1, 1, True, None),
        (4133, 2, 3, True, None),
        (4133, 2, 2, False, 3.0),
    ]:
        inputs = operands(dtype, tokens, rows, length=length, padded=padded)
        assert_attends(by_pieces(*inputs, softcap), *inputs, softcap)


@pytest.mark.parametrize("padded", [False, True])
def test_beams_that_share_rows_with_gaps_between_them(gpu, padded):
    (query, records, padding), rows = operands(torch.float16, 4100, rows=4, padded=padded), (0, 0, 2, 2)
    assert_attends(by_pieces(query, records, padding, rows=rows), query, records[:, rows], padding)


@dtypes
def test_a_length_on_the_device(gpu, dtype):
    for capacity, length, group, padded in [
        (77, 30, 3, False),
        (77, 30, 3, True),
        (4500, 1024, 1, False),
        (4500, 2999, 3, True),
        (4500, 4500, 3, False),
    ]:
        query, records, padding = operands(dtype, length, group=group, padded=padded)
        buffer = torch.full((capacity + 1, *records.shape[1:]), 100, dtype=dtype)  # What a longer prompt left behind.
        buffer[: length - 1] = records[:-1]
        counter = torch.tensor([length - 1], dtype=torch.int32).cuda()
        states = records[-1:].permute(1, 2, 0, 3).cuda().chunk(2, dim=3)
        output = counted.append_and_attend(
            buffer.cuda(), counter, query.cuda(), *states, on_gpu(padding), SCALE, True, False
        )
        assert (output.shape, output.dtype) == ((2, 1, HEADS * group, WIDTH), dtype)
        assert_attends(output, query, records, padding)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_one_resident_piece_takes_one_kernel(gpus, dtype, padded):
    query, records, padding = operands(dtype, 301, padded=padded)
    layout = Layout(HEADS, WIDTH, WIDTH, dtype, dtype)
    output = attend_resident(query.cuda(), *layout.split(records.cuda()), SCALE, on_gpu(padding))
    assert output.shape == (2, 1, 6, WIDTH)
    assert output.is_contiguous()
    assert_attends(output, query, records, padding)


def test_cudnn_reads_long_prompts_where_torch_prefers_it():
    inputs = operands(torch.float16, 1024 + 3 * 1024 + 5, rows=1, group=1, length=1024)
    with Machine(num_gpus=1, profile=H100) as machine:
        output = by_pieces(*inputs).cpu()
    assert [launch.name.split("_")[4] for launch in machine.log if "attention" in launch.name] == [
        *("cudnn", "cudnn", "flash", "cudnn")
    ]
    assert_attends(output, *inputs)


def test_kernels_that_the_user_switched_off_are_not_used(machine):
    inputs = operands(torch.float16, 50)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_attends(by_pieces(*inputs), *inputs)
    assert not [launch for launch in machine.log if "attention" in launch.name]
    by_pieces(*inputs)
    assert [launch for launch in machine.log if "flash" in launch.name]
