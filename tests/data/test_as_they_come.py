"""Workbooks, time spans, stills, scene cuts, and masks and depth where people keep them."""

import datetime

import numpy as np
import pytest
from PIL import Image

from colofast.data import Clip, attributes_of, open_dataset, read_frames, read_labels
from colofast.data.framing import FramedClip, Framing
from colofast.data.preparing import prepare
from colofast.data.tables import read_table
from colofast.training import train_colodiff
from tests.clips import flat_clip, write_frames
from tests.recordings import is_only_tissue, screen, tissue, write_video

SMALL = {"height": 32, "width": 32, "frames": 4, "progress": False}
ROWS = [["Video", "Patient ID", "Finding"], [1, 7, "polyp"], [2, 7, "normal"], [3, 8, "polyp"]]


def write_workbook(path, rows, edit=lambda book: None):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in rows:
        book.active.append(row)
    edit(book)
    book.save(path)
    return path


@pytest.mark.parametrize(
    ("rows", "edit"),
    [
        (ROWS, lambda book: None),
        ([["Colonoscopies"], [], *([None, *row] for row in ROWS), [], [None, "Total", None, 3]], lambda book: None),
        (ROWS, lambda book: book.active.merge_cells("B2:B3")),
        (ROWS, lambda book: book.create_sheet("Read me", 0).append(["About"])),
        ([[str(cell) + " " for cell in row] for row in ROWS], lambda book: None),
    ],
)
def test_a_workbook_beside_the_videos_is_read(tmp_path, rows, edit):
    for name in "001", "002", "003":
        write_frames(tmp_path / name, flat_clip(1))
    write_workbook(tmp_path / "Labels.xlsx", rows, edit)
    (tmp_path / "~$Labels.xlsx").write_bytes(b"Excel's lock")
    assert open_dataset(tmp_path).clips == tuple(
        Clip(f"00{video}", f"patient {patient}", {"finding": finding}) for video, patient, finding in ROWS[1:]
    )


def test_unclear_workbooks_are_refused(tmp_path):
    write_frames(tmp_path / "1", flat_clip(1))
    path = write_workbook(tmp_path / "labels.xlsx", ROWS, lambda book: book.copy_worksheet(book.active))
    with pytest.raises(ValueError, match="several sheets"):
        open_dataset(tmp_path)
    path.write_bytes(b"PK damaged")
    with pytest.raises(ValueError, match="cannot read the workbook"):
        open_dataset(tmp_path)
    (tmp_path / "labels.csv").write_text("video\n1\n")
    with pytest.raises(ValueError, match="name the right one with --labels"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("last", ["Total,,10", ",Total:,10", "Grand total,,"])
def test_a_total_is_no_clip(tmp_path, last):
    (tmp_path / "a.csv").write_text(f"video,finding,split\na,polyp,\n{last}\n")
    assert read_labels(tmp_path / "a.csv") == [Clip("a", "a", {"finding": "polyp"})]


def procedure(root, name="a.mp4", **stored):
    """Six seconds at 10 frames a second, with each frame's number in its blue."""
    frames = tissue(60, 64, 64, speed=1)
    frames[..., 2] = 2 * np.arange(60)[:, None, None]
    return write_video(root / name, frames, fps=10, **stored)


@pytest.mark.parametrize(
    ("rows", "stored"),
    [
        ([["start", "end"], [0, 0.8], [4, 4.8]], {}),
        ([["Start time", "End time"], ["0:00", "0:00,8"], ["00:00:04", "00:00:04.8"]], {"g": "7"}),
        ([["from", "to"], [0, 0.8], [datetime.time(0, 0, 4), 4.8]], {"name": "a.ts", "g": "7"}),
        ([["start_frame", "end_frame"], [0, 7], [40, 47]], {"name": "a.avi", "codec": "mpeg4"}),
    ],
)
def test_each_span_is_cut_and_labelled(tmp_path, rows, stored):
    procedure(tmp_path / "in", **stored)
    ends = ("video", "finding"), ("a", "normal"), ("a", "polyp")
    write_workbook(
        tmp_path / "in/labels.xlsx", [[video, *row, label] for row, (video, label) in zip(rows, ends, strict=True)]
    )
    clips = prepare(tmp_path / "in", tmp_path / "out", **SMALL).clips
    assert [clip.labels for clip in clips] == [{"finding": "normal"}] * 2 + [{"finding": "polyp"}] * 2
    assert len({clip.group for clip in clips}) == 1
    blues = [next(read_frames(tmp_path / "out" / clip.video))[..., 2].mean() / 2 for clip in clips]
    np.testing.assert_allclose(blues, [0, 4, 40, 44], atol=1.4)
    assert [row["first_frame"] for row in read_table(tmp_path / "out/sources.csv")] == ["0", "4", "40", "44"]


@pytest.mark.parametrize(("table", "kept_bytes"), [("video\na\n", 0.5), ("video,start,end\na,0,1\na,4,5\n", 0)])
def test_clips_outlive_a_recording_that_is_cut_short(tmp_path, table, kept_bytes):
    video = procedure(tmp_path / "in", "a.mkv")
    (tmp_path / "in/labels.csv").write_text(table)
    write_video(tmp_path / "in/b.mp4", flat_clip(4))
    with (tmp_path / "in/labels.csv").open("a") as file:
        file.write("b\n")
    before = prepare(tmp_path / "in", tmp_path / "out", **SMALL).clips
    video.write_bytes(video.read_bytes()[: int(kept_bytes * video.stat().st_size)])
    assert prepare(tmp_path / "in", tmp_path / "out", **SMALL).clips == before
    assert len(open_dataset(tmp_path / "out").clips) == len(before)


def test_training_takes_spans_too(tmp_path, caplog):
    procedure(tmp_path / "in")
    (tmp_path / "in/labels.csv").write_text("video,start,end,finding\na,0,1,normal\na,4,5,polyp\n")
    options = {"preset": "tiny", "vae": "none", "height": 8, "width": 8, "frames": 4, "steps": 1, "batch_size": 1}
    with caplog.at_level("INFO", "colofast"):
        train_colodiff(tmp_path / "in", tmp_path / "run", cache=tmp_path / "cache", progress=False, **options)
    assert "finding: normal (1), polyp (1)" in caplog.text
    blues = sorted(np.load(path)[:, 0, 2].mean() for path in (tmp_path / "cache").iterdir())
    np.testing.assert_allclose(blues, np.array([9, 89]) / 127.5 - 1, atol=0.05)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,0,3,x\na,2,4,y", "lines 2 and 3 overlap"),
        ("a,3,2,x", "line 2: the span ends at 2"),
        ("a,0,00:05:00,x", "does not fit a.mp4, which has 6 seconds"),
        ("a,1,,x", "both its start and its end"),
        ("a,soon,2,x\na,3,4,y", "cannot read the time 'soon'"),
        ("a,,,x\na,1,2,y", "several rows for a.mp4"),
    ],
)
def test_bad_spans_are_refused(tmp_path, rows, message):
    procedure(tmp_path)
    (tmp_path / "labels.csv").write_text(f"video,start,end,finding\n{rows}\n")
    with pytest.raises(ValueError, match=message):
        open_dataset(tmp_path)


def test_times_in_another_form_never_label_the_whole_video(tmp_path):
    procedure(tmp_path)
    (tmp_path / "labels.csv").write_text("video,time,finding\na,0:01-0:02,polyp\n")
    with pytest.raises(ValueError, match="the column 'time' holds times"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("frames", "beside", "kind"),
    [
        ("Training/images/{}", "Training/masks/{}", "masks"),
        ("{}/images", "{}/masks", "masks"),
        ("seq{0}/images_seq{0}", "seq{0}/masks_seq{0}", "masks"),
        ("polyp/{}", "Ground Truth/polyp/{}", "masks"),
        ("train/{}", "train_depth/{}", "depth"),
    ],
)
def test_masks_and_depth_beside_the_frames_are_paired_and_are_no_class(tmp_path, frames, beside, kind):
    for number in 6, 7:
        write_frames(tmp_path / frames.format(number), flat_clip(2))
        write_frames(tmp_path / beside.format(number), flat_clip(2)[..., 0])
    write_frames(tmp_path / beside.format(8), flat_clip(2)[..., 0])
    dataset = open_dataset(tmp_path)
    assert [clip.video for clip in dataset.clips] == [frames.format(number) for number in (6, 7)]
    assert [dataset.annotation(clip, kind) for clip in dataset.clips] == [tmp_path / beside.format(n) for n in (6, 7)]
    assert attributes_of(dataset.clips) == ({"label": ("polyp",)} if "polyp" in frames else {})
    assert list(dataset.left_out) == [beside.format(8)]


@pytest.mark.parametrize("as_video", [False, True])
def test_no_clip_spans_a_cut(tmp_path, as_video):
    frames = np.concatenate([tissue(length, 128, 128, seed, speed=3) for seed, length in enumerate([6, 9, 5])])
    source = write_video(tmp_path / "a.mp4", frames) if as_video else write_frames(tmp_path / "a", frames)
    prepare(source, tmp_path / "out", **SMALL)
    assert [row["first_frame"] for row in read_table(tmp_path / "out/sources.csv")] == ["0", "6", "10", "15"]


def test_names_that_start_afresh_are_a_cut(tmp_path):
    for number, frame in enumerate(flat_clip(8)):
        Image.fromarray(frame).save(tmp_path / f"seq{number // 5}_{number % 5}.png")
    framed = FramedClip(tmp_path, Framing(8, 8, scenes=True))
    assert list(map(len, framed.runs(framed.frames(), 99))) == [5, 3]


def test_most_cuts_between_real_sequences_are_found(shared, tmp_path):
    dataset = open_dataset(shared / "data/polypgen")
    clips = {clip.group: clip for clip in dataset.clips}.values()
    frames = [frame for clip in clips for _, frame in FramedClip(dataset.path(clip), Framing(128, 128)).frames()]
    framed = FramedClip(write_frames(tmp_path, frames), Framing(64, 64, crop="none", scenes=True))
    starts = {run[0][0] for run in framed.runs(framed.frames(), 999)}
    assert len(starts & set(range(0, len(frames), 16))) >= 0.9 * len(clips)


@pytest.mark.parametrize("folder", ["", "polyp"])
def test_each_still_is_a_clip_with_a_crop_of_its_own(tmp_path, folder):
    stills = [screen(tissue(1, seed=seed))[0][:, :: 1 - 2 * (seed % 2)][: 240 - seed] for seed in range(4)]
    write_frames(tmp_path / "in" / folder, stills)
    clips = prepare(tmp_path / "in", tmp_path / "out", **SMALL | {"frames": 1}).clips
    assert len({clip.group for clip in clips}) == 4
    assert all(clip.labels == ({"label": folder} if folder else {}) for clip in clips)
    assert all(is_only_tissue(list(read_frames(tmp_path / "out" / clip.video))) for clip in clips)


def test_frames_of_one_sequence_stay_one_group_as_single_frames(tmp_path):
    write_frames(tmp_path / "in/a", tissue(4, speed=3))
    assert [clip.group for clip in prepare(tmp_path / "in", tmp_path / "out", **SMALL | {"frames": 1}).clips] == [
        "a"
    ] * 4


def test_a_clip_whose_lesion_is_cropped_away_is_left_out(tmp_path):
    masks = np.zeros((8, 64, 128), bool)
    masks[:4, 20:40, 50:70] = masks[4:, 20:40, 5:25] = True
    write_frames(tmp_path / "in/polyp/a", tissue(8, 64, 128, speed=1))
    write_frames(tmp_path / "in/masks/polyp/a", masks)
    summary = prepare(tmp_path / "in", tmp_path / "out", **SMALL)
    assert len(summary.clips) == 1
    assert summary.left_out == {"polyp/a frames 4 to 7": "most of its lesion lies outside the crop"}
    with Image.open(tmp_path / "out/contact_sheet.png") as sheet:
        assert (sheet.getpixel((128 + 64, 60)), sheet.getpixel((128 + 5, 5))) == ((255,) * 3, (0,) * 3)


def test_depth_that_is_larger_when_nearer_is_refused_with_the_option(tmp_path):
    frames = tissue(4, 64, 64)
    write_frames(tmp_path / "in/a", frames)
    (tmp_path / "in/depth").mkdir()
    np.save(tmp_path / "in/depth/a.npy", frames[..., 0].astype(np.float32))
    with pytest.raises(ValueError, match="add --inverse-depth"):
        prepare(tmp_path / "in", tmp_path / "out", **SMALL)
    prepare(tmp_path / "in", tmp_path / "out", inverse_depth=True, **SMALL)
    prepare(tmp_path / "out", tmp_path / "again", **SMALL)
    np.save(tmp_path / "in/depth/a.npy", 300 - frames[..., 0].astype(np.float32))
    assert len(prepare(tmp_path / "in", tmp_path / "plain", **SMALL).clips) == 1
