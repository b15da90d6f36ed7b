"""Takes over the decoder's first call in a generation: reuses a prefix, and feeds the rest in chunks.

`generate` is shown an empty cache, so every decoding mode prepares the whole prompt as it always does, images
merged and positions computed. This hook then leaves only the last tokens for the call that it interrupted.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.generation import GenerationConfig, GenerationMode
from transformers.utils.logging import tqdm

from device_maps.resolver import decoder_of
from kvoffload.adapter.cache import BlockCache
from kvoffload.adapter.hooks import cache_in
from kvoffload.generation import chunks, stages
from kvoffload.generation.prompt import Prompt
from kvoffload.generation.reuse import Reuse
from kvoffload.generation.rope import VaryingRope
from kvoffload.generation.schedule import Chunk, Phase, cut_before, schedule
from kvoffload.store.transcript import common_lengths

# Fewer shared tokens than this do not repay a forward pass of their own.
_MIN_SHARED = 16
# The most new tokens to set room aside for: answers often end long before `max_new_tokens`.
_EXPECTED_ANSWER = 512
# Without `logits_to_keep`, a model gives no sign of how many draft tokens a step verifies.
_LONGEST_DRAFT = 256
_PROGRESS = {"desc": "Reading the prompt", "unit": "token", "delay": 1.0, "leave": False}


class Prefill:
    def __init__(
        self, cache: BlockCache, config: GenerationConfig, generate_kwargs: dict[str, Any], length: int, remembers: bool
    ) -> None:
        self._cache, self._contents, self._steps = cache, cache._contents, cache._steps
        model = self._contents.model
        self._decoder = decoder_of(model)
        self._rope = VaryingRope(self._decoder)
        # PEFT hands these to its layers by hooks, out of our sight, so equal tokens need not have equal KV.
        self._rows_differ = generate_kwargs.get("adapter_names") is not None
        self._reuse = Reuse(self._contents, self._rope) if remembers and not self._rows_differ else None
        self._chunk_size = config.prefill_chunk_size
        self._final_length = length + (config.max_new_tokens or 1) - 1
        drafts = (
            config.get_generation_mode(generate_kwargs.get("assistant_model")) == GenerationMode.ASSISTED_GENERATION
        )
        self._min_last = _LONGEST_DRAFT if drafts and not model._supports_logits_to_keep() else 1
        self._logits_to_keep = 0
        self._is_feeding = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        contents = self._contents
        with ExitStack() as hooks:
            hooks.enter_context(contents.model.register_forward_pre_hook(self._before_model, with_kwargs=True))
            if self._decoder is not contents.model:
                hooks.enter_context(self._decoder.register_forward_pre_hook(self._before_decoder, with_kwargs=True))
            hooks.enter_context(stages.overlapped(self._decoder))
            contents.traits.appears_empty = True
            try:
                yield
            finally:
                contents.traits.appears_empty = False
                contents.expect(0, 0)
                contents.forget_after(int(contents.length))
                for layer in contents.recording_layers:  # Sliding layers would otherwise grow in later calls.
                    layer.record_past = False

    def _is_ours(self, kwargs: dict[str, Any] | None) -> bool:
        return not torch.compiler.is_compiling() and cache_in(kwargs) is self._cache and not self._is_feeding

    def _before_model(self, model: nn.Module, args: Any, kwargs: Any = None) -> None:
        if self._is_ours(kwargs):
            self._logits_to_keep = kwargs.get("logits_to_keep", 0)
            traits = self._contents.traits
            if traits.appears_empty and self._contents.transcript is None:  # Some models bypass the other hook.
                traits.appears_empty = False
                self._contents.rewind(0)
                self._steps.checkpoint()
                traits.appears_empty = True

    def _before_decoder(self, decoder: nn.Module, args: Any, kwargs: Any = None) -> Any:
        if not self._is_ours(kwargs):
            return None
        if position := int(self._contents.length):
            if self._reuse is not None:
                self._reuse.note_step(position, Prompt(decoder, args, kwargs))
            return None
        self._contents.traits.appears_empty = False
        prompt = Prompt(decoder, args, kwargs)
        at_most = max(prompt.length, self._final_length)
        self._contents.expect(min(at_most, prompt.length + _EXPECTED_ANSWER), at_most)
        if not (prompt.is_divisible() and isinstance(self._logits_to_keep, int)):
            self._contents.rewind(0)
            return None
        self._is_feeding = True
        try:
            return (), self._feed(prompt)
        finally:
            self._is_feeding = False

    def _feed(self, prompt: Prompt) -> dict[str, Any]:
        """Fills the cache with all but the last chunk, and returns the arguments for that one."""
        uncuttable, last_position = prompt.uncuttable(), prompt.last_position()
        last_start = cut_before(prompt.length - max(self._logits_to_keep, self._min_last), uncuttable)
        if not chunks.can_continue(self._contents):
            last_start = 0
        shares_rows = (
            prompt.batch_size > 1 and last_start >= _MIN_SHARED and not (prompt.has_overlay or self._rows_differ)
        )
        marks = prompt.marks() if shares_rows or self._reuse is not None else None
        phases = _shared_phases(marks[:, :last_start]) if shares_rows and marks is not None else []
        phases.append(Phase(prompt.length, list(range(prompt.batch_size))))

        # `sources` says which of the cache's rows each row of the batch continues.
        sources: list[int] = []
        start = 0
        if self._reuse is not None and marks is not None:
            start, sources = self._reuse.match(marks, last_position, last_start, uncuttable)
        self._contents.rewind(start)
        num_rows = len(phases[-2].rows) if len(phases) > 1 and phases[-2].end == last_start else prompt.batch_size
        size = self._chunk_size or chunks.chunk_size(self._contents, num_rows, prompt.length)
        *early, last = schedule(phases, start, last_start, size, uncuttable)

        def prepare(chunk: Chunk) -> dict[str, Any]:
            nonlocal sources
            rows = chunk.phase.rows
            if chunk.start:
                self._contents.select_rows([sources[row] for row in rows])
            sources = [rows.index(leader) for leader in chunk.phase.leaders]
            if self._reuse is not None and marks is not None:
                self._reuse.note_prompt(marks if len(rows) == len(marks) else marks[rows], last_position)
            self._steps.checkpoint()
            return prompt.part(chunk.start, chunk.end, rows, self._cache)

        if early:
            with (
                self._rope.reaching(last_position),
                tqdm(total=prompt.length, initial=start, **_PROGRESS) as progress,
            ):
                for chunk in early:
                    arguments = prepare(chunk)
                    with self._contents.stopping_when_filled():
                        self._decoder(**arguments)
                    for layer in self._contents.recording_layers:  # No draft is in these chunks.
                        layer.crop(0)
                    progress.update(chunk.end - chunk.start)
        return prepare(last)


def _shared_phases(marks: Tensor) -> list[Phase]:
    """One row for the prefix that all rows have, then one for each set of equal rows, such as beams."""
    batch_size, length, _ = marks.shape
    seen: dict[bytes, int] = {}
    leaders = [seen.setdefault(row.numpy().tobytes(), index) for index, row in enumerate(marks)]
    common = int(common_lengths(marks, marks[0]).min())
    phases = [Phase(common, [0] * batch_size)] if _MIN_SHARED <= common < length else []
    return [*phases, Phase(length, leaders)] if len(seen) < batch_size else phases
