"""The decoder's first call in a generation: reuses a prefix, and feeds the rest in chunks."""

import logging
import zlib
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput
from transformers.utils.logging import tqdm

from device_maps import compat
from device_maps.errors import other_batch
from device_maps.footprint import SMALLEST_CHUNK, chunk_tokens
from device_maps.memory import free_bytes
from device_maps.resolver import modules_in
from kvoffload.cache.step import FEW_TOKENS, Kind, PassEnded, Step
from kvoffload.generation import padding, reuse
from kvoffload.generation.opening import Loop, Opening
from kvoffload.generation.prompt import Prompt
from kvoffload.generation.reuse import Forward, Prefix, Reuse, WitnessSpan
from kvoffload.generation.rope import VaryingRope
from kvoffload.generation.schedule import Chunk, Phase, cut_before, schedule, split_at
from kvoffload.hf import families
from kvoffload.pipeline.ranks import ranks_of
from kvoffload.prefix import checkpoints, probe
from kvoffload.prefix.interventions import watching_hooks, worth_watching
from kvoffload.prefix.transcript import SAME_KV, Mark, MovedPadding, common_lengths, num_shown

_logger = logging.getLogger("kvoffload")
# The most new tokens to set room aside for: answers often end long before `max_new_tokens`.
_EXPECTED_ANSWER = 512
_PROGRESS = {"desc": "Reading the prompt", "unit": "token", "delay": 1.0, "leave": False}
_JOINED_OUTPUTS = ("last_hidden_state", "logits", "hidden_states")


class _Stale(Exception):
    """The cached tokens did not come out the same again."""


class Prefill:
    """Plans the passes over one prompt, and runs them.

    Everything that can refuse the prompt comes first, so that a refusal leaves the cache as it was.
    """

    def __init__(self, opening: Opening, forward: Forward, prompt: Prompt) -> None:
        self._opening, self._cache, self._request, self._forward = opening, opening.cache, opening.request, forward
        self._view, self._sequence = opening.view, opening.sequence
        self._ranks, self._rope = ranks_of(self._view.model), VaryingRope(self._view)
        prompt.check(self._view.token_table)
        self._num_given = prompt.end - prompt.start
        self._prompt = prompt = self._whole(prompt)
        self._wants_none = self._sequence.step is not None and self._sequence.step.only_fills
        self._wants_all = not self._wants_none and (not opening.num_outputs or self._wants("output_hidden_states"))
        self._obstacle = self._why_one_pass()
        self._uncuttable = prompt.uncuttable()
        # The last chunk gives the outputs, unless those of all chunks are joined.
        in_last = 1 if self._wants_all or self._wants_none else min(opening.num_outputs, self._num_given)
        self._last_start = prompt.start if self._obstacle else cut_before(prompt.end - in_last, self._uncuttable)
        scores = self._request.scores
        # No cached token gives an output.
        self._most_reused = prompt.end - scores.num_outputs if scores else prompt.end
        self._move = opening.transcript.moved if opening.start else self._move_padding()
        self._marks = self._read_marks()
        self._phases = self._shared_phases()

    def run(self) -> Any:
        prompt, cache = self._prompt, self._cache
        self._check_last_token_sees_a_key()
        size = self._chunk_size()
        finder = Reuse(cache, self._forward, prompt, self._rope) if cache.options.remembers else None
        prefix, had_tokens = self._prefix(finder), self._sequence.length > 0
        try:
            self._check_room(prefix)
            self._opening.is_pending = False
            try:
                return self._feed(prefix, size, finder)
            except _Stale:
                self._check_room(nothing := reuse.lost(prefix.length))
                return self._feed(nothing, size, finder)
        finally:
            if had_tokens and not self._request.is_managed:  # Stock `generate` has no end at which to do this.
                self._sequence.ledger.expect(0)

    def _whole(self, prompt: Prompt) -> Prompt:
        """New ids alone become the whole prompt again, so that a cache that has gone stale can be computed afresh."""
        transcript = self._cache.transcript
        is_known = transcript.length >= prompt.start > 0 and transcript.handmade_from is None
        if not is_known or self._opening.sources or prompt.arguments.get("output_attentions"):
            return prompt
        earlier = transcript.marks[:, : prompt.start]
        return prompt.after(earlier.repeat_interleave(max(1, prompt.batch_size // len(earlier)), dim=0)) or prompt

    def _wants(self, output: str) -> bool:
        wanted = self._prompt.arguments.get(output)
        return bool(getattr(self._view.config, output, False) if wanted is None else wanted)

    def _why_one_pass(self) -> str | None:
        if reason := families.why_not_continued(self._view.model, has_state=self._cache.has_state):
            return reason
        for output in ("output_attentions", "output_router_logits"):
            if self._wants(output):
                return f"{output} is set"
        if self._wants_all and self._prompt.arguments.get("return_dict") is False:
            return "return_dict=False"
        return self._prompt.obstacle

    def _move_padding(self) -> MovedPadding | None:
        is_wanted = self._request.is_managed or self._cache.transcript.moved is not None
        if not is_wanted or self._obstacle or self._wants_all or not padding.can_move(self._cache, self._prompt):
            return None
        self._prompt, move = padding.moved(self._prompt, min(self._last_start, self._most_reused))
        return move

    def _read_marks(self) -> Tensor | None:
        prompt, names = self._prompt, self._request.row_names
        if prompt.obstacle or not (self._cache.options.remembers or prompt.batch_size > 1):
            return None
        marks = prompt.marks().cpu()
        if names and not prompt.start:
            salts = torch.tensor([zlib.crc32(name.encode()) for name in names], device="cpu")
            marks[:, 0, Mark.CONTENT] += salts.repeat_interleave(len(marks) // len(salts))
        return marks

    def _shared_phases(self) -> list[Phase]:
        """One row for the prefix that all rows have, then one for each set of equal rows, such as beams, then all."""
        prompt, length = self._prompt, self._last_start
        phases = [Phase(prompt.end, list(range(prompt.batch_size)))]
        may_share = self._request.is_managed and not (self._request.row_names or self._wants_all or prompt.start)
        if self._marks is None or not (may_share and len(self._marks) > 1 and prompt.can_share_rows):
            return phases
        marks, seen = self._marks[:, :length, SAME_KV], dict[bytes, int]()
        leaders = [seen.setdefault(row.numpy().tobytes(), index) for index, row in enumerate(marks)]
        if length >= padding.MIN_SHARED and len(seen) < len(marks):
            phases.insert(0, Phase(length, leaders))
        if padding.MIN_SHARED <= (common := int(common_lengths(marks, marks[0]).min())) < length:
            phases.insert(0, Phase(common, [0] * len(marks)))
        return phases

    def _check_last_token_sees_a_key(self) -> None:
        """Eager attention spreads a query that sees nothing over every key, so its output is not reproducible."""
        mask, end = self._prompt.padding, self._prompt.end
        if mask is not None and not self._wants_none and compat.attention_name(self._view.model) == "eager":
            window = min(store.window or end for store in self._sequence.stores) if self._sequence.stores else end
            if not mask[:, max(0, end - window) : end].any(dim=1).all():
                raise ValueError(
                    f"A row ends with {min(window, end):,} or more tokens of padding, so its last token attends to "
                    "nothing. Pad on the left: set the tokenizer's padding_side='left'."
                )

    def _chunk_size(self) -> int:
        """As many tokens as keep the activations within the memory that the cache leaves, and within its budget."""
        prompt, request, ledger = self._prompt, self._request, self._sequence.ledger
        length = prompt.end - prompt.start
        if self._obstacle and (request.chunk_size or length) < length:
            raise ValueError(f"This prompt needs one pass, as {self._obstacle}. Leave out prefill_chunk_size.")
        if self._obstacle and length > SMALLEST_CHUNK and (request.is_managed or self._sequence.length > prompt.start):
            _logger.warning(f"Reading {length:,} tokens in one pass and without reuse, as {self._obstacle}.")
        if request.chunk_size or self._obstacle or not request.is_managed or length <= SMALLEST_CHUNK:
            return request.chunk_size or length
        phases = self._phases
        num_rows = len(phases[-2].rows) if len(phases) > 1 and phases[-2].end == self._last_start else prompt.batch_size
        devices = set(map(ledger.resolver.best_guess, range(len(self._cache.layers))))
        rooms = self._ranks.rooms_in_turn([(free_bytes(device), ledger.given(device)) for device in devices])
        on_gpu = any(device.type != "cpu" for device in devices)
        per_token = self._view.activation_bytes + self._view.selection_bytes * prompt.end
        return self._ranks.least(chunk_tokens(rooms, per_token, length, num_rows, on_gpu=on_gpu))

    def _prefix(self, finder: Reuse | None) -> Prefix:
        prompt = self._prompt
        if prompt.start:
            if finder is not None:
                finder.check_continuation()
            rows = self._opening.sources or range(self._sequence.batch_size)
            if prompt.batch_size % len(rows):
                raise other_batch(len(rows), prompt.batch_size)
            # Beams and samples of a row are neighbours.
            return Prefix(prompt.start, tuple(row for row in rows for _ in range(prompt.batch_size // len(rows))))
        if finder is None or self._marks is None:
            return Prefix()
        most = min(self._last_start, prompt.end - self._num_given) if self._wants_all else self._last_start
        holds_as_many = self._cache.has_state and self._sequence.length == prompt.end
        if self._wants_none and (holds_as_many or not self._obstacle):
            most = self._most_reused if not self._obstacle or self._most_reused == prompt.end else 0
        supplier, parting = self._cache.supplier, 0
        if supplier is not None and finder.context is not None and not self._sequence.length:
            parting = supplier(self._marks, finder.context, lambda n: cut_before(min(n, most), self._uncuttable))
        prefix = finder.find(self._marks, most, self._uncuttable, can_cut=not self._obstacle)
        return prefix._replace(parting=max(prefix.parting, self._ranks.least(parting))) if supplier else prefix

    def _check_room(self, prefix: Prefix) -> None:
        prompt, request, sequence = self._prompt, self._request, self._sequence
        # Stock `generate` is often given a `max_new_tokens` that no answer will reach.
        at_most = max(prompt.end, self._opening.prompt_end + request.new_tokens - 1 if request.is_managed else 0)
        sequence.check_room(at_most)
        if request.is_managed:
            sequence.ledger.expect(min(at_most, prompt.end + _EXPECTED_ANSWER))
        elif not sequence.length:  # There is nothing to lose, and the layers check each pass.
            return
        ends = self._kept_rows(prefix) if prefix.length and prompt.batch_size > 1 else []
        ends += [(phase.end, len(phase.rows)) for phase in self._phases[:-1] if phase.end > prefix.length]
        ends.append((at_most, prompt.batch_size))
        starts = [0, *(end for end, _ in ends)]
        with self._cache.checkpoints.yielding():
            sequence.ledger.check_fits([(end - start, rows) for start, (end, rows) in zip(starts, ends, strict=False)])

    def _kept_rows(self, prefix: Prefix) -> list[tuple[int, int]]:
        """Runs of the reused tokens, each as its end and the rows that are stored for it."""
        phase = next((phase for phase in self._phases if phase.end > prefix.length), self._phases[-1])
        sources = {prefix.sources[row] for row in phase.rows}
        runs = [
            (min(end, prefix.length), len({leaders[row] for row in sources}))
            for end, leaders in self._sequence.shared_runs()
        ]
        return [*runs, (prefix.length, len(sources))]

    def _feed(self, prefix: Prefix, size: int, finder: Reuse | None) -> Any:
        prompt, cache, sequence = self._prompt, self._cache, self._sequence
        marks, first = None if finder is None else self._marks, prefix.length - prefix.overlap
        cache.checkpoints.rewind(prefix.length)
        cache.checkpoints.make_room(prompt.end, prompt.batch_size)
        cache.transcript.moved = self._move
        span = None if marks is None or prefix.length else reuse.witness_span(cache, prompt, marks, size)
        # A witness, and repeated tokens with the first new one, must each be in one pass.
        cuts = self._uncuttable | set(range(span.start + 1, span.end) if span else range(first + 1, prefix.length + 1))
        stops = self._checkpoint_stops(prefix, cuts)
        phases = [phase for phase in split_at(self._phases, stops or []) if phase.end > prefix.length]
        chunks = schedule(phases, first, cut_before(self._last_start, cuts), size, cuts)
        cache.count_call(first, prompt.end - first)
        sources, outputs = list(prefix.sources), list[Any]()
        to_watch = modules_in if prompt.end > FEW_TOKENS else worth_watching
        modules = [] if marks is None else to_watch(self._view.decoder)
        if not chunks:
            sequence.select_rows(sources)
        with ExitStack() as stack:
            progress = None
            if len(chunks) > 1:
                stack.enter_context(self._rope.reaching(prompt.last_position()))
                progress = stack.enter_context(tqdm(total=prompt.end, initial=first, **_PROGRESS))
            for chunk in chunks:
                rows, stored = chunk.phase.rows, max(chunk.start, prefix.length)
                if stored:
                    sequence.select_rows([sources[row] for row in rows])
                    if stops is not None:
                        cache.checkpoints.take(is_passing=stored not in (prefix.length, *stops))
                sources = [rows.index(leader) for leader in chunk.phase.leaders]
                if finder is not None and marks is not None and stored <= cache.transcript.length:
                    own = marks[rows, stored - prompt.start : chunk.end - prompt.start]
                    seen = num_shown(prompt.padding, stored, marks).cpu()[rows] if prompt.start else None
                    cache.transcript.note(stored, own, seen)
                    cache.transcript.context = cache.transcript.context or finder.context
                with watching_hooks(modules) as hooks:
                    output = self._run_chunk(chunk, stored - chunk.start, span)
                if prefix.length and chunk is chunks[0] and not prompt.start:
                    self._check_hooks(hooks)
                cache.transcript.hooks |= hooks
                outputs = [*outputs, output] if self._wants_all else [output]
                if stored > chunk.start:
                    self._check_repeated(chunk.start, stored, rows)
                sequence.keep()
                if (scores := self._request.scores) and chunk.end > self._most_reused:
                    scores.add(self._view, output, chunk.phase, prompt.end - chunk.end)
                if progress is not None:
                    progress.update(chunk.end - chunk.start)
        if stops is not None and self._request.loop is not Loop.ASSISTED:  # There the last tokens are a draft.
            cache.checkpoints.take()
        if self._wants_none or outputs[-1] is None:  # Nobody reads the output, or another rank gives it.
            raise PassEnded
        return _joined(outputs, self._num_given) if self._wants_all else outputs[-1]

    def _checkpoint_stops(self, prefix: Prefix, cuts: set[int]) -> list[int] | None:
        """Where a chunk should end for the sake of a checkpoint, or `None` if this call takes none."""
        cache, end = self._cache, self._prompt.end
        is_reusable = cache.options.remembers and self._marks is not None and not self._obstacle
        if not is_reusable or reuse.can_overlap(cache):
            return None
        if self._ranks.least(not cache.checkpoints.are_needed(end + self._request.new_tokens)):
            return None
        stops = (cut_before(stop, cuts) for stop in checkpoints.stops(prefix.length, prefix.parting, end))
        return [stop for stop in stops if prefix.length < stop <= self._last_start]

    def _run_chunk(self, chunk: Chunk, repeated: int, span: WitnessSpan | None) -> Any:
        prompt, cache, rows, tokens = self._prompt, self._cache, chunk.phase.rows, range(chunk.start, chunk.end)
        is_last, output = chunk.end == prompt.end, None
        span = span if span is not None and span.start in tokens else None
        is_wanted = self._wants_all or chunk.end > self._most_reused or (is_last and not self._wants_none)
        is_read = is_wanted or span is not None
        step = Step(Kind.for_tokens(len(tokens) - repeated), only_fills=not is_read, repeated=repeated)
        with suppress(PassEnded), ExitStack() as stack:
            stack.enter_context(self._sequence.running(step))
            if span is not None:
                stack.enter_context(reuse.witnessing(cache, prompt, span, tokens, rows, chunk.phase.leaders[span.row]))
            arguments = prompt.arguments if prompt.obstacle else prompt.part(chunk.start, chunk.end, rows, cache)
            output = self._forward(**arguments | {"cache": cache})
        if not is_last and cache.is_recording:  # No draft is in this chunk.
            self._sequence.crop(0)
        return output

    def _check_hooks(self, hooks: set[str]) -> None:
        if not self._ranks.least(hooks == self._cache.transcript.hooks):
            raise _Stale

    def _check_repeated(self, start: int, end: int, rows: list[int]) -> None:
        assert self._marks is not None
        stored, again = probe.stored_and_repeated(self._cache.take_repeated(), start)
        is_text = self._marks[rows, start:end, Mark.ROLE] % 2 == 1
        dtype = self._view.compute_dtype
        if self._cache.options.int8 and dtype != torch.int8:
            dtype = torch.bfloat16  # 8-bit KV rounds about as much.
        if not self._ranks.least(probe.agree(stored, again, dtype, is_text)):
            raise _Stale


def _joined(outputs: list[Any], count: int) -> Any:
    """The last chunk's output, with the states of the last `count` tokens of all chunks."""
    last = outputs[-1]
    for name in _JOINED_OUTPUTS if isinstance(last, ModelOutput) else ():
        if isinstance(last.get(name), Tensor):
            last[name] = torch.cat([output[name] for output in outputs], dim=1)[:, -count:]
        elif last.get(name) is not None:
            by_layer = zip(*(output[name] for output in outputs), strict=True)
            last[name] = tuple(
                None if parts[0] is None else torch.cat(parts, -2)[..., -count:, :] for parts in by_layer
            )
    return last
