"""`enable` puts a store behind `model.generate`, and closing it leaves no trace."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, DynamicCache, pipeline

import kvoffload
from tests.models import assert_same, count_tokens, offloading, prompt, run, tiny_model, tiny_tokenizer


def attributes(model):
    return {name: (set(vars(part)), len(part._forward_hooks)) for name, part in model.named_modules()}


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_pipeline_matches_stock_and_reads_each_document_once(batch_size):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    tokenizer.padding_side = "left"
    pipe = pipeline("text-generation", model, tokenizer=tokenizer, max_new_tokens=4, do_sample=False)
    documents = ["The keeper counted the boats. " * 10, "A fox ran over the long hill. " * 10]
    prompts = [documents[number // 2 % 2] + f"Question {number}?" for number in range(8)]
    counts, logits = count_tokens(model), []
    model.lm_head.register_forward_hook(lambda head, args, output: logits.append(output[:, -1]))
    expected, stock_count, stock_logits = pipe(prompts, batch_size=batch_size), sum(counts), torch.cat(logits)
    before = attributes(model)
    counts.clear()
    logits.clear()
    with kvoffload.enable(model):
        assert pipe(prompts, batch_size=batch_size) == expected
    torch.testing.assert_close(torch.cat(logits), stock_logits, rtol=0, atol=1e-3)
    assert sum(counts) < 2 * 300 + 8 * 25 < stock_count / 3
    assert attributes(model) == before
    assert isinstance(run(model.generate, prompt(9), 1).cache, DynamicCache)


def test_calls_that_bring_their_own_cache_are_left_alone():
    model, inputs = tiny_model(), prompt(40)
    expected = run(model.generate, inputs, 3)
    with kvoffload.enable(model) as store:
        stock, ours = DynamicCache(config=model.config), kvoffload.OffloadedCache(model)
        for options in ({"cache": stock}, {"cache": ours}, {"use_cache": False}, {"cache_implementation": "static"}):
            assert_same(run(model.generate, inputs, 3, **options), expected)
        assert stock.get_seq_length() == ours.get_seq_length() == 42
        assert_same(run(offloading(model), inputs, 3), expected)
        assert_same(run(copy.deepcopy(model).generate, inputs, 3), expected)
        assert store.stats().tokens == 0
        assert_same(run(model.generate, inputs, 3, cache=store), expected)
        assert store.stats().tokens == 42
        with pytest.raises(kvoffload.KVOffloadError, match="already enabled"):
            kvoffload.enable(model)


def test_assistants_and_calls_within_a_call():
    model, small, inputs = tiny_model(), tiny_model(num_hidden_layers=1), prompt(40)
    expected = run(model.generate, inputs, 4)

    def look_ahead(ids, scores):
        model.generate(ids, max_new_tokens=1)
        return scores

    with kvoffload.enable(model), kvoffload.enable(small):
        for options in ({"assistant_model": small}, {"logits_processor": [look_ahead]}):
            assert_same(run(model.generate, inputs, 4, **options), expected)


def test_each_adapter_gets_its_own_prompts():
    config = LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    model, inputs = get_peft_model(tiny_model(), config).eval(), prompt(60)
    with_adapter = run(model.generate, inputs, 2)
    with model.disable_adapter():
        without = run(model.generate, inputs, 2)
    with kvoffload.enable(model) as store:
        for reused in (0, 55):
            assert_same(run(model.generate, inputs, 2), with_adapter)
            assert store.stats().reused_tokens == reused
            with model.disable_adapter():
                assert_same(run(model.generate, inputs, 2), without)
            assert store.stats().reused_tokens == reused


def test_an_encoder_decoder_model_generates_without_reuse():
    config = AutoConfig.for_model("t5", vocab_size=128, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
    config.decoder_start_token_id, config.eos_token_id = 0, None
    model = AutoModelForSeq2SeqLM.from_config(config).eval()
    expected = [run(model.generate, prompt(30, seed=seed), 20) for seed in range(2)]
    with kvoffload.enable(model) as store:
        for seed in range(2):
            assert_same(run(model.generate, prompt(30, seed=seed), 20), expected[seed])
        assert store.stats().tokens == 0


def test_a_model_that_takes_no_cache_is_left_as_it_is(caplog):
    config = AutoConfig.for_model("rwkv", vocab_size=128, hidden_size=16, num_hidden_layers=2, eos_token_id=None)
    model, inputs = AutoModelForCausalLM.from_config(config).eval(), {"input_ids": prompt(30)["input_ids"]}
    expected = run(model.generate, inputs, 2)
    with kvoffload.enable(model) as store:
        assert_same(run(model.generate, inputs, 2), expected)
        assert store.stats().tokens == 0
    assert "leaves this model as it is" in caplog.text
