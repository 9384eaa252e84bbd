"""What an earlier release saved keeps opening, and keeps giving the same clip."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import colofast
from colofast.models import DepthPilot, DepthPilotConfig
from tests.checks import relative_error

FIXTURE = Path(__file__).parents[1] / "fixtures" / "depthpilot_v2"


def write_base(folder):
    """The stored configuration, with weights from a formula: even the smallest UNet is too large to commit."""
    shutil.copytree(FIXTURE / "base", folder)
    with torch.device("meta"):
        model = DepthPilot(DepthPilotConfig(**json.loads((folder / "config.json").read_text())["model"]))
    weights = {
        name: ((torch.arange(value.numel()) + len(name)) ** 2 % 61 - 30).view(value.shape) / 256
        for name, value in model.state_dict().items()
    }
    save_file(weights, folder / "model.safetensors")
    return folder


def sample(pipe):
    ramp = torch.arange(3 * 3 * 8 * 8)
    depth, image = (1.0 + ramp[:192] % 13).view(3, 8, 8), (ramp[:192] * 7 % 256).view(8, 8, 3).byte()
    return pipe(depth, image, latents=ramp.sin().view(1, 3, 3, 8, 8), num_inference_steps=3).latents


def test_stored_adapter_finds_its_base_and_gives_the_same_clip(tmp_path):
    pipe = colofast.load(FIXTURE / "adapter", "cpu", base=write_base(tmp_path / "base"))
    assert relative_error(sample(pipe), load_file(FIXTURE / "expected.safetensors")["latents"]) < 1e-4
