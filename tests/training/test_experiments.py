"""Real clips and the real VAE, through the command line. Run with `-m slow -s --basetemp DIR` to keep the frames."""

import csv
import shutil

import numpy as np
import pytest

import colofast
from colofast.cli import main
from colofast.data import fit_frame, read_frames, save_clips

pytestmark = pytest.mark.slow
CLIPS = {"no_polyp": "seq01a.mp4", "polyp": "seq12a.mp4"}


def run(*parts):
    assert main([word for part in parts for word in (part.split() if isinstance(part, str) else [str(part)])]) == 0


def psnr(first, second):
    return 10 * np.log10(255**2 / np.mean((first.astype(float) - second) ** 2))


@pytest.fixture
def polypgen(shared):
    pytest.importorskip("av")
    return shared / "data" / "polypgen"


def test_loss_falls_on_polypgen_and_each_label_gives_a_clip(polypgen, tmp_path):
    def train(name, options):
        common = "--preset tiny --no-clean --size 64x64 --batch-size 4 --cache"
        run("train colodiff", polypgen, options, common, tmp_path / "cache", "-o", tmp_path / name)
        last = list(csv.DictReader((tmp_path / name / "log.csv").read_text().splitlines()))[-1]
        print(name, last)
        return float(last["loss"]), float(last["held_out_loss"])

    def mean_colour(model, label):
        path = tmp_path / f"{model}_{label}.mp4"
        run("generate --model", tmp_path / model, f"--label {label} --seed 1 -o", path)
        frames = np.stack(list(read_frames(path)))
        assert frames.shape == (16, 64, 64, 3)
        return frames.mean((0, 1, 2))

    before = train("untrained", "--steps 50 --learning-rate 0")
    after = train("trained", "--steps 1500 --learning-rate 1e-3")
    assert after[0] < before[0] / 2
    assert after[1] < before[1]
    for label in CLIPS:
        real = np.mean([next(read_frames(clip)).mean((0, 1)) for clip in (polypgen / label).iterdir()], axis=0)
        errors = [np.ptp(mean_colour(model, label) - real) for model in ("untrained", "trained")]  # hue, not brightness
        print(label, "colour cast", errors)
        assert errors[1] < errors[0]


def test_model_overfitted_on_one_clip_per_label_gives_each_back(polypgen, tmp_path):
    for label, name in CLIPS.items():
        (tmp_path / "data" / label).mkdir(parents=True)
        shutil.copy(polypgen / label / name, tmp_path / "data" / label)
    options = "--preset tiny --no-clean --size 64x64 --steps 1500 --batch-size 2 --learning-rate 1e-3 --holdout 0"
    run("train colodiff", tmp_path / "data", options, "--cache", tmp_path / "cache", "-o", tmp_path / "run")

    codec = colofast.load(tmp_path / "run").codec
    sources, rebuilt, generated = {}, {}, {}
    for label, name in CLIPS.items():
        sources[label] = np.stack([fit_frame(frame, 64, 64) for frame in read_frames(polypgen / label / name)])
        rebuilt[label] = codec.decode(codec.encode(sources[label])[0]).cpu().numpy()
        run("generate --model", tmp_path / "run", f"--label {label} --seed 1 --sampler ddim -o", tmp_path / label)
        generated[label] = np.stack(list(read_frames(tmp_path / label)))
    rows = [clips[label] for label in CLIPS for clips in (sources, rebuilt, generated)]
    save_clips(np.stack(rows), tmp_path / "source_rebuilt_generated.png")

    for label, other in (CLIPS, reversed(CLIPS)):
        own, wrong = psnr(generated[label], rebuilt[label]), psnr(generated[label], rebuilt[other])
        backwards, ceiling = psnr(generated[label], rebuilt[label][::-1]), psnr(rebuilt[label], sources[label])
        print(
            f"{label}: {own:.1f} dB from the VAE's reconstruction, {wrong:.1f} from the other clip's, "
            f"{backwards:.1f} from its own played backwards; the VAE is {ceiling:.1f} dB from the source"
        )
        assert own > max(wrong, backwards) + 6
        assert psnr(generated[label], sources[label]) > ceiling - 3
