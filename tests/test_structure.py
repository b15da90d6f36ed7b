"""What is known of other libraries' internals, and of particular families, is each kept in one module."""

import ast
import re
from pathlib import Path

import pytest
import torch
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from device_maps import compat
from kvoffload import KVOffloadError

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


def test_a_missing_name_is_one_error_with_the_versions():
    with pytest.raises(
        KVOffloadError, match=rf"`_gone.away`.*torch {re.escape(torch.__version__[:4])}.*transformers 5"
    ):
        compat.find(torch, "_gone.away")
