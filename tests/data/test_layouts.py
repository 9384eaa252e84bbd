"""Each public dataset's layout, with stand-in files."""

import csv
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from colofast.data import Clip, open_dataset, read_frames
from colofast.data.preparing import prepare
from tests.clips import flat_clip, write_frames
from tests.recordings import tissue, write_video


@pytest.fixture
def videos(tmp_path):
    """Puts a small video under each name, and returns the dataset's folder."""
    video = write_video(tmp_path / "video.avi", flat_clip(2), codec="mpeg4")

    def place(*names):
        for name in names:
            (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(video, tmp_path / "data" / name)
        return tmp_path / "data"

    return place


def rows(dataset):
    return [(clip.group, clip.split, *clip.labels.values()) for clip in dataset.clips]


def test_hyperkvasir_flat(videos):
    root = videos("videos/0a-1.avi", "videos/Polypp 5.avi", "videos/spare.avi")
    (root / "video-annotations.csv").write_text("videoID;finding\n0a-1;Polyp, large\nPolypp 5;polyp, large\ngone;x\n")
    with pytest.warns(UserWarning) as caught:
        dataset = open_dataset(root)
    assert rows(dataset) == [("0a-1", "train", "polyp, large"), ("Polypp 5", "train", "polyp, large")]
    assert list(dataset.left_out) == ["gone", "videos/spare.avi"]
    assert str(caught[0].message).endswith("no video: gone")


def test_hyperkvasir_metadata_is_read_unchanged(videos, shared):
    table = shared / "data" / "hyperkvasir" / "hyper-kvasir-video-metadata.csv"
    expected = {row[0]: row[1] for row in list(csv.reader(table.read_text("utf-8").splitlines(), delimiter=";"))[1:]}
    root = videos(*expected)
    shutil.copy(table, root)
    dataset = open_dataset(root)
    assert (len(dataset.clips), dataset.left_out) == (373, {})
    for clip in dataset.clips:
        assert list(clip.labels) == ["finding"]
        assert clip.labels["finding"].casefold() == " ".join(expected[clip.video].casefold().split())
    assert sum(clip.labels["finding"] == "None" for clip in dataset.clips) == 3


def test_hyperkvasir_foldered_from_any_level(videos):
    names = ["lower-gi-tract/pathological-findings/polyps/a.avi", "upper-gi-tract/pathological-findings/polyps/b.avi"]
    root = videos(*(f"labeled-videos/{name}" for name in names))
    for folder in root, root / "labeled-videos":
        assert rows(open_dataset(folder)) == [("a", "train", "polyps", "lower"), ("b", "train", "polyps", "upper")]
    assert rows(open_dataset(root / "labeled-videos" / "upper-gi-tract")) == [("b", "train", "polyps")]


def test_colonoscopic_and_the_plain_reading_of_it(videos):
    root = videos(*(f"Hyperplasic/hyperplasic_01/videos/{light}.mp4" for light in ("WL", "NBI")))
    labels = [{"disease": "Hyperplasic", "modality": light} for light in ("NBI", "WL")]
    assert [(clip.group, clip.labels) for clip in open_dataset(root).clips] == [
        ("Hyperplasic/hyperplasic_01", own) for own in labels
    ]
    assert open_dataset(root, attributes=["Modality"]).clips[0].labels == {"modality": "NBI"}
    assert open_dataset(root, layout="plain").clips[0].labels == {"label": "Hyperplasic"}
    with pytest.raises(ValueError, match="no attribute 'finding'; they have disease, modality"):
        open_dataset(root, attributes=["finding"])


def test_surgvisdom(videos):
    root = videos("train/Porcine/Dissection/1.avi", "train/Porcine/Knot_Tying/1.avi", "train/VR/Dissection/1.avi")
    with pytest.warns(UserWarning, match="train/VR/Dissection/1.avi"):
        assert [clip.labels["label"] for clip in open_dataset(root).clips] == ["Dissection", "Knot_Tying"]


def test_split_folders(videos):
    dataset = open_dataset(videos("train/polyp/1.avi", "Test/polyp/1.avi"))
    assert rows(dataset) == [("Test/polyp/1.avi", "test", "polyp"), ("train/polyp/1.avi", "train", "polyp")]


def test_patient_column_groups_and_names_survive_losing_their_zeros(videos):
    root = videos("0001.avi", "0002.avi")
    (root / "labels.csv").write_text("video,Patient ID,finding\n1,7,polyp\n2.0,7,normal\n")
    assert open_dataset(root).clips == (
        Clip("0001.avi", "patient 7", {"finding": "polyp"}),
        Clip("0002.avi", "patient 7", {"finding": "normal"}),
    )


def test_sun_seg(tmp_path):
    cases = {
        "TrainDataset": ["case1_1", "case2"],
        "TestEasyDataset/Seen": ["case1_2"],
        "TestHardDataset/Unseen": ["case3"],
    }
    for part, names in cases.items():
        folder, lines = tmp_path / "SUN-SEG" / part, []
        for case in names:
            for kind in "Frame", "GT":
                (folder / kind / case).mkdir(parents=True)
            for number, frame in enumerate(tissue(4, 32, 32, seed=int(case[4:]))):
                name = f"{case}_001-1_a{8 + number}_ayy_image0001"
                Image.fromarray(frame).save(folder / "Frame" / case / f"{name}.jpg")
                Image.fromarray(np.tile(np.arange(32) < 4 * number, (32, 1))).save(folder / "GT" / case / f"{name}.png")
                lines.append(f"{name}.jpg\t{'serrated' if case == 'case2' else 'adenoma'}\n")
        (folder / "Classification").mkdir()
        (folder / "Classification" / "classification.txt").write_text("".join(lines))
    summary = prepare(tmp_path / "SUN-SEG", tmp_path / "out", height=32, width=32, frames=4, lossless=True)
    dataset = open_dataset(tmp_path / "out")
    assert summary.left_out == {}
    assert sorted(rows(dataset)) == [
        *[("case1", "train", "adenoma")] * 2,
        ("case2", "train", "serrated"),
        ("case3", "test", "adenoma"),
    ]
    for clip in dataset.clips:
        assert [mask[0, :, 0].sum() // 255 for mask in read_frames(dataset.annotation(clip, "masks"))] == [0, 4, 8, 12]


@pytest.mark.parametrize(
    ("folder", "colour", "depth"),
    [
        ("cecum_t1_a", "{}_color.png", "{:04}_depth.tiff"),
        ("SyntheticColon_I/Frames_S1", "FrameBuffer_{:04}.png", "Depth_{:04}.png"),
    ],
)
def test_colour_beside_depth(tmp_path, folder, colour, depth):
    sequence = write_frames(tmp_path / "data" / folder, [])
    frames = flat_clip(12)
    for number, frame in enumerate(frames):
        Image.fromarray(frame).convert("RGBA").save(sequence / colour.format(number))
        values = np.full((16, 16), 1000 + number, np.uint16)
        values[0, 0], values[5, 5] = 0, 65535
        Image.fromarray(values).save(sequence / depth.format(number))
    prepare(tmp_path / "data", tmp_path / "out", height=16, width=16, frames=6, frame_interval=2, lossless=True)
    dataset = open_dataset(tmp_path / "out")
    (clip,) = dataset.clips
    assert clip.labels == {}
    np.testing.assert_array_equal(list(read_frames(dataset.path(clip))), frames[::2])
    assert [set(each.flat) for each in np.load(dataset.annotation(clip, "depth"))] == [
        {n} for n in range(1000, 1012, 2)
    ]
