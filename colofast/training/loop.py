"""The training loop that every model shares."""

import logging
import math
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import NoReturn

import torch

from colofast.progress import progress_bar
from colofast.training.examples.batches import Examples, batches
from colofast.training.runs.board import Board
from colofast.training.runs.divergence import divergence
from colofast.training.runs.folder import RunFolder, RunState
from colofast.training.trainer import Trainer

logger = logging.getLogger(__name__)

_HELD_OUT_SEED = 0  # the same draws at every checkpoint and in every run, so that the losses compare


def fit(
    trainer: Trainer,
    examples: Examples,
    held_out: Examples,
    run: RunFolder,
    state: RunState,
    *,
    board: Board | None = None,
    progress: bool = True,
) -> None:
    """Trains from `state` to the last step, or until patience runs out, updating it.

    Ctrl-C or SIGTERM saves, then raises KeyboardInterrupt. Only the main process is given a `board`.
    """
    settings, accelerator = trainer.settings, trainer.accelerator
    if run.resumed:
        _restore(trainer, run, state)
    if _stops_early(trainer, state):
        return
    losses: list[torch.Tensor] = []  # since the last row of the log; they stay on the device until then
    note = ""
    show = progress and accelerator.is_main_process and state.step < settings.steps
    with (
        closing(batches(examples, settings.seed, _sample_numbers(trainer, state), trainer.device)) as source,
        closing(board) if board else nullcontext(),
        _deferred_stop() as stop,
        progress_bar("Training", settings.steps, done=state.step, show=show) as advance,
    ):
        for batch in source:
            losses.append(trainer.step(batch, state.step))
            state.step += 1
            state.samples += settings.batch_size
            is_last = state.step == settings.steps
            scheduled = is_last or state.step % settings.save_every == 0
            # Several processes must agree to stop, and can without a wait only where they share the loss anyway.
            stopping = stop.is_set() and accelerator.num_processes == 1
            if scheduled or stopping or state.step % settings.log_every == 0:
                own = torch.stack([torch.stack(losses).mean(), losses[0].new_tensor(stop.is_set())])
                loss, stopping = accelerator.reduce(own, "mean").tolist()
                losses.clear()
                if not math.isfinite(loss) or ((scheduled or stopping) and not trainer.with_room(trainer.is_finite)):
                    _stop_diverged(state.step, "the loss or a weight is not finite")
                state.log.append({"step": state.step, "loss": loss})
                note = f"loss {loss:.4f}"
                if scheduled and len(held_out):
                    trainer.with_room(partial(_validate, trainer, held_out, state))
                if scheduled and (cause := divergence(state.log)):
                    _stop_diverged(state.step, cause)
                if board:
                    row = {name: value for name, value in state.log[-1].items() if name != "step"}
                    board.add_scalars(state.step, row | {"learning_rate": settings.learning_rate_at(state.step - 1)})
            if scheduled or stopping:
                trainer.with_room(partial(_save, trainer, run, state, board))
            advance(note)
            if stopping:
                logger.info("Stopped and saved at step %d; add --resume to continue", state.step)
                raise KeyboardInterrupt
            if board and settings.sample_every and (is_last or state.step % settings.sample_every == 0):
                with trainer.averaged():
                    trainer.with_room(partial(board.add_samples, state.step, settings.sample_clips))
            if scheduled and _stops_early(trainer, state):
                break


def _stop_diverged(step: int, cause: str) -> NoReturn:
    raise FloatingPointError(
        f"training diverged by step {step}, and that step was not saved: {cause}; "
        "resume with a lower --learning-rate, or --precision fp32"
    )


def _sample_numbers(trainer: Trainer, state: RunState) -> Iterator[list[int]]:
    """This process's share of each remaining batch, pass after pass.

    The passes of all processes take a batch's samples in turn, so a process can be traded for an accumulation step.
    """
    settings, accelerator = trainer.settings, trainer.accelerator
    size, own = settings.batch_size, settings.accumulation_steps
    passes = size // settings.clips_per_pass(accelerator.num_processes)
    first = accelerator.process_index * own
    offsets = [offset for number in range(first, first + own) for offset in range(number, size, passes)]
    starts = range(state.samples, state.samples + (settings.steps - state.step) * size, size)
    return ([start + offset for offset in offsets] for start in starts)


def _restore(trainer: Trainer, run: RunFolder, state: RunState) -> None:
    assert run.resumed
    try:
        trainer.load_state(run.resumed.tensors())
    except KeyError as error:
        raise ValueError(f"the checkpoint {run.resumed.folder} is damaged: it has no tensor {error}") from error
    if not (trainer.settings.patience and state.best_step and run.checkpoint(state.best_step).is_dir()):
        state.best_step = None
    if trainer.accelerator.is_main_process:
        logger.info("Resuming from step %d", state.step)
        with trainer.average.applied():  # the run may have been killed between its checkpoint and this copy
            run.publish(state, trainer.objective.save)


def _validate(trainer: Trainer, held_out: Examples, state: RunState) -> None:
    """Adds the held-out loss to the log's last row. The processes share the samples."""
    settings, accelerator = trainer.settings, trainer.accelerator
    size = settings.clips_per_pass(accelerator.num_processes)
    samples = range(settings.validation_samples)
    # Whole batches are dealt out, since a loss such as the tokenizer's depends on which samples share one.
    starts = samples[::size][accelerator.process_index :: accelerator.num_processes]
    numbers = (samples[start : start + size] for start in starts)
    loss = trainer.evaluate(batches(held_out, _HELD_OUT_SEED, numbers, trainer.device))
    lowest = next((row["held_out_loss"] for row in state.log if row["step"] == state.best_step), math.inf)
    if settings.patience and loss < lowest:
        state.best_step = state.step
    state.log[-1]["held_out_loss"] = loss
    logger.info("Step %d: loss %.4f, held-out loss %.4f", state.step, state.log[-1]["loss"], loss)


def _stops_early(trainer: Trainer, state: RunState) -> bool:
    best, patience = state.best_step, trainer.settings.patience
    if best is None or sum("held_out_loss" in row and row["step"] > best for row in state.log) < patience:
        return False
    logger.info("Stopped early at step %d; the model is that of step %d, the best on held-out clips", state.step, best)
    return True


def _save(trainer: Trainer, run: RunFolder, state: RunState, board: Board | None) -> None:
    if trainer.accelerator.is_main_process:
        tensors = trainer.state()
        with trainer.average.applied():
            run.save(state, tensors, trainer.objective.save)
    if board:
        board.checkpoint_saved()
    trainer.accelerator.wait_for_everyone()


@contextmanager
def _deferred_stop() -> Iterator[threading.Event]:
    """Turns a first Ctrl-C or SIGTERM into a flag. A second acts at once."""
    stop = threading.Event()
    can_handle = threading.current_thread() is threading.main_thread()
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if can_handle}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def request_stop(*_: object) -> None:
        stop.set()
        restore()

    for number in previous:
        signal.signal(number, request_stop)
    try:
        yield stop
    finally:
        restore()
