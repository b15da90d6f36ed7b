"""The simulated attention kernels have the limits and the quirks of the real ones."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.simulator import Machine
from tests.simulator.profiles import ROCM, T4, WINDOWS

aten = torch.ops.aten


def heads(num_heads, tokens, width=16, dtype=torch.float16):
    return torch.randn(1, num_heads, tokens, width, dtype=dtype, device=0)


def flash(query, key, **options):
    return aten._scaled_dot_product_flash_attention(query, key, key, **options)[:2]


def efficient(query, key, bias=None, **options):
    return aten._scaled_dot_product_efficient_attention(query, key, key, bias, True, **options)[:2]


def assert_attends(output, query, key, mask=None):
    query, key = query.cpu().float(), key.cpu().float()
    expected = scaled_dot_product_attention(query, key, key, mask, enable_gqa=True)
    torch.testing.assert_close(output.cpu().float(), expected, atol=3e-3, rtol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: flash(heads(2, 1).float(), heads(2, 4).float()), "fp16 and bf16"),
        (lambda: flash(heads(2, 1, 264), heads(2, 4, 264)), "at most 256"),
        (lambda: flash(heads(2, 1, 12), heads(2, 4, 12)), "multiple of 8"),
        (lambda: flash(heads(2, 1), heads(2, 4, 20)[..., :16]), "aligned"),
        (lambda: flash(heads(2, 1), heads(2, 16).mT), "contiguous last"),
        (lambda: efficient(heads(4, 1), heads(2, 4)), "equal head counts"),
        (lambda: efficient(heads(2, 1), heads(2, 4, 24)[..., 4:20]), "aligned"),
        (lambda: efficient(heads(2, 3), heads(2, 5), heads(2, 3, 5)), "attn_bias is not correctly aligned"),
        (lambda: efficient(heads(2, 3), heads(2, 8), heads(1, 3, 8)), "wrong shape"),
        (lambda: efficient(heads(2, 3), heads(2, 8), heads(2, 3, 8).float()), "dtype for bias"),
        (lambda: aten._scaled_dot_product_flash_attention_for_cpu(*[heads(1, 1)] * 3), "'CUDA' backend"),
    ],
)
def test_attention_refuses_what_cuda_would(machine, call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


def test_turing_has_no_flash_and_no_bfloat16_attention():
    with Machine(profile=T4):
        efficient(heads(2, 1), heads(2, 4))
        with pytest.raises(RuntimeError, match="Ampere"):
            flash(heads(2, 1), heads(2, 4))
        with pytest.raises(RuntimeError, match="no kernel"):
            efficient(heads(2, 1).bfloat16(), heads(2, 4).bfloat16())


def test_flash_aligns_bottom_right_and_gives_infinite_lse_to_empty_rows(machine):
    query, key = heads(4, 5), heads(2, 3)
    output, lse = flash(query, key, is_causal=True)
    assert_attends(output, query, key, torch.ones(5, 3).tril(-2).bool())
    assert (lse[0, 0] == math.inf).tolist() == [True, True, False, False, False]


def test_efficient_aligns_top_left_pads_lse_and_gives_zero_lse_to_empty_rows(machine):
    query, key = heads(2, 3), heads(1, 8).expand(1, 2, 8, 16)
    bias = torch.tensor([-math.inf] + [0] * 7, dtype=torch.float16, device=0).expand(1, 2, 3, 8)
    output, lse = efficient(query, key, bias, is_causal=True)
    assert_attends(output, query, key, torch.ones(3, 8).tril().bool() & (torch.arange(8) > 0))
    assert output.transpose(1, 2).is_contiguous()
    assert lse.shape == (1, 2, 32)
    assert (lse[0, 0, 0].item(), lse[0, 0, 3].item()) == (0, math.inf)


def packed_flash(query, key, starts_q, starts_k, used):
    operands = (query[0], key[0], key[0], starts_q, starts_k, 1, 8, 0.0, False, False)
    return aten._flash_attention_forward(*operands, seqused_k=used)[0][None]


def packed_efficient(query, key, starts_q, starts_k, used):
    operands = (query, key, key, None, starts_q, starts_k, 1, 8, 0.0, 0)
    return aten._efficient_attention_forward(*operands, seqlen_k=used)[0]


@pytest.mark.parametrize("attend", [packed_flash, packed_efficient])
def test_a_replayed_kernel_reads_its_length_from_the_device(machine, attend):
    query, key = heads(2, 1), heads(2, 8)
    key[:, :, 6:] = math.nan
    starts_q, starts_k, used = (torch.tensor(x, dtype=torch.int32, device=0) for x in ([0, 1], [0, 8], [4]))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = attend(query.transpose(1, 2), key.transpose(1, 2), starts_q, starts_k, used.add_(1))
    assert used.item() == 4
    assert output.isnan().all()

    for length in (5, 6):
        graph.replay()
        assert_attends(output.transpose(1, 2), query, key[:, :, :length])


def test_windows_has_no_flash():
    with Machine(profile=WINDOWS), pytest.raises(RuntimeError, match="not enabled for build"):
        flash(heads(2, 1), heads(2, 4))


def test_rocm_refuses_or_ignores_a_length_on_the_device():
    with Machine(profile=ROCM):
        query, key = heads(2, 1), heads(2, 8)
        lengths = [torch.tensor(x, dtype=torch.int32, device=0) for x in ([0, 1], [0, 8], [4])]
        with pytest.raises(RuntimeError, match="seqused_k"):
            packed_flash(query.transpose(1, 2), key.transpose(1, 2), *lengths)
        output = packed_efficient(query.transpose(1, 2), key.transpose(1, 2), *lengths)
        assert_attends(output.transpose(1, 2), query, key)


def test_only_flash_splits_long_keys_over_the_gpu(machine):
    query, key = heads(8, 1), heads(8, 8192)
    flash(query, key), efficient(query, key)
    assert [launch.grid.thread_blocks for launch in machine.log[-2:]] == [8 * 16, 8]
