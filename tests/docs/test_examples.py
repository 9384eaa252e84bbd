"""The scripts in examples/."""

import runpy
from pathlib import Path

import pytest
import torch

from colofast.data import open_dataset

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(script):
    return runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")


def test_patching_a_model():
    found = run("patch_model.py")
    assert found["report"].swapped and found["comparison"].forward.error < 1e-4


def test_comparing_back_ends():
    errors = run("compare_backends.py")["errors"]
    assert len(errors) == 2 and 0 < max(errors.values()) < (1e-2 if torch.cuda.is_available() else 1e-5)


def test_making_a_synthetic_dataset():
    pytest.importorskip("av")
    run("synthetic_dataset.py")
    findings = sorted(clip.labels["finding"] for clip in open_dataset("synthetic").clips)
    assert findings == sorted(2 * ["normal", "polyp", "colitis"])
