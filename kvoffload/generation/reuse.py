"""Keeps a cache's transcript during a generation, and finds the prefix that a new prompt can reuse."""

from collections.abc import Container

import torch
from torch import Tensor

from device_maps.resolver import decoder_of
from kvoffload.adapter.cache import BlockCache
from kvoffload.adapter.contents import Contents
from kvoffload.adapter.fingerprint import model_fingerprint, state_fingerprint
from kvoffload.adapter.stage import least
from kvoffload.generation.prompt import Prompt
from kvoffload.generation.rope import VaryingRope
from kvoffload.generation.schedule import cut_before
from kvoffload.store.transcript import Transcript


class Reuse:
    def __init__(self, contents: Contents, rope: VaryingRope) -> None:
        self._contents = contents
        self._rope = rope
        self._fingerprint = model_fingerprint(contents.model) + state_fingerprint(contents.model)
        self._step: list[Tensor] = []
        """The marks of the groups of rows that have taken the present step."""

    def match(
        self, marks: Tensor, last_position: Tensor, most: int, uncuttable: Container[int]
    ) -> tuple[int, list[int]]:
        """How many tokens of every row are cached, at most `most`, and the cached row that has them."""
        contents, transcript = self._contents, self._contents.transcript
        matches = [(0, 0)]
        if transcript is not None and transcript.context == self.context(last_position):
            matches = list(map(transcript.best_match, marks))
        length = least(contents.model, cut_before(min(most, *(length for length, _ in matches)), uncuttable))
        return (length, [row for _, row in matches]) if least(contents.model, contents.can_rewind(length)) else (0, [])

    def note_prompt(self, marks: Tensor, last_position: Tensor) -> None:
        """Notes the rows' whole prompts ahead of their KV. What is not computed in the end must be forgotten."""
        context = self.context(last_position)
        self._contents.transcript = None if context is None else Transcript(marks, context)

    def note_step(self, position: int, step: Prompt) -> None:
        transcript = self._contents.transcript
        if transcript is None or transcript.length != position or not step.is_divisible(position):
            return
        self._step.append(step.marks(position))
        if sum(map(len, self._step)) == len(transcript.marks):
            if transcript.context == self.context(step.last_position(position)):
                self._contents.transcript = transcript.extended(torch.cat(self._step))
            self._step = []

    def context(self, last_position: Tensor | int) -> str | None:
        regime = self._rope.regime(last_position)
        return None if regime is None else self._fingerprint + regime


def holds(cache: BlockCache, ids: Tensor) -> bool:
    """Whether `cache` has the KV of exactly these token ids on every rank, for the model as it is now."""
    contents, transcript = cache._contents, cache._contents.transcript
    is_held = False
    if transcript is not None and torch.equal(transcript.marks[..., 0], ids.cpu()):  # The rest reads every weight.
        reuse = Reuse(contents, VaryingRope(decoder_of(contents.model)))
        is_held = transcript.context == reuse.context(ids.shape[1] - 1)
    return bool(least(contents.model, is_held))
