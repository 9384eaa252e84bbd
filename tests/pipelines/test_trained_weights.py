"""What only trained weights can show, on the demo's.

`pytest -m slow -s` on this file runs the full lengths and prints the figures of docs/benchmarks.md. Each bar is near
its figure, which the comment beside it gives.
"""

import numpy as np
import pytest
import torch

import colofast
from colofast.data.phantom import render_phantom
from colofast.data.phantom.storing import phantom_labels
from colofast.pipelines.colodiff.windows import count_context_frames
from tests.checks import relative_error
from tests.pipelines.streams import seeded, take

LABEL = {"finding": "normal", "modality": "wli", "preparation": "good"}


def short_and_slow(short, full):
    return [short, pytest.param(full, marks=pytest.mark.slow)]


def window_lengths(pipe):
    """The frames of the first window, and the new frames of each after it."""
    config = pipe.model.config
    return config.frames, config.frames - count_context_frames(config, config.frames, None)


def change(video, axis):
    """The mean difference between neighbours along time (0) or across a row (2), for each frame, in 8-bit levels."""
    return np.abs(np.diff(video.astype(np.float32), axis=axis)).mean((1, 2, 3))


@pytest.mark.parametrize("length", short_and_slow(52, 2000))
def test_a_stream_has_no_cuts_and_neither_freezes_nor_drifts(length):
    pipe = colofast.load("demo")
    video = take(pipe.stream(LABEL, generator=seeded(1)), length)
    real = [render_phantom(seed, LABEL, 16, *video.shape[1:3]).frames for seed in range(4)]
    real_motion, real_grain = (np.mean([change(clip, axis) for clip in real]) for axis in (0, 2))
    first, new = window_lengths(pipe)
    motion, is_border = change(video, 0), np.isin(np.arange(1, length), range(first, length, new))
    border, inside = motion[is_border].mean(), motion[~is_border].mean()
    print(f"\nchange at borders {border:.2f}, inside {inside:.2f}; the phantom's {real_motion:.2f}")

    stretches = np.array_split(video, max(length // 200, 1))
    motions, grains = ([change(stretch, axis).mean() for stretch in stretches] for axis in (0, 2))
    colours = np.array([stretch.mean((0, 1, 2)) for stretch in stretches]) - np.mean(real, (0, 1, 2, 3))
    print(f"by stretch: change {np.round(motions, 2)}, grain {np.round(grains, 2)} (the phantom's {real_grain:.2f})")
    print(f"mean colour up to {np.abs(colours).max():.0f} levels from the phantom's")
    assert 0.9 * inside < border < 1.3 * inside  # 7.8 against 6.6
    assert 0.55 * real_motion < min(motions) and max(motions) < 0.8 * real_motion  # 6.4 to 7.3 against 10.1
    assert 0.5 * real_grain < min(grains) and max(grains) < 0.75 * real_grain  # 3.8 to 4.3 against 6.6
    assert np.abs(colours).max() < 7  # 6


def psnr(first, second):
    return 10 * np.log10(255**2 / np.square(first.astype(np.float32) - second).mean())


@pytest.mark.parametrize(
    ("clips", "exact_steps", "least_db"), [(1, 40, 39), pytest.param(6, 200, 34, marks=pytest.mark.slow)]
)
def test_second_order_steps_come_nearer_the_exact_trajectory_and_move_more(clips, exact_steps, least_db):
    def sample(sampler, steps):
        generators = [seeded(seed) for seed in range(clips)]
        return pipe(labels, generator=generators, sampler=sampler, num_inference_steps=steps).frames

    pipe, labels = colofast.load("demo"), [phantom_labels(number) for number in range(clips)]
    exact = sample("ddim", exact_steps)  # not the sampler on trial, which would share its faults
    videos = [sample("ddim", 10), sample("dpm++", 5), sample("dpm++", 10)]
    ddim, five, ten = nearness = [psnr(video, exact) for video in videos]
    motions = [np.mean([change(clip, 0) for clip in video]) for video in (*videos, exact)]
    print(f"\n10 ddim, 5 dpm++, 10 dpm++: {np.round(nearness, 1)} dB; with the exact, change {np.round(motions, 1)}")
    assert ten > least_db  # 35.1, and 40.2 for the one clip
    assert five > ddim - 1 and ten > ddim + 4.5  # 29.9 and 35.1 against 30.2
    assert abs(motions[3] - motions[2]) < (motions[3] - motions[0]) / 4  # 8.8, between 7.2 and the exact 9.2


def likeness(first, second):
    """The correlation of two frames' brightness, which follows the geometry and not the colour."""
    return np.corrcoef(first.mean(-1).ravel(), second.mean(-1).ravel())[0, 1]


@pytest.mark.parametrize("seeds", short_and_slow(1, 6))
def test_a_new_label_shows_and_the_geometry_goes_on(seeds):
    pipe = colofast.load("demo", "cpu")  # a GPU would have begun the next window
    first, new = window_lengths(pipe)
    real = {name: render_phantom(0, LABEL | {"modality": name}, 1).frames for name in ("wli", "nbi")}

    def modality(frame):
        return min(real, key=lambda name: np.abs(real[name].mean((0, 1, 2)) - frame.mean((0, 1))).sum())

    across, unrelated = [], []
    for seed in range(seeds):
        with pipe.stream(LABEL, generator=seeded(seed), num_inference_steps=5) as stream:
            before = take(stream, first)
            stream.update(label=LABEL | {"modality": "nbi"})
            after = take(stream, 2 * new)
        assert (set(map(modality, before)), set(map(modality, after))) == ({"wli"}, {"nbi"})
        cut = pipe(LABEL | {"modality": "nbi"}, generator=seeded(100 + seed), num_inference_steps=5).frames[0, 0]
        across.append(likeness(before[-1], after[0]))
        unrelated.append(likeness(before[-1], cut))
    print(f"\nlikeness across the change {np.mean(across):.3f}, and to a new clip {np.mean(unrelated):.3f}")
    assert np.mean(across) > 0.93 and np.mean(unrelated) < 0.65  # 0.949 and 0.570


@pytest.mark.parametrize(("clips", "least_db"), [(1, 47), pytest.param(8, 43, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore:a CPU only imitates fp8")
def test_fp8_against_half_precision(fp8_device, clips, least_db):
    def sample(dtype, fp8=False):
        generators, steps = [seeded(seed) for seed in range(clips)], 10 if clips > 1 else 2
        pipe = colofast.load("demo", fp8_device, dtype, fp8=fp8)
        return pipe(LABEL, generator=generators, num_inference_steps=steps)

    def error(name, result):
        latents, frames = relative_error(result.latents, half.latents), psnr(result.frames, half.frames)
        print(f"\n{name} against fp16 on {fp8_device}: latents {latents:.2%}, frames {frames:.1f} dB")
        return frames

    half = sample(torch.float16)
    fp8, fp32 = error("fp8", sample(torch.float16, fp8=True)), error("fp32", sample(torch.float32))
    assert least_db < fp8 < fp32  # 43.8, and 48.5 for the one clip
    assert fp32 > 63  # 64.8
