"""The other GPU tests mean something only if the simulator can fail. These show that it does."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

from tests.simulator import Machine, RaceError
from tests.simulator.profiles import T4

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


# Attention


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


# Models

PROMPT = torch.arange(1, 25).view(2, 12)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, eos_token_id=None)
    return AutoModelForCausalLM.from_config(config).eval()


def generate_logits(model, device, **options):
    torch.manual_seed(0)
    output = model.generate(
        PROMPT.to(device), max_new_tokens=4, output_logits=True, return_dict_in_generate=True, **options
    )
    return torch.stack(output.logits).cpu()


@pytest.mark.parametrize(
    ("places", "options", "mode"),
    [
        ((0, 0, 1, 1), {}, torch.no_grad),
        ((0, 0, 1, 1), {"num_beams": 2}, torch.inference_mode),
        ((0, "cpu", "disk", 1), {"do_sample": True}, torch.no_grad),
    ],
)
def test_a_split_model_gives_the_logits_of_the_cpu(model, tmp_path, places, options, mode):
    expected = generate_logits(model, "cpu", **options)
    model.save_pretrained(tmp_path)
    device_map = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1}
    device_map |= {f"model.layers.{index}": place for index, place in enumerate(places)}
    with Machine() as machine, ThreadPoolExecutor(1) as thread:
        split = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map)
        logits = thread.submit(mode()(generate_logits), split, 0, **options).result()
    torch.testing.assert_close(logits, expected)
    assert {launch.device for launch in machine.log if launch.kind == "peer"} == {0, 1}


@torch.no_grad()
def test_the_offloaded_cache_of_transformers_moves_all_kv_both_ways_for_each_token(model, machine):
    model, prompt = copy.deepcopy(model).cuda(), PROMPT.cuda()
    cache = DynamicCache(config=model.config, offloading=True)
    model(prompt, cache=cache)
    machine.log.clear()
    model(prompt[:, :1], cache=cache)

    kv_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    for kind in ("upload", "download"):
        moved = sum(launch.nbytes for launch in machine.log if launch.kind == kind)
        assert moved == pytest.approx(kv_bytes, rel=0.1)


@torch.no_grad()
def test_without_compute_a_large_model_has_memory_and_launches():
    config = LlamaConfig(num_hidden_layers=2, num_key_value_heads=8)
    with Machine(compute=False) as machine:
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        weight_bytes = torch.cuda.memory_allocated()
        cache = DynamicCache(config=config)
        model(torch.ones(1, 65536, dtype=torch.long, device=0), cache=cache, logits_to_keep=1)
        assert torch.cuda.memory_allocated() - weight_bytes == 2 * 65536 * 4096
    assert [launch.name for launch in machine.log].count("scaled_dot_product_attention") == 2
