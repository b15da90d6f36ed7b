"""Keeps a cache's transcript during a generation, and finds the prefix that a new prompt can reuse."""

from collections.abc import Container

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvoffload.adapter.cache import BlockCache
from kvoffload.adapter.fingerprint import model_fingerprint, state_fingerprint
from kvoffload.generation.prompt import Prompt
from kvoffload.generation.rope import VaryingRope
from kvoffload.generation.schedule import cut_before
from kvoffload.store.transcript import Transcript


class Reuse:
    def __init__(self, model: PreTrainedModel, cache: BlockCache, rope: VaryingRope) -> None:
        self._cache = cache
        self._rope = rope
        self._fingerprint = model_fingerprint(model) + state_fingerprint(model)

    def match(self, marks: Tensor, most: int, uncuttable: Container[int]) -> tuple[int, list[int]]:
        """How many tokens of every row are cached, at most `most`, and the cached row that has them."""
        transcript = self._cache._transcript
        if transcript is None or transcript.context != self._context(marks.shape[1]):
            return 0, []
        lengths, rows = zip(*map(transcript.best_match, marks), strict=True)
        length = cut_before(min(most, *lengths), uncuttable)
        return (length, list(rows)) if self._cache._can_rewind(length) else (0, [])

    def note_prompt(self, marks: Tensor) -> None:
        """Notes the rows' whole prompts ahead of their KV. `finish` drops what was not computed."""
        context = self._context(marks.shape[1])
        self._cache._transcript = None if context is None else Transcript(marks, context)

    def note_step(self, position: int, step: Prompt) -> None:
        transcript = self._cache._transcript
        if transcript is None or transcript.length != position or not step.is_divisible(position):
            return
        if transcript.context == self._context(position + step.length):
            self._cache._transcript = transcript.extended(step.marks(position))

    def finish(self) -> None:
        if self._cache._transcript is not None:
            self._cache._transcript = self._cache._transcript.truncated(int(self._cache.get_seq_length()))

    def _context(self, length: int) -> str | None:
        regime = self._rope.regime(length)
        return None if regime is None else self._fingerprint + regime


def holds(model: PreTrainedModel, cache: BlockCache, ids: Tensor) -> bool:
    """Whether `cache` has the KV of exactly these token ids, for the model as it is now."""
    transcript = cache._transcript
    if transcript is None or not torch.equal(transcript.marks[..., 0], ids.cpu()):
        return False
    return transcript.context == Reuse(model, cache, VaryingRope(model.get_decoder()))._context(ids.shape[1])
