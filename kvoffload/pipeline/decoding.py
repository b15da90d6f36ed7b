"""Decoding across the ranks of a pipeline: groups of rows take turns, and only tokens travel back.

The last rank has the logits, so logits processors, sampling and stopping criteria run there.
"""

import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode, logits_process

from device_maps import compat
from kvoffload.cache.step import Kind, Step
from kvoffload.hf.cache import BlockCache
from kvoffload.pipeline.sampler import Sampler
from kvoffload.pipeline.stage import Stage, stage_of
from kvoffload.prefix.fingerprint import has_varying_rope
from kvoffload.prefix.transcript import Mark

# These treat each row alone and keep no state. Any other processor is shown the whole batch at once.
_ROW_WISE = tuple(
    getattr(logits_process, name)
    for name in [
        *(f"{kind}LogitsWarper" for kind in ("Temperature", "TopK", "TopP", "MinP", "Typical", "Epsilon", "Eta")),
        *(f"{kind}LogitsProcessor" for kind in ("MinLength", "MinNewTokensLength", "RepetitionPenalty")),
        *(f"{kind}LogitsProcessor" for kind in ("NoRepeatNGram", "NoBadWords", "SequenceBias", "SuppressTokens")),
    ]
)
_PER_ROW = ("attention_mask", "position_ids", "token_type_ids")


@contextmanager
def across_ranks(cache: BlockCache, config: GenerationConfig, generate_kwargs: dict[str, Any]) -> Iterator[None]:
    """Changes `generate_kwargs` so that `generate` overlaps the stages, where its decoding mode allows that."""
    model = cache.view.model
    stage = stage_of(model)
    with stage.joined(model, cache.sequence):
        mode = config.get_generation_mode(generate_kwargs.get("assistant_model"))
        is_plain = mode in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
        calls_model = config.guidance_scale not in (None, 1)
        if is_plain and not (calls_model or config.token_healing or generate_kwargs.get("custom_generate")):
            # `generate` keeps the streamer and the tokenizer from a decoding function that is not its own.
            generate_kwargs["custom_generate"] = functools.partial(_decode, cache, generate_kwargs.get("streamer"))
            if config.stop_strings and (tokenizer := generate_kwargs.get("tokenizer")):
                criteria = [
                    *(generate_kwargs.get("stopping_criteria") or ()),
                    StopStringCriteria(tokenizer, config.stop_strings),
                ]
                generate_kwargs |= {"stop_strings": None, "stopping_criteria": StoppingCriteriaList(criteria)}
        elif config.do_sample:  # Every rank gets the logits and must draw the same tokens from them.
            device = model.device
            generator = (
                torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
            )
            generator.set_state(stage.channel.from_last(generator.get_state()))
        yield
        stage.channel.least(0)  # No rank returns a result unless all do.


def _decode(
    cache: BlockCache,
    /,
    streamer: Any,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: GenerationConfig,
    **model_kwargs: Any,
) -> Any:
    stage, sequence, batch = stage_of(model), cache.sequence, slice(0, len(input_ids))
    sampler = Sampler(stage.channel, input_ids, logits_processor, stopping_criteria, generation_config, streamer)
    stage.shares_logits = False
    try:
        logits = getattr(model, compat.PREFILL)(input_ids, generation_config, model_kwargs).logits
        model_kwargs["cache"], prompt_end = cache, sequence.length
        groups = _groups(stage, cache, len(input_ids), logits_processor)
        sampler.choose(batch, logits)
        lengths = range(input_ids.shape[1] + 1, stopping_criteria.max_length)
        for length, rows in ((length, rows) for length in lengths for rows in groups):
            ids = sampler.ids_of(rows, length)
            # Only the last group's tokens can tell every rank to stop, and by then the others have gone on.
            if rows.stop == batch.stop and sampler.final_length == length:
                sequence.rewind(sequence.length - (len(groups) > 1))
                break
            if not rows.start:
                model_kwargs = getattr(model, compat.ADVANCE_ARGUMENTS)({}, model_kwargs)
            own = {name: model_kwargs[name][rows] for name in _PER_ROW if _has_rows(model_kwargs.get(name))}
            with sequence.running(Step(Kind.DECODE, rows if len(groups) > 1 else None)):
                inputs = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **model_kwargs | own)
                logits = model(**inputs).logits
            sampler.choose(rows, logits)
        sequences = sampler.ids_of(batch, sampler.final_length or stopping_criteria.max_length)
        if len(groups) > 1 and cache.transcript.length == prompt_end < sequence.length:  # No pass saw all rows.
            answers = sequences[:, input_ids.shape[1] :][:, : sequence.length - prompt_end].cpu()
            cache.transcript.note_generated(answers, cache.transcript.marks[:, -1:, Mark.LAST_AXIS] + answers.shape[1])
    finally:
        stage.shares_logits = True
    if streamer is not None:
        streamer.end()
    if not generation_config.return_dict_in_generate:
        return sequences
    fields: dict[str, Any] = {"sequences": sequences, **sampler.records(), "cache": model_kwargs["cache"]}
    return GenerateDecoderOnlyOutput(**fields)


def _groups(stage: Stage, cache: BlockCache, batch_size: int, processors: Any) -> list[slice]:
    # Each group would stream the offloaded KV of all rows, and recurrent state and a varying RoPE go by the batch.
    usage = cache.sequence.ledger.usage()
    is_resident = not (usage.host_bytes or usage.disk_bytes)
    is_simple = cache.sequence.state is None and not any(map(has_varying_rope, cache.view.model.modules()))
    divides = is_resident and is_simple and all(type(processor) in _ROW_WISE for processor in processors)
    count = stage.channel.least(min(stage.channel.size, batch_size) if divides else 1)
    return [slice(*ends) for ends in itertools.pairwise(batch_size * index // count for index in range(count + 1))]


def _has_rows(tensor: Tensor | None) -> bool:
    return tensor is not None and len(tensor) > 1
