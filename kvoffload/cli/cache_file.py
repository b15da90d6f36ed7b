"""What `--cache-file` keeps, and the rule that guards it: only what extends it replaces it, unless told to overwrite.

The file has the KV, and the opening as notes. A chat's turns are text in a small file beside it, since they change
at every answer and the KV may be many gigabytes.
"""

import hashlib
import json
import os
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from kvoffload import BudgetError, KVOffloadError, OffloadedCache
from kvoffload.cli import text
from kvoffload.cli.prompts import Preamble, Prompts, Turn, common_length
from kvoffload.prefix.files import read_notes, saved_ids

_ADVICE = "Use another --cache-file, or pass --overwrite to replace it."
# A cache computes up to this many of its tokens again, to check that the model still gives the same KV.
_CHECKED_TOKENS = 16


class CacheFile:
    """A run calls `resume` before the model is loaded, then `load`, `note_reuse`, and `save` where it `lacks` ids."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        if not path.parent.is_dir():
            raise ValueError(f"Cannot keep a cache in {path}: there is no folder {path.parent}.")
        if path.exists() and not path.is_file():
            raise ValueError(f"Cannot keep a cache in {path}: it is not a file.")
        if not path.exists() and not os.access(path.parent, os.W_OK):
            raise ValueError(f"Cannot keep a cache in {path}: its folder is not writable.")
        self.path, self._overwrite = path, overwrite
        self._turns_path = path.with_name(f"{path.name}.chat.json")
        self.ids: list[int] = []
        """Those whose KV the file holds."""
        self._notes: dict[str, str] = {}
        self._exists = False
        self._is_extended = True
        """Whether this run reads all that the file is there to keep."""
        self._is_outdated = False
        """Whether the file is to be written even if it has every token."""
        self._drops_turns = True
        try:
            if path.exists():
                self._notes, ids = read_notes(path), saved_ids(path)
                self.ids = [] if ids is None else ids.reshape(-1, ids.shape[-1])[0].tolist()
                self._exists, self._drops_turns = True, False
        except KVOffloadError:
            if not overwrite:
                raise

    @property
    def is_writable(self) -> bool:
        return self._is_extended or self._overwrite

    def resume(self, prompts: Prompts, question: str | None) -> Prompts:
        """`prompts` with what the file adds to them. `question` is that of a run that answers only one."""
        if not self._exists:
            self._resume_turns(prompts, question)
            if prompts.opening.document is None and not self.path.exists():
                text.warn(f"{self.path} does not exist, so there is no document. --prompt-file gives one.")
            return prompts
        if "opening" in self._notes:
            return self._resume_text(prompts, question)
        return self._resume_ids(prompts, question)

    def load(self, cache: OffloadedCache, prompts: Prompts) -> None:
        try:
            if self._exists:
                cache.load(self.path)
        except KVOffloadError as error:
            if prompts.document_ids is not None:  # They mean nothing to another model.
                raise
            if not self._overwrite:
                if isinstance(error, BudgetError):  # Reading the document again would need the same room.
                    raise
                raise type(error)(f"{error} --overwrite reads the document again and replaces the file.") from error
            self.ids, self._is_outdated = [], True

    def note_reuse(self, ids: list[int], reused: int, can_roll_back: bool) -> None:
        """Takes note that `reused` of `ids` did not have to be computed after `load`."""
        common = common_length(ids, self.ids)
        if reused < (common - _CHECKED_TOKENS) // 2 and (can_roll_back or common == len(self.ids)):
            self._is_extended, self._is_outdated = False, True
            if not self._overwrite:
                text.warn(f"{self.path} was read under other settings, such as --adapter or --yarn. {_ADVICE}")

    def lacks(self, ids: list[int], *, at_least: int = 1) -> bool:
        """Whether the file may be replaced, and is short of `at_least` of `ids`."""
        is_behind = len(ids) - common_length(ids, self.ids) >= at_least
        return self.is_writable and (is_behind or self._is_outdated or not self._exists)

    def save(self, cache: OffloadedCache, ids: list[int], opening: Preamble, *, is_prompt: bool) -> None:
        """`is_prompt` says that `ids` are a whole prompt, as they are where there is no document and no chat."""
        cache.save(self.path, notes={"prompt": ""} if is_prompt else {"opening": json.dumps(asdict(opening))})
        if self._drops_turns:
            self._turns_path.unlink(missing_ok=True)
        self.ids, self._exists, self._is_extended = ids, True, True
        self._is_outdated = self._drops_turns = False

    def read_turns(self) -> list[Turn]:
        return [] if self._drops_turns else self._read_chat()[1]

    def write_turns(self, turns: list[Turn], prompts: Prompts) -> None:
        listed = [{"question": question, "answer": answer} for question, answer in turns]
        data = json.dumps({"opening": _digest(prompts), "turns": listed}, indent=1)
        with tempfile.NamedTemporaryFile(
            "w", dir=self.path.parent, prefix=".", suffix=".partial", delete=False
        ) as file:
            file.write(data)
        os.replace(file.name, self._turns_path)

    def _read_chat(self) -> tuple[str | None, list[Turn]]:
        """The digest of what the saved conversation is about, and its turns."""
        if not self._turns_path.exists():
            return None, []
        try:
            chat = json.loads(self._turns_path.read_bytes())
            return chat["opening"], [(str(turn["question"]), str(turn["answer"])) for turn in chat["turns"]]
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{self._turns_path} is not a saved conversation. Mend it or delete it.") from error

    def _resume_turns(self, prompts: Prompts, question: str | None) -> None:
        """For a conversation that has outlived its KV, which can be computed again from the same document."""
        try:
            digest, turns = self._read_chat()
        except ValueError:
            if not self._overwrite:
                raise
            return
        is_prompt = prompts.opening.document is None and question is not None  # It would take the place of a chat.
        self._drops_turns = is_prompt or digest != _digest(prompts)
        if turns and self._drops_turns and not self._overwrite:
            raise ValueError(
                f"{self.path} does not exist, but {self._turns_path} holds its conversation. To go on with that, run "
                f"`chat` with the --prompt-file, --system and template options that it had. Otherwise use another "
                "--cache-file, or pass --overwrite to delete it."
            )

    def _resume_text(self, prompts: Prompts, question: str | None) -> Prompts:
        saved, given = Preamble(**json.loads(self._notes["opening"])), prompts.opening
        opening = replace(given, date=saved.date)
        if given.document is None:
            system = saved.system if given.system is None else given.system
            arguments = saved.template_kwargs | given.template_kwargs
            opening = Preamble(saved.document, system, saved.raw or given.raw, arguments, saved.date)
        prompts = replace(prompts, opening=opening)
        old, new = replace(prompts, opening=saved).shared_text(), prompts.shared_text()
        if saved.document is None and opening.document is not None:
            conflict = "holds a chat without a document"
        elif new.startswith(old) or old.startswith(new):
            conflict = None
        elif (opening.document or "").startswith(saved.document or ""):
            conflict = "was read with another --system, --raw or --chat-template-kwargs"
        else:
            conflict = "holds another document"
        if conflict and not self._overwrite:
            raise ValueError(f"{self.path} {conflict}. {_ADVICE}")
        is_prompt = opening.document is None and question is not None  # It would take the place of a chat.
        self._is_extended = new.startswith(old) and not conflict and not is_prompt
        self._is_outdated = self._overwrite and old != new
        self._drops_turns = self._overwrite and not self._is_extended
        return replace(prompts, opening=replace(opening, date=given.date)) if self._drops_turns else prompts

    def _resume_ids(self, prompts: Prompts, question: str | None) -> Prompts:
        """For a file that holds one prompt, or that has no notes: the library's, or the first release's."""
        has_document = prompts.opening.document is not None
        ids = prompts.shared_ids() if has_document or question is None else prompts.ids((), question)[:-1]
        common = common_length(ids, self.ids)
        # A document that has grown differs from its saved ids in the blank line that was to come before a question.
        self._is_extended = bool(self.ids) and not str(prompts.tokenizer.decode(self.ids[common:])).strip()
        is_start = has_document and common == len(ids)
        if "prompt" in self._notes and not has_document:
            text.warn(f"{self.path} holds only an earlier prompt, so there is no document. --prompt-file gives one.")
        if self._is_extended or is_start:
            self._is_outdated = self._overwrite and has_document
            return prompts
        if not has_document and self.ids and "prompt" not in self._notes and prompts.ends_in_document(self.ids):
            if prompts.opening.system is not None:
                raise ValueError(f"{self.path} has only the tokens of its document, so --system needs --prompt-file.")
            self._overwrite = False
            return replace(prompts, document_ids=self.ids)
        self._is_outdated = self._drops_turns = self._overwrite
        if not self._overwrite and "prompt" in self._notes and not has_document and question is not None:
            text.warn(f"{self.path} holds another prompt, and stays as it is. This one is answered alone.")
        elif not self._overwrite:
            raise ValueError(f"{self.path} holds another document or prompt. {_ADVICE}")
        return prompts


def _digest(prompts: Prompts) -> str:
    """Of all that comes before the first question, on whichever day it is read."""
    opening = asdict(replace(prompts.opening, date=""))
    return hashlib.sha256(json.dumps([opening, prompts.document_ids], sort_keys=True).encode()).hexdigest()
