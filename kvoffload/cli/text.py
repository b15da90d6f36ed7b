"""Text in and out. Users' text stays text: never markup or terminal codes."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import torch

from device_maps.errors import KVOffloadError
from device_maps.memory import free_bytes
from device_maps.sizes import format_size

REFUSALS = (KVOffloadError, ValueError, OSError, ImportError, torch.OutOfMemoryError)
"""Errors whose message is all that a user needs."""
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FOLDER_ARGUMENT = re.compile(r"a cache's offload_folder or a store's folder|(?<!\S)(--)?offload[_-]folder(?![\w/])")
_NOT_TEXT = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a zip archive, such as a Word file",
    b"\x1f\x8b": "compressed with gzip",
}
# Measured with tokenizers 0.23, whose peak is about 200 bytes for each byte of text.
_TOKENIZING_BYTES = 256


class MalformedError(ValueError):
    """An option's value makes no sense, whatever the model is."""


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def in_flags(error: BaseException, folder_flag: str = "--offload-folder") -> str:
    """The error's message, with the command's flags in place of the library's arguments."""
    message = _FOLDER_ARGUMENT.sub(folder_flag, str(error))
    return message.replace("draft=True", "--draft on").replace("budget={'cpu': ...}", "--budget cpu=SIZE")


def warn(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def read_documents(paths: list[Path], context_length: int | None) -> str:
    """The files' text, in order, with a blank line between them."""
    most = room = free_bytes(torch.device("cpu")) // _TOKENIZING_BYTES
    texts = []
    for path in paths:
        is_stdin = str(path) == "-"
        name = "Standard input" if is_stdin else str(path)
        with nullcontext(sys.stdin.buffer) if is_stdin else path.expanduser().open("rb") as file:
            data = file.read(room + 1)
        if kind := next((kind for start, kind in _NOT_TEXT.items() if data.startswith(start)), None):
            raise ValueError(f"{name} is {kind}, not text. Extract its text first, and pass that.")
        if (room := room - len(data)) < 0:
            limit = f", and this model reads at most {context_length:,} tokens" if context_length else ""
            raise ValueError(
                f"{name} is too long: the free memory can tokenize about {format_size(most)} of text{limit}."
            )
        if not (text := _decode(data, name, "Save it as UTF-8, if it is text.").rstrip()):
            raise ValueError(f"{name} is empty.")
        texts.append(text)
    return "\n\n".join(texts)


def checked(typed: str, name: str) -> str:
    """An argument or a line from a terminal, where Python keeps bytes that it cannot decode as surrogates."""
    return _decode(typed.encode(errors="surrogateescape"), name, "Type or pipe it as UTF-8 text.")


def piped_questions() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        if question := _decode(line, f"Line {number} of standard input", "Pipe UTF-8 text.").strip():
            yield question


def _decode(data: bytes, name: str, advice: str) -> str:
    if b"\0" in data:
        cause = f"it has a NUL byte at position {data.index(0)}, as UTF-16 and binary files do"
        raise ValueError(f"{name} is not UTF-8 text: {cause}. {advice}")
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"line {line} has the byte 0x{error.object[error.start]:02x}, as Latin-1 and other encodings do"
        raise ValueError(f"{name} is not UTF-8: {cause}. {advice}") from error
