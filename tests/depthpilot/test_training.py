import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import colofast
from colofast.cli import main
from colofast.data import read_frames
from colofast.data.phantom import write_phantom
from colofast.store import load_model
from colofast.training import train_depthpilot
from colofast.training.depthpilot.train import denoising_loss
from colofast.training.trainer import Trainer
from tests.clips import files_in, write_class_folders, write_tiny_vae
from tests.depthpilot.subjects import some_depth, some_image, write_vision_model

FROM_SCRATCH = {"preset": "tiny", "vae": "none", "image_encoder": "none", "frames": 2, "height": 4, "width": 4}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phantom") / "data"
    write_phantom(folder, 3, frames=3, height=17, width=17)  # at an odd size, as frames and not videos
    return folder


def train(data, output, **options):
    defaults = {"steps": 2, "batch_size": 2, "learning_rate": 1e-3, "holdout": 0, "progress": False}
    return train_depthpilot(data, output, cache=data.parent / "cache", **defaults | options)


def weights(run):
    return load_model(run).model.state_dict()


def command(*parts):
    return main([word for part in parts for word in (part.split() if isinstance(part, str) else [str(part)])])


@pytest.fixture(scope="module")
def first_stage(data):
    train(data, data.parent / "first", stage=1, **FROM_SCRATCH)
    return data.parent / "first"


@pytest.fixture(scope="module")
def second_stage(data, first_stage):
    train(data, data.parent / "second", base=first_stage, steps=10)
    return data.parent / "second"


def test_stage_two_changes_all_of_the_adapter_and_nothing_else(data, first_stage, second_stage, tmp_path):
    train(data, tmp_path / "start", base=first_stage, steps=1, learning_rate=0)
    start, base = load_model(tmp_path / "start").model, weights(first_stage)
    x = torch.randn(2, 64, 3, 3)
    assert start.gamma == 0 and torch.equal(start.asd["mid_block"](x), x)
    assert start.encode_depth(torch.randn(1, 2, 4, 4)).std() > 0.1

    # Saved whole, so that the UNet which is compared is the one that was in training.
    train(data, tmp_path / "whole", init=first_stage, stage=2, steps=10, weight_decay=0)
    after = load_file(tmp_path / "whole" / "model.safetensors")
    assert all(name.startswith("unet.") and torch.equal(after[name], value) for name, value in base.items())
    assert [name for name, value in start.adapter_state().items() if torch.equal(after[name], value)] == [
        name for name in start.adapter_state() if name.endswith("kan.grid")
    ]
    assert load_file(second_stage / "model.safetensors").keys() == after.keys() - base.keys()


@pytest.mark.parametrize("stage", ["1", "2", "joint"])
def test_killed_run_resumes_to_the_same_weights(data, first_stage, tmp_path, monkeypatch, stage):
    start = {"base": first_stage} if stage == "2" else FROM_SCRATCH
    options = start | {"stage": stage, "steps": 4, "save_every": 2, "optimizer": "muon" if stage == "1" else "adamw"}
    options["device"] = "cpu"  # where backward passes are deterministic
    train(data, tmp_path / "unbroken", **options)

    def step_or_die(self, batch, step, real=Trainer.step):
        if step == 3:
            raise SystemExit
        return real(self, batch, step)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Trainer, "step", step_or_die)
        train(data, tmp_path / "killed", **options)
    torch.manual_seed(99)
    assert train(data, tmp_path / "killed", resume=True, **options).step == 4
    torch.testing.assert_close(weights(tmp_path / "killed"), weights(tmp_path / "unbroken"), rtol=0, atol=0)


def test_an_adapter_outlives_more_training_of_its_base(data, tmp_path):
    train(data, tmp_path / "first", stage=1, **FROM_SCRATCH)
    train(data, tmp_path / "second", base=tmp_path / "first")
    base, adapted = weights(tmp_path / "first"), weights(tmp_path / "second")
    train(data, tmp_path / "first", resume=True, steps=8, save_every=2)
    assert not torch.equal(weights(tmp_path / "first")["unet.conv_in.weight"], base["unet.conv_in.weight"])
    torch.testing.assert_close(weights(tmp_path / "second"), adapted, rtol=0, atol=0)
    assert train(data, tmp_path / "second", resume=True, steps=3).step == 3


def test_gradient_checkpointing_saves_memory_and_gives_the_same_weights(data, svd_folder, tmp_path):
    saved = {}
    for name, checkpointing in ("kept", False), ("recomputed", True):
        sizes = saved[name] = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, sizes=sizes: sizes.append(x.numel()) or x, lambda x: x):
            options = {"height": 8, "width": 8, "frames": 2, "reference_latent": True, "device": "cpu"}
            train(data, tmp_path / name, base=svd_folder, gradient_checkpointing=checkpointing, **options)
    assert sum(saved["recomputed"]) < sum(saved["kept"])
    torch.testing.assert_close(weights(tmp_path / "recomputed"), weights(tmp_path / "kept"))
    assert json.loads((tmp_path / "kept" / "config.json").read_text())["base"]["name"] == str(svd_folder.resolve())


def test_clips_without_depth(tmp_path, estimator_folder):
    videos = write_class_folders(tmp_path / "videos", 1)
    parts = {"vae": write_tiny_vae(tmp_path / "vae"), "image_encoder": write_vision_model(tmp_path / "vision")}
    options = FROM_SCRATCH | parts | {"height": 8, "width": 8}
    with pytest.warns(UserWarning, match="no depth, so this is stage 1"):
        train(videos, tmp_path / "first", **options)
    with pytest.raises(ValueError, match=r"have no depth: normal/n0.*--depth-model"):
        train(videos, tmp_path / "second", base=tmp_path / "first", stage=2)
    train(videos, tmp_path / "second", base=tmp_path / "first", depth_model=estimator_folder)
    assert weights(tmp_path / "second")["gamma"] != 0
    arguments = "--depth", videos / "polyp" / "p0", "--depth-model", estimator_folder, "-o", tmp_path / "clip"
    assert command("generate --steps 1 --model", tmp_path / "second", *arguments) == 0


def test_changed_depth_is_neither_taken_from_the_cache_nor_resumed_on(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    path = copy / "depth" / "0001.npy"
    maps = np.load(path)
    path.unlink()
    path.with_suffix("").mkdir()
    for number, values in enumerate(maps):
        np.save(path.with_suffix("") / f"{number}.npy", values)
    train(copy, tmp_path / "run", **FROM_SCRATCH)
    np.save(path.with_suffix("") / "0.npy", maps[0] * 2)
    with pytest.raises(ValueError, match="not those that"):
        train(copy, tmp_path / "run", resume=True)
    (path.with_suffix("") / "2.npy").unlink()
    with pytest.warns(UserWarning, match="0001 ends before frame 3"):
        train(copy, tmp_path / "other", **FROM_SCRATCH)


def test_ablations_train_from_the_command_line(data, first_stage, tmp_path):
    for flag, kept in ("--no-pda", {"asd"}), ("--no-asd", {"gamma", "depth_encoder"}):
        options = "--steps 1 --batch-size 1 --holdout 0 --cache", tmp_path / "cache", "-o", tmp_path / flag
        assert command("train depthpilot", data, flag, "--base", first_stage, *options) == 0
        assert {name.split(".")[0] for name in load_file(tmp_path / flag / "model.safetensors")} == kept


def test_bad_options_lose_nothing(data, first_stage, second_stage, tmp_path):
    before = files_in(first_stage)
    refused = {
        "needs a trained one": FROM_SCRATCH | {"stage": 2},
        "unknown stage": {"stage": 3},
        "leave out --preset": {"base": first_stage, "preset": "tiny"},
        "nothing to train": {"base": first_stage, "pda": False, "asd": False},
        "without depth": {"stage": 1, "depth_model": "any"},
        "is an adapter": {"base": second_stage},
        "channels": {"base": first_stage, "vae": write_tiny_vae(tmp_path / "vae")},
    }
    for message, options in refused.items():
        with pytest.raises(ValueError, match=message):
            train(data, tmp_path / "run", **options)
    with pytest.raises(ValueError, match="holds the base"):
        train(data, first_stage, base=first_stage, overwrite=True)
    assert not (tmp_path / "run").exists() and files_in(first_stage) == before


@pytest.mark.filterwarnings("ignore:this model was trained at")
def test_simcol3d_runs_through_generate_as_it_is(shared, second_stage, tmp_path):
    folder = shared / "data" / "simcol3d"
    options = "--frames 10 --size 8x8 --steps 2 --side-by-side --depth", folder, "--image", folder
    assert command("generate --model", second_stage, *options, "-o", tmp_path / "clip") == 0
    assert np.stack(list(read_frames(tmp_path / "clip"))).shape == (10, 8, 16, 3)


def test_generate_gives_what_the_library_does_and_records_no_path(second_stage, tmp_path, capsys):
    np.save(tmp_path / "patient.npy", some_depth())
    Image.fromarray(some_image()).save(tmp_path / "patient.png")
    inputs = "--depth", tmp_path / "patient.npy", "--image", tmp_path / "patient.png"
    options = "--inverse-depth --depth-start 1 --steps 2 --seed 5 --device cpu -o", tmp_path / "clip"
    assert command("generate --model", second_stage, *inputs, *options) == 0
    pipe, generator = colofast.load(second_stage, "cpu"), torch.Generator().manual_seed(5)
    expected = pipe(some_depth()[1:], some_image(), inverse_depth=True, num_inference_steps=2, generator=[generator])
    assert np.array_equal(list(read_frames(tmp_path / "clip")), expected.frames[0])
    comment = Image.open(tmp_path / "clip" / "frame_0000.png").info["Comment"]
    assert "Synthetic" in comment and "seed=5" in comment and "patient" not in comment

    assert command("generate --model", second_stage, "--depth", tmp_path / "patient.png", "-o", tmp_path / "x.gif") == 1
    assert "colour-mapped" in " ".join(capsys.readouterr().err.split())


@pytest.mark.gpu
def test_full_size_stage_two_fits_in_24_gb(device):
    from accelerate import Accelerator

    from bench.cases.depthpilot import SETTINGS, random_batch, random_model
    from colofast.options.training import LoopSettings
    from colofast.training.trainer import Objective

    held = torch.cuda.memory_allocated()
    model = random_model(SETTINGS["gpu"], device)
    model.unet.enable_gradient_checkpointing()
    trainer = Trainer(Objective(model, denoising_loss, None), LoopSettings(batch_size=1), Accelerator(), device)
    torch.cuda.reset_peak_memory_stats()
    losses = [trainer.step(random_batch(SETTINGS["gpu"], 1024, device), step) for step in range(2)]
    assert losses[-1].isfinite()
    assert torch.cuda.max_memory_allocated() - held < 22e9  # the CUDA context takes some of the 24
