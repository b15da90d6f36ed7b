"""What crosses the link, how many launches it takes, and what is ordered after what, on the simulator's log."""

import gc

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

import kvoffload
from kvoffload import OffloadedCache, ResidentCache
from tests.models import assert_same, kv_bytes, on_gpus, prompt, run, tiny_config, tiny_model, to_gpu
from tests.simulator import Machine

LAYERS = 6
TOKEN_BYTES = LAYERS * 2 * 2 * 16 * 4


@pytest.fixture
def model(machine):
    return on_gpus(tiny_model(num_hidden_layers=LAYERS), [0])


def label_layers(machine, model):
    """Labels each launch with its layer and part, such as `(3, "mlp")`."""

    def set_label(label):
        return lambda *args: setattr(machine, "label", label)

    for index, layer in enumerate(model.model.layers):
        for part in ("self_attn", "mlp"):
            getattr(layer, part).register_forward_pre_hook(set_label((index, part)))
        layer.register_forward_hook(set_label(None))


def filled(model, cache, tokens, chunk=100):
    for ids in prompt(tokens)["input_ids"].cuda().split(chunk, dim=1):
        model(ids, cache=cache, logits_to_keep=1)
    return cache


def step(machine, model, cache):
    """The launches of one decoding step."""
    token = torch.tensor([[5]], device="cuda")
    machine.log.clear()
    model(token, cache=cache)
    return list(machine.log)


def moved(log, kind):
    return sum(launch.nbytes for launch in log if launch.kind == kind)


@pytest.mark.parametrize("decode", ["prefetch", "host", "auto"])
@pytest.mark.parametrize("divisor", [3, 8, 24], ids=["two_layers", "an_eighth", "a_quarter_of_a_layer"])
def test_the_cache_stays_within_its_budget(machine, model, divisor, decode):
    inputs = prompt(300)
    expected = run(tiny_model(num_hidden_layers=LAYERS).generate, inputs, 6)
    budget = kv_bytes(expected.cache) // divisor
    cache, held = OffloadedCache(model, budget=budget, decode=decode), []
    for layer in model.model.layers:
        layer.register_forward_hook(lambda *args: held.append(cache.stats().device_bytes["cuda:0"]))
    assert_same(run(model.generate, to_gpu(inputs), 6, cache=cache, prefill_chunk_size=100), expected)
    assert budget / 2 < max(held) <= budget

    gc.collect()
    with_cache = torch.cuda.memory_allocated()
    cache.close()
    # The allocator rounds each of the layers' two buffers up to 512 bytes.
    assert 0 <= with_cache - torch.cuda.memory_allocated() - held[-1] < 512 * 2 * LAYERS
    assert machine.pinned_bytes == 0


@pytest.mark.parametrize("decode", ["prefetch", "host"])
def test_each_kv_byte_goes_to_the_host_once_in_pinned_dense_copies(machine, model, decode):
    cache = OffloadedCache(model, budget=330 * TOKEN_BYTES // 8, decode=decode)
    inputs = to_gpu(prompt(300))
    machine.log.clear()
    model.generate(**inputs, cache=cache, max_new_tokens=30, prefill_chunk_size=100)
    copies = [x for x in machine.log if x.kind in ("upload", "download") and x.stream.stream_id]
    stats = cache.stats()
    assert moved(copies, "download") == stats.downloaded_bytes == stats.host_bytes
    assert 7 / 8 * 329 * TOKEN_BYTES <= stats.host_bytes < 329 * TOKEN_BYTES
    assert moved(copies, "upload") == stats.uploaded_bytes
    assert all(copy.pinned and copy.dense and not copy.blocking for copy in copies)
    # On the compute stream there are only queries, their results, scalars, and once the ids, their marks and a digest.
    others = [x for x in machine.log if x.kind in ("upload", "download") and not x.stream.stream_id]
    assert [copy.nbytes for copy in others if copy.nbytes > 4 * 16 * 4] == [300 * 8, 300 * 5 * 8, 128 * 8]


def test_prefetch_uploads_only_what_is_not_resident_and_never_syncs(machine, model):
    cache = filled(model, OffloadedCache(model, budget=300 * TOKEN_BYTES // 8, decode="prefetch"), 300)
    for _ in range(12):
        on_host = cache.stats().host_bytes
        log = step(machine, model, cache)
        assert moved(log, "upload") == on_host < cache.get_seq_length() * TOKEN_BYTES * 0.94
        assert not [launch for launch in log if launch.kind == "sync"]


def test_host_decoding_uploads_no_kv(machine, model):
    cache = filled(model, OffloadedCache(model, budget=300 * TOKEN_BYTES // 8, decode="host"), 300)
    before = cache.stats().uploaded_bytes
    for _ in range(12):
        results = LAYERS * 4 * (16 + 1) * 4  # An output and a log-sum-exp for each query head.
        assert moved(step(machine, model, cache), "upload") == results
    assert cache.stats().uploaded_bytes == before


def test_auto_runs_the_link_and_the_cpu_at_once(machine, model):
    cache = filled(model, OffloadedCache(model, budget=300 * TOKEN_BYTES // 8), 300)
    label_layers(machine, model)
    before = cache.stats()
    torch.use_deterministic_algorithms(True)
    try:
        log = step(machine, model, cache)
    finally:
        torch.use_deterministic_algorithms(False)
    assert (cache.stats().uploaded_bytes - before.uploaded_bytes) / before.host_bytes == pytest.approx(0.5, abs=0.01)
    for layer in range(LAYERS):
        launches = [launch for launch in log if launch.label == (layer, "self_attn")]
        attention = [launch for launch in launches if "attention" in launch.name]
        waits = [launch for launch in launches if launch.kind == "sync"]
        # The host starts its part when the GPU's part is queued, without waiting for it.
        assert launches.index(waits[0]) > launches.index(attention[-1])
        assert not any(wait.after(kernel) for wait in waits for kernel in attention)


@pytest.mark.parametrize("fraction", [1 / 8, 1.25])
def test_the_next_layers_upload_is_not_ordered_after_this_layers_compute(machine, fraction):
    model = on_gpus(tiny_model(num_hidden_layers=24 if fraction > 1 else LAYERS), [0])
    layers = len(model.model.layers)
    budget = int(fraction * 200 * TOKEN_BYTES / LAYERS * layers)
    cache = filled(model, OffloadedCache(model, budget=budget, decode="prefetch"), 200)
    step(machine, model, cache)  # Allocates the staging ring.
    label_layers(machine, model)
    per_layer = cache.stats().host_bytes // layers
    log = step(machine, model, cache)
    uploads, first_upload, total = [launch for launch in log if launch.kind == "upload"], {}, 0
    for upload in uploads:
        first_upload.setdefault(total // per_layer, upload)
        total += upload.nbytes
    assert len(first_upload) == layers
    for layer in range(1, layers):
        kernels = [x for x in log if x.kind == "kernel" and x.label and x.label[0] == layer - 1]
        # Where a layer's KV is larger than the ring, its last runs still overlap the next layer's first.
        attention = [kernel for kernel in kernels if "attention" in kernel.name]
        concurrent = kernels if fraction > 1 else kernels[kernels.index(attention[-3]) :]
        assert not any(first_upload[layer].after(kernel) for kernel in concurrent)


@pytest.mark.parametrize("make", [ResidentCache, OffloadedCache])
def test_resident_kv_takes_a_constant_number_of_launches(machine, model, make):
    counts = {len(step(machine, model, filled(model, make(model), tokens, 500))) for tokens in (20, 2000)}
    stock = len(step(machine, model, filled(model, DynamicCache(), 20)))
    assert len(counts) == 1
    assert counts.pop() <= stock + LAYERS


def llama_8b_attention(num_layers):
    """Llama-3.1-8B's attention shape. On a machine that does not compute, it takes no real memory."""
    shape = {
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 1 << 18,
    }
    config = tiny_config(num_hidden_layers=num_layers, **shape)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cuda().eval()


@pytest.mark.parametrize("padded", [False, True])
def test_streamed_kv_takes_at_most_ten_launches_per_32_mb(padded):
    with Machine(num_gpus=1, compute=False) as machine:
        model = llama_8b_attention(4)
        mask = torch.ones(1, 50_001, dtype=torch.long, device="cuda") if padded else None
        token, counts = torch.tensor([[5]], device="cuda"), []
        for cache in (ResidentCache(model), OffloadedCache(model, budget="256MiB", decode="prefetch")):
            filled(model, cache, 50_000, 5000)
            machine.log.clear()
            model(token, attention_mask=mask, cache=cache)
            counts.append(len(machine.log))
        streamed = moved(machine.log, "upload")
        assert streamed > 500e6
        assert (counts[1] - counts[0]) / (streamed / 32e6) <= 10


def test_peak_memory_does_not_grow_with_the_prompt(gpus):
    model = on_gpus(tiny_model(hidden_size=128, num_key_value_heads=4, num_hidden_layers=2), gpus(1))
    peaks = []
    for length in (300, 300, 3000):  # The first run lets a real GPU allocate its workspaces.
        ids = prompt(length)["input_ids"].cuda()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        kvoffload.generate(model, ids, budget=240_000, max_new_tokens=3)
        bookkeeping = 2 * ids.nbytes  # generate's copy of the ids, and the positions.
        peaks.append(torch.cuda.max_memory_allocated() - before - bookkeeping)
    assert peaks[2] == pytest.approx(peaks[1], rel=0.1)


def test_transformers_offloaded_cache_moves_everything_both_ways(machine, model):
    cache = filled(model, DynamicCache(config=model.config, offloading=True), 300)
    log = step(machine, model, cache)
    assert moved(log, "upload") >= 300 * TOKEN_BYTES <= moved(log, "download")
    machine.races.clear()
