"""A model, its cache and a document, answering one question after another."""

import time
from contextlib import suppress
from typing import Any

import torch
from transformers import PreTrainedModel

import kvoffload
from kvoffload import KVOffloadError, OffloadedCache
from kvoffload.cli import loading, text
from kvoffload.cli.answers import Printer, Work
from kvoffload.cli.cache_file import CacheFile
from kvoffload.cli.options import AnswerOptions
from kvoffload.cli.prompts import Prompts, Turn
from kvoffload.generation.drafting import Draft

# Writing a token's KV takes a small part of the time that computing it does, but all of the file is written each time.
_WORTH_SAVING = 1 / 8


class Conversation:
    """Answers questions in turn, and keeps the cache file up to date.

    A model with sliding windows or recurrent state cannot roll its cache back. For such a model a fork is kept of
    the cache at the end of the document, and every prompt that does not extend the cache starts from that.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        cache: OffloadedCache,
        prompts: Prompts,
        options: AnswerOptions,
        file: CacheFile | None,
        draft: Draft,
    ) -> None:
        self._model, self._cache, self._prompts, self._options, self._file = model, cache, prompts, options, file
        self._arguments = {"max_new_tokens": options.max_new_tokens, "draft": draft, **options.sampling}
        self._can_roll_back = not any(cache.is_sliding) and not any(cache.is_linear)
        self._at_document: OffloadedCache | None = None
        self._document_ids: list[int] = []
        self._held: list[int] | None = None
        """The ids in the cache, where they are known."""
        self._work = Work()
        self._keeps_turns = False
        self.turns: list[Turn] = []

    def answer_once(self, question: str, ids: list[int]) -> None:
        """The file is written after the answer, so that a refusal leaves it as it was."""
        if self._file is None:
            self._answer(question, ids)
            return
        is_prompt = self._prompts.opening.document is None and self._prompts.document_ids is None
        kept = ids[:-1] if is_prompt else self._prompts.shared_ids()
        self._open(kept, is_prompt=is_prompt)
        try:
            if self._options.max_new_tokens:
                self._answer(question, ids)
            else:
                self.note(self._work.figures(len(kept)))
        except (KeyboardInterrupt, BrokenPipeError):
            self._keep(kept, is_prompt=is_prompt)
            raise
        self._keep(kept, is_prompt=is_prompt)

    def start_chat(self, turns: list[Turn], *, keeps_turns: bool) -> None:
        """Reads the document and `turns`. With `keeps_turns`, the conversation goes to the cache file."""
        self.turns, self._keeps_turns = turns, keeps_turns
        kept = self._kept_ids()
        self._open(kept)
        self._keep(kept, at_least=self._worth_saving())

    def ask(self, question: str) -> None:
        try:
            self._answer(question, self._prompts.ids(self.turns, question))
        finally:
            self._write_turns()

    def reset(self) -> None:
        """Forgets the conversation, in the file too, and keeps the document."""
        has_turns = self._file is not None and len(self._file.ids) > len(self._prompts.shared_ids())
        self.turns = []
        self._write_turns()
        if has_turns and self._saves_turns():
            self._keep(self._kept_ids(), at_least=0)

    def end_chat(self) -> None:
        if self._saves_turns():
            self._keep(self._kept_ids(), at_least=self._worth_saving())

    def close(self) -> None:
        self._cache.close()
        if self._at_document is not None:
            self._at_document.close()

    def note(self, message: str) -> None:
        if not self._options.quiet and loading.rank() == 0:
            text.warn(message)

    def _saves_turns(self) -> bool:
        """Whether the file gets the conversation's KV, which must not keep a new one from reusing the document's."""
        return self._keeps_turns and self._can_roll_back and self._prompts.document_ids is None

    def _kept_ids(self) -> list[int]:
        ids = self._prompts.shared_ids(self.turns if self._saves_turns() else ())
        return ids[: self._prompts.context_length]

    def _worth_saving(self) -> int:
        """Any more of the document is worth saving, and of the conversation only a good deal more."""
        document = self._prompts.shared_ids()
        if self._file is None or self._file.lacks(document):
            return 1
        return max(1, int(len(self._file.ids) * _WORTH_SAVING))

    def _open(self, ids: list[int], *, is_prompt: bool = False) -> None:
        start = time.perf_counter()
        if self._file is not None:
            self._file.load(self._cache, self._prompts)
        try:
            self._read(ids)
        except KeyboardInterrupt:
            self._keep_part(ids, is_prompt)
            raise
        reused = self._cache.stats().reused_tokens if ids else 0
        self._work = Work(len(ids) - reused, time.perf_counter() - start)
        if self._file is not None:
            self._file.note_reuse(ids, reused, self._can_roll_back)
        if not self._can_roll_back:
            self._at_document, self._document_ids = self._cache.fork(), ids

    def _keep_part(self, ids: list[int], is_prompt: bool) -> None:
        """Saves what was read before Ctrl-C, so that the next run goes on from there."""
        with suppress(KVOffloadError):  # Recurrent state that is cut off within a step is of no use.
            stats = self._cache.stats()
            if self._file is not None and stats.tokens > len(self._file.ids) and loading.world_size() == 1:
                self._file.note_reuse(ids, stats.reused_tokens, self._can_roll_back)
                self._held = ids[: stats.tokens]
                self._keep(self._held, is_prompt=is_prompt)

    def _keep(self, ids: list[int], *, at_least: int = 1, is_prompt: bool = False) -> None:
        if self._file is None:
            return
        is_due = self._file.lacks(ids, at_least=at_least)
        if is_due or loading.world_size() > 1:  # All ranks read, or none.
            self._read(ids)
        if is_due:
            self._file.save(self._cache, ids, self._prompts.opening, is_prompt=is_prompt)
            self.note(f"Saved {len(ids):,} tokens to {self._file.path}")

    def _write_turns(self) -> None:
        if self._file is not None and self._keeps_turns:
            self._file.write_turns(self.turns, self._prompts)

    def _read(self, ids: list[int]) -> None:
        """Makes the cache hold exactly `ids`."""
        self._prepare_for(ids)
        if not ids:
            self._cache.reset()
        elif ids != self._held:
            self._generate(ids, max_new_tokens=0, do_sample=False)
        self._held = ids

    def _answer(self, question: str, ids: list[int]) -> None:
        options, tokenizer = self._options, self._prompts.tokenizer
        printer = Printer(tokenizer, is_speaker=loading.rank() == 0)
        self._prepare_for(ids)
        try:
            self._generate(ids, streamer=printer, **self._arguments)
            self._held = ids + printer.ids[:-1]
        except KeyboardInterrupt:
            printer.end()
            raise
        finally:
            if printer.ids:
                self.turns.append((question, str(tokenizer.decode(printer.ids, skip_special_tokens=True))))
        self.note(printer.figures(self._cache, len(ids), self._work, options.max_new_tokens))
        self._work = Work()

    def _prepare_for(self, ids: list[int]) -> None:
        if self._at_document is not None and (self._held is None or ids[: len(self._held)] != self._held):
            self._cache.close()
            self._cache = self._at_document.fork()
            self._held = self._document_ids

    def _generate(self, ids: list[int], **arguments: Any) -> None:
        device = "cpu" if self._model.device.type == "meta" else self._model.device
        input_ids, self._held = torch.tensor([ids], dtype=torch.long, device=device), None
        mask = torch.ones_like(input_ids)
        kvoffload.generate(
            self._model, input_ids=input_ids, attention_mask=mask, cache=self._cache, num_beams=1, **arguments
        )
