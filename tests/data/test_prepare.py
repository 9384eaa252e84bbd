import csv
import json
import shutil
import subprocess
import sys
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from colofast.cli import main
from colofast.data import (
    SYNTHETIC_NOTICE,
    Annotated,
    Clip,
    attributes_of,
    frame_rate,
    open_dataset,
    read_frames,
    write_dataset,
)
from colofast.data.framing import FramedClip, Framing
from colofast.data.holdout import assign_splits
from colofast.data.preparing import job, prepare
from tests.clips import files_in, write_frames
from tests.recordings import is_only_tissue, screen, tissue, write_video

SMALL = {"height": 32, "width": 32, "frames": 4, "progress": False}
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "prepared_v1"


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    root = tmp_path_factory.mktemp("recordings")
    for seed, name in enumerate(["polyp/Côlon 1.MP4", "polyp/=2+2.mp4", "normal/a.mp4"]):
        write_video(root / name, screen(tissue(17, seed=seed)), fps=30)
    write_frames(root / "normal" / "frames", screen(tissue(17, seed=3)))
    for stray in ".DS_Store", "polyp/._a.mp4", "normal/Thumbs.db":
        (root / stray).write_bytes(b"\0")
    return root


@pytest.fixture
def videos(recordings, tmp_path):
    return shutil.copytree(recordings, tmp_path / "videos")


def table(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def test_command_on_a_messy_folder(videos, tmp_path, capsys):
    whole = (videos / "normal" / "a.mp4").read_bytes()
    (videos / "normal" / "page\x1b[2J.mp4").write_bytes(b"<html>Not found</html>")
    (videos / "normal" / "cut.mp4").write_bytes(whole[: len(whole) // 2])
    (write_frames(videos / "polyp" / "torn", tissue(17)) / "16.png").write_bytes(b"PNG")
    write_video(videos / "polyp" / "short.mp4", tissue(3))
    out = tmp_path / "out"
    arguments = "--size 48x32 --frames 4 --frame-interval 2 --test 0.25"
    assert main(["prepare", str(videos), "-o", str(out), *arguments.split()]) == 0

    counts, messages = capsys.readouterr()
    assert [line.split() for line in counts.splitlines()[-2:]] == [
        ["6", "0", "2", "all", "clips"],
        ["3", "0", "1", "groups"],
    ]
    left_out = ["normal/cut.mp4", "normal/page\x1b[2J.mp4", "polyp/short.mp4", "polyp/torn"]
    assert [row["name"] for row in table(out / "left_out.csv")] == left_out
    assert "\x1b" not in messages
    assert all(name in messages for name in ("cut.mp4", "page", "short.mp4", "16.png"))
    dataset = open_dataset(out)
    assert (dataset.fps, dataset.is_clean) == (15, True)
    assert sorted((out / "clips").iterdir()) == sorted(map(dataset.path, dataset.clips))
    for row in table(out / "sources.csv"):
        frames = np.stack(list(read_frames(out / row["video"])))
        assert (frames.shape, frame_rate(out / row["video"])) == ((4, 32, 48, 3), 15)
        assert is_only_tissue(frames)
        source = dict(FramedClip(videos / row["source"], Framing(32, 48, crop=row["crop"])).frames())
        expected = [source[int(row["first_frame"]) + 2 * number] for number in range(4)]
        assert np.abs(frames.astype(int) - expected).mean() < 3
    with Image.open(out / "contact_sheet.png") as sheet:
        assert is_only_tissue(np.asarray(sheet)[:80, 390:510])


@pytest.mark.parametrize(
    "stored",
    [
        {"colorspace": "bt709"},
        {"codec": "mjpeg", "pixel_format": "yuvj420p"},
        {"codec": "ffv1", "pixel_format": "bgr0"},
    ],
    ids=str,
)
def test_colours_survive(tmp_path, stored):
    video = write_video(tmp_path / "a.mkv", tissue(4, 32, 32), **stored)
    (clip,) = prepare(video, tmp_path / "out", crop="none", **SMALL).clips
    before, after = (np.mean(list(read_frames(path)), (0, 1, 2)) for path in (video, tmp_path / "out" / clip.video))
    np.testing.assert_allclose(after, before, atol=2.5)  # the wrong matrix or range is off by 8 or more


def test_masks_and_depth_follow_crop_interval_and_blanks(tmp_path):
    frames = screen(tissue(20))
    frames[4] = 0
    write_video(tmp_path / "videos" / "polyp" / "a.mp4", frames)
    write_frames(tmp_path / "gt" / "a", frames[..., 0] > 180)
    (tmp_path / "videos" / "depth" / "polyp").mkdir(parents=True)
    np.save(tmp_path / "videos" / "depth" / "polyp" / "a.npy", frames[:, ::2, ::2, 0] + np.float32(1))
    summary = prepare(
        tmp_path / "videos", tmp_path / "out", masks=tmp_path / "gt", frame_interval=2, inverse_depth=False, **SMALL
    )
    dataset = open_dataset(tmp_path / "out")
    (clip,) = dataset.clips
    assert (summary.blank_frames, table(tmp_path / "out" / "sources.csv")[0]["first_frame"]) == (1, "6")
    red = np.stack(list(read_frames(dataset.path(clip))))[..., 0]
    masks = np.stack(list(read_frames(dataset.annotation(clip, "masks"))))[..., 0] > 0
    assert (masks == (red > 180)).mean() > 0.93
    assert np.abs(np.load(dataset.annotation(clip, "depth")) - red).mean() < 5

    (tmp_path / "gt" / "a" / "0.png").unlink()  # every mask would now be a frame early
    with pytest.raises(ValueError, match=r"has 19 maps, but .*a\.mp4 has 20 frames"):
        prepare(
            tmp_path / "videos",
            tmp_path / "other",
            masks=tmp_path / "gt",
            inverse_depth=False,
            frame_interval=2,
            **SMALL,
        )
    assert not (tmp_path / "other").exists()


def test_synthetic_dataset_keeps_its_size_its_dark_parts_and_its_marks(tmp_path):
    frames = screen(tissue(3))
    clip = Annotated(Clip("clips/1", "g", {"finding": "polyp"}), frames, frames[..., 0] + np.float32(1))
    write_dataset(tmp_path / "set", [clip], fps=12, synthetic=True)
    description = json.loads((tmp_path / "set" / "dataset.json").read_text()) | {"generator": {"model": "run"}}
    (tmp_path / "set" / "dataset.json").write_text(json.dumps(description))
    prepare(tmp_path / "set", tmp_path / "out", lossless=True, progress=False)
    dataset = open_dataset(tmp_path / "out")
    assert [dataset.description[key] for key in ("generator", "synthetic", "fps")] == [{"model": "run"}, True, 12]
    np.testing.assert_array_equal(list(read_frames(dataset.path(dataset.clips[0]))), frames)
    np.testing.assert_array_equal(np.load(dataset.annotation(dataset.clips[0], "depth")), clip.depth)
    assert SYNTHETIC_NOTICE.encode() in (dataset.path(dataset.clips[0]) / "frame_0000.png").read_bytes()


def test_stopped_run_continues_to_the_same_files_with_any_number_of_workers(videos, tmp_path, monkeypatch):
    prepare(videos, tmp_path / "whole", workers=3, **SMALL)
    calls, real = iter(range(9)), job.cut

    def stopped_in_the_third(*arguments):
        result = real(*arguments)
        if next(calls) >= 2:
            raise KeyboardInterrupt
        return result

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(job, "cut", stopped_in_the_third)
        prepare(videos, videos / "out", workers=1, **SMALL)
    with pytest.raises(ValueError, match="is not finished"):
        open_dataset(videos / "out")
    assert prepare(videos, videos / "out", workers=1, **SMALL).reused == 2
    assert files_in(videos / "out") == files_in(tmp_path / "whole")

    next((videos / "out" / "clips").iterdir()).unlink()
    assert prepare(videos, videos / "out", **SMALL).reused == 3
    write_video(videos / "normal" / "a.mp4", tissue(4, seed=9))
    summary = prepare(videos, videos / "out", **SMALL)
    assert (summary.reused, len(summary.clips), len(list((videos / "out" / "clips").iterdir()))) == (3, 13, 13)


def test_nothing_is_lost_unasked(videos, tmp_path):
    out = tmp_path / "out"
    prepare(videos, out, **SMALL)
    (out / "clips" / "mine.mp4").write_text("mine")

    def refused(message, source=videos, target=out, **options):
        before = files_in(tmp_path)
        with pytest.raises(ValueError, match=message):
            prepare(source, target, **SMALL | options)
        assert files_in(tmp_path) == before

    refused("prepared with frames 4.*--overwrite", frames=8)
    refused("4 videos that are not among these", videos / "polyp")
    refused("did not write", videos / "normal", videos / "polyp", overwrite=True)
    refused("is being read", target=videos, overwrite=True)
    for options in {"crop": "middle"}, {"frames": 0}, {"height": 9999}, {"val": 0.6, "test": 0.6}, {"fps": 0}:
        refused(next(iter(options)), target=tmp_path / "new", **options)
    refused("reaches outside", target=tmp_path / "new", crop="400x100+0+0")
    with (out / "labels.csv").open("a") as file:
        file.write("\n")
    refused("has been edited")
    assert len(prepare(videos, out, overwrite=True, **SMALL | {"frames": 8}).clips) == 8
    assert len(list((out / "clips").iterdir())) == 8 + 1


def test_inputs_inside_the_output_are_never_deleted(videos, tmp_path):
    out = tmp_path / "out"
    clip = prepare(videos, out, **SMALL).clips[0]
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "a.mp4").symlink_to(out / clip.video)
    before = files_in(out)
    for source in out / "clips", out / clip.video, tmp_path / "links":
        with pytest.raises(ValueError, match="is being read"):
            prepare(source, out, overwrite=True, **SMALL)
    assert files_in(out) == before


@pytest.mark.parametrize("overwrite", [False, True])
def test_clips_outlive_a_source_that_goes_bad(videos, tmp_path, overwrite):
    out = tmp_path / "out"
    first, before = prepare(videos, out, test=0.25, **SMALL), files_in(out)
    video = videos / "polyp" / "=2+2.mp4"
    video.write_bytes(video.read_bytes()[:2000])  # it no longer opens
    (videos / "normal" / "frames" / "9.png").write_bytes(b"PNG")
    write_video(videos / "normal" / "a.mp4", tissue(3))
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"earlier ones stay: normal/a.mp4, normal/frames, polyp/=2\+2.mp4"):
            assert prepare(videos, out, test=0.25, overwrite=overwrite, **SMALL).clips == first.clips
        assert files_in(out) == before


def test_copies_of_a_recording_are_never_on_both_sides(tmp_path):
    for number in range(12):
        write_frames(tmp_path / "videos" / str(number), tissue(4, 96, 96, seed=number // 3))
    with pytest.warns(UserWarning, match="copies of one recording"):
        clips = prepare(tmp_path / "videos", tmp_path / "out", test=0.5, lossless=True, **SMALL).clips
    assert sorted(split for _, split in {(int(clip.group) // 3, clip.split) for clip in clips}) == [
        *["test"] * 2,
        *["train"] * 2,
    ]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 25), st.sampled_from("abc")), min_size=1, max_size=60))
def test_splits_keep_groups_whole_and_every_class_in_training(rows):
    clips = [Clip(str(number), str(group), {"label": label}) for number, (group, label) in enumerate(rows)]
    split = assign_splits(clips)
    assert len({(clip.group, clip.split) for clip in split}) == len({clip.group for clip in clips})
    assert attributes_of(clip for clip in split if clip.split == "train") == attributes_of(clips)
    assert assign_splits(clips[::-1]) == split[::-1]


def test_splits_are_even_over_classes_and_a_given_test_set_stays():
    clips = [Clip(str(number), str(number), {"label": "rare" if number < 10 else "common"}) for number in range(50)]
    counts = Counter((clip.labels["label"], clip.split) for clip in assign_splits(clips))
    assert [counts[label, split] for label in ("rare", "common") for split in ("val", "test")] == [1, 2, 4, 8]
    given = assign_splits([*clips, Clip("x", "x", split="test")])
    assert Counter(clip.split for clip in given) == {"train": 45, "val": 5, "test": 1}
    with pytest.raises(ValueError, match="more than one split: 0"):
        assign_splits([*clips, Clip("x", "0", split="test")])


def test_long_video_is_never_whole_in_memory(tmp_path):
    frames = tissue(320, 48, 48)
    video = write_video(tmp_path / "a.mp4", frames)
    prepare(video, tmp_path / "warm", **SMALL | {"frames": 128})
    tracemalloc.start()
    try:
        prepare(video, tmp_path / "out", height=96, width=96, frames=8, lossless=True, progress=False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < frames.nbytes  # a quarter of what they take at twice their sides


def test_command_starts_without_torch(recordings, tmp_path):
    arguments = ["prepare", str(recordings / "normal" / "a.mp4"), "-o", str(tmp_path / "out")]
    script = f"import sys; from colofast.cli import main; assert main({arguments}) == 0 and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


def test_version_1_opens_and_is_continued(tmp_path):
    """The fixture is the version 1 dataset, prepared."""
    out = shutil.copytree(VERSION_1, tmp_path / "out")
    before = open_dataset(out)
    summary = prepare(VERSION_1.with_name("dataset_v1"), out, height=8, width=8, frames=2, lossless=True)
    assert (summary.reused, open_dataset(out).clips) == (2, before.clips)
    assert files_in(out / "clips") == files_in(VERSION_1 / "clips")


def test_polypgen(shared, tmp_path):
    pytest.importorskip("av")
    options = {"masks": shared / "data" / "polypgen_masks", "height": 64, "width": 64, "progress": False}
    assert prepare(shared / "data" / "polypgen", tmp_path / "out", **options).left_out == {}
    dataset = open_dataset(tmp_path / "out")
    assert (len(dataset.clips), len({(clip.group, clip.split) for clip in dataset.clips})) == (23, 11)
    for row in table(tmp_path / "out" / "sources.csv"):
        if "seq12" not in row["source"]:  # its picture fades to black long before the rim
            corners = np.stack(list(read_frames(tmp_path / "out" / row["video"])))[:, ::63, ::63]
            assert corners.max((0, 3)).min() > 35, row
            assert int(row["crop"].split("x")[0]) > 400, row
