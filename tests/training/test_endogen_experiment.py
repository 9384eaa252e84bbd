"""Real clips, through the command line. Run with `-m slow -s --basetemp DIR` to keep the frames."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import colofast
from colofast.data import save_clips
from colofast.data.framing import FramedClip, Framing
from tests.training.test_experiments import psnr, run

pytestmark = pytest.mark.slow


def label_each_clip(source, data):
    """A copy of the dataset in which each clip is a class of its own."""
    pytest.importorskip("av")
    shutil.copytree(source, data, ignore=shutil.ignore_patterns("labels.csv"), copy_function=shutil.copyfile)
    data.chmod(0o755)
    rows = csv.DictReader((source / "labels.csv").read_text().splitlines())
    videos = {Path(row["video"]).stem: row["video"] for row in rows}
    (data / "labels.csv").write_text("video,label\n" + "".join(f"{path},{name}\n" for name, path in videos.items()))
    return videos


def test_a_small_model_gives_back_each_polypgen_clip_by_label_with_its_frames_in_order(shared, tmp_path):
    data = tmp_path / "data"
    videos = label_each_clip(shared / "data" / "polypgen", data)
    common = ["--preset tiny --size 64x64 --batch-size 4 --holdout 0 --cache", tmp_path / "cache"]
    run("train tokenizer", data, *common, "--steps 1500 --decay-steps 500 -o", tmp_path / "vq")
    options = "--steps 2400 --learning-rate 3e-3 --warmup-steps 30 --decay-steps 1200 --dropout 0 --tokenizer"
    run("train endogen", data, *common, options, tmp_path / "vq", "-o", tmp_path / "run")

    pipe = colofast.load(tmp_path / "run")
    framed = [FramedClip(data / path, Framing(64, 64, 1, True, "auto")) for path in videos.values()]
    sources = np.array([[frame for _, frame in clip.frames()] for clip in framed])
    tokens = pipe.encode(sources)
    rebuilt, greedy = pipe.decode(tokens), pipe(list(videos), temperature=0)
    sampled = pipe(list(videos), generator=torch.Generator().manual_seed(0))
    rows = np.stack([sources, rebuilt, greedy.frames], 1)[::6].reshape(-1, 16, 64, 64, 3)
    save_clips(rows, tmp_path / "source_rebuilt_generated.png")

    print(f"the tokenizer is {psnr(rebuilt, sources):.1f} dB from the source, with {len(tokens.unique())} codes")
    for name, clips in ("greedy", greedy), ("sampled", sampled):
        own, backwards = psnr(clips.frames, sources), psnr(clips.frames[:, ::-1], sources)
        other, same = psnr(np.roll(clips.frames, 1, 0), sources), (clips.latents == tokens).float().mean()
        nearest = [np.argmax([psnr(clip, source) for source in sources]) for clip in clips.frames]
        found = np.equal(nearest, range(len(videos))).sum()
        print(
            f"{name}: {found} of {len(videos)} nearest their own clip, {same:.1%} of tokens the same; {own:.1f} dB "
            f"from the source, {backwards:.1f} played backwards, {other:.1f} from the next clip"
        )
        assert found == len(videos)
        assert own > max(backwards, other) + 3
    assert psnr(greedy.frames, sources) > psnr(rebuilt, sources) - 0.5
