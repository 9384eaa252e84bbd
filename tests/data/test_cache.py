import os
import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from colofast.data import LatentCache, weights_digest
from colofast.data.framing import Framing
from tests.clips import flat_clip, write_frames


class Encoder:
    frames_seen = 0

    def __call__(self, frames):
        self.frames_seen += len(frames)
        return frames.astype(np.float16)


@pytest.fixture
def cache(tmp_path):
    return LatentCache(tmp_path / "cache", Encoder(), "encoder", Framing(16, 16, clean=False))


def framed(cache, **changes):
    return replace(cache, framing=replace(cache.framing, **changes))


@pytest.fixture
def clip(tmp_path):
    return write_frames(tmp_path / "clip", flat_clip(19))


def test_clip_is_encoded_once_wherever_it_lies(cache, clip, tmp_path):
    encoded = cache.get(clip)
    assert encoded.frames == 19
    np.testing.assert_array_equal(encoded.read(14, 4), flat_clip(19)[14:18])
    assert cache.get(shutil.move(clip, tmp_path / "renamed")) == encoded
    assert cache.encode.frames_seen == 19
    assert cache.folder.stat().st_mode & 0o077 == 0


def test_edit_that_keeps_size_and_date_is_seen(cache, tmp_path):
    (tmp_path / "clip").mkdir()
    for level in (10, 20):
        Image.new("RGB", (16, 16), (level,) * 3).save(tmp_path / "clip" / "0.bmp")
        os.utime(tmp_path / "clip" / "0.bmp", (0, 0))
        assert (cache.get(tmp_path / "clip").read(0, 1) == level).all()


def test_reordered_frames_are_seen(cache, clip):
    cache.get(clip)
    (clip / "0.png").rename(clip / "99.png")
    np.testing.assert_array_equal(cache.get(clip).read(18, 1), flat_clip(1))


@pytest.mark.parametrize(
    "change", [{"screen": "text"}, {"scenes": True}, {"height": 8}, {"width": 8}, {"frame_interval": 3}]
)
def test_each_setting_has_its_own_entry(cache, clip, change):
    assert framed(cache, **change).get(clip).path != cache.get(clip).path
    assert replace(cache, encoder_id="other").get(clip).path != cache.get(clip).path


def test_frame_interval(cache, clip):
    np.testing.assert_array_equal(framed(cache, frame_interval=3).get(clip).read(0, 99), flat_clip(19)[::3])


@pytest.mark.parametrize("kept", [0, 50, 1000])
def test_entry_that_is_cut_short_is_made_again(cache, clip, kept):
    os.truncate(cache.get(clip).path, kept)
    np.testing.assert_array_equal(cache.get(clip).read(0, 19), flat_clip(19))


def test_failure_halfway_leaves_no_entry(cache, clip):
    with pytest.raises(ValueError, match="not finite"):
        replace(cache, encode=lambda frames: np.full(len(frames), np.inf)).get(clip)
    (clip / "18.png").write_bytes(b"damaged")
    with pytest.raises(ValueError, match=r"18\.png"):
        cache.get(clip)
    assert not list(cache.folder.iterdir())


def test_long_clip_is_never_whole_in_memory(cache, tmp_path):
    clip = write_frames(tmp_path / "long", flat_clip(320))
    tracemalloc.start()
    try:
        encoded = framed(cache, height=64, width=64).get(clip)
        encoded.read(100, 16)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < encoded.path.stat().st_size / 3


def test_weights_digest_sees_one_weight_and_the_precision():
    layer = torch.nn.Conv2d(2, 2, 3)
    digests = [weights_digest(layer), weights_digest(layer.to(memory_format=torch.channels_last))]
    layer.bias.data[0] += 1
    digests += [weights_digest(layer), weights_digest(layer.bfloat16())]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3
