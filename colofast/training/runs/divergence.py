"""Telling from a run's log which checkpoint is the best, and whether it has diverged while its loss is still finite."""

import math
from collections.abc import Mapping, Sequence

Log = Sequence[Mapping[str, float]]

_RISE = 3  # times the lowest loss so far
_STEPS_IN_A_MEAN = 50  # fewer would let a few hard batches look like a rise


def best_steps(log: Log) -> list[int]:
    """The steps that were validated, the lowest held-out loss first."""
    validated = (row for row in log if math.isfinite(row.get("held_out_loss", math.inf)))
    return [int(row["step"]) for row in sorted(validated, key=lambda row: row["held_out_loss"])]


def divergence(log: Log) -> str | None:
    """How the run has gone wrong by the log's last row, if it has."""
    *earlier, last = log
    if not math.isfinite(last.get("held_out_loss", 0)):
        return "the held-out loss is not finite"
    validated = [row for row in earlier if "held_out_loss" in row]
    if "held_out_loss" in last and validated:
        lowest = min(row["held_out_loss"] for row in validated)
        since = [row["loss"] for row in log if row["step"] > validated[-1]["step"]]
        # A model that only overfits still does well on its training clips.
        worst = max(_RISE * lowest, log[0]["loss"])  # near zero a loss swings by many times itself
        if min(last["held_out_loss"], max(since)) > worst and sum(since) / len(since) > lowest:
            return f"the held-out loss rose from {lowest:.3g} to {last['held_out_loss']:.3g}"
        return None
    means = _mean_losses(log)
    if len(means) > 1 and means[0] > max(_RISE * min(means), means[-1]):
        return f"the loss rose from {min(means):.3g} to {means[0]:.3g}"
    return None


def _mean_losses(log: Log) -> list[float]:
    """Over runs of rows that each cover enough steps, newest first."""
    means, total, steps = [], 0.0, 0.0
    for row, start in reversed(list(zip(log, [0, *(row["step"] for row in log)], strict=False))):
        total, steps = total + row["loss"] * (row["step"] - start), steps + row["step"] - start
        if steps >= _STEPS_IN_A_MEAN:
            means.append(total / steps)
            total = steps = 0.0
    return means
