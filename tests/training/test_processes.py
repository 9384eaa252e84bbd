"""For every model: two processes match one, a killed run resumes exactly, and TensorBoard gets losses and clips."""

import io
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from colofast.data import SYNTHETIC_NOTICE, Annotated, Clip, write_dataset
from colofast.training.runs.folder import RunFolder
from tests.recordings import tissue
from tests.training.each_model import MODELS, train

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, SIGKILL and the interface lo")
each_model = pytest.mark.parametrize("name", MODELS)


def start(mode, folder, **environment):
    command = [sys.executable, "-m", "tests.training.each_model", mode, str(folder)]
    environment = (
        os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads()), "CUDA_VISIBLE_DEVICES": ""} | environment
    )
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment)


def finish(*processes):
    try:
        assert [process.wait(timeout=900) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


def checkpoint(run):
    """The log, and the weights and their average."""
    last = RunFolder(run, resume=True).resumed
    tensors = load_file(last.folder / "state.safetensors")
    assert last.state.step == 10
    return last.state.log, {name: tensor for name, tensor in tensors.items() if name.endswith(("/weight", "/average"))}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With one unbroken run of each model, whose two passes a step stand for two processes."""
    pytest.importorskip("diffusers")
    folder, clips = tmp_path_factory.mktemp("processes"), []
    for seed, (label, split) in enumerate([("a", "train"), ("a", "train"), ("b", "train"), ("b", "val")]):
        frames = tissue(9, 8, 8, seed)
        clips.append(Annotated(Clip(f"clips/{seed}", str(seed), {"label": label}, split), frames, frames[..., 0] / 9))
    write_dataset(folder / "data", clips, fps=10, synthetic=True)
    for name in MODELS:
        train(folder, name, "whole", accumulation_steps=2, sample_every=10, sample_clips=1)
    return folder


@pytest.fixture(scope="module")
def two_processes(folder):
    """As `accelerate launch` starts them, but for the store where they meet: its own would listen on every address."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RESTART_COUNT": "0", "OMP_NUM_THREADS": "1"}
    finish(*(start("two", folder, RANK=rank, LOCAL_RANK=rank, **shared) for rank in "01"))
    del store
    return folder / "two"


@pytest.fixture(scope="module")
def killed(folder):
    finish(start("killed", folder))
    return folder / "killed"


def assert_same_run(first, second, tolerance):
    (first_log, first_weights), (second_log, second_weights) = checkpoint(first), checkpoint(second)
    print(first.name, max((first_weights[key] - second_weights[key]).abs().max() for key in first_weights))
    torch.testing.assert_close(first_weights, second_weights, rtol=0, atol=tolerance)
    torch.testing.assert_close(first_log, second_log, rtol=0, atol=tolerance)


@each_model
def test_two_processes_match_one(folder, two_processes, name):
    assert_same_run(two_processes / name, folder / "whole" / name, 1e-5)


def test_colodiff_needs_no_accumulation_for_that(folder, two_processes):
    """It has no dropout inside: every draw comes from the seed and the sample's number."""
    train(folder, "colodiff", "plain")
    assert_same_run(two_processes / "colodiff", folder / "plain" / "colodiff", 1e-5)


@each_model
def test_killed_run_resumes_to_the_same_weights(folder, killed, name):
    assert RunFolder(killed / name, resume=True).resumed.state.step == 5
    train(folder, name, "killed", accumulation_steps=2, resume=True)
    assert_same_run(killed / name, folder / "whole" / name, 0)


@each_model
def test_tensorboard_has_the_losses_and_a_moving_clip(folder, name):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = reading.EventAccumulator(str(folder / "whole" / name / "tensorboard")).Reload()
    log, _ = checkpoint(folder / "whole" / name)
    for key in "loss", "held_out_loss":
        shown = [(event.step, event.value) for event in events.Scalars(key)]
        np.testing.assert_allclose(shown, [(row["step"], row[key]) for row in log], rtol=1e-6)
    (sample,) = events.Images("synthetic/1")
    with Image.open(io.BytesIO(sample.encoded_image_string)) as gif:
        assert (sample.step, gif.n_frames, gif.info["duration"]) == (10, 4, 100)
        assert gif.info["comment"].decode() == SYNTHETIC_NOTICE
