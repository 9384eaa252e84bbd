"""Under torch's real capture, a training step is one graph, and gives way cleanly where it cannot be."""

import gc
import warnings

import pytest
import torch
from accelerate import Accelerator

from colofast.options import LoopSettings
from colofast.training.trainer import Trainer
from tests.null_gpu import marked, run
from tests.training import random_objectives
from tests.training.random_objectives import SMALLEST

EVERYTHING = {"optimizer": "muon", "precision": "fp16", "accumulation_steps": 4}


def prepare(objective, draw, size=4, **settings):
    trainer = Trainer(objective, LoopSettings(**settings), Accelerator(), torch.device("cuda"))
    return trainer, {key: tensor.cuda() for key, tensor in draw(size).items()}


def take_steps(name, trainer, batch):
    """Returns the warnings."""
    gc.collect()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step, stage in enumerate(["eager", "checked", "steady"]):
            with marked(f"{name} {stage}"):
                trainer.step(batch, step)
    return [str(warning.message) for warning in caught]


def with_loss(extra):
    objective, draw = SMALLEST["endogen"]()
    return prepare(objective._replace(loss=lambda *arguments: extra(objective.loss(*arguments))), draw)


def when_capturing(action):
    return lambda loss: (torch.cuda.is_current_stream_capturing() and action(), loss)[1]


def crowded_out():
    """Activations of 1.5 GiB fit a card of 2, but not beside 1 GiB of work between steps."""
    trainer, batch = with_loss(lambda loss: (torch.empty(3 * 2**27, device="cuda"), loss)[1])
    assert take_steps("crowded out", trainer, batch) == []
    with pytest.warns(UserWarning, match="between steps"):
        trainer.with_room(lambda: torch.empty(2**28, device="cuda"))
    torch.cuda.empty_cache()
    trainer.step(batch, 3)


def small_runs():
    said = {name: take_steps(name, *prepare(*make())) for name, make in SMALLEST.items()}
    said["everything"] = take_steps("everything", *prepare(*SMALLEST["endogen"](checkpointing=True), **EVERYTHING))
    said["off"] = take_steps("off", *prepare(*SMALLEST["endogen"](), cuda_graph=False))
    said["reads"] = take_steps("reads", *with_loss(lambda loss: loss + loss.item()))
    said["too large"] = take_steps("too large", *with_loss(when_capturing(lambda: torch.empty(2**30, device="cuda"))))
    said["broken off"] = take_steps("broken off", *with_loss(when_capturing(torch.cuda.synchronize)))
    crowded_out()
    assert torch.cuda.current_stream() == torch.cuda.default_stream() and not torch.cuda.get_sync_debug_mode()
    return said


@pytest.fixture(scope="module")
def small():
    return run(small_runs, sm=75, gib=2)


def assert_graphed(outcome, name, graphs=1, passes=1):
    eager, checked, steady = (outcome.blocks[f"{name} {stage}"] for stage in ("eager", "checked", "steady"))
    assert outcome.result[name] == [] and not checked.violations
    assert (eager.captures, checked.captures, steady.captures, steady.replays) == (0, graphs, 0, passes)
    assert steady.synchronizations == steady.copies_to_host == steady.copies_to_device == 0
    assert steady.kernels < 0.2 * steady.replayed_kernels
    return eager, checked


@pytest.mark.parametrize("name", SMALLEST)
def test_a_step_is_one_replay_and_never_waits(small, name):
    assert_graphed(small, name)


def test_accumulation_checkpointing_muon_and_fp16_are_captured(small):
    assert_graphed(small, "everything", graphs=3, passes=4)


def test_the_option_turns_it_off(small):
    assert small.result["off"] == [] and small.blocks["off checked"].captures == 0
    assert small.blocks["off steady"].replays == small.blocks["off steady"].synchronizations == 0


@pytest.mark.parametrize(
    ("name", "cause"), [("reads", "synchronizing"), ("too large", "too little memory"), ("broken off", "CUDA error")]
)
def test_a_failed_capture_warns_once_and_training_goes_on(small, name, cause):
    (warning,) = small.result[name]
    steady = small.blocks[f"{name} steady"]
    assert cause in warning and bool(small.blocks[f"{name} checked"].violations) == (name == "broken off")
    assert steady.captures == steady.replays == 0 < steady.kernels


REAL_SIZES = {
    "colodiff": ({"preset": "paper"}, 16),
    "depthpilot": ({"preset": "paper", "stage": "2", "checkpointing": True}, 1),
    "endogen": ({"preset": "B"}, 32),
}


def real_run(name):
    fields, size = REAL_SIZES[name]
    with torch.device("meta"):
        objective, draw = getattr(random_objectives, name)(**fields)
    objective.model.to_empty(device="cuda")
    return {name: take_steps(name, *prepare(objective, draw, size))}


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL_SIZES)
def test_at_the_real_size_the_check_takes_no_second_copy_of_the_state(name):
    eager, checked = assert_graphed(run(real_run, name, sm=90), name)
    optimizer_state = checked.held_gib - eager.held_gib  # the first step makes it after its peak
    assert checked.peak_gib < 1.05 * (eager.peak_gib + optimizer_state)
