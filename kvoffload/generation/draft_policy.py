"""Whether to draft, from what, and for how long. It takes times and rates, and touches no tensor and no clock."""

import enum
from collections.abc import Hashable, Mapping
from typing import NamedTuple

MAX_DRAFT = 48
# Drafting must promise this share of a plain step's time, since timings are noisy and it has to be set up.
_WORTHWHILE = 0.85
# In plain steps: what drafting may lose before it stops, and the most that earlier gains can make up for.
_MOST_LOST, _MOST_CREDIT = 3.0, 16.0
# A first pass that takes this many plain steps has compiled a kernel.
_HICCUP = 8.0
# Choosing a working set from one run of KV, on two Zen 5 cores.
_SECONDS_TO_CHOOSE = 1.4e-3
# It takes this many passes to see that drafts fail, which may cost this share of the answer's time.
_TRIAL_PASSES, _MOST_RISKED = 3, 0.04
_PRIOR_TRIALS = 4.0
_KEPT_EACH_PASS = 0.95


class Costs(NamedTuple):
    """Seconds, or any one unit."""

    plain: float
    """A step without drafting."""
    draft: float
    """A step over the working set."""
    verify: float
    """A verifying pass over the shortest draft."""
    per_token: float
    """What each further token adds to that pass."""

    @classmethod
    def expected(cls, plain: float, draft: float, cpu_runs: int = 0) -> "Costs":
        """In seconds, before any verifying pass has been timed. A model on the CPU reads its KV in `cpu_runs` runs."""
        return cls(plain, draft, max(1.15 * plain, plain + cpu_runs * _SECONDS_TO_CHOOSE), plain / 100)


FORCED = Costs(plain=1.0, draft=1 / 120, verify=1.0, per_token=1 / 1000)
"""What `draft=True` goes by in place of a clock: passes are all that counts, nearly, and runs can be repeated."""


class Source(enum.Enum):
    MODEL = enum.auto()
    """A step over the working set."""
    MATCH = enum.auto()
    """What followed the last tokens where they occurred before. It costs no step."""


def time_per_token(costs: Costs, acceptance: float) -> float:
    """With the best length of draft, if each drafted token is right with probability `acceptance`."""
    best, tokens = costs.verify, 1.0
    for length in range(1, MAX_DRAFT + 1):
        tokens += acceptance**length
        best = min(best, (costs.verify + length * (costs.draft + costs.per_token)) / tokens)
    return best


def should_draft(costs: Costs, acceptance: float, lost: float = 0.0) -> bool:
    """Whether `draft="auto"` should go on. `lost` is the balance that `lost_after` keeps."""
    return lost < _MOST_LOST * costs.plain and time_per_token(costs, acceptance) < _WORTHWHILE * costs.plain


def should_try(costs: Costs, acceptance: float, num_left: int) -> bool:
    """Whether `draft="auto"` should begin, with at most `num_left` tokens to come."""
    is_cheap = _TRIAL_PASSES * (costs.verify - costs.plain) <= _MOST_RISKED * num_left * costs.plain
    return is_cheap and should_draft(costs, acceptance)


def lost_after(lost: float, costs: Costs, seconds: float, tokens: int) -> float:
    """How far drafting is behind plain steps after a round that gave `tokens`. One hiccup cannot end it."""
    return max(lost + min(seconds - tokens * costs.plain, 2 * costs.plain), -_MOST_CREDIT * costs.plain)


def next_source(costs: Costs, worth: float, by_model: float, by_match: float) -> Source | None:
    """Where the next token of a draft should come from, or `None` to end the draft.

    Args:
        worth: The time that one more right token would save, times the chance that the draft is right so far.
        by_model: The chance that a step over the working set would be right.
        by_match: The chance that the n-gram match is right.
    """
    model_pays = worth * by_model > costs.draft + costs.per_token
    if worth * by_match <= costs.per_token:
        return Source.MODEL if model_pays else None
    # A wrong token also loses those that would have followed it.
    at_stake = worth / max(1 - by_model, 2 / MAX_DRAFT)
    return Source.MODEL if model_pays and at_stake * (by_model - by_match) > costs.draft else Source.MATCH


class Acceptance:
    """How often each kind of guess has been right lately."""

    def __init__(self, priors: Mapping[Hashable, float]) -> None:
        self._priors = priors
        self._right = dict.fromkeys(priors, 0.0)
        self._trials = dict.fromkeys(priors, 0.0)

    def __getitem__(self, kind: Hashable) -> float:
        return (self._right[kind] + _PRIOR_TRIALS * self._priors[kind]) / (self._trials[kind] + _PRIOR_TRIALS)

    def add(self, kind: Hashable, is_right: bool) -> None:
        self._right[kind] += is_right
        self._trials[kind] += 1

    def fade(self) -> None:
        """After each pass, since an answer may turn from quoting to reasoning."""
        for kind in self._priors:
            self._right[kind] *= _KEPT_EACH_PASS
            self._trials[kind] *= _KEPT_EACH_PASS


def with_timings(costs: Costs, draft_steps: list[float], passes: list[tuple[int, float]]) -> Costs:
    """`costs` after these draft steps and verifying passes, each of them as (drafted tokens, seconds)."""
    if draft_steps:
        costs = costs._replace(draft=sorted(draft_steps)[len(draft_steps) // 2])
    length, quickest = min(passes, key=lambda each: each[1])
    if len(passes) == 1 and quickest > _HICCUP * costs.plain:
        return costs
    slopes = sorted((seconds - quickest) / (count - length) for count, seconds in passes if count >= length + 4)
    per_token = slopes[(len(slopes) - 1) // 2] if slopes else costs.per_token
    plain = min(costs.plain, quickest)  # A plain step cannot take longer, so its timing was a hiccup.
    return Costs(plain, costs.draft, max(quickest - length * per_token, plain), per_token)
