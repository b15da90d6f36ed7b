"""The one-call way to generate."""

import inspect
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

from torch import LongTensor, Tensor, nn
from transformers import CompileConfig, GenerationConfig, PreTrainedModel
from transformers.generation import BaseStreamer, GenerateDecoderOnlyOutput, GenerationMixin

from device_maps import compat
from kvoffload.api.caches import temporary_cache
from kvoffload.api.prefix_store import PrefixStore
from kvoffload.cache.step import Kind, PassEnded, Step
from kvoffload.generation import compiled, relay
from kvoffload.generation.drafting import Draft, drafting
from kvoffload.generation.opening import Opening, Request, request_on, serving
from kvoffload.generation.passes import check_not_empty
from kvoffload.generation.scoring import Scores
from kvoffload.hf.cache import BlockCache, own_cache
from kvoffload.hf.model import pretrained_in
from kvoffload.hf.seq2seq import Seq2SeqCache
from kvoffload.pipeline.ranks import ranks_of
from kvoffload.store.limits import Budget

_POSITIONAL = list(inspect.signature(GenerationMixin.generate).parameters)[2:-1]
_OF_A_CACHE = {"decode", "folder", "kv_dtype", "offload_folder"}


def generate(
    model: nn.Module,
    inputs: Tensor | None = None,
    *args: Any,
    cache: BlockCache | Seq2SeqCache | PrefixStore | None = None,
    budget: Budget = "auto",
    draft: Draft = "auto",
    **generate_kwargs: Any,
) -> Any:
    """`model.generate`, with a cache that fits the memory and a prompt that is read in chunks.

    Args:
        model: A transformers model, on any devices.
        inputs: As in `model.generate`, and so are any further arguments by position.
        cache: A `ResidentCache` or `OffloadedCache` to use and keep. It remembers what it has read, so the next
            call computes only what follows the longest common prefix. A `PrefixStore` does so for many
            prompts. Without it, nothing outlives the call.
        budget: The budget of the `OffloadedCache` that is made when `cache` is not given.
        draft: Whether to draft from resident KV, so that one pass over offloaded KV gives several exact tokens.
            `"auto"` does where that is measured to pay, and `True` wherever KV is offloaded.
        **generate_kwargs: As in `model.generate`. `prefill_chunk_size` overrides the automatic chunk size,
            `compile_config` compiles decoding layer by layer, and `max_new_tokens=0` only reads the prompt.

    Returns:
        What `model.generate` returns. Its `cache` field is set only if `cache` was given, and is not a store.
    """
    if len(args) > len(_POSITIONAL):
        raise TypeError(f"generate() takes at most {len(_POSITIONAL) + 2} arguments by position.")
    if not (draft is True or draft is False or draft == "auto"):
        raise ValueError(f"draft must be 'auto', True or False, not {draft!r}.")
    arguments = dict(**dict(zip(_POSITIONAL, args, strict=False)), **generate_kwargs)
    arguments |= {} if inputs is None else {"inputs": inputs}
    pretrained = pretrained_in(model)
    if _is_own_call(cache):  # The user has put this function in the place of `model.generate`.
        owner: Any = model if hasattr(type(model), "generate") else pretrained
        return type(owner).generate(owner, cache=cache, **arguments)
    given = _given_cache(cache, arguments.pop("past_key_values", None), budget)
    _check_arguments(pretrained, arguments)
    streamer, only_reads = arguments.get("streamer"), arguments.get("max_new_tokens") == 0
    if streamer is not None:
        arguments["streamer"] = held = _EndHeldBack(streamer)
    with cache_for_call(model, given, budget) as used:
        output = _generate_on(model, pretrained, used, arguments, draft)
    if streamer is not None and (held.has_ended or only_reads):
        streamer.end()
    if given is not used and isinstance(output, dict) and "cache" in output:
        return type(output)(**{name: value for name, value in output.items() if name != "cache"})
    return output


def cache_for_call(
    model: nn.Module, given: BlockCache | Seq2SeqCache | PrefixStore | None, budget: Budget
) -> AbstractContextManager[BlockCache | Seq2SeqCache]:
    if given is None:
        return temporary_cache(model, budget)
    return given.lend() if isinstance(given, PrefixStore) else nullcontext(given)


def _generate_on(
    model: Any, pretrained: PreTrainedModel, shown: BlockCache | Seq2SeqCache, arguments: Any, draft: Draft = False
) -> Any:
    cache = own_cache(shown)
    assert cache is not None
    cache.view.check_owns(pretrained)
    request = Request(True, arguments.get("custom_generate") is not None, arguments.get("adapter_names"))
    if arguments.get("max_new_tokens") == 0 and shown is cache:
        arguments |= only_reading()
        draft = False
    config, _ = getattr(pretrained, compat.PREPARE_CONFIG)(**{"generation_config": None} | arguments)
    # What the checkpoint's generation config says about caches is about stock ones.
    arguments |= {} if config.use_cache else {"use_cache": True}
    arguments |= {} if config.cache_implementation is None else {"cache_implementation": None}
    cache.recover()
    with ExitStack() as stack:
        stack.enter_context(cache.idle())
        stack.enter_context(serving(cache, request))
        stack.callback(cache.end_call)
        stack.enter_context(drafting(cache, draft, config, arguments))
        stack.enter_context(ranks_of(pretrained).generating(cache, config, arguments))
        if shown is cache:
            shown = Opening(cache, request)
            stack.enter_context(relay.overlapped(cache.view))
            if _compiles_by_layer(cache, config):
                stack.enter_context(compiled.by_layer(cache, config.compile_config or CompileConfig()))
                arguments |= {"compile_config": None, "disable_compile": True}
        return model.generate(cache=shown, **arguments)


class _EndHeldBack(BaseStreamer):
    """Whoever drains a streamer may use the cache as soon as it ends, so it ends only once the cache is free."""

    def __init__(self, streamer: BaseStreamer) -> None:
        self._streamer = streamer
        self.has_ended = False

    def put(self, value: Tensor) -> None:
        self._streamer.put(value)

    def end(self) -> None:
        self.has_ended = True


def only_reading(scores: Scores | None = None) -> dict[str, Any]:
    """The arguments that make `generate` stop after the prompt."""

    def loop(
        model: PreTrainedModel, input_ids: LongTensor, generation_config: GenerationConfig, **model_kwargs: Any
    ) -> Tensor | GenerateDecoderOnlyOutput:
        del model_kwargs["logits_processor"], model_kwargs["stopping_criteria"]
        model_kwargs["cache"].request.scores, cache = scores, model_kwargs["cache"].cache
        with suppress(PassEnded), cache.sequence.running(Step(Kind.PREFILL, only_fills=True)):
            getattr(model, compat.PREFILL)(input_ids, generation_config, model_kwargs)
        is_detailed = generation_config.return_dict_in_generate
        return GenerateDecoderOnlyOutput(input_ids, cache=cache) if is_detailed else input_ids

    one_row = {"max_new_tokens": 1, "min_new_tokens": None, "num_beams": 1, "num_return_sequences": 1}
    return one_row | {"custom_generate": loop, "stop_strings": None}


def _is_own_call(shown: object) -> bool:
    cache = own_cache(shown)
    if isinstance(shown, Seq2SeqCache) and cache is not None:
        return request_on(cache) is not None and cache.sequence.is_reserved_here()
    return cache is not None and (getattr(cache, "is_pending", False) or not cache.options.remembers)


def _compiles_by_layer(cache: BlockCache, config: GenerationConfig) -> bool:
    """Also where `model.generate` would compile a model that spans GPUs, which then gets no CUDA graphs."""
    is_split = len(set(vars(cache.view.model).get("hf_device_map", {}).values())) > 1
    is_wanted = config.compile_config or (cache.is_compileable and is_split)
    return bool(is_wanted) and not config.disable_compile and not cache.view.is_compiled


def _given_cache(cache: Any, past_key_values: Any, budget: Budget) -> BlockCache | Seq2SeqCache | PrefixStore | None:
    if cache is not None and past_key_values is not None:
        raise ValueError("Pass the cache once, as `cache`.")
    cache = past_key_values if cache is None else cache
    if cache is not None and not isinstance(cache, BlockCache | Seq2SeqCache | PrefixStore):
        raise ValueError(
            f"`cache` must be a ResidentCache or an OffloadedCache, or a PrefixStore, not a {type(cache).__name__}."
        )
    if cache is not None and budget != "auto":
        raise ValueError(
            "Pass `cache` or `budget`, not both: a cache has the budget that it was made with. Under enable(), pass "
            "the budget to that."
        )
    return cache.cache if isinstance(cache, Opening) else cache


def _check_arguments(model: PreTrainedModel, arguments: dict[str, Any]) -> None:
    if arguments.get("use_cache") is False or arguments.get("cache_implementation") is not None:
        raise ValueError("kvoffload.generate uses its own cache: leave out use_cache=False and cache_implementation.")
    for name in _OF_A_CACHE & arguments.keys():
        raise ValueError(
            f"`{name}` is not an argument of generate. Pass cache=OffloadedCache(model, budget=..., decode=..., "
            "offload_folder=..., kv_dtype=...), or a PrefixStore, whose folder is named `folder`."
        )
    candidates = (arguments.get(name) for name in ("inputs_embeds", "inputs", "input_ids"))
    prompt = next((candidate for candidate in candidates if candidate is not None), None)
    if prompt is not None and not model.config.is_encoder_decoder:
        if not isinstance(prompt, Tensor) or prompt.ndim < 2:
            raise ValueError(
                "The prompt must be a tensor of shape [batch, tokens]. Pass the tokenizer's output as `**inputs`."
            )
        check_not_empty(prompt)
