"""Guesses at the tokens that the decoding loop will choose: from a draft's logits, or from n-gram matches."""

from bisect import bisect_right
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from kvoffload.generation.draft_policy import Source

# A guess is graded by its lead over the second-best token, or by the length of its match.
_LEADS, _MATCH_LENGTHS = (0.4, 1.2, 3.0), (2, 3, 5, 12)
PRIORS: dict[Hashable, float] = {
    Source.MODEL: 0.88,
    **{(Source.MODEL, grade): rate for grade, rate in enumerate((0.55, 0.8, 0.95, 0.99))},
    **{(Source.MATCH, grade): rate for grade, rate in enumerate((0.0, 0.3, 0.5, 0.75, 0.93))},
}
"""How often each kind of guess is right, until the call has shown otherwise. The first is over all of a model's."""

# These keep no state, so nobody can tell that a guess has called them. All others see only the loop's own calls.
_STATELESS = tuple(
    getattr(transformers, name)
    for name in """
    TemperatureLogitsWarper TopKLogitsWarper TopPLogitsWarper MinPLogitsWarper TypicalLogitsWarper EpsilonLogitsWarper
    EtaLogitsWarper RepetitionPenaltyLogitsProcessor NoRepeatNGramLogitsProcessor MinLengthLogitsProcessor
    MinNewTokensLengthLogitsProcessor SuppressTokensLogitsProcessor
    """.split()  # noqa: SIM905
)


class Guess(NamedTuple):
    tokens: list[int]
    """One for each row."""
    kind: tuple[Source, int]


class Guesser:
    """Follows the tokens of one call, and of the draft that is being made after them."""

    def __init__(self, prompt: Tensor, config: GenerationConfig, processors: LogitsProcessorList) -> None:
        """`prompt` has the loop's rows, and is on the device where the loop chooses tokens."""
        self._device, self._samples = prompt.device, bool(config.do_sample)
        self._processors = [processor for processor in processors if type(processor) in _STATELESS]
        self._ends = set(torch.tensor([] if config.eos_token_id is None else config.eos_token_id).view(-1).tolist())
        self._pad = config.pad_token_id
        if self._pad is None and self._ends:
            self._pad = int(torch.tensor(config.eos_token_id).view(-1)[0])
        self._ids = prompt.cpu().numpy()
        self._generator: torch.Generator | None = None
        self._num_draws_owed = 0

    def add(self, tokens: list[int]) -> None:
        self._ids = np.concatenate((self._ids, np.array(tokens)[:, None]), axis=1)
        self._num_draws_owed += 1

    def drop(self, count: int) -> None:
        self._ids = self._ids[:, : self._ids.shape[1] - count]

    def begin_draft(self) -> None:
        """Copies the state that the loop will draw its next token from."""
        if self._samples:
            is_gpu = self._device.type == "cuda"
            original = torch.cuda.default_generators[self._device.index] if is_gpu else torch.default_generator
            self._generator, self._num_draws_owed = original.clone_state(), 0

    def ends_all(self, tokens: list[int]) -> bool:
        return bool(self._ends) and all(token in self._ends or token == self._pad for token in tokens)

    def from_logits(self, logits: Tensor) -> Guess:
        scores = logits.to(self._device, torch.float32, copy=True)
        ids = torch.from_numpy(self._ids).to(self._device) if self._processors else None
        for processor in self._processors:
            scores = processor(ids, scores)
        if self._generator is not None:
            # `multinomial` divides the probabilities by one exponential draw each, and takes the largest.
            noise = torch.empty_like(scores)
            for _ in range(self._num_draws_owed + 1):
                noise.exponential_(generator=self._generator)
            scores, self._num_draws_owed = scores - noise.log_(), -1
        best = scores.topk(2, dim=1)
        tokens, leads = best.indices[:, 0].tolist(), [first - second for first, second in best.values.tolist()]
        return self._guess(Source.MODEL, tokens, [bisect_right(_LEADS, lead) for lead in leads], len(_LEADS))

    def from_match(self) -> Guess:
        matches = [_longest_match(row, _MATCH_LENGTHS[-1]) for row in self._ids]
        grades = [bisect_right(_MATCH_LENGTHS, length) for _, length in matches]
        return self._guess(Source.MATCH, [token for token, _ in matches], grades, len(_MATCH_LENGTHS))

    def _guess(self, source: Source, tokens: list[int], grades: list[int], top_grade: int) -> Guess:
        """The loop pads the rows that have ended. A guess is as good as its worst row."""
        for row, last in enumerate(self._ids[:, -1].tolist()):
            if len(tokens) > 1 and self.ends_all([last]):
                tokens[row], grades[row] = self._pad, top_grade
        return Guess(tokens, (source, min(grades)))


def _longest_match(ids: np.ndarray, most: int) -> tuple[int, int]:
    """The token after the latest of the longest earlier occurrences of the last tokens, and their number."""
    ends, length = np.flatnonzero(ids[:-1] == ids[-1]), 1
    if not len(ends):
        return 0, 0
    while length < min(most, len(ids)):
        longer = ends[ends >= length]
        if not len(longer := longer[ids[longer - length] == ids[-1 - length]]):
            break
        ends, length = longer, length + 1
    return int(ids[ends[-1] + 1]), length
