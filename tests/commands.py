"""Runs the `kvoffload` command on a tiny model with one token for each character, and gives stock's answers."""

import io
import re
import sys
from unittest.mock import Mock

import pytest
import torch
from transformers.utils import logging

from kvoffload.cli import main, text
from kvoffload.generation import drafting
from tests.models import tiny_model, tiny_tokenizer

DOCUMENT = "The keeper counted the boats.\nThere were nine, and the fog hid three more.\n" * 3
ASK = ("--prompt-file", "document.txt", "--prompt", "How many?")


def tokenizer():
    made = tiny_tokenizer()
    made.chat_template = "{{ raise_exception('No') if refuses }}" + made.chat_template + "{{ thinking }}"
    return made


def saved_model(folder, family="llama", **changes):
    tiny_model(family, **{"max_position_embeddings": 600} | changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def command(folder, tmp_path, monkeypatch, capsys):
    """Runs `kvoffload` in a folder with `document.txt`, and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "document.txt").write_text(DOCUMENT)

    def run(name, *arguments, stdin="", model=folder):
        tokens = [] if name in ("plan", "serve") else ["--max-new-tokens", "12"]
        monkeypatch.setattr(sys, "argv", ["kvoffload", name, str(model), *tokens, *arguments])
        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin if type(stdin) is bytes else stdin.encode()))
        )
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    yield run
    logging.enable_progress_bar()


def stock_answers(*questions, document=DOCUMENT, system=None, model=None, template=None, seed=0, **options):
    """What the command should print for these questions, asked in turn."""
    coder, model, answers = tokenizer(), model or tiny_model(), []
    messages = [{"role": "system", "content": system}] if system else []
    torch.manual_seed(seed)
    for question in questions:
        content = question if answers or not document else f"{document.rstrip()}\n\n{question}"
        messages.append({"role": "user", "content": content})
        ids = torch.tensor([coder.apply_chat_template(messages, **template or {})["input_ids"]])
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, **options)
        answers.append(coder.decode(output[0, -12:], skip_special_tokens=True))
        messages.append({"role": "assistant", "content": answers[-1]})
    return "".join(text.printable(answer) + "\n" for answer in answers)


def count_drafters(monkeypatch):
    monkeypatch.setattr(drafting, "Drafter", Mock(wraps=drafting.Drafter))
    return drafting.Drafter


def computed(err):
    """The prompt tokens that were computed for each answer, by the command's figures."""
    return [int(count.replace(",", "")) for count in re.findall(r"([\d,]+) computed", err)]
