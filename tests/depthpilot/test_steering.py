"""Depth really steers. Run the long version with `-m slow -s --basetemp DIR` to keep its frames."""

import numpy as np
import pytest
import torch

import colofast
from colofast.data import Clip, save_clips, write_dataset
from colofast.data.dataset import Annotated
from colofast.data.phantom import render_phantom
from colofast.training import train_depthpilot

UNSEEN = 10_000  # the first seed of the colons that are not trained on


def colon(seed, frames, side):
    """All in white light and clean, so that clips differ in their geometry and not in their palette."""
    return render_phantom(seed, {"finding": ("normal", "polyp")[seed % 2]}, frames, side, side)


def write_colons(folder, clips, frames, side):
    rendered = ((seed, colon(seed, frames, side)) for seed in range(clips))
    rows = (Annotated(Clip(f"clips/{seed}", str(seed)), clip.frames, clip.depth) for seed, clip in rendered)
    write_dataset(folder, rows, fps=8, synthetic=True)


def steering_errors(run, clips, frames, side, steps):
    """Each unseen clip's mean absolute error, of 255, given its own depth and given another clip's."""
    truth = [colon(UNSEEN + number, frames, side) for number in range(clips)]
    unrelated = [colon(2 * UNSEEN + number, 1, side).frames[0] for number in range(clips)]
    pipe, depth, real = colofast.load(run), [clip.depth for clip in truth], np.stack([clip.frames for clip in truth])
    own, other = (
        pipe(given, unrelated, num_inference_steps=steps, generator=torch.Generator().manual_seed(0), progress=False)
        for given in (depth, depth[1:] + depth[:1])
    )
    references = np.stack(unrelated)[:, None].repeat(frames, 1)
    save_clips(np.concatenate([references, own.side_by_side(), real, other.frames], 3), run / "steering.png")
    errors = [np.abs(made.frames.astype(float) - real).mean((1, 2, 3, 4)) for made in (own, other)]
    print(f"own depth {errors[0].mean():.1f}, another's {errors[1].mean():.1f}; {np.less(*errors).sum()} of {clips}")
    return errors


def options(tmp_path, steps, rate):
    schedule = {"steps": steps, "learning_rate": rate, "warmup_steps": steps // 20, "decay_steps": steps // 2}
    return schedule | {"batch_size": 4, "holdout": 0, "cache": tmp_path / "cache", "progress": False}


def from_scratch(frames, side):
    return {"preset": "tiny", "vae": "none", "image_encoder": "none", "frames": frames, "height": side, "width": side}


def test_depth_steers_after_seconds_of_joint_training(tmp_path):
    write_colons(tmp_path / "data", 48, 1, 16)
    train_depthpilot(tmp_path / "data", tmp_path / "run", **from_scratch(1, 16), **options(tmp_path, 150, 3e-3))
    own, other = steering_errors(tmp_path / "run", 12, 1, 16, 8)
    # So early, leftover noise is most of both errors. The two share it, so they are compared clip by clip.
    assert (own < other).sum() >= 10
    assert own.mean() < 0.95 * other.mean()


@pytest.mark.slow
def test_depth_steers_a_frozen_unet_after_two_stages(tmp_path):
    data, first, second = tmp_path / "data", tmp_path / "first", tmp_path / "second"
    write_colons(data, 200, 4, 32)
    train_depthpilot(data, first, stage=1, **from_scratch(2, 32), **options(tmp_path, 500, 2e-3))
    train_depthpilot(data, second, stage=2, base=first, **options(tmp_path, 800, 3e-3))
    own, other = steering_errors(second, 16, 2, 32, 25)
    assert own.mean() < 0.7 * other.mean()
    assert (own < other).mean() > 0.85
