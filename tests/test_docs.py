"""The code in the README and the manual runs, on a tiny model in place of the one that it names."""

import contextlib
import re
from pathlib import Path

import pytest
import torch

from tests.models import tiny_model, tiny_tokenizer
from tests.ranks import launch
from tests.simulator import Machine

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def first_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model(num_hidden_layers=2).save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    Path("README.md").write_text("The keeper counted the boats. " * 5)
    return blocks(PAGES[0])[0].replace("HuggingFaceTB/SmolLM2-135M-Instruct", "model")


@pytest.mark.parametrize("num_gpus", [0, 2])
def test_the_examples_run(first_example, num_gpus):
    with Machine(num_gpus) if num_gpus else contextlib.nullcontext():
        names = {}
        exec(first_example, names)
        first = names["output"]
        for block in (block for page in PAGES[1:] for block in blocks(page) if not block.startswith("# torchrun")):
            exec(block, names)
            assert "int8" in block or torch.equal(names["output"], first[:, : names["output"].shape[1]])
            names["output"] = first


def test_the_torchrun_example_runs(first_example, tmp_path):
    (block,) = (block for page in PAGES for block in blocks(page) if block.startswith("# torchrun"))
    check = "assert output.tolist() == first[:, : output.shape[1]].tolist()"
    (tmp_path / "script.py").write_text("\n".join([first_example, "first = output", block, check]))
    assert launch(tmp_path, 2, "script") == [{"script": "passed"}] * 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https://)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
