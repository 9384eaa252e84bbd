import struct
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from colofast.data import fit_frame, frame_rate, read_frames, save_clips
from tests.clips import flat_clip, write_frames


def test_frames_come_in_numeric_order_and_stray_files_are_ignored(tmp_path):
    for number in range(1, 13):
        suffix = ".PNG" if number == 3 else ".png"
        Image.fromarray(np.full((4, 6, 3), number, np.uint8)).save(tmp_path / f"case_1-1_image{number}{suffix}")
    for stray in (".DS_Store", "._case_1-1_image1.png", "Thumbs.db", "notes.txt"):
        (tmp_path / stray).write_bytes(b"\0")
    assert [frame[0, 0, 0] for frame in read_frames(tmp_path)] == list(range(1, 13))
    assert frame_rate(tmp_path) is None


@pytest.mark.parametrize("mode", ["L", "P", "RGBA"])
def test_other_colour_modes_become_rgb(tmp_path, mode):
    Image.new("RGB", (6, 4), (102, 102, 102)).convert(mode).save(tmp_path / "0.png")
    np.testing.assert_array_equal(next(read_frames(tmp_path)), np.full((4, 6, 3), 102))


def test_depth_maps_are_not_read_as_white_frames(tmp_path):
    Image.fromarray(np.full((4, 4), 30000, np.uint16)).save(tmp_path / "Depth_0000.png")
    with pytest.raises(ValueError, match=r"Depth_0000\.png.*depth map"):
        list(read_frames(tmp_path))


def test_frames_of_mixed_sizes_are_refused(tmp_path):
    write_frames(tmp_path, [np.zeros((4, 6, 3), np.uint8), np.zeros((8, 6, 3), np.uint8)])
    with pytest.raises(ValueError, match="is 6x8, but the frames before it are 6x4"):
        list(read_frames(tmp_path))


def test_masks_among_the_frames_are_no_frames(tmp_path):
    write_frames(tmp_path, flat_clip(2))
    Image.new("L", (16, 16)).save(tmp_path / "0_mask.png")
    np.testing.assert_array_equal(list(read_frames(tmp_path)), flat_clip(2))


def test_a_tiff_whose_tags_disagree_is_read(tmp_path):
    """Three samples a pixel, but marked as grey, as CVC-ClinicDB's are."""
    pytest.importorskip("av")
    Image.fromarray(flat_clip(1)[0]).save(path := tmp_path / "1.tif")
    colour = struct.pack("<HHIH", 262, 3, 1, 2)
    path.write_bytes(path.read_bytes().replace(colour, colour[:-2] + b"\1\0"))
    with pytest.raises(OSError):
        Image.open(path)
    np.testing.assert_array_equal(list(read_frames(tmp_path)), flat_clip(1))


def test_damaged_frame_and_empty_folder_are_named(tmp_path):
    with pytest.raises(ValueError, match="holds no frames"):
        list(read_frames(tmp_path))
    (tmp_path / "7.png").write_bytes(b"not a picture")
    with pytest.raises(ValueError, match=r"cannot read the frame .*7\.png"):
        list(read_frames(tmp_path))


def test_fit_frame_crops_the_centre_and_does_not_stretch():
    frame = np.zeros((40, 120, 3), np.uint8)
    frame[:, 25:95] = 200  # the crop is 50 wide, and the filter reaches 10 beyond it
    np.testing.assert_array_equal(fit_frame(frame, 8, 10), np.full((8, 10, 3), 200))


@pytest.mark.parametrize("kept", [0, 0.02, 0.7])
def test_video_that_is_cut_short_is_refused(tmp_path, kept):
    pytest.importorskip("av")
    path = tmp_path / "clip.mp4"
    save_clips(np.random.default_rng(0).integers(256, size=(8, 32, 32, 3), dtype=np.uint8), path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=r"cannot read the video .*clip\.mp4"):
        list(read_frames(path))


def test_video_name_may_hold_a_colon_accents_and_spaces(tmp_path, monkeypatch):
    pytest.importorskip("av")
    monkeypatch.chdir(tmp_path)
    save_clips(flat_clip(3), "cas:1 côlon.MP4")
    assert len(list(read_frames("cas:1 côlon.MP4"))) == 3


def test_rotated_video_is_turned_upright(tmp_path):
    av = pytest.importorskip("av")
    stored = np.zeros((16, 32, 3), np.uint8)
    stored[:, 16:] = 255
    with av.open(str(tmp_path / "turned.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=8, width=32, height=16)
        stream.set_display_rotation(90)  # counterclockwise, so the right half is shown on top
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(stored)), *stream.encode()])
    (frame,) = read_frames(tmp_path / "turned.mp4")
    assert frame.shape == (32, 16, 3)
    assert frame[:12].min() > 240
    assert frame[20:].max() < 15


@pytest.mark.parametrize(
    ("name", "codec"), [("a.avi", "mpeg4"), ("a.mpg", "mpeg2video"), ("a.ts", "libx264"), ("a.mov", "libx264")]
)
def test_recorder_formats_with_pixels_that_are_not_square(tmp_path, name, codec):
    av = pytest.importorskip("av")
    with av.open(str(tmp_path / name), "w") as container:
        stream = container.add_stream(codec, rate=25, width=48, height=48)
        stream.cctx.sample_aspect_ratio = Fraction(4, 3)
        for frame in flat_clip(20, (100, 0, 0), 48, 48):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())
    frames = np.stack(list(read_frames(tmp_path / name)))
    assert (frames.shape, frame_rate(tmp_path / name)) == ((20, 48, 64, 3), 25)
    assert (np.diff(frames[..., 1].mean((1, 2))) > 0).all()
