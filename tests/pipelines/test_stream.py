import gc
import threading
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from colofast.pipelines.colodiff import windows as colodiff_windows
from colofast.sampling import NoiseSchedule, plan_steps
from tests.checks import relative_error
from tests.pipelines.streams import pixel_pipe, seeded, start, take
from tests.sampling.schedulers import dpm_scheduler

SHAPE = (1, 6, 3, 4, 6)


@torch.no_grad()
@pytest.mark.parametrize(
    ("changes", "count", "level"),
    [
        ({}, 2, 0),
        ({"context_noise": 101}, 2, 50),
        ({"context_share": 0.0}, 3, None),
        ({"max_context_frames": 0}, 3, None),
    ],
)
@pytest.mark.parametrize("sampler", ["dpm++", "ddim"])
def test_each_window_continues_the_last_as_the_model_was_trained_to(sampler, changes, count, level):
    pipe, generator, labels = pixel_pipe(**changes), seeded(), torch.tensor([[1, 3]])
    video = pipe("polyp", generator=generator, num_inference_steps=3, sampler=sampler).latents
    for _ in range(2):
        context, latents = video[:, -count:], torch.randn(SHAPE, generator=generator)
        noise = latents[:, :count].clone()
        theirs = dpm_scheduler(3, "clean") if sampler == "dpm++" else None
        for step in plan_steps(3, sampler, "clean"):
            timesteps = torch.tensor(
                [[step.timestep if level is None else level] * count + [step.timestep] * (6 - count)]
            )
            noised = NoiseSchedule().add_noise(context, noise, timesteps[:, :count])
            latents = torch.cat([context if level == 0 else noised, latents[:, count:]], 1)
            output = pipe.model(latents, timesteps, labels)
            latents = theirs.step(output, step.timestep, latents)[0] if theirs else step.advance(latents, output)
        video = torch.cat([video, latents[:, count:]], 1)
    frames = take(start(pipe, sampler=sampler), video.shape[1])
    assert frames.dtype == np.uint8
    difference = np.abs(frames.astype(int) - pipe.codec.decode(video[0]).numpy())
    assert difference.max() <= 1 and difference.mean() < 0.01


@given(window=st.integers(2, 7), context=st.integers(1, 6), windows=st.integers(1, 3))
@pytest.mark.filterwarnings("ignore:this model was trained on")
def test_a_window_is_made_only_when_its_frames_are_read(window, context, windows):
    context = min(context, window - 1)
    pipe, passes = pixel_pipe(context_share=0.0), []
    pipe.model.register_forward_hook(lambda *_: passes.append(1))
    stream = start(pipe, window_frames=window, context_frames=context, num_inference_steps=1)
    take(stream, context + windows * (window - context))
    assert len(passes) == windows
    next(stream)
    assert len(passes) == windows + 1


@pytest.mark.parametrize(
    "change",
    [{"label": "nbi"}, {"label": None}, {"guidance_scale": 3}, {"num_inference_steps": 2}, {"generator": seeded(5)}],
)
def test_an_update_shows_from_the_next_window(change):
    pipe = pixel_pipe()
    unchanged, stream = take(start(pipe), 7), start(pipe)
    next(stream)
    assert stream.update(**change) == 1
    assert np.array_equal(take(stream, 5), unchanged[1:6]) and stream.revision == 0
    assert not np.array_equal(next(stream), unchanged[6]) and stream.revision == 1


def test_a_refused_update_and_an_update_to_the_same_label_change_nothing():
    pipe = pixel_pipe()
    stream = start(pipe)
    first = take(stream, 6)
    for bad in {"label": "ulcer"}, {"num_inference_steps": 1001}, {"generator": 7}, {"guidance_scale": float("inf")}:
        with pytest.raises(ValueError, match=r"ulcer|1001|7|inf"):
            stream.update(**{"label": "nbi"} | bad)
    assert stream.update(label={"finding": "polyp"}) == 1
    assert np.array_equal(np.concatenate([first, take(stream, 4)]), take(start(pipe), 10))


def test_running_one_window_ahead_gives_the_same_frames(monkeypatch):
    pipe = pixel_pipe()
    expected = take(start(pipe, sampler="ancestral"), 14)
    monkeypatch.setattr(colodiff_windows, "overlaps", lambda device: True)
    stream = start(pipe, sampler="ancestral")
    first = take(stream, 6)
    stream.update(label="nbi")  # the second window is already under way
    assert np.array_equal(np.concatenate([first, take(stream, 4)]), expected[:10]) and stream.revision == 0
    assert not np.array_equal(take(stream, 4), expected[10:])


def test_graphs_give_the_same_frames_and_follow_the_weights(graph_device):
    def run(cuda_graphs):
        torch.manual_seed(0)
        pipe = pixel_pipe(context_noise=100).to(graph_device)
        pipe.cuda_graphs = cuda_graphs
        stream, parts = start(pipe, guidance_scale=2), []
        for change in None, "nbi", None, None:
            parts.append(take(stream, 6))
            pipe.model.modulation.bias.data.mul_(0.9)
            stream.update(label=change)
        return np.concatenate(parts)

    assert np.array_equal(run(True), run(False))


def tensor_bytes():
    tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor and torch._C._has_storage(x) and not x.is_meta)
    return sum(x.untyped_storage().nbytes() for x in tensors)


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_memory_is_flat_and_stopping_frees_it(ending, monkeypatch):
    pipe, workspaces, workspace = pixel_pipe(), weakref.WeakSet(), colodiff_windows.Workspace

    def watched():
        workspaces.add(new := workspace())
        return new

    monkeypatch.setattr(colodiff_windows, "Workspace", watched)
    stream = start(pipe, num_inference_steps=1)
    take(stream, 10)
    early = tensor_bytes()
    take(stream, 80)
    assert tensor_bytes() <= early and len(workspaces) == 1
    gc.disable()  # it must not take a collection
    try:
        if ending == "close":
            stream.close()
            assert list(stream) == []
        else:
            del stream
        assert not workspaces
    finally:
        gc.enable()


def test_another_thread_closes_it_within_a_step():
    pipe, passes = pixel_pipe(), []

    def close_at_the_second_pass(*_):
        passes.append(1)
        if len(passes) == 2:
            thread = threading.Thread(target=stream.close)
            thread.start()
            thread.join()

    pipe.model.register_forward_hook(close_at_the_second_pass)
    with start(pipe, num_inference_steps=1000) as stream:
        assert list(stream) == []
    assert len(passes) == 2


def test_reading_leaves_the_caller_its_gradients_and_autocast():
    pipe = pixel_pipe()
    expected = take(start(pipe), 1)[0]
    with torch.autocast("cpu"), start(pipe) as stream:
        assert np.array_equal(next(stream), expected)
        assert torch.is_grad_enabled() and torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "ulcer"}, "unknown label"),
        ({"width": 5000}, "from 1 to 4096"),
        ({"window_frames": 1}, "2 or more frames"),
        ({"window_frames": 257}, "from 1 to 256"),
        ({"context_frames": 3}, "context_frames must be from 1 to 2"),
        ({"num_inference_steps": 1001}, "from 1 to 1000"),
        ({"generator": [seeded()]}, "one torch.Generator"),
        ({"sampler": "euler"}, "unknown sampler"),
    ],
)
def test_bad_input_is_refused_before_any_frame_is_read(options, message):
    with pytest.raises(ValueError, match=message):
        start(pixel_pipe(), **options)


def test_damaged_weights_end_it_with_an_error():
    pipe = pixel_pipe()
    stream = start(pipe)
    take(stream, 6)
    pipe.model.head.bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN or infinity"):
        next(stream)


@pytest.mark.gpu
def test_on_a_gpu_it_matches_the_cpu_and_gives_its_memory_back(pipe):
    expected = take(start(pipe), 9)
    pipe.to("cuda")
    take(start(pipe), 9)  # libraries take their workspaces once
    held = torch.cuda.memory_allocated()
    with start(pipe) as stream:
        frames = take(stream, 9)
    assert relative_error(torch.from_numpy(frames), torch.from_numpy(expected)) < 2e-2
    assert torch.cuda.memory_allocated() <= held
