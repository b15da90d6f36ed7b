"""The command as people use it: the server beside `transformers serve`, and `generate` on short and long input."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks.timing import Timing, seconds
from benchmarks.workloads import SMOLLM2, Row, real_text

TOKENS = 7000
_QUESTIONS = ["What is this text about?", "What does assert do?", "What is a class?", "And a module?", "And a list?"]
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


SUITES = {"serving": later_turns, "command": generate_command}
