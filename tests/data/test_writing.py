import numpy as np
import pytest
from PIL import Image

from colofast.data import SYNTHETIC_NOTICE, contact_sheet, frame_rate, output_paths, read_frames, save_clips, writing
from tests.clips import files_in, flat_clip


@pytest.mark.parametrize("fps", [5, 30000 / 1001, 0.01, 1000])
def test_mp4_is_what_browsers_play_and_keeps_its_colours(tmp_path, fps):
    av = pytest.importorskip("av")
    clip = flat_clip(6, height=32, width=48)
    (path,) = save_clips(clip, tmp_path / "clip.mp4", fps=fps, details="seed=1")
    with av.open(str(path)) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.colorspace) == ("h264", "yuv420p", 1)
        assert container.metadata["comment"] == f"{SYNTHETIC_NOTICE} seed=1"
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    assert frame_rate(path) == pytest.approx(fps)
    # Writing with one colour matrix and reading with the other would be off by about 15.
    np.testing.assert_allclose(np.stack(list(read_frames(path))).astype(int), clip, atol=4)


def test_mp4_with_odd_sides_is_padded(tmp_path):
    pytest.importorskip("av")
    save_clips(flat_clip(2, height=15, width=17), tmp_path / "clip.mp4")
    assert next(read_frames(tmp_path / "clip.mp4")).shape == (16, 18, 3)


def test_gif_loops_at_the_frame_rate(tmp_path):
    clip = flat_clip(4)
    save_clips(clip, tmp_path / "clip.gif", fps=5)
    with Image.open(tmp_path / "clip.gif") as gif:
        assert (gif.n_frames, gif.info["duration"], gif.info["loop"]) == (4, 200, 0)
        assert gif.info["comment"].decode() == SYNTHETIC_NOTICE
        gif.seek(3)
        np.testing.assert_array_equal(gif.convert("RGB"), clip[3])


def test_png_frames_are_lossless_and_each_is_marked(tmp_path):
    clip = np.random.default_rng(0).integers(256, size=(11, 5, 7, 3), dtype=np.uint8)
    save_clips(clip, tmp_path / "frames")
    np.testing.assert_array_equal(list(read_frames(tmp_path / "frames")), clip)
    for path in (tmp_path / "frames").iterdir():
        with Image.open(path) as image:
            assert image.info["Comment"] == SYNTHETIC_NOTICE


@pytest.mark.parametrize("name", ["sheet.png", "sheet.JPG"])
def test_several_clips_share_one_marked_sheet(tmp_path, name):
    assert save_clips(np.stack([flat_clip(3)] * 2), tmp_path / name) == [tmp_path / name]
    with Image.open(tmp_path / name) as image:
        assert image.size == (3 * 16 + 4, 2 * 16 + 2)
    assert SYNTHETIC_NOTICE.encode() in (tmp_path / name).read_bytes()


def test_sheet_reads_left_to_right_and_each_clip_starts_a_row():
    clips = np.arange(20, dtype=np.uint8).reshape(2, 10, 1, 1, 1).repeat(3, axis=-1)
    cells = contact_sheet(clips)[::3, ::3, 0].tolist()
    assert cells == [list(range(8)), [8, 9, *[255] * 6], list(range(10, 18)), [18, 19, *[255] * 6]]


@pytest.mark.parametrize("name", ["clip.gif", "sheet.png", "frames"])
def test_nothing_is_replaced_unasked(tmp_path, name):
    save_clips(flat_clip(3), tmp_path / name)
    before = files_in(tmp_path)
    with pytest.raises(ValueError, match="overwrite"):
        save_clips(flat_clip(2), tmp_path / name)
    assert files_in(tmp_path) == before
    save_clips(flat_clip(2), tmp_path / name, overwrite=True)
    assert files_in(tmp_path) != before


def test_overwrite_never_deletes_a_folder_of_other_files(tmp_path):
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis" / "draft.tex").write_text("years of work")
    with pytest.raises(ValueError, match="holds other files"):
        save_clips(flat_clip(2), tmp_path / "thesis", overwrite=True)
    assert files_in(tmp_path) == {"thesis/draft.tex": b"years of work"}


def test_several_clips_are_numbered_and_a_failure_leaves_none(tmp_path, monkeypatch):
    assert [path.name for path in output_paths(tmp_path / "a.gif", 10)][::9] == ["a-01.gif", "a-10.gif"]

    def fail_on_the_second(frames, path, fps, comment):
        path.write_bytes(b"GIF")
        if "a-2" in path.name:
            raise OSError("no space left")

    monkeypatch.setitem(writing.WRITERS, ".gif", fail_on_the_second)
    with pytest.raises(OSError, match="no space left"):
        save_clips(np.stack([flat_clip(2)] * 2), tmp_path / "a.gif")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("clip", "name", "fps", "message"),
    [
        (flat_clip(2), "clip.avi", 8, r"name an \.mp4"),
        (flat_clip(2) / 255, "clip.gif", 8, "must be uint8"),
        (flat_clip(0), "clip.gif", 8, "must be uint8"),
        (flat_clip(2), "clip.gif", 0, "fps must be between"),
    ],
)
def test_bad_input(tmp_path, clip, name, fps, message):
    with pytest.raises(ValueError, match=message):
        save_clips(clip, tmp_path / name, fps=fps)
    assert not list(tmp_path.iterdir())
