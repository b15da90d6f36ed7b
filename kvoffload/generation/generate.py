"""The one-call way to generate."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor
from transformers import CompileConfig, PreTrainedModel

from device_maps.resolver import decoder_of
from kvoffload.adapter import stock
from kvoffload.adapter.cache import BlockCache
from kvoffload.adapter.caches import OffloadedCache
from kvoffload.adapter.seq2seq import Seq2SeqCache
from kvoffload.adapter.steps import check_not_empty
from kvoffload.generation import chunks, compiled, pipeline
from kvoffload.generation.prefill import Prefill
from kvoffload.store.limits import Budget


def generate(
    model: Any,
    inputs: Tensor | None = None,
    *,
    cache: Any = None,
    budget: Budget = "auto",
    **generate_kwargs: Any,
) -> Any:
    """`model.generate`, with a cache that fits the memory and a prompt that is read in chunks.

    Args:
        model: A transformers model, on any devices.
        inputs: As in `model.generate`.
        cache: A `ResidentCache` or `OffloadedCache` to use and keep. It remembers what it has read, so the next
            call computes only what follows the longest common prefix. Without it, nothing outlives the call.
        budget: The budget of the `OffloadedCache` that is made when `cache` is not given.
        **generate_kwargs: As in `model.generate`. `prefill_chunk_size` overrides the automatic chunk size, and
            `compile_config` compiles decoding layer by layer.

    Returns:
        What `model.generate` returns. Its `cache` field is set only if `cache` was given.
    """
    cache = _given_cache(cache, generate_kwargs.pop("past_key_values", None), budget)
    pretrained = stock.pretrained_in(model)
    prompt = _check_prompt(pretrained, inputs, generate_kwargs)
    if generate_kwargs.get("use_cache") is False or generate_kwargs.get("cache_implementation") is not None:
        raise ValueError("kvoffload.generate uses its own cache: leave out use_cache=False and cache_implementation.")
    config, _ = pretrained._prepare_generation_config(**{"generation_config": None} | generate_kwargs)
    if (size := config.prefill_chunk_size) is not None and (type(size) is not int or size < 1):
        raise ValueError(f"prefill_chunk_size must be a positive integer, not {size!r}.")
    # What the checkpoint's generation config says about caches is about stock ones.
    generate_kwargs |= {"use_cache": True, "cache_implementation": None, "prefill_chunk_size": None}
    if inputs is not None:
        generate_kwargs["inputs"] = inputs

    with ExitStack() as stack:
        remembers = cache is not None
        cache = cache if remembers else stack.enter_context(OffloadedCache(model, budget=budget))
        contents = stack.enter_context(cache._steps.reserved(pretrained))
        if stock.is_pipelined(pretrained):
            stack.enter_context(pipeline.across_ranks(contents, config, generate_kwargs))
        if isinstance(cache, Seq2SeqCache) or prompt is None:
            cache.reset()
        elif _is_compiled(pretrained):
            cache.reset()
            if chunks.suits_stock_chunks(contents, generate_kwargs):
                size = config.prefill_chunk_size or chunks.chunk_size(contents, *prompt.shape)
                generate_kwargs["prefill_chunk_size"] = size if size < prompt.shape[1] else None
        else:
            stack.enter_context(Prefill(cache, config, generate_kwargs, prompt.shape[1], remembers).installed())
            if not config.disable_compile and (config.compile_config or _compiles_by_itself(pretrained, cache)):
                stack.enter_context(compiled.by_layer(contents, config.compile_config or CompileConfig()))
                generate_kwargs |= {"compile_config": None, "disable_compile": True}
        output = model.generate(cache=cache, **generate_kwargs)
    if not remembers and isinstance(output, dict) and "cache" in output:
        return type(output)(**{name: value for name, value in output.items() if name != "cache"})
    return output


def _compiles_by_itself(model: PreTrainedModel, cache: BlockCache) -> bool:
    """Whether `model.generate` would compile a model that spans GPUs, which then gets no CUDA graphs."""
    return cache.is_compileable and len(set(getattr(model, "hf_device_map", {}).values())) > 1


def _given_cache(cache: Any, past_key_values: Any, budget: Budget) -> Any:
    if cache is not None and past_key_values is not None:
        raise ValueError("Pass the cache once, as `cache`.")
    cache = past_key_values if cache is None else cache
    if cache is not None and not isinstance(cache, BlockCache | Seq2SeqCache):
        raise ValueError(f"`cache` must be a ResidentCache or an OffloadedCache, not a {type(cache).__name__}.")
    if cache is not None and budget != "auto":
        raise ValueError("Pass `cache` or `budget`, not both: a cache has the budget that it was made with.")
    return cache


def _check_prompt(model: PreTrainedModel, inputs: Tensor | None, generate_kwargs: dict[str, Any]) -> Tensor | None:
    candidates = generate_kwargs.get("inputs_embeds"), inputs, generate_kwargs.get("input_ids")
    prompt = next((candidate for candidate in candidates if candidate is not None), None)
    if prompt is None or model.config.is_encoder_decoder:
        return prompt
    if not isinstance(prompt, Tensor) or prompt.ndim < 2:
        raise ValueError(
            "The prompt must be a tensor of shape [batch, tokens]. Pass the tokenizer's output as `**inputs`."
        )
    check_not_empty(prompt)
    return prompt


def _is_compiled(model: PreTrainedModel) -> bool:
    """Whether the user has compiled the whole forward pass, inside which our hooks do not run."""
    modules = (model, model.base_model, decoder_of(model))
    return any(m._compiled_call_impl is not None or hasattr(m.forward, "_torchdynamo_orig_callable") for m in modules)
