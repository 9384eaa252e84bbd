import json
from functools import partial

import numpy as np
import pytest
import torch

import colofast
from bench.cases.modulated_norm import tuning_call
from bench.registry import Sweep

tune = pytest.importorskip("bench.tune")


def trial(config, ms, spills=0, value=1.0):
    return tune.Trial(config, ["key"], ms, spills, [np.full(3, value, np.float32)])


def test_the_fastest_sound_candidate_is_recorded_beside_other_entries(tmp_path):
    path = tmp_path / "sm_90.json"
    path.write_text(json.dumps({"other": {"key": {"A": 9}}}))
    wrong, nan, spilling = trial({"A": 1}, 1, value=2), trial({"A": 2}, 1, value=np.nan), trial({"A": 3}, 1, spills=4)
    tune._record(path, "kernel", [trial(None, 9), wrong, nan, spilling, trial({"A": 4}, 5), trial({"A": 5}, 6)], 6)
    assert json.loads(path.read_text()) == {"kernel": {"key": {"A": 4}}, "other": {"key": {"A": 9}}}


def test_a_gain_within_the_noise_changes_nothing(tmp_path):
    tune._record(tmp_path / "sm_90.json", "kernel", [trial(None, 1.0), trial({"A": 1}, 0.995)], 2)
    assert not list(tmp_path.iterdir())


def test_a_candidate_reaches_its_launcher(device, monkeypatch):
    candidates = [{"programs_per_sm": 1}, {"programs_per_sm": "not a number"}]
    sweep = Sweep("modulated_norm_bwd", partial(tuning_call, (2, 9, 48), "train"), candidates)
    monkeypatch.setattr(tune, "DEVICE", device)
    monkeypatch.setattr(tune, "_sweeps", lambda: [sweep])
    with colofast.backend("triton"):
        present, candidate = tune._try(False, (0, -1)), tune._try(False, (0, 0))
        with pytest.raises(TypeError):
            tune._try(False, (0, 1))
    assert candidate.keys == ["block=64"]
    torch.testing.assert_close(candidate.sample, present.sample, rtol=1e-2, atol=1e-2)
