"""From a document and a conversation to token ids. Users' text never becomes a model's control tokens."""

import itertools
import json
import operator
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from kvoffload.cli.text import MalformedError

Message = dict[str, str]
Turn = tuple[str, str]
"""A question and its answer."""

_OUR_ARGUMENTS = (
    "add_generation_prompt",
    "tokenize",
    "conversation",
    "messages",
    "continue_final_message",
    "chat_template",
)
_NOW = re.compile(r"""strftime_now\(\s*(['"])(?P<format>.*?)\1\s*\)""")
_PIECE = 1 << 16
# Cutting a text in two adds at most a few tokens, as does a question at the end of a document.
_SEAM_TOKENS = 8


@dataclass(frozen=True)
class Preamble:
    """All that comes before the first question."""

    document: str | None = None
    system: str | None = None
    raw: bool = False
    template_kwargs: dict[str, object] = field(default_factory=dict)
    date: str = field(default_factory=lambda: datetime.now().isoformat())
    """Some templates begin with today's date, which would make saved KV useless on the next day."""


@dataclass(frozen=True)
class Prompts:
    """Makes the prompts of a conversation, and refuses those that leave no room for `answer_tokens`."""

    tokenizer: PreTrainedTokenizerBase
    opening: Preamble
    context_length: int | None
    answer_tokens: int
    document_ids: list[int] | None = None
    """Stands for the opening where only its `shared_ids` are known, and not its text."""

    def ids(self, turns: Sequence[Turn], question: str) -> list[int]:
        """The prompt for the answer to `question`."""
        self._check_roughly(turns, question)
        ids = self._ids(turns, question)
        if self.context_length is not None and len(ids) + self.answer_tokens > self.context_length:
            raise self._too_long(f"{len(ids):,}", turns)
        return ids

    def shared_ids(self, turns: Sequence[Turn] = ()) -> list[int]:
        """How the prompt begins whatever the next question is, less a token that the question might change."""
        return self._shared_ids(turns) if turns else self._opening_ids

    def shared_text(self) -> str:
        first, second = (self._render(self._messages((), question)) for question in "A?")
        return first[: common_length(first, second)].rstrip()

    def ends_in_document(self, ids: list[int]) -> bool:
        """Whether `ids` are an opening with a document, and do not go on to close a turn."""
        controls = self._controls.keys()
        return [id_ for id_ in ids if id_ in controls] == [i for i in self._stand_in.shared_ids() if i in controls]

    @cached_property
    def _opening_ids(self) -> list[int]:
        self._check_roughly((), "")
        return self.document_ids or self._shared_ids(())

    @cached_property
    def _stand_in(self) -> "Prompts":
        return replace(self, opening=replace(self.opening, document="x"), document_ids=None)

    @cached_property
    def _controls(self) -> dict[int, str]:
        return {id_: token.content for id_, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    @cached_property
    def _dated_template(self) -> str:
        date = datetime.fromisoformat(self.opening.date)
        return _NOW.sub(lambda call: json.dumps(date.strftime(call["format"])), self.tokenizer.get_chat_template())

    @property
    def _is_raw(self) -> bool:
        return self.opening.raw or self.tokenizer.chat_template is None

    def _shared_ids(self, turns: Sequence[Turn]) -> list[int]:
        ids = self._ids(turns, "A")
        return ids[: common_length(ids, self._ids(turns, "?"))][:-1]

    def _ids(self, turns: Sequence[Turn], question: str) -> list[int]:
        if self.document_ids is not None:
            return self.document_ids + self._stand_in._ids(turns, question)[len(self._stand_in.shared_ids()) :]
        messages = self._messages(turns, question)
        if self._is_raw:
            return self.tokenizer(self._render(messages), split_special_tokens=True, verbose=False)["input_ids"]
        # Tokenizing in parts can change the tokens at the seams, so only the control tokens in a text are cut out.
        mark, spelled = uuid.uuid4().hex, set(self._controls.values())
        spelled = {control for control in spelled if any(control in message["content"] for message in messages)}
        controls = sorted(spelled, key=len, reverse=True)
        for index, control in enumerate(controls):
            messages = [m | {"content": m["content"].replace(control, f"{mark}{index}{mark}")} for m in messages]
        parts = zip(self._render(messages).split(mark), itertools.cycle((False, True)))
        return [id_ for part, is_cut in parts for id_ in self._encode(controls[int(part)] if is_cut else part, is_cut)]

    def _encode(self, text: str, is_plain: bool) -> list[int]:
        return self.tokenizer(text, split_special_tokens=is_plain, add_special_tokens=False, verbose=False)["input_ids"]

    def _messages(self, turns: Sequence[Turn], question: str) -> list[Message]:
        first, *rest = *itertools.chain(*turns), question
        texts = ["\n\n".join(filter(None, (self.opening.document, first))), *rest]
        system = [("system", self.opening.system)] if self.opening.system is not None else []
        pairs = *system, *zip(itertools.cycle(("user", "assistant")), texts)
        return [{"role": role, "content": content} for role, content in pairs]

    def _render(self, messages: list[Message]) -> str:
        if self._is_raw:
            return "\n\n".join(message["content"] for message in messages)
        arguments: dict[str, Any] = {"chat_template": self._dated_template, **self.opening.template_kwargs}
        try:
            text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **arguments)
        except (TemplateError, TypeError) as error:
            raise ValueError(f"The model's chat template refuses this conversation: {error}") from error
        return str(text)

    def _check_roughly(self, turns: Sequence[Turn], question: str) -> None:
        """Stops early on a text that is far too long, where tokenizing all of it would take minutes and gigabytes."""
        texts = [self.opening.document or "", self.opening.system or "", question]
        # Ordinary text has up to 6 characters a token. Below that, tokenizing all of it is no slower than this.
        if self.context_length is None or sum(map(len, texts)) < max(6 * self.context_length, _PIECE):
            return
        count = 0
        for piece in (text[start : start + _PIECE] for text in texts for start in range(0, len(text), _PIECE)):
            if (count := count + len(self._encode(piece, True)) - _SEAM_TOKENS) > self.context_length:
                raise self._too_long(f"more than {count:,}", turns)

    def _too_long(self, tokens: str, turns: Sequence[Turn]) -> "TooLongError":
        return TooLongError(
            f"The {'conversation' if turns else 'prompt'} takes {tokens} tokens and the answer up to "
            f"{self.answer_tokens:,}, but this model reads at most {self.context_length:,}."
        )


class TooLongError(ValueError):
    """Past its context length a model fails or, worse, writes nonsense."""


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, second)))


def parse_template_kwargs(typed: str | None) -> dict[str, object]:
    example = """such as '{"enable_thinking": false}'"""
    try:
        arguments = json.loads(typed or "{}")
    except json.JSONDecodeError as error:
        raise MalformedError(f"--chat-template-kwargs is not JSON, {example}: {error}.") from error
    if not isinstance(arguments, dict):
        raise MalformedError(f"--chat-template-kwargs must be a JSON object, {example}.")
    if ours := [name for name in _OUR_ARGUMENTS if name in arguments]:
        raise MalformedError(f"--chat-template-kwargs cannot set {ours[0]}, which the command sets.")
    return arguments
