"""From frame folders to a model that samples, on the `device` fixture with a tiny random VAE."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import colofast
from colofast.data import Clip, write_dataset
from colofast.models import ColoDiff, FrameCodec
from colofast.store import load_model
from colofast.training import train_colodiff
from tests.clips import files_in, flat_clip, write_class_folders, write_frames, write_tiny_vae

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "run_v1"


@pytest.fixture(scope="module")
def vae(tmp_path_factory):
    return write_tiny_vae(tmp_path_factory.mktemp("vae"))


@pytest.fixture
def data(tmp_path):
    return write_class_folders(tmp_path / "data")


@pytest.fixture
def train(tmp_path, vae, data, device):
    def run(name, data=data, **options):
        small = {"preset": "tiny", "vae": vae, "height": 8, "width": 8, "frames": 4, "batch_size": 2, "steps": 2}
        defaults = {} if options.get("resume") else small | ({"preset": None} if "init" in options else {})
        place = {"device": device, "cache": tmp_path / "cache", "progress": False}
        return train_colodiff(data, tmp_path / name, **place | defaults | options)

    return run


def weights(folder):
    return load_model(folder).model.state_dict()


def test_loss_falls_and_each_label_gives_its_own_clip(train, tmp_path, vae, device):
    log = train("run", steps=150, batch_size=4, learning_rate=2e-3, log_every=25).log
    assert log[-1]["loss"] < log[0]["loss"] / 3
    pipe = colofast.load(tmp_path / "run", device=device)
    assert pipe.model.config.attributes == {"label": ("normal", "polyp")}
    result = pipe(label=["normal", "polyp"], generator=torch.Generator().manual_seed(0), progress=False)
    assert result.frames.shape == (2, 4, 8, 8, 3)
    codec = FrameCodec.load(vae)
    truth = torch.stack([codec.encode(flat_clip(4, colour, 8, 8))[0] for colour in ((0, 0, 250), (250, 0, 0))])
    distance = torch.cdist(result.latents.cpu().flatten(1), truth.flatten(1))  # (generated, true)
    assert (distance.diagonal() < distance.fliplr().diagonal() / 2).all()


def test_resumed_run_keeps_its_options_and_equals_an_unbroken_one(train, tmp_path, vae, monkeypatch):
    options = {"learning_rate": 3e-3, "seed": 5, "save_every": 2, "learn_prototypes": False, "holdout": 0.25}
    whole = train("whole", steps=4, **options)
    monkeypatch.delattr(FrameCodec, "encode")  # from here on, the cache must serve
    train("parts", steps=2, **options)
    parts = train("parts", steps=4, resume=True, vae=shutil.copytree(vae, tmp_path / "moved"))
    assert parts.log == whole.log
    assert (len(parts.data["training_groups"]), len(parts.data["held_out_groups"])) == (3, 1)
    assert "held_out_loss" in parts.log[-1]
    torch.testing.assert_close(weights(tmp_path / "parts"), weights(tmp_path / "whole"), rtol=0, atol=0)
    assert train("other", steps=4, **options | {"seed": 6}).log != whole.log


def test_resume_refuses_other_options_vae_and_data(train, tmp_path, data):
    train("run")
    before = files_in(tmp_path / "run")
    for options, message in [
        ({"frames": 3}, "trained with frames 4, and cannot resume with 3"),
        ({"steps": 1}, "already at step 2"),
        ({"vae": write_tiny_vae(tmp_path / "other", seed=1)}, "not the one that"),
        ({"stpes": 1}, "unknown option 'stpes'"),
    ]:
        with pytest.raises(ValueError, match=message):
            train("run", resume=True, **options)
    (data / "polyp" / "p1").rename(data / "normal" / "p1")
    with pytest.raises(ValueError, match="clips or labels"):
        train("run", resume=True, steps=4)
    assert files_in(tmp_path / "run") == before


def test_vae_that_changes_in_place_is_not_served_old_latents(train, tmp_path):
    for seed in range(2):
        train(f"run{seed}", vae=write_tiny_vae(tmp_path / "vae", seed), steps=1)
    assert len(list((tmp_path / "cache").iterdir())) == 2 * 4


def test_init_at_a_new_size_with_new_labels(train, tmp_path, data):
    train("first", learning_rate=1e-2, steps=4)
    (data / "normal").rename(data / "ulcer")
    train("second", init=tmp_path / "first", vae=None, height=8, width=16, frames=3, learning_rate=0, steps=1)
    first, second = load_model(tmp_path / "first").model, load_model(tmp_path / "second").model
    assert (second.config.latent_size, second.config.frames) == ((4, 8), 3)
    assert second.config.attributes == {"label": ("polyp", "ulcer")}
    assert torch.equal(second.head.weight, first.head.weight)
    assert torch.equal(second.prototypes[0].weight[0], first.prototypes[0].weight[1])


def test_init_from_a_latte_file_grows_into_a_colodiff(train, tmp_path, shared):
    path = shared / "conformance" / "latte.pt"
    train("run", init=path, num_heads=2, learning_rate=0, steps=1)
    model = load_model(tmp_path / "run").model
    assert (model.config.content_embed, model.config.learn_variance) == (True, False)
    assert torch.equal(model.modulation.weight, ColoDiff.from_checkpoint(path, 2).modulation.weight)


def test_dataset_with_two_attributes_a_split_and_a_frame_interval(train, tmp_path):
    rows = [
        Clip("clips/1", "a", {"finding": "polyp", "modality": "nbi"}),
        Clip("clips/2", "b", {"finding": "normal"}),
        Clip("clips/3", "c", {"finding": "ulcer"}, "val"),
    ]
    write_dataset(tmp_path / "set", [(row, flat_clip(8)) for row in rows], fps=25, synthetic=True)
    state = train("run", data=tmp_path / "set", frame_interval=2, gradient_checkpointing=True)
    model, _, fps = load_model(tmp_path / "run")
    assert model.config.attributes == {"finding": ("normal", "polyp"), "modality": ("nbi",)}
    assert (fps, state.data["held_out_groups"]) == (12.5, ["c"])


def test_clips_without_labels_train_an_unconditional_model(train, tmp_path, data):
    train("run", data=data / "polyp")
    assert colofast.load(tmp_path / "run")(num_inference_steps=2, progress=False).frames.shape == (1, 4, 8, 8, 3)


def test_short_clips_are_left_out_with_their_class(train, tmp_path, data):
    write_frames(data / "ulcer" / "brief", flat_clip(3))
    with pytest.warns(UserWarning, match="fewer than 4 frames: ulcer/brief"):
        train("run")
    assert load_model(tmp_path / "run").model.config.attributes == {"label": ("normal", "polyp")}


def test_version_1_of_the_training_state_resumes(train, tmp_path, vae):
    """The fixture is step 2 of a model of width 4. Its digests are renewed: other releases write other PNG bytes."""
    run = shutil.copytree(VERSION_1, tmp_path / "run")
    state_path = run / "checkpoints" / "step-00000002" / "state.json"
    stored = json.loads(state_path.read_text())
    state_path.write_text(json.dumps(stored | {"data": train("probe").data}))
    state = train("run", resume=True, steps=3, vae=vae)
    assert (state.step, state.samples, state.log[0]) == (3, 6, stored["log"][0])
