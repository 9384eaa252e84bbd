"""What every `train` command shares, tried on ColoDiff in pixels."""

import json
from collections import Counter

import numpy as np
import pytest
import torch

from colofast.data import Clip, fit_frame, write_dataset
from colofast.specs import SPECS
from colofast.store import load_model
from colofast.training import train_colodiff
from colofast.training.config_files import recipe_for, shipped_configs
from colofast.training.examples.batches import draw_sample
from colofast.training.examples.windows import BalancedExamples, Windows
from colofast.training.runs.folder import RunFolder
from colofast.training.session import Session
from colofast.training.trainer import Trainer
from tests.clips import files_in, flat_clip, write_class_folders, write_frames
from tests.recordings import is_only_tissue, screen, tissue


@pytest.fixture
def train(tmp_path):
    write_class_folders(tmp_path / "data")

    def run(name, data="data", **options):
        small = {"preset": "tiny", "vae": "none", "height": 8, "width": 8, "frames": 4, "batch_size": 2, "steps": 2}
        place = {"device": "cpu", "cache": tmp_path / "cache", "progress": False, "sample_every": 0}
        return train_colodiff(
            tmp_path / data, tmp_path / name, **place | ({} if "resume" in options else small) | options
        )

    return run


@pytest.fixture
def pixels(tmp_path):
    """The training clips of a folder, as the frames that a model is given."""

    def encode(data, **options):
        session = Session(SPECS["ColoDiff"], tmp_path / data, tmp_path / "run", cache=tmp_path / "cache", **options)
        return session.encode(np.asarray, "pixels", 24, 24, 4).training

    return encode


def weights(folder):
    return load_model(folder).model.state_dict()


def test_raw_video_is_cropped_and_a_synthetic_dataset_is_not(tmp_path, pixels):
    frames = screen(tissue(6))
    write_frames(tmp_path / "raw" / "a", frames)
    (write_frames(tmp_path / "raw" / "torn", frames) / "5.png").write_bytes(b"")
    with pytest.warns(UserWarning, match=r"left out.*5\.png"):
        ((_, encoded),) = pixels("raw")
    assert is_only_tissue(encoded.read(0, 6))
    for synthetic in True, False:
        write_dataset(tmp_path / str(synthetic), [(Clip("a", "a"), frames)], fps=8, synthetic=synthetic)
    assert is_only_tissue(pixels("False")[0][1].read(0, 6))
    for clips in pixels("True"), pixels("False", clean=False):
        np.testing.assert_array_equal(clips[0][1].read(0, 6), [fit_frame(frame, 24, 24) for frame in frames])


def test_run_from_before_cropping_goes_on_uncropped(tmp_path, train):
    write_frames(tmp_path / "raw" / "train" / "polyp" / "a", screen(tissue(5)))  # its class was "train" then
    train("whole", "raw", steps=4, clean=False, layout="plain")
    train("old", "raw", clean=False, layout="plain")
    path = tmp_path / "old" / "checkpoints" / "step-00000002" / "state.json"
    state = json.loads(path.read_text()) | {"format_version": 1}
    del state["best_step"], state["recipe"]["clean"], state["recipe"]["crop"], state["recipe"]["layout"]
    del state["recipe"]["screen"], state["recipe"]["patient"], state["recipe"]["reads_as_before"]
    path.write_text(json.dumps(state))
    with pytest.raises(ValueError, match="trained with clean False"):
        train("old", "raw", resume=True, clean=True)
    with pytest.warns(UserWarning, match="began without cropping"):
        train("old", "raw", resume=True, steps=4, cache=tmp_path / "empty")
    torch.testing.assert_close(weights(tmp_path / "old"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_early_stopping_keeps_the_best_model_and_counts_across_a_resume(tmp_path, train, monkeypatch):
    losses = iter([5.0, 3.0, 4.0, 3.0, 3.5, 2.0, 9.0])
    monkeypatch.setattr(Trainer, "evaluate", lambda *_: next(losses))
    train("run", steps=3, save_every=1, patience=3, holdout=0.25, learning_rate=0.01)
    state = train("run", resume=True, steps=50)
    assert (state.step, state.best_step) == (5, 2)
    checkpoints = sorted((tmp_path / "run" / "checkpoints").iterdir())
    assert [path.name[-1] for path in checkpoints] == ["2", "4", "5"]
    best, _, last = ((path / "model.safetensors").read_bytes() for path in checkpoints)
    assert (tmp_path / "run" / "model.safetensors").read_bytes() == best != last
    assert train("run", resume=True).step == 5
    state = train("run", resume=True, patience=4, steps=7)
    assert (state.step, state.best_step) == (7, 6)


def test_held_out_loss_does_not_depend_on_the_batch(train):
    options = {"holdout": 0.25, "learning_rate": 0, "steps": 1, "validation_samples": 7}
    first, second = (train(f"run{size}", batch_size=size, **options).log[0]["held_out_loss"] for size in (1, 4))
    assert first == pytest.approx(second, rel=1e-5)


def test_balancing_draws_a_rare_class_as_often_and_covers_the_common_one(tmp_path, pixels):
    class Names(Windows):
        def draw(self, position, rng):
            return self.window(position, rng)[0].video

    for number in range(10):
        write_frames(tmp_path / "data" / ("common" if number else "rare") / str(number), flat_clip(4, (99, number, 0)))
    examples = BalancedExamples(pixels("data", holdout=0), lambda clips: Names(clips, 4))
    drawn = Counter(draw_sample(examples, 0, index) for index in range(1000))
    assert (len(examples), len(drawn)) == (10, 10)
    assert 450 < drawn["rare/0"] < 550


def test_run_killed_before_its_first_checkpoint_starts_again_and_shows_each_step_once(tmp_path, train, monkeypatch):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RunFolder, "save", lambda *_: 1 / 0)
        train("run", log_every=1, steps=3)
    train("run", log_every=1, resume=True, preset="tiny", vae="none", height=8, width=8, frames=4, steps=2)
    events = reading.EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2]


def test_config_file_lies_under_the_options_and_over_what_it_extends(tmp_path, train):
    (tmp_path / "mine.toml").write_text('extends = "colodiff-no-timestream"\nepochs = 1.5\nweight-decay = 1\n')
    state = train("run", config=tmp_path / "mine.toml", steps=None, patience=0)
    chosen = [state.recipe[name] for name in ("steps", "timestream", "weight_decay", "prediction", "batch_size")]
    assert chosen == [3, False, 1, "noise", 2]  # 1.5 times 4 clips, 2 at a time
    assert train("run", resume=True, steps=4).step == 4
    assert train("tuned", config="colodiff", init=tmp_path / "run", preset=None, patience=0).recipe["preset"] is None


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_config_makes_a_recipe_and_an_ablation_differs_from_its_paper(tmp_path, name):
    model = name.split("-")[0]
    (spec,) = [spec for spec in SPECS.values() if spec.command == model]
    given = {"base": "stage1"} if model == "depthpilot" else {}
    recipe, paper = (recipe_for(spec, RunFolder(tmp_path), given, config) for config in (name, model))
    assert (recipe == paper) == (name == model)


@pytest.mark.parametrize(
    ("options", "text", "message"),
    [
        ({"config": "colodif"}, "", "no config colodif.*colodiff-no-timestream"),
        ({"config": "endogen"}, "", "is for `colofast train endogen`"),
        ({}, "stpes = 3", "unknown option 'stpes'"),
        ({}, 'timestream = "no"', "timestream as 'no'; it takes bool"),
        ({}, "seed = 1.5", "it takes int"),
        ({}, "seed: 1", r"cannot read the config.*line 1"),
        ({}, 'extends = "bad.toml"', "extends itself"),
        ({"patience": 2}, "", "needs held-out clips"),
        ({"accumulation_steps": 3}, "", "multiple of 1 processes times 3"),
        ({"epochs": 2}, "", "--steps or --epochs"),
        ({"crop": "9x9"}, "", "cannot read the crop"),
    ],
)
def test_mistakes_are_named_before_any_clip_is_encoded(tmp_path, train, options, text, message):
    (tmp_path / "bad.toml").write_text(text)
    before = files_in(tmp_path)
    with pytest.raises(ValueError, match=message):
        train("run", **{"config": tmp_path / "bad.toml"} | options)
    assert files_in(tmp_path) == before
