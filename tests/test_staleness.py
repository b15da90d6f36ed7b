"""A cache never answers from KV that is not the prompt's, or that the model as it is now would not compute."""

import contextlib
import copy
import functools

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, pipeline

import kvoffload
from kvoffload import KVOffloadError, OffloadedCache, ResidentCache
from tests.models import (
    AGAIN,
    as_prompt,
    assert_close,
    assert_same,
    followed_by,
    offloading,
    on_gpus,
    prompt,
    run,
    tiny_model,
    tiny_tokenizer,
    to_gpu,
)
from tests.multimodal import vision_model, with_image

DOCUMENT = prompt(60)
LONGER = followed_by(DOCUMENT, prompt(10, seed=1))
each_way = pytest.mark.parametrize("way", [offloading, lambda model: model.generate], ids=["ours", "stock"])


class Scaled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.strength = inner, 1.0

    def forward(self, hidden):
        return self.inner(hidden) * self.strength


def swap_embeddings(model):
    """Of two tokens in the middle of the document, through `.data`, which leaves no trace on the parameter."""
    pair, table = DOCUMENT["input_ids"][0, 20:22], model.get_input_embeddings().weight.data
    table[pair] = table[pair.flip(0)]


def steer(model, strength=1.0):
    direction = torch.randn(model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    model.model.layers[1].register_forward_hook(lambda layer, args, hidden: hidden + strength * direction.to(hidden))


CHANGES = {
    "swapped_embeddings": swap_embeddings,
    "steering_hook": steer,
    "wrapper_strength": lambda model: setattr(model.model.layers[0].mlp, "strength", 1.5),
    "one_weight": lambda model: model.model.layers[0].mlp.inner.up_proj.weight.data[3].neg_(),
    "last_keys": lambda model: model.model.layers[-1].self_attn.k_proj.weight.data.neg_(),
    "attention_scale": lambda model: setattr(
        model.model.layers[-1 if model.config.model_type != "llama" else 1].self_attn, "scaling", 1.0
    ),
}


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_text"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_any_change_to_the_model_ends_reuse(family, change):
    model = tiny_model(family)
    model.model.layers[0].mlp = Scaled(model.model.layers[0].mlp)
    cache = ResidentCache(model)
    run(offloading(model), DOCUMENT, 1, cache=cache)
    fork = cache.fork()
    run(offloading(model), LONGER, 1, cache=fork)
    assert fork.stats().reused_tokens >= 60 - AGAIN
    change(model)
    for generate in (offloading(model), model.generate):
        assert_same(run(generate, LONGER, 2, cache=(fork := cache.fork())), run(model.generate, LONGER, 2))
        assert fork.stats().reused_tokens == 0


@pytest.mark.parametrize("family", ["llama", "mistral", "mixtral"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_tells_a_hook_from_rounding(family, dtype):
    model = tiny_model(family, dtype=dtype)
    cache = ResidentCache(model)
    inputs = as_prompt(kvoffload.generate(model, **DOCUMENT, cache=cache, max_new_tokens=9))
    for turn in range(4):
        inputs = as_prompt(
            kvoffload.generate(model, **followed_by(inputs, prompt(7, seed=turn)), cache=cache, max_new_tokens=9)
        )
        assert cache.stats().computed_tokens <= 8 + AGAIN
    steer(model, 2.0)
    kvoffload.generate(model, **inputs, cache=cache, max_new_tokens=1)
    assert cache.stats().reused_tokens == 0


def test_an_expert_that_the_last_tokens_do_not_use():
    model = tiny_model("mixtral", num_local_experts=32, num_experts_per_tok=1)
    cache = ResidentCache(model)
    for expert in range(6):
        run(offloading(model), DOCUMENT, 1, cache=cache)
        model.model.layers[0].mlp.experts.down_proj.data[expert].neg_()
        assert_same(run(offloading(model), LONGER, 1, cache=cache), run(model.generate, LONGER, 1))


def test_a_file_knows_the_order_of_the_weights_and_the_hooks_that_it_was_filled_under(tmp_path):
    model, swapped, steered = tiny_model(), tiny_model(), tiny_model()
    swap_embeddings(swapped)
    steer(steered)
    for source in (swapped, steered):
        run(offloading(source), DOCUMENT, 1, cache=(cache := ResidentCache(source)))
        cache.save(tmp_path / ("swapped" if source is swapped else "steered"))
    with pytest.raises(KVOffloadError, match="another model"):
        ResidentCache(model).load(tmp_path / "swapped")
    cache = ResidentCache(model).load(tmp_path / "steered")
    assert_same(run(offloading(model), LONGER, cache=cache), run(model.generate, LONGER))


def test_kv_of_earlier_weights_is_not_saved_as_that_of_the_present_ones(tmp_path):
    model = tiny_model()
    run(offloading(model), DOCUMENT, 1, cache=(cache := ResidentCache(model)))
    swap_embeddings(model)
    cache.save(tmp_path / "kv")
    assert_same(run(offloading(model), LONGER, cache=cache.load(tmp_path / "kv")), run(model.generate, LONGER))


def test_nf4_weights_that_repack_themselves_and_their_scales(tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny_model(intermediate_size=128).save_pretrained(tmp_path / "model")
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    load = functools.partial(AutoModelForCausalLM.from_pretrained, tmp_path / "model", quantization_config=quantization)
    first, second = load(device_map="cpu"), load(device_map="cpu")
    run(offloading(first), DOCUMENT, 1, cache=(cache := ResidentCache(first)))
    cache.save(tmp_path / "kv")
    cache = ResidentCache(second).load(tmp_path / "kv")
    assert_same(run(offloading(second), LONGER, 1, cache=cache), run(second.generate, LONGER, 1), 3e-2)
    assert cache.stats().reused_tokens == 60 - AGAIN
    second.model.layers[0].mlp.down_proj.weight.quant_state.absmax.mul_(2)
    assert_same(run(offloading(second), LONGER, 1, cache=cache), run(second.generate, LONGER, 1), 3e-2)
    assert cache.stats().reused_tokens == 0
    with pytest.raises(KVOffloadError, match="another model"):
        cache.load(tmp_path / "kv")


def test_offloaded_weights_are_read_only_by_forward_passes():
    from accelerate import cpu_offload

    model, reads = tiny_model(), []
    cpu_offload(model, "cpu")
    hook = model.model.layers[2].mlp.up_proj._hf_hook

    class Counting(dict):
        def __getitem__(self, name):
            reads.append(name)
            return super().__getitem__(name)

    hook.weights_map = Counting(weight=hook.weights_map["weight"])
    cache = OffloadedCache(model)
    for inputs in (DOCUMENT, LONGER):
        reads.clear()
        actual = run(offloading(model), inputs, 3, cache=cache)
        assert len(reads) == 3
        assert_same(actual, run(tiny_model().generate, inputs, 3))
    assert cache.stats().reused_tokens == 60 - AGAIN


@each_way
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize("padding", [(0,), (0, 5)])
def test_only_the_new_ids_with_a_full_mask(way, family, padding):
    model, whole = tiny_model(family), prompt(45, padding)
    cache, new = ResidentCache(model), whole | {"input_ids": whole["input_ids"][:, 40:]}
    run(way(model), {name: tensor[:, :40] for name, tensor in whole.items()}, 1, cache=cache)
    fork = cache.fork()
    for turn in (cache, fork):
        expected, actual = run(model.generate, whole), run(way(model), new, cache=turn)
        assert torch.equal(actual.sequences, expected.sequences[:, 40:])
        assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
        steer(model)
    assert cache.stats().reused_tokens >= 40 - AGAIN
    with pytest.raises(ValueError, match="mask covers 45 tokens, the prompt has 5 and the cache holds 52"):
        run(way(model), new, cache=cache)
    assert cache.get_seq_length() == 52


def test_a_pipeline_on_two_prompts_keeps_them_apart():
    model, prompts = tiny_model(), ["The secret word is heron. " * 2, "Nothing is known of any word at all. " * 2]
    generator = functools.partial(pipeline("text-generation", model, tokenizer=tiny_tokenizer()), max_new_tokens=8)
    assert generator(prompts, cache=OffloadedCache(model), do_sample=False) == generator(prompts, do_sample=False)


FILLS = {
    "generate": lambda model, cache: run(model.generate, DOCUMENT, 1, cache=cache),
    "chunks": lambda model, cache: run(model.generate, DOCUMENT, 1, cache=cache, prefill_chunk_size=25),
    "forward": lambda model, cache: model(**DOCUMENT, cache=cache),
    "steps": lambda model, cache: [model(ids, cache=cache) for ids in DOCUMENT["input_ids"].split(7, dim=1)],
    "decoder": lambda model, cache: model.model(DOCUMENT["input_ids"], None, None, cache),
    "old_name": lambda model, cache: model(**DOCUMENT, past_key_values=cache),
}


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("fill", FILLS.values(), ids=FILLS)
def test_every_way_of_filling_records_the_tokens(family, fill):
    model, other = tiny_model(family), prompt(70, seed=5)
    fill(model, cache := ResidentCache(model))
    for inputs in (other, LONGER):
        assert_same(run(model.generate, inputs, 2, cache=(fork := cache.fork())), run(model.generate, inputs, 2))
    assert fork.stats().reused_tokens >= 60 - AGAIN


def test_stock_generate_goes_on_from_kv_that_was_written_by_hand_and_ours_does_not():
    model = tiny_model()
    stock, cache = model(**prompt(60, seed=9)).cache, ResidentCache(model)
    for index, layer in enumerate(stock.layers):
        cache.update(layer.keys, layer.values, index)
    with pytest.raises(KVOffloadError, match="written by hand"):
        run(model.generate, DOCUMENT, cache=cache)
    assert_same(run(model.generate, LONGER, cache=cache), run(model.generate, LONGER, cache=stock))
    assert_same(run(offloading(model), LONGER, cache=cache), run(model.generate, LONGER))


@each_way
def test_a_file_from_before_yarn(way, tmp_path):
    plain = tiny_model()
    yarn = tiny_model(rope_parameters={"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048})
    run(way(plain), DOCUMENT, 1, cache=(cache := ResidentCache(plain)))
    cache.save(tmp_path / "kv")
    assert_same(run(way(yarn), LONGER, cache=ResidentCache(yarn).load(tmp_path / "kv")), run(yarn.generate, LONGER))


@each_way
@pytest.mark.parametrize("passes_image", [True, False])
@pytest.mark.parametrize("family", ["qwen2_vl", "llava", "qwen3_vl", "mllama"])
def test_a_second_turn_on_an_image_after_another_chat(way, passes_image, family, tmp_path):
    model, text = vision_model(family), prompt(12)["input_ids"]
    cache, turn = ResidentCache(model), with_image(family, text, text)
    answer = run(way(model), turn, 3, cache=cache).sequences[:, -15:]
    cache.save(tmp_path / "kv")
    second = with_image(family, text, torch.cat((answer, text), dim=1))
    expected = run(model.generate, second, 3)
    left_out = () if passes_image else ("pixel_values", "image_grid_thw", "aspect_ratio_ids", "aspect_ratio_mask")
    second = {name: tensor for name, tensor in second.items() if name not in left_out}
    for each in (cache, ResidentCache(model).load(tmp_path / "kv")):
        run(model.generate, as_prompt(text), 1)
        assert_same(run(way(model), second, 3, cache=each), expected)
        assert each.stats().computed_tokens <= 13 + AGAIN


def test_an_image_that_is_neither_passed_nor_cached_or_is_of_a_changed_model():
    model, text = vision_model("llava"), prompt(12)["input_ids"]
    cache, turn = ResidentCache(model), with_image("llava", text, text)
    run(model.generate, turn, 1, cache=cache)
    with pytest.raises(KVOffloadError, match="media of the whole prompt"):
        run(model.generate, as_prompt(turn["input_ids"][:, 1:]), cache=cache)
    model.model.language_model.layers[0].mlp.register_forward_hook(lambda module, args, output: 2 * output)
    with pytest.raises(KVOffloadError, match="have changed"):
        run(model.generate, as_prompt(torch.cat((turn["input_ids"], text), dim=1)), cache=cache)
    assert cache.get_seq_length() == 42


def test_a_second_image_without_the_first():
    model, text = vision_model("llava"), prompt(12)["input_ids"]
    first = with_image("llava", text, text)
    second = with_image("llava", first["input_ids"], text, seed=1)
    both = second | {"pixel_values": torch.cat((first["pixel_values"], second["pixel_values"]))}
    run(model.generate, first, 1, cache=(cache := ResidentCache(model)))
    assert_same(run(model.generate, second, cache=cache), run(model.generate, both))


@each_way
@pytest.mark.parametrize(("family", "attention"), [("gemma2", "eager"), ("mistral", "eager"), ("mistral", "sdpa")])
def test_right_padding_longer_than_the_window(way, family, attention):
    model, inputs = tiny_model(family, attention=attention), prompt(50, (0, 20))
    inputs, cache = {name: tensor.flip(1) for name, tensor in inputs.items()}, ResidentCache(model)
    if attention == "eager":
        with pytest.raises(ValueError, match="Pad on the left"):
            run(way(model), inputs, cache=cache)
    else:
        assert_same(run(way(model), inputs, cache=cache, prefill_chunk_size=16), run(model.generate, inputs))


def zero_in_place(layer):
    layer.values.zero_()


def zero_a_slice_later(layer):
    values = layer.values
    values[:, :, 10:] = 0
    values[:, :, :10].mul_(0)


def zero_through_data(layer):
    layer.values.data.zero_()


def assign(layer):
    layer.values = torch.zeros_like(layer.values)


@pytest.mark.parametrize("edit", [zero_in_place, zero_a_slice_later, zero_through_data, assign])
@pytest.mark.parametrize("tier", ["resident", "fixed", "host", "disk"])
def test_an_edit_changes_only_that_copy_in_every_tier(machine, edit, tier, tmp_path):
    model, inputs, longer = on_gpus(tiny_model(), [0]), to_gpu(DOCUMENT), to_gpu(LONGER)
    cache = {
        "resident": lambda: ResidentCache(model),
        "fixed": lambda: ResidentCache(model, max_cache_len=100),
        "host": lambda: OffloadedCache(model, budget=20_000),
        "disk": lambda: OffloadedCache(model, budget={0: 20_000, "cpu": 10_000}, offload_folder=tmp_path),
    }[tier]()
    stock = model(**inputs).cache
    model(**inputs, cache=cache)
    assert tier in ("resident", "fixed") or getattr(cache.stats(), f"{tier}_bytes")
    edited, expected = copy.deepcopy(cache), run(model.generate, longer, 2)
    for each in (edited, stock):
        edit(each.layers[1])
    assert_same(run(model.generate, longer, 2, cache=edited), run(model.generate, longer, 2, cache=stock))
    assert_same(run(model.generate, longer, 2, cache=cache), expected)
    assert_same(run(offloading(model), longer, 2, cache=edited), expected)
    with pytest.raises(KVOffloadError, match=r"crop\(-n\)"):
        cache.layers[0].keys = cache.layers[0].keys[:, :, :10]


@each_way
@pytest.mark.parametrize("logits_to_keep", [0, torch.arange(200)], ids=["all", "indices"])
def test_a_custom_loop_gets_the_logits_of_every_position(way, logits_to_keep):
    def loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **arguments):
        inputs = model.prepare_inputs_for_generation(input_ids, **arguments | {"logits_to_keep": logits_to_keep})
        return model(**inputs).logits

    model, inputs = tiny_model(), prompt(200)
    cache = ResidentCache(model)
    for _ in range(2):
        logits = way(model)(**inputs, cache=cache, custom_generate=loop, max_new_tokens=1, prefill_chunk_size=32)
        assert_close(logits, model(**inputs).logits)


def on_a_span(model, first=20):
    def hook(layer, args, kwargs, hidden):
        return hidden + 9 * ((kwargs["position_ids"] >= first) & (kwargs["position_ids"] < 40))[..., None]

    return model.model.layers[1].register_forward_hook(hook, with_kwargs=True)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_hook_on_a_few_tokens_ends_reuse_when_it_comes_changes_or_goes(family, tmp_path):
    model = tiny_model(family)
    run(offloading(model), DOCUMENT, 1, cache=(cache := ResidentCache(model)))
    for turn, (first, is_reused) in enumerate([(20, False), (20, True), (30, False), (None, False), (None, True)]):
        inputs = followed_by(LONGER, prompt(20 * turn + 1, seed=2))
        with on_a_span(model, first) if first else model.model.layers[0].register_forward_hook(lambda *_: None):
            assert_same(run(offloading(model), inputs, 2, cache=cache), run(model.generate, inputs, 2))
            assert bool(cache.stats().reused_tokens) == is_reused
        cache.save(tmp_path / "kv")
        cache.load(tmp_path / "kv")


@each_way
@pytest.mark.parametrize("hooked_part", [0, 1])
def test_a_fill_that_was_partly_under_a_hook(way, hooked_part):
    model = tiny_model()
    cache = ResidentCache(model)
    for part, ids in enumerate(DOCUMENT["input_ids"].split(30, dim=1)):
        with on_a_span(model) if part == hooked_part else contextlib.nullcontext():
            model(ids, cache=cache)
    assert_same(run(way(model), LONGER, 2, cache=cache), run(model.generate, LONGER, 2))


def test_an_edit_of_a_matrix_that_only_one_token_feels():
    model, inputs = tiny_model(intermediate_size=256), []
    down = model.model.layers[1].mlp.down_proj
    with down.register_forward_pre_hook(lambda module, args: inputs.append(args[0][0])):
        model(**LONGER)
    run(offloading(model), DOCUMENT, 1, cache=(cache := ResidentCache(model)))
    down.weight.data += torch.outer(torch.full((64,), 5.0), torch.linalg.pinv(inputs[0])[:, 25])
    assert_same(run(offloading(model), LONGER, 2, cache=cache), run(model.generate, LONGER, 2))


@each_way
def test_new_ids_under_another_adapter(way):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model(), config, "a")
    model.add_adapter("b", config)
    run(way(model.eval()), DOCUMENT, 1, cache=(cache := ResidentCache(model)), adapter_names=["a"])
    actual = run(way(model), LONGER | {"input_ids": LONGER["input_ids"][:, 60:]}, 1, cache=cache, adapter_names=["b"])
    assert_close(actual.logits[0], run(model.generate, LONGER, 1, adapter_names=["b"]).logits[0])


@each_way
def test_new_ids_with_a_mask_that_hides_cached_tokens_go_on_as_stock_does(way):
    model, new = tiny_model(), {"input_ids": LONGER["input_ids"][:, 60:], "attention_mask": torch.ones(1, 70).long()}
    new["attention_mask"][:, 20:30] = 0
    model(**DOCUMENT, cache=(cache := ResidentCache(model)))
    assert_same(run(way(model), new, cache=cache), run(model.generate, new, cache=model(**DOCUMENT).cache))


@torch.inference_mode()
def test_a_hook_that_writes_in_place_in_inference_mode():
    def shift(layer, args, hidden):
        hidden[:, 20:25] += 1.0

    model = tiny_model()
    cache, layer = ResidentCache(model), model.model.layers[0]
    layer.register_forward_hook(lambda *_: None)
    with layer.register_forward_hook(lambda *values: shift(*values) if values[2].shape[1] > 25 else None):
        run(offloading(model), DOCUMENT, 1, cache=cache)
    for is_reused in (False, True):
        assert_same(run(offloading(model), LONGER, 2, cache=cache), run(model.generate, LONGER, 2))
        assert bool(cache.stats().reused_tokens) == is_reused


@pytest.mark.parametrize("way", ["step", "pass", "generate", "shown_padding"])
def test_tokens_that_saw_other_earlier_tokens_than_the_prompt_shows_are_not_reused(way):
    model, (ids, mask) = tiny_model(), prompt(90, (6 if way == "shown_padding" else 0,)).values()
    cache, end, hiding = ResidentCache(model), 41 if way == "step" else 60, mask.clone()
    hiding[:, 5:30] = 0
    positions = (mask.cumsum(dim=1) - 1).clamp_min(0)

    def feed(start, end, mask):
        shown = None if mask is None else mask[:, :end]
        model(ids[:, start:end], attention_mask=shown, position_ids=positions[:, start:end], cache=cache)

    feed(0, 39, mask)
    feed(39, 40, mask)
    if way == "generate":
        model.generate(
            ids[:, 40:end],
            attention_mask=hiding[:, :end],
            position_ids=positions[:, :end],
            cache=cache,
            max_new_tokens=1,
        )
    else:
        feed(40, end, None if way == "shown_padding" else hiding)
    feed(end, 80, mask)
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    assert_same(run(offloading(model), inputs, 2, cache=cache), run(model.generate, inputs, 2))
    assert cache.stats().reused_tokens == 40 - AGAIN


@pytest.mark.parametrize("count", [1, 3])
def test_tokens_that_a_hook_changed_in_a_short_pass_are_not_reused(count):
    model, inputs = tiny_model(), prompt(90)
    cache, parts = ResidentCache(model), inputs["input_ids"].split([39, 1, count, 40 - count, 10], dim=1)
    for number, ids in enumerate(parts[:-1]):
        with contextlib.ExitStack() as hooks:
            if number == 2:
                hooks.enter_context(model.model.layers[1].register_forward_hook(lambda *values: values[2] + 3))
            model(ids, cache=cache)
    assert_same(run(offloading(model), inputs, 2, cache=cache), run(model.generate, inputs, 2))
    assert cache.stats().reused_tokens == 40 - AGAIN
