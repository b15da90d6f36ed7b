"""Our place in stock `generate`.

`model.generate(cache=OffloadedCache(model))` has looked the method up before the cache exists, so `generate` itself
cannot be wrapped. The methods that it calls are, and they appear here in the order of those calls.
"""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation import GenerationMode
from transformers.generation.candidate_generator import AssistedCandidateGenerator, EarlyExitCandidateGenerator

from device_maps import compat
from device_maps.errors import UnsupportedModelError
from kvoffload.generation import images, passes
from kvoffload.generation.assistant import assistants_cache, restore_layers_after_drafts
from kvoffload.generation.opening import Loop, Opening, Request, request_on
from kvoffload.hf import families, latent, wrappers
from kvoffload.hf.cache import BlockCache, own_cache
from kvoffload.hf.model import ModelView
from kvoffload.pipeline.ranks import Feature, ranks_of
from kvoffload.store.fixed import FixedStore

Method = Callable[..., Any]
_WITH_OWN_CACHE = (AssistedCandidateGenerator, EarlyExitCandidateGenerator)


def attach(cache: BlockCache) -> Callable[[], object]:
    """Wraps the cache's model until the cache is dropped or the returned function is called."""
    return wrappers.attach(cache.view.model, cache.sequence, functools.partial(_install, cache.view))


def _install(view: ModelView, wrapped: wrappers.Wrappers) -> None:
    model = view.model
    if model.config.is_encoder_decoder:
        wrapped.wrap(model, compat.PREPARE_CACHE, _begin_seq2seq)
    else:
        wrapped.wrap(model, compat.TAKE_LOOP_ARGUMENTS, _open)
        wrapped.wrap(model, compat.PREPARE_PROMPT, _see_prompt)
        wrapped.wrap(model, compat.ENCODE_MEDIA, _encode_media)
        wrapped.wrap(model, compat.PREPARE_CACHE, _see_config)
        wrapped.wrap(model, compat.PREPARE_DRAFTS, _offload_assistant)
        wrapped.wrap(model, compat.PREFILL, _prefill_eagerly)
        wrapped.wrap(model, "prepare_inputs_for_generation", _prepare_inputs)
        wrapped.wrap(view.decoder, "forward", passes.forward_decoder)
    if wrapped.num_owners == 1:
        latent.install(view, wrapped)
    ranks_of(model).install(wrapped)
    wrapped.wrap(model, "forward", passes.forward_model)


def _pending_in(arguments: dict[str, Any]) -> Opening | None:
    cache = arguments.get("cache")
    return cache if isinstance(cache, Opening) and cache.is_pending else None


def _open(
    model: PreTrainedModel, take: Method, /, custom_generate: object, kwargs: Any, *args: Any, **more: Any
) -> Any:
    cache = kwargs.get("cache")
    if hasattr(cache, "lend"):
        raise ValueError("Stock generate cannot take a PrefixStore. Pass it to kvoffload.generate, or use enable().")
    if isinstance(cache, BlockCache) and cache.options.remembers and _pending_in(kwargs) is None:
        cache.view.check_owns(model)
        cache.recover()
        original = cache.cache if isinstance(cache, Opening) else cache
        kwargs["cache"] = Opening(original, Request(is_custom=custom_generate is not None))
    return take(custom_generate, kwargs, *args, **more)


def _see_prompt(model: PreTrainedModel, prepare: Method, /, *args: Any, **kwargs: Any) -> Any:
    prompt, _, arguments = result = prepare(*args, **kwargs)
    if opening := _pending_in(arguments):
        opening.see_prompt(prompt, arguments)
    return result


def _encode_media(model: PreTrainedModel, prepare: Method, /, model_kwargs: dict[str, Any]) -> Any:
    if (opening := _pending_in(model_kwargs)) and opening.options.remembers and not opening.request.row_names:
        return images.encoded_once(opening, prepare, model_kwargs)
    return prepare(model_kwargs)


def _see_config(
    model: PreTrainedModel,
    prepare: Method,
    /,
    config: GenerationConfig,
    arguments: dict[str, Any],
    mode: GenerationMode,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`config` is the call's own copy."""
    result = prepare(config, arguments, mode, *args, **kwargs)
    if not (opening := _pending_in(arguments)):
        return result
    request, is_assisted = opening.request, mode == GenerationMode.ASSISTED_GENERATION
    request.loop = Loop.CUSTOM if request.is_custom else Loop.ASSISTED if is_assisted else Loop.PLAIN
    request.new_tokens, request.returns_details = config.max_new_tokens or 1, bool(config.return_dict_in_generate)
    # transformers' own chunks would cut through images, and each would get RoPE frequencies for its own length.
    request.chunk_size, config.prefill_chunk_size = config.prefill_chunk_size or request.chunk_size, None
    if request.chunk_size is not None and (type(request.chunk_size) is not int or request.chunk_size < 1):
        raise ValueError(f"prefill_chunk_size must be a positive integer, not {request.chunk_size!r}.")
    if config.use_cache is False:
        raise ValueError("A cache was passed with use_cache=False. Pass use_cache=True, or leave the cache out.")
    if encoded := [output for output in (arguments.get("mm_encoder_outputs") or {}).values() if output is not None]:
        features = [part for output in encoded for part in compat.tree_leaves(output.get("pooler_output"))]
        if features and all(isinstance(part, Tensor) for part in features):
            copies = max(config.num_beams or 1, config.num_return_sequences or 1)
            opening.see_media(sum(part[..., 0].numel() for part in features) // copies)
    if is_assisted and opening.start and not opening.has_whole_prompt:
        raise ValueError("Assisted decoding needs the whole prompt, not only the new ids.")
    if request.loop is not Loop.PLAIN and opening.view.is_compiled and (is_assisted or request.is_managed):
        opening.give_up()  # These loops make their first pass themselves, and so compiled.
    return result


def _offload_assistant(model: PreTrainedModel, prepare: Method, /, *args: Any, **kwargs: Any) -> Any:
    drafter, opening = prepare(*args, **kwargs), _pending_in(kwargs.get("model_kwargs", {}))
    if opening and opening.options.budget is not None and type(drafter) in _WITH_OWN_CACHE:
        assistant, num_layers = drafter.assistant_model, getattr(drafter, "assistant_early_exit", None)
        with suppress(UnsupportedModelError):  # Then it has state of its own, and no KV to offload.
            if not assistant.config.is_encoder_decoder and ranks_of(model).allows(Feature.OFFLOADED_ASSISTANT):
                cache = assistants_cache(opening, assistant, num_layers, drafter.num_drafting_tokens, attach)
                drafter.assistant_kwargs["cache"] = cache
                restore_layers_after_drafts(drafter)
    return drafter


def _prefill_eagerly(
    model: PreTrainedModel, prefill: Method, /, ids: Tensor, config: Any, model_kwargs: Any, *args: Any, **kwargs: Any
) -> Any:
    """A prompt is compared and cut in Python, which a compiled forward pass would not run."""
    if not ((opening := _pending_in(model_kwargs)) and opening.view.is_compiled):
        return prefill(ids, config, model_kwargs, *args, **kwargs)
    with torch.compiler.set_stance("force_eager"):
        return prefill(ids, config, model_kwargs, *args, **kwargs)


def _prepare_inputs(model: PreTrainedModel, prepare: Method, /, *args: Any, **kwargs: Any) -> Any:
    cache = kwargs.get("cache")
    if torch.compiler.is_compiling() or not isinstance(cache, BlockCache) or not args:
        return prepare(*args, **kwargs)
    is_view = isinstance(cache, Opening)
    if isinstance(cache, Opening) and kwargs.get("is_first_iteration") and cache.request.loop is Loop.ASSISTED:
        # Assisted decoding begins with the whole prompt, whatever the cache holds.
        kwargs["next_sequence_length"] = args[0].shape[1] - cache.start if cache.start else None
    if cache.is_compileable and kwargs.get("next_sequence_length") == 1:
        _spare_reading_the_length(cache, args[0], kwargs.get("position_ids"))
    inputs = prepare(*args, **kwargs)
    if inputs.get("cache") is None and families.drops_cache_when_rope_changes(model.config):
        if not (isinstance(cache, Opening) and cache.is_pending and not cache.start):
            cache = _start_again(cache, args[0], kwargs)
        return inputs | {"cache": cache}
    if not is_view and cache.options.remembers and (cache.is_compileable or cache.view.is_compiled):
        _note_compiled_step(cache, args[0], inputs)
    return inputs


def _spare_reading_the_length(cache: BlockCache, ids: Tensor, positions: Tensor | None) -> None:
    """`generate` sizes each step's mask by the first full layer, whose counter the host would have to wait for."""
    if store := next((store for store in cache.sequence.stores if isinstance(store, FixedStore)), None):
        # The ids may be only the new ones, but the positions are those of the whole sequence.
        store.note_step((ids if positions is None else positions).shape[-1] - 1)


def _start_again(cache: BlockCache, ids: Tensor, arguments: dict[str, Any]) -> Opening:
    """The model would go on with a stock cache. It gets ours, as for a new call."""
    cache = cache.cache if isinstance(cache, Opening) else cache
    positions = arguments.get("position_ids")
    if positions is not None and positions.shape[-1] > ids.shape[1]:
        raise ValueError("This model must read the whole prompt again at this length. Pass it, not only the new ids.")
    request = request_on(cache) or Request(loop=Loop.PLAIN)
    return Opening(cache, request)


def _note_compiled_step(cache: BlockCache, all_ids: Tensor, inputs: dict[str, Any]) -> None:
    """The wrappers of the forward pass may not see this step."""
    ids, positions = inputs.get("input_ids"), inputs.get("position_ids")
    is_text = ids is not None and positions is not None and positions.ndim == 2
    if is_text and all_ids.shape[1] - inputs["input_ids"].shape[1] == cache.transcript.length > 0:
        cache.transcript.note_generated(inputs["input_ids"], inputs["position_ids"][:, -1:])


def _begin_seq2seq(
    model: PreTrainedModel, prepare: Method, /, config: GenerationConfig, arguments: Any, *args: Any, **kwargs: Any
) -> Any:
    """Nothing says that the source is the last call's, and some models call `generate` for each segment of it."""
    result = prepare(config, arguments, *args, **kwargs)
    if (cache := own_cache(arguments.get("cache"))) is not None and not config.is_assistant:
        cache.view.check_owns(model)
        arguments["cache"].reset()
    return result
