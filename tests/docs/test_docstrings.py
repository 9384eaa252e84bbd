"""The `>>>` examples in the package's docstrings."""

import doctest
from importlib import import_module
from pathlib import Path

import pytest
import torch

import colofast

ROOT = Path(__file__).parents[2]
MODULES_WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in ROOT.glob("colofast/**/*.py")
    if ">>> " in path.read_text("utf-8")
)


@pytest.mark.parametrize("name", MODULES_WITH_EXAMPLES)
def test_docstrings(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch, "colofast": colofast, "ops": colofast.ops}
    failed, attempted = doctest.testmod(import_module(name), extraglobs=names, verbose=False)
    assert attempted and not failed
