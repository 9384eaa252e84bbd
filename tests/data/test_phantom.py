import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from colofast.cli import main
from colofast.data import open_dataset, read_frames
from colofast.data.phantom import PHANTOM_ATTRIBUTES, render, render_phantom, write_phantom
from colofast.data.phantom.colon import Colon
from colofast.data.phantom.render import REACH
from tests.clips import files_in

POLYP = {"finding": "polyp"}
seeds = st.integers(0, 2**40)
quick = settings(max_examples=8, deadline=None, derandomize=True)


def points_seen(seed, clip):
    """Each pixel's place in the world, from its depth and the documented camera: (frames, height, width, 3)."""
    colon = Colon(np.random.default_rng(seed))
    frames, height, width = clip.depth.shape
    position, axes = colon.camera(torch.arange(frames).float())
    focal = math.hypot(height, width) / 2 / render.HALF_DIAGONAL
    rows, columns = np.mgrid[:height, :width]
    rays = np.stack([(columns - (width - 1) / 2) / focal, (rows - (height - 1) / 2) / focal, np.ones_like(rows)], -1)
    local = torch.from_numpy(rays * clip.depth[..., None]).float()
    return colon, position, position[:, None, None] + local @ axes[:, None]


@quick
@given(seeds)
def test_depth_puts_each_pixel_on_the_wall_or_on_a_polyp(seed):
    clip = render_phantom(seed, POLYP, 3, 21, 30)
    colon, position, points = points_seen(seed, clip)
    mask = torch.from_numpy(clip.mask)
    in_reach = points[..., 2] - position[:, 2, None, None] < REACH - 0.2
    assert in_reach.float().mean() > 0.95
    assert colon.wall(*points.unbind(-1))[in_reach & ~mask].abs().max() < 1e-3
    centres, radii = colon.polyps(position[:, 2], 10)
    gaps = (points[:, :, :, None] - centres[:, None, None]).norm(dim=-1) - radii[:, None, None]
    assert mask.any()
    assert gaps.amin(-1)[mask].abs().max() < 1e-3
    assert gaps.amin(-1)[~mask].min() > -1e-3


@quick
@given(seeds)
def test_the_camera_stays_in_the_lumen_and_moves_smoothly(seed):
    colon = Colon(np.random.default_rng(seed))
    position, axes = colon.camera(torch.arange(2000.0))
    centres, radii = colon.polyps(position[:, 2], 3)
    assert colon.wall(*position.unbind(-1)).max() < -0.05
    assert ((centres - position[:, None]).norm(dim=-1) > radii).all()
    assert position[:, 2].diff().min() > 0
    assert position.diff(dim=0).norm(dim=-1).max() < 0.2
    assert axes.diff(dim=0).abs().max() < 0.08
    torch.testing.assert_close(axes @ axes.mT, torch.eye(3).expand_as(axes))


def test_the_seed_fixes_the_clip_and_a_longer_clip_starts_the_same():
    short, long, other = (render_phantom(seed, POLYP, frames, 16, 16) for seed, frames in [(1, 2), (1, 5), (2, 2)])
    np.testing.assert_allclose(short.depth, long.depth[:2], atol=1e-4)
    assert np.abs(short.frames.astype(int) - long.frames[:2]).max() <= 1
    assert np.abs(short.depth - other.depth).mean() > 0.05


@pytest.mark.parametrize("name", PHANTOM_ATTRIBUTES)
def test_an_attribute_changes_the_picture_and_only_polyps_change_the_shape(name):
    plain = render_phantom(3, None, 2, 32, 32)
    assert not plain.mask.any()
    for value in PHANTOM_ATTRIBUTES[name][1:]:
        changed = render_phantom(3, {name: value}, 2, 32, 32)
        assert changed.mask.any() == (value == "polyp")
        np.testing.assert_array_equal(changed.depth[~changed.mask], plain.depth[~changed.mask])
        assert (np.abs(changed.frames.astype(int) - plain.frames).max(-1) > 20).mean() > 0.02


def test_another_size_shows_the_same_scene():
    small, large = (render_phantom(4, POLYP, 1, 16 * scale, 24 * scale) for scale in (1, 9))  # large spans blocks
    np.testing.assert_allclose(large.depth[:, 4::9, 4::9], small.depth, atol=1e-3)
    assert np.abs(large.frames[:, 4::9, 4::9].astype(int) - small.frames).mean() < 8


@pytest.mark.gpu
def test_a_gpu_renders_the_same_clip():
    ours, theirs = (render_phantom(5, POLYP, 2, 48, 64, device) for device in ("cpu", "cuda"))
    assert (np.abs(ours.depth - theirs.depth) > 1e-3).mean() < 1e-3  # a ray can graze a fold
    assert np.abs(ours.frames.astype(int) - theirs.frames).mean() < 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": {"finding": "cancer"}}, "no finding=cancer; it has finding: normal"),
        ({"labels": {"colour": "red"}}, "no colour=red"),
        ({"width": 5000}, "from 1 to 4096"),
        ({"frames": 0}, "from 1 to 10000 frames"),
        ({"frames": 100, "height": 4096, "width": 4096}, "from 1 to 32 frames"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        render_phantom(0, **arguments)


def test_a_seed_gives_the_same_files(tmp_path):
    pytest.importorskip("av")
    for name in "first", "second":
        write_phantom(tmp_path / name, 18, frames=8, height=32, width=32)
    assert files_in(tmp_path / "first") == files_in(tmp_path / "second")


@pytest.mark.parametrize(("width", "height"), [(24, 16), (15, 11)])
def test_the_command_writes_a_dataset_with_depth_and_masks(tmp_path, width, height):
    pytest.importorskip("av")
    command = ["phantom", "-o", str(tmp_path / "set"), "--clips", "18", "--frames", "2", "--size", f"{width}x{height}"]
    assert main(command) == 0
    dataset = open_dataset(tmp_path / "set")
    assert len({tuple(clip.labels.values()) for clip in dataset.clips}) == 18
    assert len({clip.group for clip in dataset.clips}) == 18
    row = dataset.clips[1]
    truth = render_phantom(1, row.labels, 2, height, width)
    assert np.abs(np.stack(list(read_frames(dataset.path(row)))).astype(int) - truth.frames).mean() < 8
    np.testing.assert_array_equal(np.load(dataset.annotation(row, "depth")), truth.depth)
    masks = np.stack(list(read_frames(dataset.annotation(row, "masks"))))[..., 0]
    assert truth.mask.any()
    np.testing.assert_array_equal(masks, truth.mask * 255)
    assert main(command) == 1  # it never replaces a folder
