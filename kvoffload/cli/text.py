"""Text in and out. Users' text stays text: never markup, terminal codes or a model's control tokens."""

import io
import itertools
import re
import sys
from pathlib import Path
from typing import Any

Message = dict[str, str]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def read_document(path: Path) -> str:
    is_stdin = str(path) == "-"
    name = "Standard input" if is_stdin else str(path)
    try:
        data = sys.stdin.buffer.read() if is_stdin else path.read_bytes()
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 ({error.reason} at byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text:
        raise ValueError(f"{name} is not UTF-8 text: it has NUL bytes, as UTF-16 does. Save it as UTF-8.")
    if not text.strip():
        raise ValueError(f"{name} is empty.")
    return text.rstrip()


def encode(tokenizer: Any, messages: list[Message], *, raw: bool) -> list[int]:
    """The prompt for the next answer, in the model's chat template unless there is none or `raw` is set."""
    texts = [message["content"] for message in messages]
    if raw or tokenizer.chat_template is None:
        return tokenizer("\n\n".join(texts), split_special_tokens=True, verbose=False)["input_ids"]

    def render(messages: list[Message]) -> str:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    # Tokenizing in parts can change the tokens at the seams, so only texts that spell a control token are cut out.
    controls = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    suspect = [any(control in text for control in controls) for text in texts]
    marked = [
        message | {"content": "\0"} if is_cut else message for message, is_cut in zip(messages, suspect, strict=True)
    ]
    first, *templates = render(marked).split("\0")
    parts = [(first, False)]
    for text, template in zip(itertools.compress(texts, suspect), templates, strict=True):
        parts += [(text, True), (template, False)]
    options = {"add_special_tokens": False, "verbose": False}
    return [
        id_ for text, is_text in parts for id_ in tokenizer(text, split_special_tokens=is_text, **options)["input_ids"]
    ]
