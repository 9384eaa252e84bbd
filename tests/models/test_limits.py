"""A damaged config.json is refused before anything is built."""

import json
import shutil

import pytest

import colofast
from colofast.models import DepthPilotConfig, EndoGenConfig, VQTokenizerConfig
from colofast.specs.colodiff import DEMO_FOLDER


@pytest.mark.parametrize(
    "change", [{"depth": 10**7}, {"width": 12 * 10**9}, {"frames": 10**9}, {"latent_size": [8, 8 * 10**8]}], ids=str
)
def test_a_saved_model(tmp_path, change):
    path = shutil.copytree(DEMO_FOLDER, tmp_path / "model") / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"model": config["model"] | change}))
    with pytest.raises(ValueError, match=f"config.json cannot be used: {next(iter(change))} must be at most"):
        colofast.load(path.parent)


@pytest.mark.parametrize(
    ("config", "change"),
    [
        (EndoGenConfig, {"depth": 10**7}),
        (EndoGenConfig, {"vocab_size": 10**10}),
        (VQTokenizerConfig, {"res_blocks": 10**6}),
        (VQTokenizerConfig, {"widths": [32] * 1000}),
        (VQTokenizerConfig, {"widths": [32 * 10**6]}),
        (DepthPilotConfig, {"depth_width": 10**9}),
        (DepthPilotConfig, {"unet": {"layers_per_block": 10**6}}),
        (DepthPilotConfig, {"unet": {"transformer_layers_per_block": [[1, 10**6]]}}),
    ],
)
def test_the_other_models(config, change):
    with pytest.raises(ValueError, match="at most"):
        config(**change)
