"""The training loop that every model shares."""

import logging
import math
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from colofast.training.batches import Examples, batches
from colofast.training.progress import progress_bar
from colofast.training.run_folder import RunFolder, RunState
from colofast.training.trainer import Trainer

logger = logging.getLogger(__name__)

_HELD_OUT_SAMPLES = 64
_HELD_OUT_SEED = 0  # the same draws at every checkpoint and in every run, so that the losses compare


def fit(
    trainer: Trainer, examples: Examples, held_out: Examples, run: RunFolder, state: RunState, *, progress: bool = True
) -> None:
    """Trains from `state` to the last step, updating it. Ctrl-C or SIGTERM saves, then raises KeyboardInterrupt."""
    settings, accelerator = trainer.settings, trainer.accelerator
    if run.resumed:
        _restore(trainer, run, state)
    losses: list[torch.Tensor] = []  # since the last row of the log; they stay on the device until then
    note = ""
    show = progress and accelerator.is_main_process and state.step < settings.steps
    with (
        closing(batches(examples, settings.seed, _sample_numbers(trainer, state), trainer.device)) as source,
        _deferred_stop(enabled=accelerator.num_processes == 1) as stop,
        progress_bar("Training", settings.steps, done=state.step, show=show) as advance,
    ):
        for batch in source:
            losses.append(trainer.step(batch, state.step))
            state.step += 1
            state.samples += settings.batch_size
            stopping = stop.is_set()
            saving = stopping or state.step % settings.save_every == 0 or state.step == settings.steps
            if saving or state.step % settings.log_every == 0:
                loss = accelerator.reduce(torch.stack(losses).mean(), "mean").item()
                losses.clear()
                if not math.isfinite(loss) or (saving and not trainer.is_finite()):
                    raise FloatingPointError(
                        f"training diverged by step {state.step}, and that step was not saved; "
                        "try a lower --learning-rate, or --precision fp32"
                    )
                state.log.append({"step": state.step, "loss": loss})
                note = f"loss {loss:.4f}"
            if saving:
                _save(trainer, held_out, run, state)
            advance(note)
            if stopping:
                logger.info("Stopped and saved at step %d; add --resume to continue", state.step)
                raise KeyboardInterrupt


def _sample_numbers(trainer: Trainer, state: RunState) -> Iterator[range]:
    """This process's share of each remaining batch."""
    size, accelerator = trainer.settings.batch_size, trainer.accelerator
    if size % accelerator.num_processes:
        raise ValueError(f"the batch size, {size}, must be a multiple of the {accelerator.num_processes} processes")
    starts = range(state.samples, state.samples + (trainer.settings.steps - state.step) * size, size)
    return (range(start + accelerator.process_index, start + size, accelerator.num_processes) for start in starts)


def _restore(trainer: Trainer, run: RunFolder, state: RunState) -> None:
    assert run.resumed
    try:
        trainer.load_state(run.resumed.tensors())
    except KeyError as error:
        raise ValueError(f"the checkpoint {run.resumed.folder} is damaged: it has no tensor {error}") from error
    if trainer.accelerator.is_main_process:
        logger.info("Resuming from step %d", state.step)
        with trainer.average.applied():  # the run may have been killed between its checkpoint and this copy
            run.publish(state, trainer.objective.save)


def _save(trainer: Trainer, held_out: Examples, run: RunFolder, state: RunState) -> None:
    if trainer.accelerator.is_main_process:
        if len(held_out):
            size = trainer.settings.batch_size // trainer.accelerator.num_processes
            numbers = (range(start, start + size) for start in range(0, _HELD_OUT_SAMPLES, size))
            loss = trainer.evaluate(batches(held_out, _HELD_OUT_SEED, numbers, trainer.device))
            state.log[-1]["held_out_loss"] = loss
            logger.info("Step %d: loss %.4f, held-out loss %.4f", state.step, state.log[-1]["loss"], loss)
        tensors = trainer.state()
        with trainer.average.applied():
            run.save(state, tensors, trainer.objective.save)
    trainer.accelerator.wait_for_everyone()


@contextmanager
def _deferred_stop(*, enabled: bool) -> Iterator[threading.Event]:
    """Turns a first Ctrl-C or SIGTERM into a flag. A second acts at once."""
    stop = threading.Event()
    can_handle = enabled and threading.current_thread() is threading.main_thread()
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
