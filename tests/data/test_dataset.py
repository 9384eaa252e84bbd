import json
import os
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from colofast.data import SYNTHETIC_NOTICE, Clip, attributes_of, open_dataset, read_frames, save_clips, write_dataset
from tests.clips import flat_clip, write_frames

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "dataset_v1"


def make_clips(root, *names):
    for name in names:
        write_frames(root / name, flat_clip(1))
    return root


def test_class_folders_give_labels_and_the_next_folder_gives_the_group(tmp_path):
    make_clips(tmp_path, "polyp/10", "polyp/9", "adenoma/lesion1/videos/WL", "adenoma/lesion1/videos/NBI")
    make_clips(tmp_path, "__MACOSX/polyp/9", ".trash/old", "polyp/9/masks", "depth/9")
    write_frames(tmp_path / "polyp", flat_clip(1))  # a thumbnail beside the clips
    (tmp_path / "polyp" / "loop").symlink_to(tmp_path)
    assert open_dataset(tmp_path).clips == (
        Clip("adenoma/lesion1/videos/NBI", "adenoma/lesion1", {"label": "adenoma"}),
        Clip("adenoma/lesion1/videos/WL", "adenoma/lesion1", {"label": "adenoma"}),
        Clip("polyp/9", "polyp/9", {"label": "polyp"}),
        Clip("polyp/10", "polyp/10", {"label": "polyp"}),
    )


def test_clips_without_class_folders_have_no_labels(tmp_path):
    make_clips(tmp_path, "a", "b")
    assert open_dataset(tmp_path).clips == (Clip("a", "a"), Clip("b", "b"))
    single = open_dataset(tmp_path / "a")
    assert [single.path(clip) for clip in single.clips] == [tmp_path / "a"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_folder_names_become_text_that_can_be_typed_and_stored(tmp_path):
    make_clips(tmp_path, "co\u0302lon/a", os.fsdecode(b"l\xe9sion/b"))
    assert attributes_of(open_dataset(tmp_path).clips) == {"label": ("côlon", "l\\xe9sion")}


def test_table_matches_short_names_and_warns_of_clips_with_no_row(tmp_path):
    pytest.importorskip("av")
    make_clips(tmp_path, "x/co\u0302lon", "x/spare")
    save_clips(flat_clip(2), tmp_path / "x" / "Polypp 5.MP4", fps=25)
    (tmp_path / "labels.csv").write_text("video;modality;finding\npolypp 5;nbi;polyp\nx/côlon;wl;\n", "utf-8")
    with pytest.warns(UserWarning, match="no row.*x/spare"):
        dataset = open_dataset(tmp_path)
    assert [clip.video for clip in dataset.clips] == ["x/co\u0302lon", "x/Polypp 5.MP4"]
    assert list(attributes_of(dataset.clips).items()) == [("finding", ("polyp",)), ("modality", ("nbi", "wl"))]
    assert dataset.fps == 25


@pytest.mark.parametrize(
    ("clips", "table", "message"),
    [
        ([], None, "holds no clips"),
        (["polyp/a", "stray"], None, "in none: stray"),
        (["a"], "video\ngone.mp4\n", "not in its folder: gone.mp4"),
        (["a", "../outside"], "video\n../outside\n", "not in its folder: ../outside"),
        (["x/a", "y/a"], "video\na\n", "could be any of x/a, y/a"),
        (["x/a"], "video\na\nx/a\n", "several rows for x/a"),
    ],
)
def test_bad_folders(tmp_path, clips, table, message):
    root = tmp_path / "data"
    root.mkdir()
    make_clips(root, *clips)
    if table:
        (root / "labels.csv").write_text(table)
    with pytest.raises(ValueError, match=message):
        open_dataset(root)


@pytest.mark.parametrize("synthetic", [True, False])
def test_written_dataset_reads_back(tmp_path, synthetic):
    pytest.importorskip("av")
    rows = (Clip("clips/1", "p1", {"finding": "=polyp"}), Clip("clips/2.mp4", "p2", {"finding": "normal"}, "test"))
    write_dataset(tmp_path / "set", ((row, iter(flat_clip(3))) for row in rows), fps=12.5, synthetic=synthetic)
    dataset = open_dataset(tmp_path / "set")
    assert (dataset.clips, dataset.fps) == (rows, 12.5)
    assert [len(list(read_frames(dataset.path(row)))) for row in rows] == [3, 3]
    assert (SYNTHETIC_NOTICE.encode() in dataset.path(rows[1]).read_bytes()) == synthetic


@pytest.mark.parametrize("second", ["clips/1", "../outside", "clips/2.avi"])
def test_bad_clip_name_leaves_no_dataset(tmp_path, second):
    clips = [(Clip(name, "p"), flat_clip(1)) for name in ("clips/1", second)]
    with pytest.raises(ValueError, match=second):
        write_dataset(tmp_path / "set", clips, fps=8, synthetic=True)
    assert not list(tmp_path.iterdir())


def test_version_1_opens_and_a_later_version_is_refused(tmp_path):
    dataset = open_dataset(VERSION_1)
    assert dataset.fps == 12.5
    assert dataset.clips == (
        Clip("clips/0001", "patient1", {"finding": "polyp", "modality": "nbi"}),
        Clip("clips/0002", "patient2", {"finding": "normal"}, "val"),
    )
    np.testing.assert_array_equal(list(read_frames(dataset.path(dataset.clips[0]))), flat_clip(2))

    description = shutil.copytree(VERSION_1, tmp_path / "set") / "dataset.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"format_version": 2}))
    with pytest.raises(ValueError, match="version"):
        open_dataset(tmp_path / "set")


def test_polypgen(shared):
    pytest.importorskip("av")
    dataset = open_dataset(shared / "data" / "polypgen")
    assert Counter(clip.labels["label"] for clip in dataset.clips) == {"polyp": 16, "no_polyp": 7}
    assert (len({clip.group for clip in dataset.clips}), dataset.fps) == (11, 5)
