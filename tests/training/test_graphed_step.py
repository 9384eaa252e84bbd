"""A step replayed from a graph gives the eager step's weights, and gives way to that step where it cannot."""

import json

import pytest
import torch
from accelerate import Accelerator

from colofast.options import LoopSettings
from colofast.training import graphed_step
from colofast.training.eager_step import EagerStep
from colofast.training.graphed_step import GraphedStep
from colofast.training.trainer import Trainer
from tests.clips import files_in, write_class_folders
from tests.emulated_graphs import EmulatedGraph, emulate_training
from tests.training import each_model, test_loop
from tests.training.random_objectives import SMALLEST

pytestmark = pytest.mark.filterwarnings("error:training goes on without")
STEPS = 5
SCHEDULE = {"steps": STEPS, "learning_rate": 1e-2, "warmup_steps": 3, "decay_steps": 3, "weight_decay": 0.1}


@pytest.fixture
def captured(monkeypatch):
    return emulate_training(monkeypatch)


@pytest.fixture
def replays(monkeypatch):
    replayed, replay = [], EmulatedGraph.replay
    monkeypatch.setattr(EmulatedGraph, "replay", lambda graph: (replayed.append(graph), replay(graph)))
    return replayed


def train(name="endogen", checkpointing=False, between=None, device="cpu", **settings):
    """The losses and the whole state after a few steps, each with its own batch and learning rate."""
    torch.manual_seed(0)
    objective, draw = SMALLEST[name](checkpointing)
    settings = LoopSettings(**SCHEDULE | settings)
    batches = [draw(2 * settings.accumulation_steps) for _ in range(settings.steps)]
    trainer, losses = Trainer(objective, settings, Accelerator(), torch.device(device)), []
    for step, batch in enumerate(batches):
        if between:
            between(trainer, step, batch)
        losses.append(trainer.step({key: tensor.to(device) for key, tensor in batch.items()}, step))
    return trainer.state() | {"losses": torch.stack(losses)}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in SMALLEST),
        ("colodiff", {"checkpointing": True, "optimizer": "muon", "accumulation_steps": 2}),
        pytest.param("depthpilot", {"checkpointing": True}, marks=pytest.mark.slow),
        ("endogen", {"checkpointing": True, "accumulation_steps": 4, "precision": "bf16"}),
    ],
)
def test_replays_give_the_eager_weights(captured, replays, name, options):
    assert_same(train(name, **options), train(name, cuda_graph=False, **options))
    passes = options.get("accumulation_steps", 1)
    assert (len(captured), len(replays)) == (min(passes, 3), (STEPS - 1) * passes)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_fp16_overflows_are_skipped_and_lower_the_scale(captured, replays, optimizer):
    def overflow(trainer, step, batch):  # in the step that would be checked, and in a replay
        batch["noise"] *= 1e9 if step in (1, 4) else 1

    options = {"precision": "fp16", "optimizer": optimizer, "max_grad_norm": 0, "steps": 6, "between": overflow}
    graphed, eager = train("colodiff", **options), train("colodiff", cuda_graph=False, **options)
    torch.testing.assert_close(graphed, eager, rtol=0, atol=0, equal_nan=True)
    assert len(replays) == 4 and graphed["loss_scale"].tolist() == [2**14, 1]
    assert all(tensor.isfinite().all() for name, tensor in graphed.items() if name != "losses")


def freeze_rate(monkeypatch):
    def as_number(self, rate):
        for group in self.groups:
            group["lr"] = rate

    monkeypatch.setattr(EagerStep, "_set_learning_rate", as_number)


def freeze_labels(monkeypatch):
    replay = GraphedStep._replay_pass
    monkeypatch.setattr(GraphedStep, "_replay_pass", lambda self, part, n: replay(self, {"tokens": part["tokens"]}, n))


def freeze_seed(monkeypatch):
    replay = EmulatedGraph.replay
    monkeypatch.setattr(EmulatedGraph, "replay", lambda graph: (torch.manual_seed(0), replay(graph)))


def freeze_data(monkeypatch):
    replay = GraphedStep._replay_pass
    monkeypatch.setattr(GraphedStep, "_replay_pass", lambda self, part, number: replay(self, {}, number))


@pytest.mark.parametrize("freeze", [freeze_rate, freeze_data, freeze_labels, freeze_seed])
def test_a_stale_value_changes_the_weights_unless_the_check_catches_it(captured, monkeypatch, freeze):
    freeze(monkeypatch)
    steady = {"warmup_steps": 0, "decay_steps": 0}  # a frozen rate would show only once it changes
    with pytest.warns(UserWarning, match="the first replay differed from an eager step") as caught:
        assert_same(train(**steady), train(cuda_graph=False, **steady))
    assert len(caught) == 1

    monkeypatch.setattr(graphed_step, "disagreement", lambda *_: None)
    with pytest.raises(AssertionError, match="not equal"):
        assert_same(train(), train(cuda_graph=False))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_check_allows_for_sums_in_another_order(captured, replays, monkeypatch, optimizer):
    """Each gradient is off by 1% of its RMS, in a way that no seed repeats."""
    generator, update = torch.Generator().manual_seed(0), EagerStep._update

    def noisy_update(self):
        for gradient in (weight.grad for weight in self.weights):
            gradient += 0.01 * gradient.square().mean().sqrt() * torch.randn(gradient.shape, generator=generator)
        update(self)

    monkeypatch.setattr(EagerStep, "_update", noisy_update)
    train(optimizer=optimizer)
    assert len(replays) == STEPS - 1


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (RuntimeError("not permitted\nadvice"), r"could not be captured \(not permitted\)$"),
        (torch.OutOfMemoryError(), "too little memory"),
    ],
)
def test_a_capture_that_fails_late_leaves_no_trace(captured, monkeypatch, error, cause, precision):
    """It fails in the optimiser, with the gradients made and unscaled."""
    dispatch = EmulatedGraph.__torch_dispatch__

    def failing(graph, func, *arguments):
        if "adamw" in str(func):
            raise error
        return dispatch(graph, func, *arguments)

    monkeypatch.setattr(EmulatedGraph, "__torch_dispatch__", failing)
    with pytest.warns(UserWarning, match=cause) as caught:
        assert_same(train(precision=precision), train(precision=precision, cuda_graph=False))
    assert len(caught) == 1


def test_a_host_with_no_room_for_the_state_trains_eagerly(captured, monkeypatch):
    monkeypatch.setattr(graphed_step, "Snapshot", lambda step: torch.empty(2**60, dtype=torch.uint8))
    with pytest.warns(UserWarning, match="could not be copied.*allocate"):
        assert_same(train(), train(cuda_graph=False))
    assert not captured


def move_a_weight(trainer, batch):
    weight = next(iter(trainer.parameters.values()))
    weight.data = weight.data * 2


def shorten_the_batch(trainer, batch):
    batch |= {key: tensor[:1] for key, tensor in batch.items()}  # which a copy would broadcast


def load_a_state(trainer, batch):
    trainer.load_state({name: tensor * 2 for name, tensor in trainer.state().items()})


@pytest.mark.parametrize("change", [move_a_weight, shorten_the_batch, load_a_state])
def test_what_a_graph_cannot_follow_brings_a_new_one(captured, change):
    options = {"steps": 7, "between": lambda trainer, step, batch: step == 3 and change(trainer, batch)}
    assert_same(train(**options), train(cuda_graph=False, **options))
    assert len(captured) == 2


RUN = {"steps": 9, "save_every": 3, "warmup_steps": 9, "held_out": 3, "validation_samples": 4}


def test_a_run_with_checkpoints_and_a_resumed_one_equal_an_eager_one(captured, tmp_path):
    test_loop.train(tmp_path / "eager", cuda_graph=False, **RUN)
    assert not captured
    test_loop.train(tmp_path / "whole", **RUN)
    assert len(captured) == 1
    test_loop.train(tmp_path / "parts", **RUN | {"steps": 3})
    test_loop.train(tmp_path / "parts", resume=True, **RUN)
    assert files_in(tmp_path / "eager") == files_in(tmp_path / "whole") == files_in(tmp_path / "parts")


def test_a_run_from_before_the_option_resumes_either_way_and_previews_keep_the_graph(captured, tmp_path):
    write_class_folders(tmp_path / "data")
    small = {"batch_size": 2, "balance": False, "save_every": 2, "sample_clips": 1}
    for output, options in {"graphed": {"sample_every": 5}, "eager": {"cuda_graph": False}}.items():
        each_model.train(tmp_path, "colodiff", output, steps=2, cuda_graph=False, **small)
        path = tmp_path / output / "colodiff/checkpoints/step-00000002/state.json"
        state = json.loads(path.read_text())
        del state["recipe"]["cuda_graph"]
        path.write_text(json.dumps(state))
        each_model.train(tmp_path, "colodiff", output, steps=7, resume=True, **small | options)
        assert len(captured) == 1
    graphed, eager = (files_in(tmp_path / output / "colodiff") for output in ("graphed", "eager"))
    last = "checkpoints/step-00000007/state.safetensors"
    assert graphed[last] == eager[last]


@pytest.mark.parametrize("work", ["evaluate", "state", "is_finite"])
def test_work_between_steps_gets_the_graphs_memory(captured, monkeypatch, tmp_path, work):
    original = getattr(Trainer, work)

    def short_of_memory(trainer, *arguments):
        if getattr(trainer._step, "_recordings", None):
            raise torch.OutOfMemoryError
        return original(trainer, *arguments)

    monkeypatch.setattr(Trainer, work, short_of_memory)
    test_loop.train(tmp_path / "eager", cuda_graph=False, **RUN)
    with pytest.warns(UserWarning, match="too little memory for the work between steps") as caught:
        test_loop.train(tmp_path / "graphed", **RUN)
    assert len(caught) == 1 and files_in(tmp_path / "graphed") == files_in(tmp_path / "eager")


@pytest.mark.gpu
@pytest.mark.parametrize("name", SMALLEST)
@pytest.mark.parametrize("options", [{}, {"checkpointing": True, "accumulation_steps": 3, "optimizer": "muon"}])
def test_real_graphs_pass_their_check_and_follow_the_eager_losses(name, options):
    graphed, eager = (train(name, device="cuda", cuda_graph=on, **options)["losses"] for on in (True, False))
    torch.testing.assert_close(graphed, eager, rtol=0.02, atol=0)
