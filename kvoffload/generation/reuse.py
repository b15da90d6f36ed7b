"""Finds the prefix that a new prompt can reuse, and keeps the transcript that later prompts will need."""

import logging
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from device_maps.errors import KVOffloadError
from device_maps.resolver import modules_in
from kvoffload.cache.step import FEW_TOKENS, PassEnded
from kvoffload.generation.prompt import Prompt
from kvoffload.generation.rope import VaryingRope
from kvoffload.generation.schedule import cut_before
from kvoffload.hf.cache import BlockCache
from kvoffload.pipeline.ranks import ranks_of
from kvoffload.prefix import probe
from kvoffload.prefix.fingerprint import UNREPEATABLE, Context, context_of
from kvoffload.prefix.interventions import watching_hooks, worth_watching
from kvoffload.prefix.transcript import SAME_KV, Mark, Witness, num_shown

Forward = Callable[..., Any]
"""A module's own forward method."""

_logger = logging.getLogger("kvoffload")
# Computing this many matching tokens again is worth a warning.
_NOTICEABLE_TOKENS = 256
_CHANGED = "the model, its adapters or its settings have changed"


class Prefix(NamedTuple):
    """Cached tokens that a prompt goes on from."""

    length: int = 0
    sources: tuple[int, ...] = ()
    """The cached row that each row of the prompt goes on from."""
    overlap: int = 0
    """How many of the last of them are computed again, and must come out the same."""
    parting: int = 0
    """Where the prompt leaves the cached one, if the layers could not go back to just there."""


class WitnessSpan(NamedTuple):
    row: int
    start: int
    end: int


class Reuse:
    """Compares one prompt, and the model as it is now, with what a cache holds."""

    def __init__(self, cache: BlockCache, forward: Forward, prompt: Prompt, rope: VaryingRope) -> None:
        self._cache, self._forward, self._prompt, self._rope = cache, forward, prompt, rope
        self._ranks = ranks_of(cache.view.model)

    @cached_property
    def context(self) -> Context | None:
        return _context(self._cache, self._prompt, self._rope) if self._prompt.end > FEW_TOKENS else None

    def find(self, marks: Tensor, most: int, uncuttable: Container[int], *, can_cut: bool) -> Prefix:
        """The longest prefix of the whole prompt, of at most `most` tokens, that can be trusted."""
        sequence, transcript, ranks = self._cache.sequence, self._cache.transcript, self._ranks
        checkpoints = self._cache.checkpoints
        common, sources = transcript.best_matches(marks[..., SAME_KV], SAME_KV)
        if can_cut and (again := min(common, sequence.length) - most) >= _NOTICEABLE_TOKENS:
            _logger.warning(f"Computing {again:,} cached tokens again, since the call asks for their outputs.")
        limits = (most, sequence.length, transcript.handmade_from)
        common = cut_before(ranks.least(min(common, *(limit for limit in limits if limit is not None))), uncuttable)
        if not common:
            return Prefix()
        is_same = self.context is not None and transcript.context == self.context
        if not ranks.least(is_same and self.context.regime is not None):  # type: ignore[union-attr]
            is_rope = self.context is not None and transcript.context == self.context._replace(regime=None)
            return lost(common, "RoPE's frequencies vary with the length" if is_rope else _CHANGED)
        if can_overlap(self._cache):
            start = cut_before(common - probe.OVERLAP_TOKENS, uncuttable)
            return (
                Prefix(common, tuple(sources), common - start if common < self._prompt.end else 0)
                if start
                else Prefix()
            )
        start = ranks.least(checkpoints.latest_start(common))
        keeps_witness = transcript.witness is None or transcript.witness.end <= start
        if not ranks.least(start > 0 and keeps_witness and checkpoints.latest_start(start) == start):
            reason = "its sliding or recurrent layers have no checkpoint before where the prompts part"
            return lost(common, reason)._replace(parting=common)
        return Prefix(start, tuple(sources), parting=common) if self._witness_agrees() else lost(common, _CHANGED)

    def check_continuation(self) -> None:
        """Refuses to go on from KV of another model, where the prompt is not there to compute it again."""
        transcript = self._cache.transcript
        if transcript.handmade_from is None:
            is_same = transcript.context is None or transcript.context == self.context
            if not (self._ranks.least(is_same) and self._witness_agrees()):
                raise KVOffloadError(
                    f"This call goes on from the cache, but {_CHANGED} since that was filled. Pass the whole "
                    "prompt, with all its images, or call reset()."
                )

    def _witness_agrees(self) -> bool:
        view, witness, device = self._cache.view, self._cache.transcript.witness, self._prompt.tokens.device
        if not self._ranks.least(witness is not None) or witness is None:
            return True
        arguments = self._prompt.settings() | {name: tensor.to(device) for name, tensor in witness.inputs.items()}
        arguments |= {"cache": DynamicCache(config=view.model.config)}
        count = arguments["input_ids" if "input_ids" in witness.inputs else "inputs_embeds"].shape[1]
        with (
            self._rope.reaching(self._prompt.last_position()),
            probe.watching(self._cache.own_modules, (1, count), 0, slice(None)) as outputs,
            suppress(PassEnded, ValueError),  # PEFT refuses one row where it was given adapters for several.
        ):
            self._forward(**arguments | ({"logits_to_keep": 1} if "logits_to_keep" in arguments else {}))
        # A model may compute only the last tokens in its last layers, so either list can be the shorter.
        shared = min(len(outputs), len(witness.outputs)) if outputs else len(witness.outputs)
        return bool(self._ranks.least(probe.agree(witness.outputs[:shared], outputs[:shared], view.compute_dtype)))


def lost(length: int, reason: str = _CHANGED) -> Prefix:
    if length >= _NOTICEABLE_TOKENS:
        _logger.warning(f"The cache holds the prompt's first {length:,} tokens, but computes them again: {reason}.")
    return Prefix()


def can_overlap(cache: BlockCache) -> bool:
    """Whether the last tokens can always be computed again and compared."""
    return not (cache.has_state or any(cache.is_sliding))


def witness_span(cache: BlockCache, prompt: Prompt, marks: Tensor, most: int) -> WitnessSpan | None:
    """The first few tokens of the row that starts first, if this cache needs a witness and they are plain text.

    With embeddings it does too, since a later call may go on from the cache without them.
    """
    if can_overlap(cache) and prompt.tokens.ndim == 2:
        return None
    marks = marks.cpu()
    start, row = (int(each) for each in (marks[..., Mark.ROLE] % 2 == 0).cumprod(dim=1).sum(dim=1).min(dim=0))
    first = marks[row, start : start + min(most, probe.WITNESS_TOKENS)]
    placeholders = torch.tensor(cache.view.placeholders, dtype=torch.long, device="cpu")
    count = int(((first[:, Mark.ROLE] == 1) & ~torch.isin(first[:, Mark.ID], placeholders)).cumprod(dim=0).sum())
    return WitnessSpan(row, start, start + count) if count else None


@contextmanager
def witnessing(
    cache: BlockCache, prompt: Prompt, span: WitnessSpan, tokens: range, rows: list[int], leader: int
) -> Iterator[None]:
    """Around the pass over `tokens` of `rows` that holds `span`. Of equal rows, only `leader` is computed."""
    within = slice(span.start - tokens.start, span.end - tokens.start)
    with probe.watching(cache.own_modules, (len(rows), len(tokens)), rows.index(leader), within) as outputs:
        try:
            yield
        finally:  # A pass that fails is undone, and its witness with it.
            inputs = prompt.tokens_of(span.start, span.end, [span.row])
            if outputs:
                on_cpu = {name: tensor.detach().to("cpu", copy=True) for name, tensor in inputs.items()}
                cache.transcript.witness = Witness(span.end, on_cpu, [output.cpu() for output in outputs])


def run_noted(cache: BlockCache, forward: Forward, prompt: Prompt) -> Any:
    """Runs a pass that goes on from the tokens in the transcript, and notes its tokens."""
    transcript = cache.transcript
    if prompt.obstacle:
        return forward(**prompt.arguments)
    transcript.note(prompt.start, marks := prompt.marks(), num_shown(prompt.padding, prompt.start, prompt.tokens))
    if prompt.start and prompt.end - prompt.start <= FEW_TOKENS and not prompt.start <= FEW_TOKENS < prompt.end:
        # Decoding steps are too frequent to look at the weights each time.
        with watching_hooks(worth_watching(cache.view.decoder)) as hooks:
            output = forward(**prompt.arguments)
        if not hooks <= transcript.hooks:  # The tokens before are still good for prompts without that hook.
            transcript.truncate(prompt.start)
        return output
    with ExitStack() as stack:
        hooks = stack.enter_context(watching_hooks(modules_in(cache.view.decoder)))
        if not prompt.start and (span := witness_span(cache, prompt, marks, prompt.end)):
            rows = list(range(prompt.batch_size))
            stack.enter_context(witnessing(cache, prompt, span, range(prompt.end), rows, span.row))
        output = forward(**prompt.arguments)
    if prompt.end > FEW_TOKENS:
        context = _context(cache, prompt, VaryingRope(cache.view))
        is_same = transcript.context in (None, context) and (not prompt.start or hooks == transcript.hooks)
        transcript.context = context if is_same else UNREPEATABLE
    transcript.hooks |= hooks
    return output


def _context(cache: BlockCache, prompt: Prompt, rope: VaryingRope) -> Context:
    return context_of(cache.view.model, rope.regime(prompt.last_position))
