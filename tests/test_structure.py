"""What is known of other libraries, of families and of pipelines is each kept in one place. A token's way is short."""

import ast
import re
import sys
from pathlib import Path

import pytest
import torch
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

import kvoffload
from device_maps import compat
from kvoffload import KVOffloadError, OffloadedCache
from tests.models import on_gpus, prompt, tiny_model

ROOT = Path(__file__).parents[1]
TREES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text())
    for package in ("kvoffload", "device_maps")
    for path in (ROOT / package).rglob("*.py")
}
# Documented by Python, or keys of torchao's settings in a checkpoint's config.
PUBLIC = {"_replace", "_asdict", "_fields", "_make", "_exit", "_data", "_type", "_default"}


def names_in(tree):
    yield from strings_in(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr


def strings_in(tree):
    return (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str))


def files_with(is_wanted, among=names_in):
    found = {path: set(filter(is_wanted, among(tree))) for path, tree in TREES.items()}
    return {path: names for path, names in found.items() if names}


def test_private_names_of_other_libraries_are_only_in_compat():
    own = PUBLIC.union(*(defined_in(tree) for path, tree in TREES.items() if path != "device_maps/compat.py"))
    found = files_with(lambda name: re.fullmatch(r"_[a-zA-Z](\w*[^_\W])?", name) and name not in own)
    assert len(found.pop("device_maps/compat.py")) > 20
    assert found == {}


def test_family_names_are_only_in_families():
    families = set(CONFIG_MAPPING_NAMES)
    found = files_with(families.__contains__, strings_in)
    assert found.pop("kvoffload/hf/families.py")
    assert found == {}


def test_only_the_pipeline_package_asks_whether_a_model_is_pipelined():
    found = files_with({"pipeline_stage", "pp_size", "PipelineRanks", "stage_of", "local_layers"}.__contains__)
    assert {path.rpartition("/")[0] for path in found} == {"kvoffload/pipeline"}


@pytest.mark.parametrize("decode", ["auto", "host", "prefetch"])
def test_an_offloaded_token_takes_a_short_way(machine, decode):
    model = on_gpus(tiny_model(num_hidden_layers=2), [0])
    cache, inputs = OffloadedCache(model, budget=150_000, decode=decode), prompt(300, device="cuda:0")
    kvoffload.generate(model, **inputs, cache=cache, max_new_tokens=20, draft=False)
    assert cache.stats().host_bytes > cache.stats().tokens * 100
    steps = []
    for _ in range(5):
        steps.append(files := [])
        sys.setprofile(lambda frame, event, _, files=files: event == "call" and files.append(frame.f_code.co_filename))
        try:
            model(inputs["input_ids"][:, :1], cache=cache)
        finally:
            sys.setprofile(None)
    own = {str(ROOT / path) for path in TREES}
    # The median step, since now and then one moves a block or plans again.
    calls = sorted(([file for file in files if file in own] for files in steps), key=len)[2]
    assert 10 < len(set(calls)) <= 20
    assert len(calls) <= 400


def test_a_missing_name_is_one_error_with_the_versions():
    with pytest.raises(
        KVOffloadError, match=rf"`_gone.away`.*torch {re.escape(torch.__version__[:4])}.*transformers 5"
    ):
        compat.find(torch, "_gone.away")
