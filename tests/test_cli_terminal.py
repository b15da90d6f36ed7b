"""The chat's keys and commands, in a pseudo-terminal."""

import contextlib
import json
import os
import select
import subprocess
import sys
import time
from pathlib import Path

import pytest

from kvoffload.cli.text import printable
from tests.commands import DOCUMENT, saved_model, stock_answers
from tests.models import tiny_model

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
UP, LEFT, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x03", "\x04"
# Makes the terminal the program's own, so that Ctrl-C signals it.
_START = """
import fcntl, signal, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGINT, signal.default_int_handler)
from kvoffload.cli import main
main()
"""
# prompt_toolkit asks for bracketed paste when it begins to read a line.
_READY = "\x1b[?2004h"


class Terminal:
    """`kvoffload chat` on a terminal, with its answers going to a file."""

    def __init__(self, folder, *arguments):
        self._keys, screen = os.openpty()
        self._folder, self._unread = folder, b""
        environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "CUDA_VISIBLE_DEVICES": ""}
        environment["PYTHONPATH"] = str(Path(__file__).parents[1])
        command = [sys.executable, "-c", _START, "chat", "model", "--cache-file", "kv", *arguments]
        with (folder / "answers").open("w") as answers:
            streams = {"stdin": screen, "stdout": answers, "stderr": screen}
            self.process = subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **streams)
        os.close(screen)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._keys)

    def type(self, keys):
        os.write(self._keys, keys.encode())

    def wait(self):
        """What is shown until the chat next waits for a line."""
        while _READY.encode() not in self._unread:
            assert select.select([self._keys], [], [], 240)[0], self._unread
            try:
                self._unread += os.read(self._keys, 4096)
            except OSError:
                pytest.fail(f"The chat ended: {self._unread.decode()}")
        shown, _, self._unread = self._unread.partition(_READY.encode())
        return shown.decode()

    def enter(self, keys):
        self.type(keys + "\r")
        return self.wait()

    @property
    def answers(self):
        return (self._folder / "answers").read_bytes().decode()

    @property
    def questions(self):
        return [turn["question"] for turn in json.loads((self._folder / "kv.chat.json").read_text())["turns"]]


@pytest.fixture
def start(tmp_path):
    (tmp_path / "document.txt").write_text(DOCUMENT)
    with contextlib.ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(contextlib.closing(Terminal(tmp_path, *arguments)))


def test_keys_commands_and_a_restart(start, tmp_path):
    saved_model(tmp_path / "model")
    arguments = ("--prompt-file", "document.txt", "--max-new-tokens", "12")
    chat = start(*arguments)
    chat.wait()
    chat.enter(f"Hw many?{LEFT * 7}o")
    chat.enter(f"{UP}\x7f now?")
    chat.enter("\x1b[200~Pasted,\r/exit\rin three lines\x1b[201~")
    chat.type(f"Never asked{CTRL_C}")
    chat.wait()
    chat.enter("Two\x1b\rlines")
    assert "/reset" in chat.enter("/help")
    assert "no command /nonsense" in chat.enter("/nonsense")
    assert "reads at most 600.\r\nNothing is lost" in chat.enter(f"\x1b[200~{'long ' * 60}\x1b[201~")
    chat.type("/exit\r")
    assert chat.process.wait(240) == 0
    asked, answers = ["How many?", "How many now?", "Pasted,\n/exit\nin three lines", "Two\nlines"], chat.answers
    assert chat.questions == asked

    chat = start(*arguments)
    assert "Going on with the saved conversation" in chat.wait()
    chat.enter(UP)
    assert answers + chat.answers == stock_answers(*asked, asked[-1])
    chat.enter("/reset")
    chat.enter("Who?")
    chat.type(CTRL_D)
    assert chat.process.wait(240) == 0
    assert chat.answers.endswith(stock_answers("Who?"))
    assert chat.questions == ["Who?"]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_ctrl_c_stops_the_answer_and_keeps_the_conversation(start, tmp_path, family):
    saved_model(tmp_path / "model", family, max_position_embeddings=100_000)
    chat = start("--prompt-file", "document.txt", "--max-new-tokens", "40000")
    chat.wait()
    for question in ("How many?", "Who?"):
        shown = len(chat.answers)
        chat.type(f"{question}\r")
        while len(chat.answers) < shown + 30 and chat.process.poll() is None:
            time.sleep(0.01)
        chat.type(CTRL_C)
        assert "Stopped." in chat.wait()
    assert chat.questions == ["How many?", "Who?"]
    first, second = (turn["answer"] for turn in json.loads((tmp_path / "kv.chat.json").read_text())["turns"])
    # One message that the template renders as the whole conversation.
    conversation = f"How many?<end><turn>{first}<end><turn>Who?"
    assert printable(second).startswith(stock_answers(conversation, model=tiny_model(family))[:-1])
