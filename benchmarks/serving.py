"""The command and the server as people use them, on short and long input, beside the library and stock's server."""

import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

import kvoffload
from benchmarks.timing import Timing, TokenClock, seconds
from benchmarks.workloads import SMOLLM2, Row, real_text

TOKENS = 7000
_QUESTIONS = ["What is this text about?", "What does assert do?", "What is a class?", "And a module?", "And a list?"]
_OPEN_QUESTIONS = ["Summarize this text in detail.", "Explain this text to a beginner, at length."]
_LONG_TOKENS, _ANSWER_TOKENS = 4000, 48
# The KV of the long document takes 88 MiB.
_SETTINGS = {
    "resident": {},
    "int8": {"kv_dtype": "int8"},
    "disk": {"budget": "16MiB"},
    "disk, always drafting": {"budget": "16MiB", "draft": "on"},
}
_OURS = [sys.executable, "-m", "kvoffload"]
_SERVERS = {
    # Its own entry point first asks PyPI for a newer release.
    "transformers serve": [sys.executable, "-c", "from transformers.cli.transformers import app; app()", "serve"],
    "kvoffload serve": [*_OURS, "serve"],
}


def later_turns() -> Iterator[Row]:
    """Seconds to the first text of a turn, at the `openai` client. SmolLM2-135M, a document of 7,000 tokens"""
    document, later = _document(TOKENS), {}
    with ExitStack() as stack:
        clients = {name: stack.enter_context(_server(words)) for name, words in _SERVERS.items()}
        for client in clients.values():
            _wait_until_up(*client)
            _turn(client[0], [{"role": "user", "content": "Hello"}])
        # The stock server reads the whole conversation at every turn, so it gets fewer of them.
        for (name, (client, _)), num_turns in zip(clients.items(), (3, len(_QUESTIONS)), strict=True):
            messages, times = [{"role": "system", "content": document}], []
            for question in _QUESTIONS[:num_turns]:
                messages.append({"role": "user", "content": question})
                wait, answer = _turn(client, messages)
                messages.append({"role": "assistant", "content": answer})
                times.append(wait)
            later[name] = Timing.of(times[1:])
            speedup = later["transformers serve"].median / later[name].median
            yield {"server": name, "first turn": times[0], "later turn": later[name], "speedup": speedup}


def generate_command() -> Iterator[Row]:
    """`kvoffload generate` from start to exit, in seconds. SmolLM2-135M, an answer of 16 tokens"""
    _run([*_OURS, "generate", SMOLLM2, "--prompt", "Hello", "--max-new-tokens", "2"])  # Compiles the host kernel.
    with tempfile.TemporaryDirectory() as folder:
        for tokens in (100, TOKENS):
            document = Path(folder, f"{tokens}.txt")
            document.write_text(_document(tokens), "utf-8")
            words = [*_OURS, "generate", SMOLLM2, "--prompt", _QUESTIONS[0], "--max-new-tokens", "16"]
            words += ["--cache-file", str(document.with_suffix(".kv"))]
            first, again = _run([*words, "--prompt-file", str(document)]), _run(words)
            yield {"tokens": tokens, "reading and saving": first, "from the cache file": again}


def every_interface() -> Iterator[Row]:
    """A second question on SmolLM2-135M through each interface: ms to its first token, and ms for each further one"""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(SMOLLM2), AutoTokenizer.from_pretrained(SMOLLM2)
    for setting, options in _SETTINGS.items():
        flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
        with tempfile.TemporaryDirectory() as folder, _server([*_OURS, "serve", *flags, "--folder", folder]) as up:
            _wait_until_up(*up)
            for tokens in (100, _LONG_TOKENS):
                document = _document(tokens)
                ways = {
                    "library": _by_library(model, tokenizer, document, options),
                    "command": _by_command(document, flags),
                    "server": _by_server(up[0], document),
                }
                cells = {
                    f"{way}, {name}": 1e3 * time
                    for way, times in ways.items()
                    for name, time in zip(("first", "each"), times, strict=True)
                }
                yield {"setting": setting, "tokens": tokens, **cells}


def _asking(document: str, question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"{document}\n\n{question}"}]


def _by_library(model: Any, tokenizer: Any, document: str, options: dict[str, str]) -> tuple[float, float]:
    draft, sizes = options.get("draft") == "on" or "auto", {k: v for k, v in options.items() if k != "draft"}
    with tempfile.TemporaryDirectory() as folder, kvoffload.enable(model, folder=folder, **sizes):
        for question in _OPEN_QUESTIONS:
            start, clock = time.perf_counter(), TokenClock()
            chat = _asking(document, question)
            inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            model.generate(**inputs, max_new_tokens=_ANSWER_TOKENS, do_sample=False, streamer=clock, draft=draft)
    return clock.times[1] - start, clock.per_token


def _by_command(document: str, flags: list[str]) -> tuple[float, float]:
    """As the command itself reports them, and so without its start."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "document.txt")).write_text(document, "utf-8")
        words = [*_OURS, "chat", SMOLLM2, *flags, "--prompt-file", str(path), "--offload-folder", folder]
        words += ["--max-new-tokens", str(_ANSWER_TOKENS)]
        report = subprocess.run(words, input="\n".join(_OPEN_QUESTIONS), check=True, capture_output=True, text=True)
    first, rate = re.findall(r"computed in ([\d.]+) s\..* at ([\d.]+) tokens/s", report.stderr)[-1]
    return float(first), 1 / float(rate)


def _by_server(client: Any, document: str) -> tuple[float, float]:
    for question in _OPEN_QUESTIONS:
        start = time.perf_counter()
        options = {"max_tokens": _ANSWER_TOKENS, "temperature": 0, "stream": True}
        chunks = client.chat.completions.create(model=SMOLLM2, messages=_asking(document, question), **options)
        times = [time.perf_counter() for chunk in chunks if chunk.choices[0].delta.content]
    return times[0] - start, (times[-1] - times[0]) / (len(times) - 1)


def _run(words: list[str]) -> float:
    return seconds(lambda: subprocess.run(words, check=True, capture_output=True))


def _document(tokens: int) -> str:
    return AutoTokenizer.from_pretrained(SMOLLM2).decode(real_text(tokens)[0])


@contextmanager
def _server(words: list[str]) -> Iterator[tuple[Any, subprocess.Popen[bytes]]]:
    import openai  # It comes with the `serve` extra, which the other suites do not need.

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    words = [*words, SMOLLM2, "--host", "127.0.0.1", "--port", str(port)]
    direct = openai.DefaultHttpxClient(trust_env=False)
    with subprocess.Popen(words, stdout=subprocess.DEVNULL) as process:
        try:
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=direct), process
        finally:
            process.terminate()


def _wait_until_up(client: Any, process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None:
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", client.base_url.port)):
            return
        time.sleep(0.2)
    raise RuntimeError(f"{process.args} ended with status {process.returncode}.")


def _turn(client: Any, messages: list[dict[str, str]]) -> tuple[float, str]:
    """The seconds until the first text, and all of it."""
    start = time.perf_counter()
    chunks = client.chat.completions.create(model=SMOLLM2, messages=messages, max_tokens=16, temperature=0, stream=True)
    texts = [(time.perf_counter(), text) for chunk in chunks if (text := chunk.choices[0].delta.content)]
    return texts[0][0] - start, "".join(text for _, text in texts)


SUITES = {"serving": later_turns, "command": generate_command, "interfaces": every_interface}
