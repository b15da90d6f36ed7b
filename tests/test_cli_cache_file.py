"""`--cache-file` answers from the saved document, and never loses it."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import kvoffload
from device_maps.weights import NAMED
from kvoffload.cli.answers import Printer
from tests import commands
from tests.commands import ASK, DOCUMENT, computed, saved_model, stock_answers
from tests.models import as_prompt, tiny_model

command, folder = commands.command, commands.folder
KEEP = ("--cache-file", "kv")
WHO = ("--prompt", "Who?")
FEW = 32
"""More tokens than a question, with those that are computed again to check the KV. The document has 225."""
FAMILIES = ["llama", "gemma3_text", "qwen3_5_text"]


def files():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def saved_adapter(model, path, **changes):
    torch.manual_seed(0)
    config = LoraConfig(**{"target_modules": ["k_proj", "v_proj"], "r": 4, "init_lora_weights": False} | changes)
    adapted = get_peft_model(model, config)
    adapted.save_pretrained(path)
    return adapted


@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_without_a_document_goes_on_from_the_saved_one(command, tmp_path, family):
    folder, model = saved_model(tmp_path / "model", family), tiny_model(family)
    _, out, err = command("generate", *ASK, *KEEP, "--system", "Be brief.", model=folder)
    assert (out, computed(err)) == (stock_answers("How many?", system="Be brief.", model=model), [249])
    before = files()
    _, out, err = command("generate", *WHO, *KEEP, model=folder)
    assert out == stock_answers("Who?", system="Be brief.", model=model)
    assert computed(err)[0] < FEW
    assert files() == before


@pytest.mark.parametrize("family", FAMILIES)
def test_a_chat_goes_on_after_a_restart_and_leaves_the_document_reusable(command, tmp_path, family):
    folder, model = saved_model(tmp_path / "model", family), tiny_model(family)
    _, first, err = command("chat", *ASK[:2], *KEEP, stdin="How many?\nAnd then?\n", model=folder)
    assert computed(err)[1] < 50
    _, second, err = command("chat", *KEEP, stdin="Who?\n", model=folder)
    assert first + second == stock_answers("How many?", "And then?", "Who?", model=model)
    assert computed(err)[0] < (FEW if family == "llama" else 70)
    before = files()
    for arguments in (("generate", *WHO), ("chat", *ASK[:2])):
        _, out, err = command(*arguments, *KEEP, stdin="Who?\n", model=folder)
        assert out == stock_answers("Who?", model=model)
        assert computed(err)[0] < FEW
    assert files() == before


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_a_chat_without_a_document_goes_on_too(command, tmp_path, family):
    folder = saved_model(tmp_path / "model", family)
    outs = [command("chat", *KEEP, stdin=question, model=folder)[1] for question in ("One?", "Two?")]
    before = files()
    command("generate", *WHO, *KEEP, model=folder)
    assert "holds a chat without a document" in command("generate", *ASK, *KEEP, model=folder)[2]
    assert files() == before
    outs.append(command("chat", *KEEP, stdin="Three?", model=folder)[1])
    assert "".join(outs) == stock_answers("One?", "Two?", "Three?", document=None, model=tiny_model(family))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--prompt-file", "other.txt"), "kv holds another document"),
        (("--prompt-file", "last_word.txt"), "kv holds another document"),
        (("--system", "Be brief."), "another --system"),
        (("--raw",), "--raw"),
        (("--dtype", "bfloat16"), "another model"),
        (("--prompt-file", "longer.txt", "--budget", "100"), "Raise the budget"),
        (("--prompt-file", "other.txt", "--overwrite", "--budget", "100"), "Raise the budget"),
        (("--prompt-file", "other.txt", "--overwrite", "--budget", "200kb", "--max-new-tokens", "500"), "budget"),
        (("--prompt-file", "longer.txt", "--max-new-tokens", "599"), "reads at most 600"),
    ],
)
def test_a_refused_call_changes_no_file(command, arguments, cause):
    Path("other.txt").write_text("Another text.")
    Path("last_word.txt").write_text(DOCUMENT.rstrip()[:-1] + "!")
    Path("longer.txt").write_text(DOCUMENT + "More.")
    command("chat", *ASK, *KEEP)
    before = files()
    status, _, err = command("generate", *WHO, *KEEP, *arguments)
    assert status == 1
    assert cause in err
    assert files() == before


def test_overwrite_replaces_the_document_and_its_conversation(command):
    Path("other.txt").write_text("Another text.")
    command("chat", *ASK, *KEEP)
    assert "Saved" in command("generate", "--prompt-file", "other.txt", *WHO, *KEEP, "--overwrite")[2]
    assert command("chat", *KEEP, stdin="Why?")[1] == stock_answers("Why?", document="Another text.")
    Path("kv").write_bytes(Path("kv").read_bytes()[:-9])
    assert command("generate", *ASK, *KEEP)[0] == 1
    assert command("generate", *ASK, *KEEP, "--overwrite")[1] == stock_answers("How many?")
    assert command("generate", *WHO, *KEEP)[1] == stock_answers("Who?")


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_a_longer_document_replaces_the_file_and_a_shorter_one_does_not(command, tmp_path, family):
    folder, model, longer = saved_model(tmp_path / "model", family), tiny_model(family), DOCUMENT.rstrip() + " More."
    Path("longer.txt").write_text(longer)
    command("generate", *ASK, *KEEP, model=folder)
    assert "Saved" in command("generate", "--prompt-file", "longer.txt", *WHO, *KEEP, model=folder)[2]
    before = files()
    assert command("generate", *ASK, *KEEP, model=folder)[1] == stock_answers("How many?", model=model)
    assert command("chat", *ASK, *KEEP, model=folder)[1] == stock_answers("How many?", model=model)
    assert files() == before
    assert command("generate", *WHO, *KEEP, model=folder)[1] == stock_answers("Who?", document=longer, model=model)


def test_a_prompt_without_a_document_is_kept_until_one_extends_it(command):
    command("generate", "--prompt", DOCUMENT, *KEEP)
    before = files()
    assert computed(command("generate", "--prompt", DOCUMENT, *KEEP)[2])[0] < FEW
    _, out, err = command("generate", *WHO, *KEEP)
    assert out == stock_answers("Who?", document=None)
    assert "holds another prompt" in err
    assert files() == before


def test_a_very_short_document_is_not_mistaken_for_one_under_other_settings(command):
    Path("document.txt").write_text("Nine boats.")
    command("generate", *ASK, *KEEP)
    assert "--overwrite" not in command("generate", *ASK, *KEEP)[2]


def saved_without_notes(folder, text):
    model = AutoModelForCausalLM.from_pretrained(folder)
    with kvoffload.OffloadedCache(model) as cache:
        ids = torch.tensor([commands.tokenizer()(text)["input_ids"]])
        kvoffload.generate(model, **as_prompt(ids), cache=cache, max_new_tokens=1)
        cache.save("kv")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_with_only_the_documents_ids_is_gone_on_from(command, tmp_path, family):
    """The first release's command wrote such files."""
    folder, model = saved_model(tmp_path / "model", family), tiny_model(family)
    saved_without_notes(folder, f"<turn>{DOCUMENT}")
    Path("other.txt").write_text("Another text.")
    before = Path("kv").read_bytes()
    for arguments in (WHO, (*ASK[:2], *WHO), (*WHO, "--overwrite")):
        _, out, err = command("generate", *arguments, *KEEP, model=folder)
        assert out == stock_answers("Who?", model=model)
        assert computed(err)[0] < FEW
    outs = [command("chat", *KEEP, stdin=question, model=folder)[1] for question in ("One?", "Two?")]
    assert "".join(outs) == stock_answers("One?", "Two?", model=model)
    assert "another document" in command("generate", "--prompt-file", "other.txt", *KEEP, model=folder)[2]
    assert Path("kv").read_bytes() == before


def test_a_file_that_the_library_saved_after_an_answer_is_reused_and_kept(command, folder):
    saved_without_notes(folder, f"<turn>{DOCUMENT}\nWhy?<end><turn>Because.")
    before = files()
    assert "another document or prompt" in command("generate", *WHO, *KEEP)[2]
    _, out, err = command("generate", *ASK, *KEEP)
    assert out == stock_answers("How many?")
    assert computed(err)[0] < FEW
    assert files() == before


def test_a_template_with_the_date_is_reused_on_another_day(command, folder, tmp_path):
    dated, tokenizer = shutil.copytree(folder, tmp_path / "dated"), commands.tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%Y %j %f') }}" + tokenizer.chat_template
    tokenizer.save_pretrained(dated)
    command("generate", *ASK, *KEEP, model=dated)
    assert computed(command("generate", *ASK, *KEEP, model=dated)[2])[0] < FEW


def test_ctrl_c_while_the_document_is_read_keeps_what_was_read(command, monkeypatch):
    layer = type(tiny_model().model.layers[0])
    forward, chunks = layer.forward, []

    def interrupted(*arguments, **options):
        chunks.append(arguments[1].shape[1])
        if len(chunks) == 4 * 3 + 2:
            raise KeyboardInterrupt
        return forward(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(layer, "forward", interrupted)
        assert command("generate", *ASK, *KEEP, "--budget", "60kb", "--offload-folder", "spill")[0] == 130
    _, out, err = command("generate", *WHO, *KEEP)
    assert out == stock_answers("Who?")
    assert computed(err)[0] <= 233 - 3 * chunks[0]


def test_ctrl_c_during_the_answer_keeps_the_document(command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Printer, "put", lambda *arguments: (_ for _ in ()).throw(KeyboardInterrupt))
        assert command("generate", *ASK, *KEEP)[0] == 130
    assert computed(command("generate", *WHO, *KEEP)[2])[0] < FEW


@pytest.mark.parametrize("name", NAMED)
def test_quantized_weights_answer_again_from_their_file(command, tmp_path, name):
    folder = saved_model(tmp_path / "model", intermediate_size=128)  # bitsandbytes' CPU kernel needs whole blocks.
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=BitsAndBytesConfig(**NAMED[name]))
    runs = [command("generate", *ASK, *KEEP, "--quantization", name, model=folder) for _ in range(2)]
    assert runs[0][1] == runs[1][1] != ""
    assert computed(runs[1][2])[0] < FEW
    assert command("generate", *ASK, *KEEP, model=folder)[0] == 1
    if name == "bnb-4bit":  # 8-bit products depend on which tokens share a pass.
        assert runs[0][1] == stock_answers("How many?", model=model)


def test_an_adapter_answers_and_does_not_replace_the_base_models_file(command):
    expected = stock_answers("How many?", model=saved_adapter(tiny_model(), "lora"))
    assert expected != stock_answers("How many?")
    command("generate", *ASK, *KEEP)
    before = files()
    _, out, err = command("generate", *ASK, *KEEP, "--adapter", "lora")
    assert out in (expected, "")
    assert "--overwrite" in err
    assert files() == before
    assert command("generate", *ASK[2:], *KEEP, "--adapter", "lora", "--overwrite")[1] == expected
    _, out, err = command("generate", *ASK, *KEEP, "--adapter", "lora")
    assert out == expected
    assert computed(err)[0] < FEW


@pytest.mark.parametrize("changes", [{"num_hidden_layers": 2}, {"num_hidden_layers": 6}, {"head_dim": 32}])
def test_an_adapter_of_another_model_is_refused(command, changes):
    saved_adapter(tiny_model(**changes), "lora")
    status, out, err = command("generate", *ASK, "--adapter", "lora")
    assert (status, out) == (1, "")
    assert "does not fit this model" in err


def test_a_damaged_conversation_is_named_and_kept(command):
    command("chat", *ASK, *KEEP)
    assert json.loads(Path("kv.chat.json").read_text())["turns"][0]["question"] == "How many?"
    Path("kv.chat.json").write_text("[{")
    before = files()
    assert "kv.chat.json is not a saved conversation" in command("chat", *KEEP, stdin="Who?")[2]
    assert files() == before
    Path("kv").unlink()
    assert "kv.chat.json is not a saved conversation" in command("chat", *ASK, *KEEP)[2]
    assert Path("kv.chat.json").read_text() == "[{"
    assert command("chat", *ASK, *KEEP, "--overwrite")[1] == stock_answers("How many?")


@pytest.mark.parametrize("name", ["chat", "generate"])
def test_a_conversation_outlives_its_deleted_file(command, name):
    first = command("chat", *ASK, *KEEP)[1]
    Path("kv").unlink()
    assert command(name, *ASK[:2], *WHO, *KEEP)[0] == 0
    assert first + command("chat", *KEEP, stdin="Why?")[1] == stock_answers("How many?", "Why?")


def test_a_conversation_without_its_file_gives_way_only_to_overwrite(command):
    Path("other.txt").write_text("Another text.")
    command("chat", *ASK, *KEEP)
    Path("kv").unlink()
    before, other = files(), ("--prompt-file", "other.txt")
    for arguments in (("chat",), ("generate", *WHO), ("chat", *other), ("generate", *ASK, "--system", "Be brief.")):
        status, _, err = command(*arguments, *KEEP)
        assert (status, files()) == (1, before)
        assert "kv.chat.json holds its conversation" in err
    command("generate", *other, *WHO, *KEEP, "--overwrite")
    assert command("chat", *KEEP, stdin="Why?")[1] == stock_answers("Why?", document="Another text.")


@pytest.mark.parametrize("name", ["chat", "generate"])
def test_a_mistyped_file_is_said_to_have_no_document(command, name):
    status, out, err = command(name, *WHO, *KEEP, "--quiet")
    assert (status, out) == (0, stock_answers("Who?", document=None))
    assert "kv does not exist, so there is no document" in err
    assert ("there is no document" in command(name, *WHO, *KEEP, "--quiet")[2]) == (name == "generate")


def test_a_file_past_the_budget_gets_advice_that_works(command):
    command("generate", *ASK, *KEEP)
    arguments = ("generate", *WHO, *KEEP, "--budget", "60kb")
    status, _, err = command(*arguments)
    assert status == 1
    assert "--offload-folder" in err
    assert "--overwrite" not in err
    assert command(*arguments, "--offload-folder", "spill")[1] == stock_answers("Who?")


@pytest.mark.parametrize("family", FAMILIES)
def test_no_new_tokens_only_reads_and_saves(command, tmp_path, family):
    folder = saved_model(tmp_path / "model", family)
    status, out, err = command("generate", *ASK[:2], *KEEP, "--max-new-tokens", "0", model=folder)
    assert (status, out) == (0, "")
    assert computed(err)[0] > 200
    _, out, err = command("generate", *WHO, *KEEP, model=folder)
    assert out == stock_answers("Who?", model=tiny_model(family))
    assert computed(err)[0] < FEW


@pytest.mark.weights
@pytest.mark.parametrize("option", ["--quantization", "--adapter"])
def test_a_pretrained_model_answers_about_a_document_and_again_from_its_file(command, option):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    Path("document.txt").write_text("The lighthouse keeper is called Marta. She lives on an island with nine goats.")
    if option == "--adapter":
        saved_adapter(AutoModelForCausalLM.from_pretrained(name), "lora", lora_alpha=0.05)
    arguments = (
        "--prompt",
        "What is the keeper called?",
        *KEEP,
        option,
        "lora" if option == "--adapter" else "bnb-4bit",
    )
    first, second = command("generate", *ASK[:2], *arguments, model=name), command("generate", *arguments, model=name)
    assert "Marta" in first[1]
    assert first[1] == second[1]
    assert computed(second[2])[0] < FEW < computed(first[2])[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_chat_and_its_file_under_a_small_budget_on_gpus(machine, command, tmp_path, family):
    folder, arguments = saved_model(tmp_path / "model", family), (*KEEP, "--budget", "40kb")
    first = command("chat", *ASK, *arguments, stdin="And then?", model=folder)
    second = command("chat", *arguments, stdin="Who?", model=folder)
    assert first[1] + second[1] == stock_answers("How many?", "And then?", "Who?", model=tiny_model(family))
    assert "host 0 B" not in second[2]
    assert computed(second[2])[0] < 70


def test_the_commands_on_the_manuals_first_page_run(command, tmp_path):
    page = (Path(__file__).parents[1] / "docs/long-document.md").read_text().replace("\\\n", "")
    lines = [shlex.split(line)[1:] for line in page.splitlines() if line.startswith("kvoffload ")]
    folder = saved_model(tmp_path / "model", intermediate_size=128, max_position_embeddings=131_072)
    Path("book.txt").write_text(DOCUMENT)
    runs = [command(name, *arguments, stdin="Who?", model=folder) for name, _, *arguments in lines]
    assert [status for status, _, _ in runs] == [0] * 4
    assert all(computed(err)[0] < FEW for _, _, err in runs[2:])
