from functools import partial

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from hypothesis import given
from hypothesis import strategies as st

from colofast.data import Clip, EncodedClip
from colofast.models import ColoDiff, ColoDiffConfig
from colofast.options.training import LoopSettings
from colofast.training.colodiff.objective import ColoDiffExamples, denoising_loss
from colofast.training.examples.batches import batches, draw_sample
from colofast.training.trainer import Objective, Trainer

FINDING = {"finding": ("normal", "polyp")}
SIGNAL = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64), 0).float()


def make_examples(folder, lengths=(4,), labels=None, deviation=0.0, **config):
    """Frame f of clip c has the mean 100 c + f."""
    clips = []
    for number, length in enumerate(lengths):
        posterior = np.full((length, 2, 4, 4, 4), deviation, np.float16)
        posterior[:, 0] = (100 * number + np.arange(length))[:, None, None, None]
        np.save(folder / f"{number}.npy", posterior)
        clips.append((Clip("", "", labels or {"finding": "polyp"}), EncodedClip(folder / f"{number}.npy", length, "")))
    defaults = {"frames": 4, "latent_size": (4, 4), "attributes": FINDING, "depth": 2}
    return ColoDiffExamples(clips, ColoDiffConfig.preset("tiny", **defaults | config))


def draw(examples, count):
    samples = [draw_sample(examples, 0, index) for index in range(count)]
    return {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}


@given(st.lists(st.integers(4, 20), min_size=1, max_size=4))
def test_an_epoch_takes_consecutive_frames_from_each_clip_in_proportion(tmp_path_factory, lengths):
    examples = make_examples(tmp_path_factory.mktemp("clips"), lengths)
    windows = draw(examples, len(examples))["clean"][:, :, 0, 0, 0].astype(int)
    assert (np.diff(windows) == 1).all()
    assert np.bincount(windows[:, 0] // 100).tolist() == [length // 4 for length in lengths]


def test_draws_follow_the_configuration(tmp_path):
    drawn = draw(make_examples(tmp_path, [6], deviation=0.5, context_share=0.4, max_context_frames=9), 1500)
    starts = drawn["clean"].mean((1, 2, 3, 4)) - 1.5
    assert set(starts.round()) == {0, 1, 2}
    assert drawn["clean"][:, 0].std((1, 2, 3), ddof=1).mean() == pytest.approx(0.5, abs=0.01)
    assert drawn["noise"].std() == pytest.approx(1, abs=0.01)
    assert 0 <= drawn["timestep"].min() < 10 < 990 < drawn["timestep"].max() < 1000
    assert set(drawn["labels"].flat) == {1, 2}
    assert (drawn["labels"] == 2).mean() == pytest.approx(0.1, abs=0.025)
    assert set(drawn["is_context"].sum(1)) == {0, 1, 2, 3}  # one frame is always left to score
    assert drawn["is_context"][:, 0].mean() == pytest.approx(0.4, abs=0.04)
    assert (np.diff(drawn["is_context"].astype(int)) <= 0).all()


def test_attributes_drop_together_and_alone_and_a_missing_value_is_null(tmp_path):
    attributes = FINDING | {"modality": ("nbi",), "score": ("1", "2", "3")}
    examples = make_examples(tmp_path, labels={"finding": "polyp", "modality": "nbi"}, attributes=attributes)
    rows, counts = np.unique(draw(examples, 1000)["labels"], axis=0, return_counts=True)
    assert rows.tolist() == [[1, 0, 3], [1, 1, 3], [2, 0, 3], [2, 1, 3]]
    np.testing.assert_allclose(counts / 1000, [0.729, 0.081, 0.081, 0.109], atol=0.035)


@pytest.mark.parametrize("prediction", ["noise", "v"])
def test_loss_is_equation_7_on_the_frames_that_are_not_context(tmp_path, prediction):
    examples = make_examples(tmp_path, prediction=prediction, context_share=0.5)
    batch = {key: torch.from_numpy(value) for key, value in draw(examples, 8).items()}
    clean, noise, context = batch["clean"], batch["noise"], batch["is_context"]
    assert 0 < context[:, 0].sum() < 8
    signal = SIGNAL[batch["timestep"]].view(-1, 1, 1, 1, 1)
    target = noise if prediction == "noise" else signal.sqrt() * noise - (1 - signal).sqrt() * clean

    def off_by_two(latents, timesteps, labels):
        assert torch.equal(latents[context], clean[context])
        noisy = signal.sqrt() * clean + (1 - signal).sqrt() * noise
        torch.testing.assert_close(latents[~context], noisy[~context], rtol=1e-4, atol=1e-4)
        assert torch.equal(timesteps, torch.where(context, 0, batch["timestep"][:, None]))
        assert torch.equal(labels, batch["labels"])
        return target + torch.where(context, 1000, 2)[:, :, None, None, None]

    loss = denoising_loss(examples.config, off_by_two, batch)
    assert loss.item() == pytest.approx(4, rel=1e-4)


def test_a_clean_prediction_is_scored_as_its_v_up_to_a_cap_and_context_is_noised(tmp_path):
    examples = make_examples(tmp_path, prediction="clean", context_share=1.0, context_noise=200)
    batch = {key: torch.from_numpy(value) for key, value in draw(examples, 64).items()}
    clean, noise, context = batch["clean"], batch["noise"], batch["is_context"]

    def off_by_two(latents, timesteps, labels):
        assert 150 < timesteps[context].max() <= 200
        signal = SIGNAL[timesteps][:, :, None, None, None]
        noisy = signal.sqrt() * clean + (1 - signal).sqrt() * noise
        torch.testing.assert_close(latents[timesteps > 0], noisy[timesteps > 0], rtol=1e-4, atol=1e-4)
        return clean + 2

    weights = 1 / (1 - SIGNAL[batch["timestep"]])  # v = (sqrt(signal) noisy - clean) / sqrt(1 - signal)
    assert weights.max() > 10
    loss = denoising_loss(examples.config, off_by_two, batch)
    assert loss.item() == pytest.approx(4 * weights.clamp(max=10).mean().item(), rel=1e-4)


def make_trainer(examples, device, **settings):
    objective = Objective(ColoDiff(examples.config), partial(denoising_loss, examples.config), None)
    return Trainer(objective, LoopSettings(learning_rate=1e-3, **settings), Accelerator(), device)


@pytest.mark.parametrize("learn_prototypes", [True, False])
def test_every_weight_that_is_not_frozen_learns(tmp_path, device, learn_prototypes):
    examples = make_examples(tmp_path, learn_prototypes=learn_prototypes)
    trainer = make_trainer(examples, device)
    weights = dict(trainer.objective.model.named_parameters())
    before = {name: weight.clone() for name, weight in weights.items()}
    for step, batch in enumerate(batches(examples, 0, [range(2)] * 5, device)):  # zero gates open one after another
        trainer.step(batch, step)
    unchanged = [name for name, weight in weights.items() if torch.equal(weight, before[name])]
    assert unchanged == ([] if learn_prototypes else ["prototypes.0.weight"])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
def test_a_step_never_waits_for_the_gpu(tmp_path, device, precision):
    examples = make_examples(tmp_path)
    trainer = make_trainer(examples, device, precision=precision, cuda_graph=False)
    try:
        for step, batch in enumerate(batches(examples, 0, [range(2)] * 4, device)):
            loss = trainer.step(batch, step)
            torch.cuda.set_sync_debug_mode("error")  # after the first step, which builds tables and kernels
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
