import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from colofast.data.depth import as_depth, normalise_depth
from colofast.data.depth_files import read_depth, read_reference

CLIP = (4000 + 900 * np.arange(11)[:, None, None] + 1500 * np.arange(16) + 70 * np.arange(12)[:, None]).astype("uint16")
COLOUR = np.broadcast_to(np.array([200, 80, 60], np.uint8), (12, 16, 3))


def read(path, inverse=False):
    return np.stack(list(read_depth(path, inverse)))


def write(folder, pattern, frames):
    for number, frame in enumerate(frames):
        path = folder / pattern.format(number)
        np.save(path, frame) if path.suffix == ".npy" else Image.fromarray(frame).save(path)
    return folder


def write_video(path, frames, codec, stored_as, given_as):
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=8, width=16, height=12, pix_fmt=stored_as)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format=given_as)))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("pattern", ["{}.png", "{:04}_depth.tiff", "d{}.npy"])
def test_folders_keep_all_16_bits_in_numeric_order(tmp_path, pattern):
    assert np.array_equal(read(write(tmp_path, pattern, CLIP)), CLIP)


@pytest.mark.parametrize("stored", [CLIP, CLIP[:, None], CLIP[..., None], CLIP.astype(">f8"), CLIP.astype("int64")])
def test_arrays(tmp_path, stored):
    np.save(tmp_path / "depth.npy", stored)
    assert np.array_equal(read(tmp_path / "depth.npy"), CLIP)


def test_a_tiff_of_many_pages_in_floating_point(tmp_path):
    first, *rest = (Image.fromarray(frame) for frame in CLIP.astype(np.float32) / 8)
    first.save(tmp_path / "depth.tif", save_all=True, append_images=rest)
    assert np.array_equal(read(tmp_path / "depth.tif"), CLIP / 8)


def test_videos(tmp_path):
    assert np.array_equal(read(write_video(tmp_path / "deep.mkv", CLIP, "ffv1", "gray16le", "gray16le")), CLIP)
    grey = (CLIP >> 8).astype(np.uint8)
    assert np.abs(read(write_video(tmp_path / "lossy.mp4", grey, "libx264", "yuv420p", "gray")) - grey).mean() < 2
    with pytest.raises(ValueError, match="colour-mapped"):
        read(write_video(tmp_path / "colour.mp4", [COLOUR], "libx264", "yuv420p", "rgb24"))
    assert np.abs(read_reference(tmp_path / "colour.mp4").astype(int) - COLOUR).max() < 5


@pytest.mark.parametrize(
    ("depth", "colour", "other"),
    [
        ("Depth_{:04}.png", "FrameBuffer_{:04}.png", None),  # SimCol3D
        ("{:04}_depth.tiff", "{}_color.png", "{:04}_occlusion.png"),  # C3VD
        ("z{}.png", "a{}.jpg", "b{}.png"),  # with names that say nothing
    ],
)
def test_a_folder_with_colour_and_depth_together(tmp_path, depth, colour, other):
    write(tmp_path, depth, CLIP)
    write(tmp_path, colour, [COLOUR, COLOUR // 2])
    if other:
        write(tmp_path, other, [np.full((12, 16), 255, np.uint8)])
    (tmp_path / "pose.txt").write_text("1 0 0")
    assert np.array_equal(read(tmp_path), CLIP)
    assert np.abs(read_reference(tmp_path).astype(int) - COLOUR).max() < 3


def test_raw_depth_wins_over_its_picture(tmp_path):
    write(tmp_path, "depth_{}.npy", CLIP)
    assert np.array_equal(read(write(tmp_path, "depth_{}.png", [COLOUR] * 11)), CLIP)


def test_simcol3d(shared):
    folder = shared / "data" / "simcol3d"
    assert np.array_equal(read(folder), [np.asarray(Image.open(folder / f"Depth_{n:04}.png")) for n in range(10)])
    assert np.array_equal(read_reference(folder), np.asarray(Image.open(folder / "FrameBuffer_0000.png"))[..., :3])


@pytest.mark.parametrize(("dtype", "marks"), [("uint16", [0, 65535]), ("float32", [np.nan, np.inf, -np.inf, 0, -1])])
def test_invalid_pixels_take_their_neighbours_depth(dtype, marks):
    damaged = CLIP[0].astype(dtype)
    for place, mark in enumerate(marks):
        damaged[2 * place, 3 * place] = mark
    filled, intact = as_depth(damaged), damaged == CLIP[0]
    assert np.array_equal(filled[intact], CLIP[0][intact])
    assert np.abs(filled - CLIP[0]).max() < 1500


@given(st.integers(1, 40), st.integers(1, 40), st.floats(0, 1), st.integers(0, 99))
def test_filling_stays_within_the_valid_values(height, width, share, seed):
    rng = np.random.default_rng(seed)
    depth = np.where(rng.random((height, width)) < share, np.nan, rng.uniform(2, 3, (height, width)))
    depth[rng.integers(height), rng.integers(width)] = 2.5
    filled = as_depth(depth)
    assert filled.shape == depth.shape and filled.min() >= 2 and filled.max() <= 3


def test_inverse_depth():
    np.testing.assert_allclose(as_depth(1 / CLIP[0], inverse=True), CLIP[0], rtol=1e-6)
    ramp = as_depth(np.arange(256, dtype=np.uint8)[None], inverse=True)[0]  # 0 is the far end, not a hole
    assert np.isfinite(ramp).all() and (np.diff(ramp) <= 0).all() and ramp[0] > ramp[-1]


@given(st.floats(1e-3, 1e3), st.floats(0, 10))
def test_normalising_ignores_the_unit_and_keeps_frames_apart(scale, shift):
    normalised = normalise_depth(((CLIP / 1000 + shift) * scale).astype(np.float32))
    np.testing.assert_allclose(normalised, normalise_depth(CLIP.astype(np.float32)), atol=1e-4)
    assert (np.diff(normalised.mean((1, 2))) > 0.04).all()


def test_normalising_survives_wild_and_flat_depth():
    wild = CLIP.astype(np.float32)
    wild[0, 0, 0] = 1e30
    assert np.abs(normalise_depth(wild) - normalise_depth(CLIP.astype(np.float32)))[1:].max() < 0.02
    assert np.abs(normalise_depth(wild)).max() == 2
    assert not normalise_depth(np.full((2, 4, 4), 3, np.float32)).any()


def palette(folder):
    image = Image.fromarray((CLIP[0] >> 8).astype(np.uint8))
    image.putpalette([value for level in range(256) for value in (level, 0, 255 - level)])
    image.save(folder / "0.png")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder: write(folder, "depth_{}.png", [COLOUR]), "depth_0.png is in colour.*colour-mapped"),
        (palette, "colour-mapped"),
        (lambda folder: write(folder, "{}.npy", [COLOUR / 255]), "colour-mapped"),
        (lambda folder: write(folder, "{}.png", [CLIP[0], CLIP[0] * 0]), "1.png has no valid pixel"),
        (lambda folder: write(folder, "{}.png", [CLIP[0] | 65535]), "no valid pixel"),
        (lambda folder: write(folder, "{}.npy", [CLIP[0] * np.nan]), "no valid pixel"),
        (lambda folder: write(folder, "{}.npy", [CLIP[0] - 9000.0]), "negative values"),
        (lambda folder: write(folder, "{}.png", [CLIP[0], CLIP[0, :8]]), "1.png is 16x8.*16x12.*mixed sizes"),
        (lambda folder: write(write(folder, "left{}.png", CLIP), "right{}.png", CLIP), "left0.png and right0.png"),
        (lambda folder: write(folder, "{}.npy", [np.array([{"a": 1}])]), "cannot read the depth"),
        (lambda folder: write(folder, "{}.npy", [np.arange(5)]), r"shaped \(5,\)"),
        (lambda folder: write(folder, "{}.npy", [np.ones((0, 4, 4))]), "no depth map"),
        (lambda folder: (folder / "0.png").write_text("no image"), "cannot read the depth"),
        (lambda folder: (folder / "0.npy").write_text(""), "cannot read the depth"),
        (lambda folder: None, "no depth map"),
    ],
)
def test_bad_depth_is_named(tmp_path, make, message):
    make(tmp_path)
    with pytest.raises(ValueError, match=message):
        read(tmp_path)


def test_a_folder_of_several_clips_depth_is_not_joined(tmp_path):
    for name in "0001", "0002":
        np.save(tmp_path / name, np.random.default_rng(0).uniform(1, 2, (2, 8, 8)))
    with pytest.raises(ValueError, match="depth of several clips"):
        list(read_depth(tmp_path))
