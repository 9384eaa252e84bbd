"""Trains each model at its smallest. `python -m tests.training.each_model MODE FOLDER` does so in a new process."""

import os
import signal
import sys
from pathlib import Path

from colofast import training
from colofast.training.trainer import Trainer

MODELS = {
    "colodiff": {"vae": "none"},
    "tokenizer": {"vocab_size": 32, "height": 16, "width": 16},
    "endogen": {"height": 16, "width": 16},
    "depthpilot": {"vae": "none", "image_encoder": "none", "stage": "joint"},
    "depthpilot-2": {"stage": "2", "preset": None},
}
KILLED_IN_STEP = 7


def train(folder, name, output, **options):
    """`folder` holds data/, and in whole/ the runs that others build on."""
    frozen = {
        "endogen": {"tokenizer": folder / "whole" / "tokenizer"},
        "depthpilot-2": {"base": folder / "whole" / "depthpilot"},
    }
    shared = {"preset": "tiny", "height": 8, "width": 8, "frames": 4, "steps": 10, "batch_size": 4, "save_every": 5}
    shared |= {"validation_samples": 3, "balance": True, "device": "cpu", "cache": folder / "cache", "progress": False}
    options = shared | {"sample_every": 0} | MODELS[name] | frozen.get(name, {}) | options
    return getattr(training, f"train_{name.split('-')[0]}")(folder / "data", folder / output / name, **options)


def _train_until_killed(folder, name):
    """In a fork, since imports take longer than the training does."""
    if child := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        return
    step = Trainer.step
    Trainer.step = lambda self, batch, number: (
        os.kill(os.getpid(), signal.SIGKILL) if number + 1 == KILLED_IN_STEP else step(self, batch, number)
    )
    train(folder, name, "killed", accumulation_steps=2)
    sys.exit("the run was not killed")


if __name__ == "__main__":
    import diffusers.models.unets  # noqa: F401
    import torch.utils.tensorboard  # noqa: F401

    mode, folder = sys.argv[1], Path(sys.argv[2])
    for name in MODELS:
        if mode == "killed":
            _train_until_killed(folder, name)
        else:  # in two parts, so that several processes resume too
            train(folder, name, mode, steps=5, cache=folder / "new-cache")
            train(folder, name, mode, resume=True, cache=folder / "new-cache")
