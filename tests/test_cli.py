"""The command line, on a tiny model with one token for each character."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerBase

import device_maps
from device_maps import Plan
from kvoffload.cli import loading, main, text
from kvoffload.cli.options import CacheOptions, LoadOptions, ModelOptions
from kvoffload.cli.prompts import Preamble, Prompts
from tests import commands
from tests.commands import ASK, DOCUMENT, stock_answers
from tests.models import tiny_model, tiny_tokenizer
from tests.ranks import LOOPBACK
from tests.simulator import Machine

command, folder = commands.command, commands.folder


@pytest.mark.parametrize("options", [(), ("--budget", "60kb", "--offload-folder", "spill"), ("--budget", "cpu=1G")])
def test_generate_prints_stocks_text_and_the_figures_apart(command, options):
    status, out, err = command("generate", *ASK, *options)
    assert (status, out) == (0, stock_answers("How many?"))
    (line,) = (line for line in err.splitlines() if "tokens/s" in line)
    assert all(
        words in line for words in ("0 tokens reused, 238 computed", "Answer: 12 tokens", "Cache: ", "Peak memory")
    )
    assert ("disk 0 B" in err) != ("spill" in options)


@pytest.mark.parametrize(("name", "draft"), [("generate", "on"), ("chat", "on"), ("generate", "off")])
def test_drafting_is_as_asked_and_changes_no_answer(command, monkeypatch, name, draft):
    drafters = commands.count_drafters(monkeypatch)
    status, out, err = command(name, *ASK, "--budget", "200kb", "--offload-folder", "spill", "--draft", draft)
    assert (status, out) == (0, stock_answers("How many?"))
    assert [call.kwargs["is_forced"] for call in drafters.call_args_list] == [True] * (draft == "on")
    assert "passes over offloaded KV" in err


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
        (("--prompt-file", "paper.pdf"), "paper.pdf is a PDF"),
        (("--prompt-file", "letter.docx"), "letter.docx is a zip archive"),
        (("--prompt-file", "."), "Is a directory"),
        (("--prompt", "caf\udce9"), "--prompt is not UTF-8: line 1 has the byte 0xe9"),
        (("--prompt", "a\0b"), "--prompt is not UTF-8 text: it has a NUL byte"),
        (("--prompt", "x", "--system", "caf\udce9"), "--system is not UTF-8"),
        (("--prompt", "x", "--chat-template-kwargs", "a=b"), "is not JSON"),
        (("--prompt", "x", "--chat-template-kwargs", "[]"), "must be a JSON object"),
        (("--prompt", "x", "--chat-template-kwargs", '{"tokenize": true}'), "cannot set tokenize"),
        (("--prompt", "x", "--chat-template-kwargs", '{"refuses": true}'), "template refuses this conversation: No"),
        (("--prompt", "x", "--adapter", "."), "is not an adapter"),
        (("--prompt", "x", "--yarn", "0.5"), "must be more than 1"),
        (("--prompt", "x", "--quantization", "nf4"), "bnb-4bit"),
        (("--prompt", "x", "--cache-file", "."), "it is not a file"),
        ((*ASK, "--cache-file", "document.txt", "--overwrite"), "is the document"),
        (("--prompt", "x", "--cache-file", "document.txt"), "document.txt is not a saved cache"),
        (("--prompt", "x", "--offload-folder", "document.txt"), "document.txt"),
        (("--prompt", "x", "--adapter", "./lora"), "./lora: there is no such folder"),
    ],
)
def test_a_mistake_gets_one_clear_line_and_loses_nothing(command, tmp_path, arguments, cause):
    (tmp_path / "latin.txt").write_bytes("café".encode("latin-1"))
    (tmp_path / "wide.txt").write_bytes("text".encode("utf-16-le"))
    (tmp_path / "paper.pdf").write_bytes(b"%PDF-1.4\n1 0 obj\n<< >>\nendobj\n")
    (tmp_path / "letter.docx").write_bytes(b"PK\x03\x04\x14\0")
    status, out, err = command("generate", *arguments)
    assert status
    assert cause in err
    assert not out.strip()
    assert "\x1b[2J" not in err
    assert (tmp_path / "document.txt").read_text() == DOCUMENT


@pytest.mark.parametrize(("line", "cause"), [(b"caf\xe9?", "byte 0xe9"), (b"a\0b", "NUL byte")])
def test_a_piped_question_that_is_not_text_is_named(command, line, cause):
    status, out, err = command("chat", *ASK[:2], stdin=b"\xef\xbb\xbfHow many?\r\n" + line + b"\n")
    assert (status, out) == (1, stock_answers("How many?"))
    assert "Line 2 of standard input" in err
    assert cause in err


@pytest.mark.parametrize("source", ["file", "stdin", "prompt", "question"])
def test_a_huge_text_is_refused_before_most_of_it_is_tokenized(command, tmp_path, monkeypatch, source):
    huge, lengths, call = "word " * 2_000_000, [], PreTrainedTokenizerBase.__call__
    monkeypatch.setattr(
        PreTrainedTokenizerBase, "__call__", lambda s, t, **k: lengths.append(len(t)) or call(s, t, **k)
    )
    (tmp_path / "huge.txt").write_text(huge)
    arguments = {
        "file": ("generate", "--prompt-file", "huge.txt"),
        "stdin": ("generate", "--prompt-file", "-"),
        "prompt": ("generate", "--prompt", huge),
        "question": ("chat",),
    }
    status, _, err = command(*arguments[source], stdin=huge)
    assert status == 1
    assert "reads at most 600" in err
    assert sum(lengths) < len(huge) / 100


def test_an_endless_document_is_not_read_to_its_end(command, monkeypatch):
    monkeypatch.setattr(text, "free_bytes", lambda device: 1 << 30)
    assert (
        "too long: the free memory can tokenize about 4.0 MiB" in command("generate", "--prompt-file", "/dev/zero")[2]
    )


def test_several_files_are_read_in_order(command, tmp_path):
    (tmp_path / "second.txt").write_text("The fog lifted.\n")
    out = command("generate", *ASK, "--prompt-file", "second.txt")[1]
    assert out == stock_answers("How many?", document=f"{DOCUMENT.rstrip()}\n\nThe fog lifted.")


def test_a_system_message_and_arguments_reach_the_template(command):
    out = command("generate", *ASK, "--system", "Be brief.", "--chat-template-kwargs", '{"thinking": "No."}')[1]
    assert out == stock_answers("How many?", system="Be brief.", template={"thinking": "No."})


@pytest.mark.parametrize("temperature", [(), ("--temperature", "0.7")])
def test_sampling_is_stocks_with_the_same_seed(command, temperature):
    out = command("generate", *ASK, "--top-p", "0.6", "--seed", "5", *temperature)[1]
    sampling = {"do_sample": True, "top_p": 0.6, "temperature": 0.7 if temperature else 1.0}
    assert out == stock_answers("How many?", seed=5, **sampling) != stock_answers("How many?")


def test_quiet_prints_only_the_answer(command):
    assert command("generate", *ASK, "--quiet", "--cache-file", "kv") == (0, stock_answers("How many?"), "")


def test_yarn_extends_the_context(command):
    question = "Why? " * 100
    assert "extend the context with --yarn" in command("generate", *ASK[:2], "--prompt", question)[2]
    rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 600}
    expected = stock_answers(question, model=tiny_model(rope_parameters=rope, max_position_embeddings=1200))
    assert command("generate", *ASK[:2], "--prompt", question, "--yarn", "2")[1] == expected != stock_answers(question)


def test_a_quantized_checkpoint_follows_the_plan(command, folder, tmp_path, monkeypatch):
    """Its FP8 weights are planned as such only on a GPU that keeps them so."""
    config = AutoConfig.from_pretrained(folder)
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    plans, plan = [], device_maps.plan
    monkeypatch.setattr(device_maps, "plan", lambda *a, **k: plans.append(plan(*a, **k)) or plans[-1])
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *a, device_map, **k: device_map)
    with Machine(num_gpus=2), monkeypatch.context() as patch:
        for capability in ((8, 9), (8, 6)):
            patch.setattr(torch.cuda, "get_device_capability", lambda *a, known=capability: known)
            device_map = loading.load_model(
                config, ModelOptions(str(folder)), LoadOptions(), CacheOptions(), tokens=100
            )
            assert device_map == plans[-1].device_map
    assert [plan.quantization for plan in plans] == ["fp8", None]


def test_a_folder_that_is_no_model(command, tmp_path):
    status, _, err = command("generate", "--prompt", "x", model=tmp_path)
    assert status == 1
    assert str(tmp_path) in err


@pytest.mark.parametrize("path", ["./lama", "models/small/lama", "lama/"])
def test_a_mistyped_folder_is_called_one(command, path):
    status, _, err = command("plan", "--tokens", "500", model=path)
    assert status == 1
    assert f"{path}: there is no such folder" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("plan", "--tokens", "500", "--max-memory", "0=24,cpu=64"), "0=24 needs a unit"),
        (("plan", "--tokens", "500", "--max-memory", "24GiB"), "--max-memory: '24GiB' must give each device"),
        (("plan", "--tokens", "500", "--max-memory", "gpu=24GiB"), "not a device"),
        (("plan", "--tokens", "500", "--max-memory", "0=1G,disk=lots"), "not a size"),
        (("generate", *ASK, "--budget", "lots"), "--budget: 'lots' is not a size"),
        (("generate", *ASK, "--chat-template-kwargs", "[]"), "JSON object"),
        (("generate", *ASK, "--max-new-tokens", "0"), "needs --cache-file"),
        (("chat", *ASK, "--max-new-tokens", "0", "--cache-file", "kv"), "1 or more"),
    ],
)
def test_a_malformed_option_exits_with_2(command, arguments, cause):
    status, _, err = command(*arguments)
    assert status == 2
    assert cause in err


def test_plan_takes_a_whole_device_in_bytes(command):
    plan = ("plan", "--tokens", "500", "--max-memory")
    assert command(*plan, "0=8e9,cpu=0")[:2] == (0, command(*plan, "0=8GB,cpu=0GB")[1])


def test_version(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["kvoffload", "--version"])
    with pytest.raises(SystemExit) as exit:
        main()
    assert (exit.value.code, capsys.readouterr().out) == (0, f"kvoffload {metadata.version('kvoffload')}\n")


def test_advice_names_the_commands_own_flag():
    error = ValueError("/a/offload_folder is full. Keep the rest, with a cache's offload_folder or a store's folder.")
    assert text.in_flags(error, "--folder") == "/a/offload_folder is full. Keep the rest, with --folder."


def test_text_stays_text():
    assert text.printable("[bold]a\x1b[31m\tb\r\n\x07") == "[bold]a\\x1b[31m\tb\n\\x07"
    prompts = Prompts(tiny_tokenizer(), Preamble("a<end>b", system="<turn>"), None, 1)
    assert prompts.ids([("c", "\x07<end>")], "d") == [
        1,
        *b"<turn>",
        2,
        1,
        *b"a<end>b\n\nc",
        2,
        1,
        *b"\x07<end>",
        2,
        1,
        *b"d",
        2,
        1,
    ]


def test_plan_as_a_table_and_as_json(command):
    arguments = ("plan", "--tokens", "500", "--max-memory", "0=2MB,1=3MB,cpu=1GiB")
    status, table, _ = command(*arguments)
    plan = command(*arguments, "--json")[1]
    assert (status, table) == (0, f"{Plan.from_json(plan)}\n")
    assert json.loads(plan)["device_map"]["lm_head"] == 1
    assert "would fit" in command("plan", "--tokens", "50000000", "--max-memory", "0=2MB,cpu=1GiB")[2]


def test_plan_takes_the_flags_that_it_recommends(command):
    arguments = ("plan", "--tokens", "600", "--max-memory", "0=900KB,cpu=100KB")
    flags = command(*arguments)[2].split("It would fit with ")[1].split(", or with ")[0].strip(".\n").split()
    status, table, _ = command(*arguments, *flags)
    assert "--offload-folder" in flags
    assert status == 0
    assert "on disk at 3 GB/s" in table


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
