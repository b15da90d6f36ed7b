"""The command line, on a tiny model with one token for each character."""

import io
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from device_maps import Plan
from kvoffload.cli import main, text
from tests.models import tiny_model, tiny_tokenizer
from tests.ranks import LOOPBACK

DOCUMENT = "The keeper counted the boats.\nThere were nine, and the fog hid three more.\n" * 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model(max_position_embeddings=600).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def command(folder, tmp_path, monkeypatch, capsys):
    """Runs `kvoffload` in a folder with `document.txt`, and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "document.txt").write_text(DOCUMENT)

    def run(name, *arguments, stdin="", model=folder):
        tokens = [] if name == "plan" else ["--max-new-tokens", "12"]
        monkeypatch.setattr(sys, "argv", ["kvoffload", name, str(model), *tokens, *arguments])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


def stock_answers(*questions):
    tokenizer, model, messages = tiny_tokenizer(), tiny_model(), []
    for question in questions:
        messages.append({"role": "user", "content": question if messages else f"{DOCUMENT.rstrip()}\n\n{question}"})
        ids = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"]])
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12)
        messages.append({"role": "assistant", "content": tokenizer.decode(output[0, -12:], skip_special_tokens=True)})
    return "".join(text.printable(message["content"]) + "\n" for message in messages[1::2])


ASK = ("--prompt-file", "document.txt", "--prompt", "How many?")


@pytest.mark.parametrize("options", [(), ("--budget", "60kb", "--offload-folder", "spill"), ("--budget", "cpu=1G")])
def test_generate_prints_stocks_text_and_the_figures_apart(command, options):
    status, out, err = command("generate", *ASK, *options)
    assert (status, out) == (0, stock_answers("How many?"))
    assert all(word in err for word in ("tokens/s", "Cache: ", "Peak memory"))
    assert ("disk 0 B" in err) != ("spill" in options)


def test_generate_follows_the_plan_on_gpus(machine, command):
    status, out, err = command("generate", *ASK, "--budget", "20kb")
    assert (status, out) == (0, stock_answers("How many?"))
    assert "cuda:1" in err
    assert "host 0 B" not in err


@pytest.mark.parametrize("saved", [b"\xef\xbb\xbf" + DOCUMENT.encode(), DOCUMENT.replace("\n", "\r\n").encode()])
def test_a_byte_order_mark_or_windows_line_ends_change_nothing(command, tmp_path, saved):
    (tmp_path / "document.txt").write_bytes(saved)
    assert command("generate", *ASK)[1] == stock_answers("How many?")
    assert command("generate", *ASK[2:], "--prompt-file", "-", stdin=saved.decode())[1] == stock_answers("How many?")


def test_chat_reads_the_document_once_across_turns_and_runs(command, monkeypatch):
    arguments, layer = ("chat", *ASK[:2], "--cache-file", "kv"), type(tiny_model().model.layers[0])
    forward, counts = layer.forward, []
    monkeypatch.setattr(layer, "forward", lambda *a, **k: counts.append(a[1].shape[1]) or forward(*a, **k))
    _, out, err = command(*arguments, stdin="How many?\n\nAnd then?\n")
    assert sum(count >= len(DOCUMENT) - 5 for count in counts) == 4
    assert "Saved" in err
    counts.clear()
    _, again, err = command(*arguments, stdin="Who?\n")
    assert max(counts) < 15
    assert "Saved" not in err
    assert (out, again) == (stock_answers("How many?", "And then?"), stock_answers("Who?"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "There is no prompt"),
        (("--prompt-file", "absent[red]\x1b[2J.txt"), r"absent[red]\x1b[2J.txt"),
        (("--prompt-file", "latin.txt"), "latin.txt is not UTF-8"),
        (("--prompt-file", "wide.txt"), "wide.txt is not UTF-8"),
        (("--prompt", "x" * 600), "reads at most 600"),
        (("--prompt", "x", "--budget", "lots"), "not a size"),
        (("--prompt", "x", "--budget", "100"), "Raise the budget"),
        (("--prompt", "x", "--cache-file", "document.txt"), "document.txt is not a saved cache"),
        (("--prompt", "x", "--offload-folder", "document.txt"), "document.txt"),
        (("--prompt", "x", "--max-new-tokens", "0"), "max-new-tokens"),
    ],
)
def test_a_mistake_gets_one_clear_line_and_loses_nothing(command, tmp_path, arguments, cause):
    (tmp_path / "latin.txt").write_bytes("café".encode("latin-1"))
    (tmp_path / "wide.txt").write_bytes("text".encode("utf-16-le"))
    status, out, err = command("generate", *arguments)
    assert status
    assert cause in err
    assert not out.strip()
    assert "\x1b[2J" not in err
    assert (tmp_path / "document.txt").read_text() == DOCUMENT


def test_a_folder_that_is_no_model(command, tmp_path):
    status, _, err = command("generate", "--prompt", "x", model=tmp_path)
    assert status == 1
    assert str(tmp_path) in err


def test_text_stays_text():
    assert text.printable("[bold]a\x1b[31m\tb\r\n\x07") == "[bold]a\\x1b[31m\tb\n\\x07"
    ids = text.encode(tiny_tokenizer(), [{"role": "user", "content": "a<end>b"}], raw=False)
    assert ids == [1, *b"a<end>b", 2, 1]


def test_plan_as_a_table_and_as_json(command):
    arguments = ("plan", "--tokens", "500", "--max-memory", "0=2MB,1=3MB,cpu=1GiB")
    status, table, _ = command(*arguments)
    plan = command(*arguments, "--json")[1]
    assert (status, table) == (0, f"{Plan.from_json(plan)}\n")
    assert json.loads(plan)["device_map"]["lm_head"] == 1
    assert "would fit" in command("plan", "--tokens", "50000000", "--max-memory", "0=2MB,cpu=1GiB")[2]


def test_as_torchrun_starts_it(folder, tmp_path):
    """torchrun's own server listens on every interface, so this test plays its part with one on loopback."""
    (tmp_path / "document.txt").write_text(DOCUMENT)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        server = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    environment = os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": "", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.port), "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "kvoffload", "generate", folder, *ASK, "--max-new-tokens=12", "--cache-file=kv"]

    def output(rank):
        own = environment | {"RANK": rank, "LOCAL_RANK": rank}
        return subprocess.check_output(command, cwd=tmp_path, env=own, timeout=240).decode()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(output, "01")) == [stock_answers("How many?"), ""]
    assert sorted(path.name for path in tmp_path.glob("kv*")) == ["kv.rank0of2", "kv.rank1of2"]
