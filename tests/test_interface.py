"""The public names, sizes as people type them, and the facts about transformers that the adapter relies on."""

import inspect

import pytest
import torch
from transformers import Cache, DynamicCache, GenerationMixin
from transformers.generation import utils
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, create_causal_mask

import device_maps
import kvoffload
from device_maps.sizes import parse_size, parse_sizes
from kvoffload.hf.mask import DeferredMask
from tests.models import prompt, run, tiny_model


def options(function):
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


def test_the_public_names_and_options():
    functions = {"enable", "generate", "score"}
    errors = {"KVOffloadError", "BudgetError", "UnsupportedModelError"}
    assert set(kvoffload.__all__) == {"OffloadedCache", "PrefixStore", "ResidentCache", *functions, *errors}
    assert set(device_maps.__all__) == {"Plan", "plan"}
    assert list(options(kvoffload.ResidentCache.__init__).items())[2:] == [("max_cache_len", None)]
    assert list(options(kvoffload.OffloadedCache.__init__).items())[2:] == list(
        {"budget": "auto", "decode": "auto", "offload_folder": None, "kv_dtype": None}.items()
    )
    assert list(options(kvoffload.generate))[1:-1] == ["inputs", "args", "cache", "budget", "draft"]
    assert list(options(device_maps.plan))[1:] == [
        "tokens",
        "batch_size",
        "max_memory",
        "dtype",
        "quantization_config",
        "kv_dtype",
    ]


def test_a_cache_is_a_printable_transformers_cache_without_to():
    cache = kvoffload.OffloadedCache(tiny_model())
    assert isinstance(cache, Cache)
    assert not hasattr(cache, "to")  # accelerate would call it.
    assert not cache.is_initialized
    assert str(cache.stats()) == "0 tokens, host 0 B, disk 0 B, uploaded 0 B, downloaded 0 B"


@pytest.mark.parametrize(
    ("typed", "size"),
    [("8gb", 8e9), ("8G", 8e9), ("1.5 GiB", 1.5 * 2**30), ("1TB", 1e12), (8e9, 8e9), ("8e9", 8e9), (" 512mib ", 2**29)],
)
def test_sizes_mean_what_was_meant(typed, size):
    assert parse_size(typed) == size


@pytest.mark.parametrize("typed", ["", "lots", "-1GB", -1, 0.5, True, None, float("nan"), "8 gigs", "1,5GB", "50%"])
def test_other_sizes_are_refused(typed):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(typed)


def test_device_keys():
    for key in (0, "0", "cuda:0", torch.device("cuda", 0)):
        assert parse_sizes({key: "1KiB", "cpu": 2}) == {torch.device("cuda", 0): 1024, torch.device("cpu"): 2}
    with pytest.raises(ValueError, match="one device twice"):
        parse_sizes({0: 1, "cuda:0": 2})
    with pytest.raises(ValueError, match="not a device"):
        parse_sizes({"disk": 1})


def test_our_length_reaches_the_mask_function_and_a_stock_one_changes_nothing():
    model, embeds = tiny_model(), torch.zeros(1, 3, 64)
    ours = kvoffload.ResidentCache(model)
    mask = torch.tensor([[0, 1, 1]])
    deferred = create_causal_mask(model.config, embeds, mask, ours)
    stock = create_causal_mask(model.config, embeds, mask, DynamicCache(config=model.config))
    assert isinstance(deferred, DeferredMask)
    assert deferred.is_plain
    assert torch.equal(deferred.tensor(), stock)
    assert {"sdpa", "eager", "flash_attention_2"} <= set(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping)


def test_the_parts_of_generate_that_a_pipeline_calls():
    assert list(options(GenerationMixin._prefill))[1:4] == ["input_ids", "generation_config", "model_kwargs"]
    assert list(options(GenerationMixin._update_model_kwargs_for_generation))[1:3] == ["outputs", "model_kwargs"]
    assert {"next_sequence_length", "is_first_iteration"} <= set(options(GenerationMixin.prepare_inputs_for_generation))
    assert hasattr(utils, "DeferredStopCheck")


def test_multinomial_divides_by_exponential_noise():
    probabilities = torch.rand(64, 50)
    torch.manual_seed(0)
    expected = torch.multinomial(probabilities, 1)[:, 0]
    torch.manual_seed(0)
    assert torch.equal((probabilities / torch.empty_like(probabilities).exponential_()).argmax(dim=1), expected)


def test_stock_generate_never_resets_or_sizes_a_users_cache():
    model = tiny_model()
    cache = kvoffload.ResidentCache(model)
    assert run(model.generate, prompt(9), 3, cache=cache).cache is cache
    assert cache.get_seq_length() == 11
