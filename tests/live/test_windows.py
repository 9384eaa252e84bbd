from itertools import islice

import numpy as np
import pytest
import torch

from colofast.live import windows
from colofast.live.broadcast import Order
from colofast.live.settings import Settings
from colofast.pipelines.colodiff import windows as colodiff_windows


def stream_frames(pipe, count, seed=0, **options):
    with pipe.stream(generator=torch.Generator().manual_seed(seed), num_inference_steps=2, **options) as stream:
        return np.stack(list(islice(stream, count)))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("change", [{"steps": 3}, {"guidance": 3}, {"label": {"finding": "normal"}}])
def test_a_windows_revision_says_when_a_change_took_effect(pipe, monkeypatch, change, overlap):
    for module in windows, colodiff_windows:  # as on a GPU, which works a window ahead
        monkeypatch.setattr(module, "overlaps", lambda device: overlap)
    first = Order(Settings({"finding": "polyp"}, steps=2), 3)
    second = Order(first.settings.changed(change, pipe.model.config.attributes), 7)
    source = windows.WindowSource(pipe, first)
    made = [source.make(order) for order in (first, second, second)]
    unchanged = np.split(stream_frames(pipe, 8, label="polyp"), [4, 6])
    assert [window.revision for window in made] == [3, 3 if overlap else 7, 7]
    assert [np.array_equal(w.frames, same) for w, same in zip(made, unchanged, strict=True)] == [True, overlap, False]
    assert (made[1].started == made[0].started) == overlap


def test_a_new_seed_starts_that_seeds_scene(pipe, device):
    pipe.to(device)
    first = Order(Settings(steps=2))
    source = windows.WindowSource(pipe, first)
    source.make(first)
    window = source.make(Order(Settings(steps=2, seed=9), 1))
    np.testing.assert_array_equal(window.frames, stream_frames(pipe, 4, seed=9))
    assert window.revision == 1


@pytest.mark.gpu
def test_on_a_gpu_a_change_shows_one_window_later(pipe, device):
    first, second = Order(Settings(steps=2)), Order(Settings({"finding": "polyp"}, steps=3), 1)
    source = windows.WindowSource(pipe.to(device), first)
    assert [source.make(order).revision for order in (first, second, second)] == [0, 0, 1]
