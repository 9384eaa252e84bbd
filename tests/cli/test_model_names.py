"""What `generate` and `convert` do with each kind of model name. EndoGen's are in test_released_endogen.py."""

from pathlib import Path

import pytest
import torch

from colofast.cli import main
from colofast.data import read_frames
from colofast.store import save_model, sources
from colofast.store.folders import read_description, read_folder_weights
from tests.models.subjects import random_model

ADAPTER = Path(__file__).parents[1] / "fixtures" / "depthpilot_v2" / "adapter"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_generate_defaults_to_the_demo_and_refuses_another_models_options(tmp_path, monkeypatch, capsys):
    save_model("shipped", random_model(channels=3), 8, vae="none")
    monkeypatch.setitem(sources.BUILT_IN, "demo", tmp_path / "shipped")
    for _ in range(2):  # the second time, there is a folder called demo that holds no model
        assert main(["generate", "--steps", "1", "-o", "demo", "--overwrite"]) == 0
    assert len(list(read_frames("demo"))) == 3
    for option, message in ("--top-k=5", "--top-k does not apply to ColoDiff"), ("--tokenizer=vq", "not tokenizer"):
        assert main(["generate", option, "-o", "a.gif"]) == 1
        assert message in capsys.readouterr().err


def test_convert_copies_an_adapter_without_opening_its_base():
    assert main(["convert", str(ADAPTER), "--precision", "fp16", "--fps", "3", "-o", "copy"]) == 0
    assert read_description("copy") == read_description(ADAPTER) | {"fps": 3}
    weights = read_folder_weights(ADAPTER)
    expected = {name: x if name.endswith(".grid") else x.half() for name, x in weights.items()}
    torch.testing.assert_close(read_folder_weights("copy"), expected, rtol=0, atol=0)
