"""DPM-Solver++ (2M), by Lu et al. (2022), as a correction to a first-order step.

DDIM and Euler's method take the predicted clean latents to be constant over a step. This carries on their slope from
the step before, along the logarithm of the noise level, and so costs no further pass of the model.
"""

import math
from collections.abc import Sequence

from torch import Tensor

SECOND_ORDER = "dpm++"


def slope_weights(sigmas: Sequence[float]) -> list[float]:
    """For each step between `sigmas`, the weight of the change in the clean latents, where x = clean + σ noise.

    The first step has no slope to go by. The last one ends at σ = 0, which is infinitely far in the logarithm.
    """
    weights = [0.0] * (len(sigmas) - 1)
    for index in range(1, len(weights) - 1):
        before, now, after = sigmas[index - 1 : index + 2]
        weights[index] = (1 - after / now) * math.log(now / after) / (2 * math.log(before / now))
    return weights


class History:
    """The last step's clean latents. Each run from noise needs its own."""

    _clean: Tensor

    def corrected(self, stepped: Tensor, clean: Tensor, slope_weight: float) -> Tensor:
        """`stepped` is the first-order result of the step that predicted `clean`. Call it for every step, in order."""
        if slope_weight:
            stepped = stepped.add(clean - self._clean, alpha=slope_weight)
        self._clean = clean
        return stepped
