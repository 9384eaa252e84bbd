"""Whether two ways of taking a step, from the same state, do the same."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from colofast.training.eager_step import EagerStep

# A dozen times bf16's rounding, which sums in another order stir up. A frozen input is off by tens of percent.
TOLERANCE = 0.05
_STRIDE = 61  # between the entries that are compared; a prime, so that they fall in every column


class Snapshot:
    """All that a step changes, copied to the host: the device has no room for a second set."""

    def __init__(self, step: EagerStep) -> None:
        self._step, self._scaler_state = step, step.scaler.state_dict()
        self._tensors = [
            (kind, tensor.detach(), tensor.detach().to("cpu", copy=True))
            for optimizer in step.optimizers
            for weight, moments in optimizer.state.items()
            for kind, tensor in {"weight": weight, **moments}.items()
        ]

    def restore(self) -> None:
        """In place, where a graph reads."""
        self._step.scaler.load_state_dict(self._scaler_state)
        for _, tensor, saved in self._tensors:
            tensor.copy_(saved)

    def changes(self, loss: Tensor) -> dict[str, Tensor]:
        """What a step has done since, on the host: its loss, and how a sample of each kind of tensor has moved."""
        moves = defaultdict(list)
        for kind, tensor, saved in self._tensors:
            moves[kind].append(_sample(tensor) - _sample(saved))
        changes = {kind: torch.cat(parts) for kind, parts in moves.items()}
        # Both optimisers magnify the noise in a faint gradient. So the moments show the direction, and this the rate.
        changes["weight"] = changes["weight"].abs().sum()
        return {"loss": loss.cpu(), "loss scale": torch.tensor(self._step.scaler.get_scale()), **changes}


def _sample(tensor: Tensor) -> Tensor:
    return tensor.flatten()[::_STRIDE].cpu()


def disagreement(replayed: Mapping[str, Tensor], eager: Mapping[str, Tensor]) -> str | None:
    """Names the first of two steps' `Snapshot.changes` that differ."""
    for kind, expected in eager.items():
        error, size = (replayed[kind] - expected).abs().sum(), expected.abs().sum()
        if not error <= TOLERANCE * size:  # which NaN fails too
            return f"the first replay differed from an eager step, by {error / size:.0%} in the {kind}"
    return None
