import json
import shutil

import numpy as np
import pytest
import torch

import colofast
from colofast.models import FrameCodec
from colofast.store import folders, load_model
from tests.models.subjects import random_model


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config, sort_keys=True))


def test_round_trip_even_with_sorted_keys(pipe, tmp_path):
    pipe.model = random_model(attributes={"z": ("é", "b"), "a": ("c",)})
    pipe.save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: None)
    loaded = colofast.load(tmp_path, "cpu")
    assert (loaded.model.config, loaded.fps, loaded.dtype) == (pipe.model.config, 12.5, torch.float32)
    latents = torch.randn(1, 3, 4, 4, 6)
    assert np.array_equal(loaded("é", latents=latents).frames, pipe("é", latents=latents).frames)


def test_saving_replaces_nothing_unasked_and_leaves_other_files(pipe, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    pipe.save_pretrained(tmp_path)
    pipe.fps = 30
    with pytest.raises(ValueError, match="already exists"):
        pipe.save_pretrained(tmp_path)
    assert load_model(tmp_path).fps == 12.5
    pipe.save_pretrained(tmp_path, overwrite=True)
    assert load_model(tmp_path).fps == 30
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors", "notes.txt"]


def test_a_failed_save_leaves_nothing(pipe, tmp_path, monkeypatch):
    def full_disk(weights, path):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(folders, "save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        pipe.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_model_that_could_not_be_loaded_is_not_saved(pipe, tmp_path):
    pipe.model.head = torch.nn.Sequential(pipe.model.head)
    with pytest.raises(ValueError, match="merge or remove adapters"):
        pipe.save_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "model.safetensors").write_bytes(b"\0" * 20), "model.safetensors is damaged"),
        (lambda f: (f / "model.safetensors").unlink(), "model.safetensors is not a file"),
        (lambda f: (f / "config.json").write_text("{"), "cannot read"),
        (lambda f: (f / "config.json").write_text("{}"), "not a colofast model"),
        (lambda f: edit_config(f, lambda c: c.update(format_version=4)), "format version 4.*upgrade colofast"),
        (lambda f: edit_config(f, lambda c: c.pop("vae")), "'vae' is missing"),
        (lambda f: edit_config(f, lambda c: c["model"].update(depth=3)), "do not fit its config.json"),
        (lambda f: edit_config(f, lambda c: c.update(vae=str(f))), "cannot load the VAE"),
        (shutil.rmtree, "there is no model folder"),
    ],
)
def test_damage_gets_one_line(pipe, tmp_path, damage, message):
    pipe.save_pretrained(tmp_path)
    damage(tmp_path)
    with pytest.raises(ValueError, match=message) as caught:
        colofast.load(str(tmp_path))
    assert "\n" not in str(caught.value)


def test_a_hub_id_is_downloaded_without_its_other_files(pipe, tmp_path, monkeypatch):
    asked = []
    pipe.save_pretrained(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *a, **k: asked.append((a, k)) or tmp_path)
    assert colofast.load("owner/model").fps == 12.5
    assert asked == [(("owner/model",), {"allow_patterns": ["config.json", "model.safetensors", "parts/*"]})]


def test_encoding_is_the_scaled_posterior(vae_folder):
    from diffusers import AutoencoderKL

    frames = torch.randint(256, (3, 32, 48, 3), dtype=torch.uint8)
    posterior = AutoencoderKL.from_pretrained(vae_folder).encode(frames.permute(0, 3, 1, 2) / 127.5 - 1).latent_dist
    expected = 0.18215 * posterior.mean, 0.18215 * posterior.std
    torch.testing.assert_close(FrameCodec.load(vae_folder).encode(frames), expected)
