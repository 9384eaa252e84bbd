"""The loop alone, on a small regression model with dropout and a frozen layer."""

import csv
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_file, save_file
from torch import nn

from colofast.options.training import LoopSettings
from colofast.training.examples.batches import batches, draw_sample
from colofast.training.loop import fit
from colofast.training.optimizers import WeightAverage
from colofast.training.runs.divergence import divergence
from colofast.training.runs.folder import RunFolder, RunState
from colofast.training.trainer import Trainer
from tests.clips import files_in

CPU = torch.device("cpu")


class Points:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def draw(self, position, rng):
        return {"position": np.array(position), "x": rng.standard_normal(3, np.float32)}


class Regression:
    def __init__(self, before_step=lambda: None):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(3, 8).requires_grad_(False), nn.Dropout(0.1), nn.Linear(8, 1))
        self.before_step = before_step

    def loss(self, forward, batch):
        self.before_step()
        return (forward(batch["x"]).float() - batch["x"][:, :1]).square().mean()

    def save(self, folder):
        save_file(self.model.state_dict(), folder / "model.safetensors")


def train(path, *, objective=None, device=CPU, resume=False, overwrite=False, held_out=0, **settings):
    settings = LoopSettings(**{"steps": 6, "batch_size": 4, "learning_rate": 0.05, "save_every": 2} | settings)
    run = RunFolder(path, resume=resume, overwrite=overwrite)
    state = run.resumed.state if run.resumed else RunState({}, {})
    trainer = Trainer(objective or Regression(), settings, Accelerator(), device)
    fit(trainer, Points(7), Points(held_out), run, state, progress=False)
    return state


def at_step(number, action):
    steps = iter(range(1, 1000))
    return lambda: action() if next(steps) == number else None


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder)
    return files_in(folder)


def test_the_learning_rate_rises_holds_and_falls():
    settings = LoopSettings(steps=8, learning_rate=4.0, warmup_steps=2, decay_steps=4)
    assert [settings.learning_rate_at(step) for step in range(8)] == [2, 4, 4, 4, 4, 3, 2, 1]


def test_muon_takes_the_matrices_and_resumes_exactly(tmp_path):
    train(tmp_path / "whole", optimizer="muon")
    train(tmp_path / "parts", optimizer="muon", steps=4)
    train(tmp_path / "parts", optimizer="muon", resume=True)
    whole, parts = (
        load_file(tmp_path / run / "checkpoints/step-00000006/state.safetensors") for run in ("whole", "parts")
    )
    assert {"2.weight/momentum_buffer", "2.bias/exp_avg"} <= whole.keys()
    assert "2.weight/exp_avg" not in whole
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)


def test_each_epoch_visits_every_example_in_a_new_order():
    epochs = np.reshape([draw_sample(Points(7), 0, index)["position"] for index in range(21)], (3, 7))
    assert (np.sort(epochs) == np.arange(7)).all()
    assert len({tuple(epoch) for epoch in epochs}) == 3


def test_samples_depend_on_the_seed_and_not_on_the_batch_size(device):
    def samples(seed, size):
        numbers = (range(start, start + size) for start in range(0, 24, size))
        return torch.cat([batch["x"] for batch in batches(Points(7), seed, numbers, device)])

    assert torch.equal(samples(0, 2), samples(0, 12))
    assert len(torch.cat([samples(0, 4), samples(1, 4)]).unique(dim=0)) == 48


def test_average_warms_up_and_gives_the_weights_back():
    weight = nn.Parameter(torch.zeros(1))
    average = WeightAverage({"weight": weight}, decay=0.99)
    weight.data.fill_(1)
    average.update(0)
    with average.applied():
        assert weight.item() == pytest.approx(0.9)
    assert weight.item() == 1
    average.update(10**6)
    assert average.weights["weight"].item() == pytest.approx(0.901)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_loss_falls_and_a_resumed_run_equals_an_unbroken_one(tmp_path, device, precision):
    options = {"device": device, "precision": precision, "save_every": 20, "warmup_steps": 30, "held_out": 3}
    log = train(tmp_path / "whole", steps=60, **options).log
    assert log[-1]["loss"] < log[0]["loss"] / 2
    assert log[-1]["held_out_loss"] < log[0]["held_out_loss"] / 2
    train(tmp_path / "parts", steps=20, **options)
    train(tmp_path / "parts", steps=60, resume=True, **options)
    assert files_in(tmp_path / "parts") == files_in(tmp_path / "whole")


def test_warm_up_scales_the_first_step():
    objective = Regression()
    before = objective.model[2].bias.item()
    trainer = Trainer(objective, LoopSettings(learning_rate=0.1, warmup_steps=4), Accelerator(), CPU)
    trainer.step({"x": torch.ones(2, 3)}, 0)
    assert abs(objective.model[2].bias.item() - before) == pytest.approx(0.025, rel=1e-3)  # Adam's first step is ±lr


def test_folder_holds_the_average_the_log_and_two_checkpoints(tmp_path):
    train(tmp_path, log_every=3)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-00000004", "step-00000006"]
    state = load_file(tmp_path / "checkpoints" / "step-00000006" / "state.safetensors")
    model = load_file(tmp_path / "model.safetensors")
    assert torch.equal(model["2.weight"], state["2.weight/average"])
    assert not torch.equal(model["2.weight"], state["2.weight/weight"])
    assert torch.equal(model["0.weight"], Regression().model[0].weight)
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert [row["step"] for row in rows] == ["2", "3", "4", "6"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_run_killed_while_saving_resumes_from_its_last_whole_checkpoint(tmp_path, unbroken):
    script = f"""
import os, signal
from tests.training.test_loop import Regression, train

class Killed(Regression):
    def save(self, folder):
        super().save(folder)
        if folder.name == "step-00000004":
            os.kill(os.getpid(), signal.SIGKILL)

train({str(tmp_path)!r}, objective=Killed())
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    assert any(".partial" in name for name in files_in(tmp_path))
    assert RunFolder(tmp_path, resume=True).resumed.state.step == 2
    train(tmp_path, resume=True)
    assert files_in(tmp_path) == unbroken


def test_resuming_a_finished_run_restores_its_model(tmp_path, unbroken):
    train(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    train(tmp_path, resume=True)
    assert files_in(tmp_path) == unbroken


@pytest.mark.parametrize("name", ["state.json", "state.safetensors", "model.safetensors"])
def test_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, unbroken, name):
    train(tmp_path)
    os.truncate(tmp_path / "checkpoints" / "step-00000006" / name, 100)
    with pytest.warns(UserWarning, match="step-00000006.*resuming from step 4"):
        train(tmp_path, resume=True)
    assert files_in(tmp_path) == unbroken


def test_run_with_no_whole_checkpoint_is_not_restarted(tmp_path):
    train(tmp_path, steps=2)
    os.truncate(tmp_path / "checkpoints" / "step-00000002" / "state.safetensors", 100)
    before = files_in(tmp_path)
    with pytest.raises(ValueError, match="step-00000002 is damaged"):
        train(tmp_path, resume=True)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_saves_the_step_in_hand(tmp_path, unbroken, number):
    handler = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, objective=Regression(at_step(3, lambda: signal.raise_signal(number))))
    assert signal.getsignal(number) == handler
    assert RunFolder(tmp_path, resume=True).resumed.state.step == 3
    train(tmp_path, resume=True)
    assert files_in(tmp_path)["model.safetensors"] == unbroken["model.safetensors"]


def test_divergence_is_reported_and_never_saved(tmp_path):
    objective = Regression(at_step(3, lambda: objective.model[2].bias.data.fill_(torch.inf)))
    with pytest.raises(FloatingPointError, match="diverged by step 4"):
        train(tmp_path, objective=objective)
    assert RunFolder(tmp_path, resume=True).resumed.state.step == 2


@pytest.mark.parametrize(("held_out", "cause"), [(3, "the held-out loss rose"), (0, "the loss rose")])
def test_a_loss_that_soars_stops_the_run_and_loses_nothing(tmp_path, held_out, cause):
    settings = {"held_out": held_out, "save_every": 50, "validation_samples": 8, "ema_decay": 0.5}
    train(tmp_path, steps=100, **settings)
    before = files_in(tmp_path)
    with pytest.raises(FloatingPointError, match=f"diverged by step 150.*{cause}"):
        train(tmp_path, steps=400, resume=True, learning_rate=300, **settings)
    assert files_in(tmp_path) == before
    assert train(tmp_path, steps=150, resume=True, **settings).step == 150


def test_overfitting_and_swings_near_zero_are_no_divergence():
    def log(losses, held_out=()):
        rows = [{"step": 50 * (n + 1), "loss": loss} for n, loss in enumerate(losses)]
        return [row | {"held_out_loss": value} for row, value in zip(rows, held_out, strict=False)] or rows

    assert not divergence(log([1, 0.3, 0.01], [1, 0.5, 9]))
    assert not divergence(log([1, 1e-4, 0.1]))
    assert divergence(log([1, 0.3, 8], [1, 0.5, 9]))
    assert divergence(log([1, 0.3], [1, float("nan")]))


def test_the_best_checkpoint_is_kept_without_patience(tmp_path, monkeypatch):
    losses = iter([0.9, 0.5, 0.6, 0.7, 0.8])
    monkeypatch.setattr(Trainer, "evaluate", lambda *_: next(losses))
    train(tmp_path, steps=10, held_out=3)
    assert sorted(int(path.name[5:]) for path in (tmp_path / "checkpoints").iterdir()) == [4, 8, 10]
    assert files_in(tmp_path)["model.safetensors"] == files_in(tmp_path)["checkpoints/step-00000010/model.safetensors"]


@pytest.mark.parametrize("name", ["batch_size", "sample_clips", "validation_samples", "steps"])
def test_absurd_counts_are_refused(name):
    with pytest.raises(ValueError, match=f"{name} must be at most"):
        LoopSettings(**{name: 10**12})


def test_overwrite_keeps_the_old_run_until_the_new_one_saves_and_leaves_other_files(tmp_path):
    train(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before = files_in(tmp_path)
    with pytest.raises(ValueError, match=r"--resume.*--overwrite"):
        train(tmp_path)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, objective=Regression(at_step(2, lambda: 1 / 0)), overwrite=True)
    assert files_in(tmp_path) == before
    train(tmp_path, steps=2, overwrite=True)
    assert RunFolder(tmp_path, resume=True).resumed.state.step == 2
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_folders_that_are_not_runs_are_left_alone(tmp_path):
    train(tmp_path / "model", resume=True)  # with nothing to resume, it starts
    shutil.rmtree(tmp_path / "model" / "checkpoints")
    with pytest.raises(ValueError, match="holds no checkpoint"):
        RunFolder(tmp_path / "model", resume=True)
    with pytest.raises(ValueError, match="is a file"):
        RunFolder(tmp_path / "model" / "log.csv" / "run", overwrite=True)
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints" / "endora.pt").touch()
    with pytest.raises(ValueError, match="not this run's checkpoints"):
        RunFolder(tmp_path, overwrite=True)


@pytest.mark.parametrize(
    "bad", [{"steps": 0}, {"learning_rate": float("nan")}, {"ema_decay": 1}, {"precision": "fp8"}, {"seed": -1}]
)
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        LoopSettings(**bad)
