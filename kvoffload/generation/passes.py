"""The wrappers of a model's forward pass: they declare each step, and tell the transcript its tokens."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from device_maps.errors import other_batch
from kvoffload.cache.step import FEW_TOKENS, Kind, Step
from kvoffload.generation import padding, reuse
from kvoffload.generation.drafting import DRAFTERS
from kvoffload.generation.opening import Opening, restore_position_offset
from kvoffload.generation.prefill import Prefill
from kvoffload.generation.prompt import Prompt
from kvoffload.generation.scoring import Replay
from kvoffload.hf.cache import BlockCache, own_cache
from kvoffload.hf.model import parameter_names
from kvoffload.prefix.interventions import UNHOOKED_AT
from kvoffload.prefix.transcript import Transcript, num_shown, text_marks
from kvoffload.transfer.link import is_capturing

_OF_PLAIN_TEXT = frozenset(("input_ids", "position_ids", "attention_mask"))


def forward_model(model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or (cache := _cache_in(args, kwargs)) is None:
        return forward(*args, **kwargs)
    if not args and (drafter := DRAFTERS.get(cache.sequence)) is not None:
        return drafter.step(lambda **arguments: _as_step(cache, model, forward, (), arguments), kwargs)
    return _as_step(cache, model, forward, args, kwargs)


def _as_step(
    cache: BlockCache, model: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Makes the pass one step, which is undone if it fails."""
    if model is not cache.view.model:
        cache.view.check_owns(model)
    sequence, arguments = cache.sequence, _by_name(model, args, kwargs) if args else kwargs
    if sequence.lead and is_capturing(sequence.lead.device):
        return forward(*args, **kwargs)  # Nothing runs now, and no length can be read.
    prefix = "decoder_" if cache.view.model.config.is_encoder_decoder else ""
    ids = arguments.get(f"{prefix}input_ids")
    tokens = arguments.get(f"{prefix}inputs_embeds") if ids is None else ids
    count = tokens.shape[1] if tokens is not None and tokens.ndim > 1 else 1
    kind = Kind.DECODE if count <= FEW_TOKENS else Kind.VERIFY if cache.is_recording else Kind.PREFILL
    opening = cache if isinstance(cache, Opening) and cache.is_pending else None
    with sequence.running(Step(kind, ids=ids) if sequence.step is None else sequence.step._replace(ids=ids)):
        if tokens is not None and tokens.ndim > 1 and not prefix:
            _check_tokens(cache, tokens, arguments.get("position_ids"), opening is not None)
        if opening is None:
            if cache.view.position_holder is not None and arguments.get("position_ids") is None:
                restore_position_offset(cache, sequence.length)
            if cache.checkpoints.held and sequence.length + count > cache.checkpoints.horizon:
                cache.checkpoints.make_room(sequence.length + count)
            if kind is not Kind.PREFILL or reuse.can_overlap(cache) or not sequence.length:
                return forward(*args, **kwargs)
            try:  # Sliding and recurrent layers could not take the pass back if a later layer found no room.
                sequence.ledger.check_fits([(sequence.length + count, sequence.batch_size)])
                return forward(*args, **kwargs)
            finally:
                sequence.ledger.expect(0)
        opening.see_model_call(kwargs)
        output = forward(*args, **kwargs)
        if isinstance(output, dict) and isinstance(output.get("cache"), Opening):
            output["cache"] = opening.cache
        return output


def forward_decoder(decoder: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Here images are merged and positions are known, so this is where prompts are compared and cut."""
    if (cache := _cache_in(args, kwargs)) is None:
        return replay.output if isinstance(replay := kwargs.get("cache"), Replay) else forward(*args, **kwargs)
    sequence, step, move = cache.sequence, cache.sequence.step, cache.transcript.moved
    is_traced = torch.compiler.is_compiling() or (not step and sequence.lead and is_capturing(sequence.lead.device))
    if not (is_traced or step):
        return _as_step(cache, decoder, functools.partial(forward_decoder, decoder, forward), args, kwargs)
    opening = cache if isinstance(cache, Opening) and cache.is_pending else None
    if move is not None and (opening is None or opening.start):
        args, kwargs = (), padding.with_moved_mask(_by_name(decoder, args, kwargs) if args else kwargs, move)
    if (
        is_traced
        or step is None
        or (opening is None and (step.rows is not None or step.kind is Kind.DRAFT or not cache.options.remembers))
    ):
        return forward(*args, **kwargs)
    arguments = _by_name(decoder, args, kwargs) if args else kwargs
    if "past_key_values" in arguments:
        arguments["cache"] = arguments.pop("past_key_values")
    if arguments.get("input_ids") is None and arguments.get("inputs_embeds") is None:
        return forward(**arguments)
    if opening is not None:
        return Prefill(opening, forward, Prompt(arguments, opening.start, step.ids)).run()
    start, transcript = sequence.length, cache.transcript
    is_unhooked = UNHOOKED_AT.get(decoder) == RemovableHandle.next_id
    if start > transcript.length or (is_unhooked and _note_plain_token(transcript, arguments, start)):
        return forward(**arguments)
    return reuse.run_noted(cache, forward, Prompt(arguments, start, step.ids))


def check_not_empty(prompt: Tensor) -> None:
    if not prompt.numel():
        raise ValueError(f"The prompt is empty: its shape is {tuple(prompt.shape)}.")


def _note_plain_token(transcript: Transcript, arguments: dict[str, Any], start: int) -> bool:
    """The usual decoding step needs no `Prompt` to describe it. False for any other."""
    ids, positions, mask = arguments.get("input_ids"), arguments.get("position_ids"), arguments.get("attention_mask")
    if ids is None or ids.shape[1:] != (1,) or start <= FEW_TOKENS:
        return False
    for name, value in arguments.items():
        if isinstance(value, (Tensor, list, tuple, dict)) and name not in _OF_PLAIN_TEXT:
            return False
    if not (mask is None or (isinstance(mask, Tensor) and mask.shape == (ids.shape[0], start + 1))):
        return False
    if positions is None:
        positions = torch.full_like(ids, start)
    elif positions.shape[1:] != (1,):
        return False
    roles = torch.ones_like(ids) if mask is None else mask[:, start:] != 0
    transcript.note(start, text_marks(ids, positions, roles), num_shown(mask, start, ids))
    return True


def _cache_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> BlockCache | None:
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    if cache is None and len(args) > 1:
        return next(filter(None, map(own_cache, args)), None)
    return cache if isinstance(cache, BlockCache) else own_cache(cache)


def _by_name(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(parameter_names(type(module).forward), args, strict=False)) | kwargs


def _check_tokens(cache: BlockCache, tokens: Tensor, positions: Tensor | None, is_opening: bool) -> None:
    """Refuses before any layer has run, since recurrent state could not be put back."""
    if not tokens.numel():
        check_not_empty(tokens)
    sequence, limit = cache.sequence, cache.view.num_positions
    if sequence.state and not is_opening and 0 < sequence.batch_size != len(tokens):
        raise other_batch(sequence.batch_size, len(tokens))
    # Past the table a GPU would hit a device assert, which ends every later use of it.
    if limit and (needed := cache.get_seq_length() + tokens.shape[1]) > limit:
        needed = needed if positions is None else int(positions.max()) + 1
        if needed > limit:
            raise ValueError(
                f"The sequence reaches {needed:,} tokens, but this model has embeddings for {limit:,} positions. "
                "Shorten the prompt, or ask for fewer new tokens."
            )
