from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from colofast.data import LatentCache, fit_frame, save_clips
from colofast.data.field_of_view import Box, find_field_of_view
from colofast.data.framing import FramedClip, Framing
from colofast.data.phantom import render_phantom
from tests.clips import flat_clip, write_frames
from tests.recordings import HEIGHT, WIDTH, is_only_tissue, screen, tissue, write_video

SQUARE = HEIGHT / WIDTH


def cropped(frames, aspect=SQUARE):
    left, top, right, bottom = map(round, find_field_of_view(frames, aspect).in_pixels(WIDTH, HEIGHT))
    return frames[:, top:bottom, left:right]


def framed(path, size=48, **options):
    numbers, frames = zip(*FramedClip(path, Framing(size, size, **options)).frames(), strict=True)
    return list(numbers), np.stack(frames)


@pytest.mark.parametrize("speed", [0, 9])
@pytest.mark.parametrize("background", [(0, 0, 0), (22, 22, 24), (20, 40, 140), (235, 235, 235)])
@pytest.mark.parametrize(("shape", "largest"), [("octagon", 151), ("ellipse", 154), ("rectangle", 216)])
def test_border_and_text_go_and_most_of_the_picture_stays(shape, largest, background, speed):
    crop = cropped(screen(tissue(8, speed=speed), shape, background, ink="lime"))
    assert is_only_tissue(crop)
    assert crop.shape[1] > 0.93 * largest
    assert abs(crop.shape[1] - crop.shape[2]) <= 1


@given(st.integers(0, 99), st.integers(0, 260), st.sampled_from([0, 12, 24, 36, 190, 205, 220]), st.floats(0.6, 1.6))
def test_text_on_the_picture_is_avoided_too(seed, left, top, aspect):
    assert is_only_tissue(cropped(screen(tissue(8, seed=seed, speed=15), texts=[(left, top)]), aspect * SQUARE))


def test_inset_over_a_corner_is_avoided():
    frames = screen(tissue(8, speed=15))
    frames[:, 160:, 70:160] = (20, 170, 120)  # a position guide
    assert is_only_tissue(cropped(frames))


def test_an_instrument_that_keeps_its_place_is_not_avoided():
    frames = screen(tissue(8, speed=15))
    bare = find_field_of_view(frames, SQUARE)
    for number, frame in enumerate(frames):
        frame[150:226, 190:230] = 170 + 10 * number  # its light changes, as no overlay's does
    assert find_field_of_view(frames, SQUARE) == bare


@pytest.mark.parametrize("light", [0.3, 0.1, 0.04])
def test_a_dim_picture_is_kept(light):
    crop = cropped(screen((tissue(8, speed=9) * light).astype(np.uint8), texts=()))
    assert crop.shape[1] > 0.93 * 151


@pytest.mark.parametrize("centre", [(120, 160), (0, 160), (0, 0), (120, 320)])
def test_dark_lumen_is_no_border(centre):
    rows, columns = np.ogrid[:HEIGHT, :WIDTH]
    light = np.clip(np.hypot(rows - centre[0], columns - centre[1]) / 40 - 2, 0, 1)  # black to a radius of 80
    frames = (tissue(8) * light[..., None]).astype(np.uint8)
    assert find_field_of_view(frames, 1.0) == Box()


def test_dark_lumen_in_a_field_of_view_does_not_move_the_crop():
    frames = tissue(8)
    bright = find_field_of_view(screen(frames), SQUARE)
    rows, columns = np.ogrid[:HEIGHT, :WIDTH]
    light = np.clip(np.hypot(rows - 100, columns - 200) / 20 - 2, 0, 1)
    assert find_field_of_view(screen((frames * light[..., None]).astype(np.uint8)), SQUARE) == bright


@pytest.mark.parametrize(
    "stored",
    [
        {"name": "a.mp4", "rotation": 90},
        {"name": "a.mov", "rotation": 180},
        {"name": "a.mp4", "rotation": 270},
        {"name": "a.mp4", "pixel_shape": Fraction(4, 3)},
        {"name": "a.mpg", "codec": "mpeg2video"},
        {"name": "a.avi", "codec": "mjpeg", "pixel_format": "yuvj422p"},
        {"name": "a.mkv", "codec": "ffv1", "pixel_format": "bgr0"},
        {"name": "a.ts", "g": "3"},
    ],
    ids=str,
)
def test_every_way_of_storing_gives_the_same_frames(tmp_path, stored):
    frames = screen(tissue(8))
    options = {key: value for key, value in stored.items() if key != "name"}
    kept = np.rot90(frames, -options.get("rotation", 0) // 90, (1, 2))
    if "pixel_shape" in options:
        kept = [np.asarray(Image.fromarray(frame).resize((240, HEIGHT))) for frame in frames]
    video = write_video(tmp_path / stored["name"], kept, **options)
    assert is_only_tissue(framed(video)[1])
    expected = [fit_frame(frame[40:180, 130:270], 48, 48) for frame in frames]
    assert np.abs(framed(video, crop="140x140+130+40")[1].astype(int) - expected).mean() < 3


def test_combing_is_removed_though_the_file_does_not_flag_it(tmp_path):
    frames = tissue(16, 96, 96, speed=12)
    woven = frames[::2].copy()
    woven[:, 1::2] = frames[1::2, 1::2]
    video = write_video(tmp_path / "a.mp4", woven, pixel_format="yuv422p")  # 4:2:0 would blend the fields' colours
    for clip in video, write_frames(tmp_path / "frames", woven):
        assert np.abs(framed(clip, 96, crop="none")[1].astype(int) - frames[::2]).mean() < 3
    assert np.abs(woven.astype(int) - frames[::2]).mean() > 5
    np.testing.assert_array_equal(framed(write_frames(tmp_path / "whole", frames), 96, crop="none")[1], frames)


def test_blank_frames_are_skipped_and_no_window_spans_them(tmp_path):
    frames = screen(tissue(60))
    frames[:40] = screen(np.zeros_like(frames[:40]), texts=[(170, 110)])  # a title, longer than the quick look
    frames[44] = 255
    frames[50:53] = (0, 0, 200)  # no signal
    video = write_video(tmp_path / "a.mp4", frames, sc_threshold="0")
    numbers, kept = framed(video)
    assert numbers == [*range(40, 44), *range(45, 50), *range(53, 60)]
    assert is_only_tissue(kept)
    assert [number for number, _ in FramedClip(video, Framing(48, 48)).frames(for_encoder=True)] == numbers
    parts = LatentCache(tmp_path / "cache", np.asarray, "pixels", Framing(48, 48)).get(video).unbroken_parts()
    assert [part.frames for part in parts] == [4, 5, 7]
    np.testing.assert_array_equal(parts[1].read(1, 3), kept[5:8])


def test_flat_frames_that_change_are_kept_and_a_blank_clip_is_named(tmp_path):
    assert framed(write_frames(tmp_path / "wall", flat_clip(5)))[0] == list(range(5))
    with pytest.raises(ValueError, match="black holds only blank frames"):
        framed(write_frames(tmp_path / "black", np.zeros((5, 16, 16, 3), np.uint8)))


def test_generated_clip_is_taken_as_it_is(tmp_path):
    frames = screen(tissue(3))
    (clip,) = save_clips(frames, tmp_path / "generated")
    np.testing.assert_array_equal(framed(clip)[1], [fit_frame(frame, 48, 48) for frame in frames])
    np.testing.assert_array_equal(framed(clip, crop="48x48+180+90")[1], frames[:, 90:138, 180:228])


def test_cached_depth_follows_the_crop_and_the_interval(tmp_path):
    frames = screen(tissue(8))
    np.save(tmp_path / "depth.npy", frames[:, ::2, ::2, 0].astype(np.float32))

    def encode(frames, depth):
        return {"red": frames[..., 0], "depth": depth}

    cache = LatentCache(tmp_path / "cache", encode, "both", Framing(32, 32, 3), np.load)
    records = cache.get(write_frames(tmp_path / "clip", frames), tmp_path / "depth.npy").read(0, 9)
    assert len(records) == 3
    assert np.abs(records["red"] - records["depth"]).mean() < 3


def test_large_jpegs_are_framed_as_their_pixels_would_be(tmp_path):
    frames = render_phantom(0, None, 3, 160, 200).frames
    for kind in "jpg", "png":
        (tmp_path / kind).mkdir()
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / f"jpg/{number}.jpg", quality=95)
        Image.open(tmp_path / f"jpg/{number}.jpg").save(tmp_path / f"png/{number}.png")
    framing = Framing(24, 24, crop="120x120+64+24")
    quick, exact = ([frame for _, frame in FramedClip(tmp_path / kind, framing).frames()] for kind in ("jpg", "png"))
    assert np.shape(quick) == (3, 24, 24, 3)
    assert np.abs(np.array(quick, int) - exact).mean() < 2
