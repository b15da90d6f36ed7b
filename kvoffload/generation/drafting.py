"""Several exact tokens for each pass over offloaded KV.

The stock decoding loop stays in charge. When it gives the model a token, the model drafts on from it, attending only
to working sets on the device, and one exact pass computes the logits after every drafted token. For as long as the
loop then chooses the drafted tokens, it is answered from those logits.
"""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList

from device_maps import compat
from device_maps.errors import BudgetError
from kvoffload.cache.sequence import Sequence
from kvoffload.cache.step import Kind, Step
from kvoffload.generation import draft_limits, draft_policy
from kvoffload.generation.draft_policy import Acceptance, Costs, Source
from kvoffload.generation.draft_room import DraftRoom, offloaded_bytes
from kvoffload.generation.guesses import PRIORS, Guess, Guesser
from kvoffload.generation.reuse import Forward
from kvoffload.hf.cache import BlockCache
from kvoffload.hf.wrappers import wrappers_of
from kvoffload.transfer.link import send

Draft = Literal["auto"] | bool

# Fewer tokens than this would not repay the set-up, and less KV than this is read in a step's overhead.
_FEWEST_TOKENS, _FEWEST_BYTES = 16, 8 << 20
_STEPS_BETWEEN_LOOKS = 64
# Steps that are quicker than this vary much, and cost little to time again.
_STEADY_SECONDS, _MOST_TIMED_STEPS = 0.15, 4
DRAFTERS: "dict[Sequence, Drafter]" = {}
"""Those of the calls in progress. The wrapper of the model's forward pass hands them each step."""


@contextmanager
def drafting(cache: BlockCache, draft: Draft, config: GenerationConfig, arguments: Mapping[str, Any]) -> Iterator[None]:
    """Around a call of `generate` with these `arguments`."""
    is_short = (config.max_new_tokens or _FEWEST_TOKENS + 1) <= _FEWEST_TOKENS
    if draft == "auto" and (is_short or not cache.sequence.ledger.may_offload()):
        draft = False
    if draft == "auto" and torch.are_deterministic_algorithms_enabled():
        draft = False  # Timings would decide how logits are rounded.
    if draft is not False and (reason := draft_limits.in_call(cache, config, arguments)):
        draft = _refuse(draft, reason)
    if draft is False:
        yield
        return
    model, drafter = cache.view.model, Drafter(cache, is_forced=draft is True)
    wrappers_of(model).wrap(model, compat.PREPARE_PROCESSORS, _see_processors)
    try:
        try:
            DRAFTERS[cache.sequence] = drafter
            yield
        finally:
            drafter.close()
    finally:
        DRAFTERS.pop(cache.sequence, None)
        drafter.close()  # Ctrl-C may have come during the first try.


def _refuse(draft: Draft, reason: str) -> Literal[False]:
    if draft is True:
        raise ValueError(f"draft=True cannot work here, as {reason}. Leave it out to decode one token at a time.")
    return False


def _see_processors(model: nn.Module, prepare: Forward, /, *args: Any, **kwargs: Any) -> Any:
    processors = prepare(*args, **kwargs)
    cache = (kwargs.get("model_kwargs") or {}).get("cache")
    if isinstance(cache, BlockCache) and (drafter := DRAFTERS.get(cache.sequence)):
        prompt, length = kwargs["encoder_input_ids"], kwargs["input_ids_seq_length"]
        ids = prompt if prompt.shape[1:] == (length,) else prompt.new_zeros((len(prompt), length), dtype=torch.long)
        drafter.call = _Call(ids, kwargs["generation_config"], processors)
    return processors


class _Call(NamedTuple):
    prompt: Tensor
    config: GenerationConfig
    processors: LogitsProcessorList


class _Drafted(NamedTuple):
    """One place in a draft."""

    tokens: list[int] | None
    """`None` after the draft's end, where there may still be guesses to learn from."""
    guesses: list[Guess]


class Drafter:
    """Answers the steps of one call. Until KV is offloaded, it only counts them."""

    def __init__(self, cache: BlockCache, *, is_forced: bool) -> None:
        self._cache, self._sequence, self._is_forced = cache, cache.sequence, is_forced
        self.call: _Call | None = None
        self._given: list[Tensor] = []
        self._next_look = 1
        self._output: Any = None
        self._plain_times: list[float] = []
        self._room = DraftRoom(cache)
        self._costs = draft_policy.FORCED
        self._has_begun = self._is_promising = False

    def step(self, forward: Forward, arguments: dict[str, Any]) -> Any:
        if getattr(arguments["cache"], "is_pending", False) or self.call is None:
            if self._has_begun:  # The model reads everything again, in place of a step.
                self._room.close()
                self._given.append(arguments["input_ids"][:, -1:])
            self._has_begun = True
            return forward(**arguments)
        self._given.append(arguments["input_ids"])
        if self._room.length is None and (len(self._given) < self._next_look or not self._look(arguments)):
            return forward(**arguments)
        if self._room.length is None:
            if not (self._is_forced or self._is_promising):
                return self._time_steps(forward, arguments)
            if not self._open():
                return forward(**arguments)
        tokens = arguments["input_ids"][:, 0].tolist()
        self._guesser.add(tokens)
        if not (self._draft and self._was_drafted(tokens)):
            if not self._goes_on():
                self._stop()
                return forward(**arguments)
            self._draft_and_verify(forward, arguments, tokens)
        assert self._room.length is not None
        self._room.length += 1
        self._num_answered += 1
        logits = self._output.logits[:, self._num_answered - 1 : self._num_answered]
        return type(self._output)(**{**self._output, "logits": logits})

    def close(self) -> None:
        # A `PrefixStore` brings KV back to the GPUs itself, for whichever prompt comes next.
        is_stored = self._sequence.ledger.pool.keeper() is not None and self._cache.view.model.device.type == "cuda"
        self._room.close(refills=self._cache.options.remembers and not is_stored)

    @property
    def _num_left(self) -> int:
        """The steps that may still come after this one."""
        assert self.call is not None
        return self.call.config.max_length - self.call.prompt.shape[1] - len(self._given) - 1

    def _look(self, arguments: dict[str, Any]) -> bool:
        """Whether there is a reason to draft, and a way."""
        self._next_look = len(self._given) + (1 if self._is_forced else _STEPS_BETWEEN_LOOKS)
        offloaded = sum(map(offloaded_bytes, self._sequence.stores))
        if not (offloaded if self._is_forced else offloaded >= _FEWEST_BYTES and self._num_left >= _FEWEST_TOKENS):
            return False
        reason = draft_limits.in_step(self._cache, arguments, self._num_left)
        return _refuse(self._is_forced, reason) if reason else True

    def _time_steps(self, forward: Forward, arguments: dict[str, Any]) -> Any:
        """Takes a plain step, and then a draft step that needs no working set."""
        output, plain = _timed(forward, arguments)
        self._plain_times.append(plain)
        if len(self._plain_times) < _MOST_TIMED_STEPS and sum(self._plain_times) < _STEADY_SECONDS:
            self._next_look = len(self._given) + 1
            return output
        plain, self._plain_times = min(self._plain_times), []
        if draft_limits.in_step(self._cache, arguments, self._num_left):  # Only a step shows how the model reads KV.
            return output
        self._room.open_for_timing()
        draft = _timed(self._run, {}, Kind.DRAFT, forward, _following(arguments, arguments["input_ids"], 1, 1))[1]
        self._room.close()
        self._costs = Costs.expected(plain, draft, self._room.num_cpu_runs())
        self._is_promising = draft_policy.should_try(self._costs, PRIORS[Source.MODEL], self._num_left)
        self._next_look = len(self._given) + 1 if self._is_promising else 16 * len(self._given)
        return output

    def _open(self) -> bool:
        assert self.call is not None
        try:
            self._room.open()
        except (BudgetError, torch.OutOfMemoryError):
            if self._is_forced:
                raise
            self._stop()
            return False
        prompt, given = self.call.prompt, torch.cat(self._given, dim=1)[:, :-1]
        ids = torch.cat((prompt.repeat_interleave(len(given) // len(prompt), dim=0), given.to(prompt.device)), dim=1)
        self._guesser, self._acceptance = Guesser(ids, *self.call[1:]), Acceptance(PRIORS)
        self._draft = deque[_Drafted]()
        self._step_times, self._pass_times = deque[float](maxlen=32), deque[tuple[int, float]](maxlen=16)
        self._num_passes, self._num_answered, self._round_time, self._lost = 0, 0, 0.0, 0.0
        return True

    def _stop(self) -> None:
        self._room.close()
        self._is_promising, self._next_look = False, 2 * len(self._given) + 4 * _STEPS_BETWEEN_LOOKS

    def _was_drafted(self, tokens: list[int]) -> bool:
        place = self._draft.popleft()
        for guess in place.guesses:
            self._acceptance.add(guess.kind, guess.tokens == tokens)
            if guess.kind[0] is Source.MODEL:
                self._acceptance.add(Source.MODEL, guess.tokens == tokens)
        return place.tokens == tokens

    def _goes_on(self) -> bool:
        self._acceptance.fade()
        if self._is_forced or not self._num_passes:
            return True
        self._costs = draft_policy.with_timings(self._costs, list(self._step_times), list(self._pass_times))
        if self._num_passes > 1:  # The first pass only fills the working sets.
            self._lost = draft_policy.lost_after(self._lost, self._costs, self._round_time, self._num_answered)
        return draft_policy.should_draft(self._costs, self._acceptance[Source.MODEL], self._lost)

    def _draft_and_verify(self, forward: Forward, arguments: dict[str, Any], tokens: list[int]) -> None:
        started = time.perf_counter()
        self._room.settle()
        self._output, self._num_answered, rows = None, 0, [tokens]
        self._draft = deque(self._drafted(forward, arguments, rows))
        self._guesser.drop(len(rows) - 1)
        if self._sequence.length != self._room.length:
            self._room.settle()
        verified = _following(arguments, _as_ids(rows, arguments["input_ids"]), 0, len(rows))
        self._output, seconds = _timed(self._run, {}, Kind.VERIFY, forward, verified)
        self._pass_times.append((len(rows) - 1, seconds))
        self._num_passes += 1
        self._round_time = time.perf_counter() - started

    def _drafted(self, forward: Forward, arguments: dict[str, Any], rows: list[list[int]]) -> Iterator[_Drafted]:
        """Adds a draft to `rows`, which begin with the loop's token."""
        guesser, rates, costs, num_fed = self._guesser, self._acceptance, self._costs, 0
        worth = draft_policy.time_per_token(costs, rates[Source.MODEL])
        guesser.begin_draft()
        while len(rows) <= min(self._room.max_draft, self._num_left):
            guesses = [guesser.from_match()]
            by_model = rates[Source.MODEL] if self._num_passes else 0.0
            by_match = rates[guesses[0].kind] if guesses[0].kind[1] else 0.0
            source = draft_policy.next_source(costs, worth, by_model, by_match)
            if source is Source.MODEL:
                started, ids = time.perf_counter(), _as_ids(rows[num_fed:], arguments["input_ids"])
                output = self._run(Kind.DRAFT, forward, _following(arguments, ids, num_fed, 1))
                guesses.append(guesser.from_logits(output.logits[:, -1]))
                self._step_times.append(time.perf_counter() - started)
                num_fed = len(rows)
            if source is None or guesser.ends_all(guesses[-1].tokens):
                yield _Drafted(None, guesses)
                return
            worth *= rates[guesses[-1].kind]
            rows.append(guesses[-1].tokens)
            guesser.add(rows[-1])
            yield _Drafted(rows[-1], guesses)

    def _run(self, kind: Kind, forward: Forward, arguments: dict[str, Any]) -> Any:
        with self._sequence.running(Step(kind, working_sets=self._room.working_sets)):
            return forward(**arguments)


def _timed(function: Forward, arguments: dict[str, Any], *args: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    output = function(*args, **arguments)
    output.logits[0, 0, 0].item()  # Waits for the GPU, as the decoding loop is about to.
    return output, time.perf_counter() - started


def _as_ids(rows: list[list[int]], like: Tensor) -> Tensor:
    return send(torch.tensor(rows, dtype=like.dtype, device="cpu").T.contiguous(), like.device)


def _following(arguments: dict[str, Any], ids: Tensor, offset: int, num_logits: int) -> dict[str, Any]:
    """The `arguments` of a step, changed for `ids` that begin `offset` tokens after that step's."""
    count, changed = ids.shape[1], dict[str, Any](input_ids=ids)
    for name, value in arguments.items():
        if name == "logits_to_keep":
            changed[name] = num_logits
        elif value is None:
            continue
        elif name in draft_limits.POSITIONS:
            changed[name] = value + torch.arange(offset, offset + count, device=value.device, dtype=value.dtype)
        elif name in draft_limits.TOKEN_TYPES:
            changed[name] = value.repeat_interleave(count, dim=-1)
        elif name == "attention_mask":
            changed[name] = nn.functional.pad(value, (0, offset + count - 1), value=1)
    return arguments | changed
