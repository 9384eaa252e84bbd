"""EndoGen's semantic-aware token masking as a layer."""

import torch
from torch import Tensor, nn

from colofast.ops.sat_mask import check_sat_settings, sat_mask


class SATMask(nn.Module):
    """`ops.sat_mask` in training, and the identity in evaluation. Give it (B, L, C) without the class token.

    Args:
        segment: The number of neighbouring tokens that share a drop rate.
        p_max: The highest drop rate.
        rule: "paper" follows EndoGen's equations, and "released" follows its code.

    Example:
        >>> x = torch.randn(2, 16, 4)
        >>> colofast.nn.SATMask().eval()(x) is x
        True
    """

    def __init__(self, segment: int = 8, p_max: float = 0.3, rule: str = "paper") -> None:
        super().__init__()
        check_sat_settings(segment, p_max, rule)
        self.segment, self.p_max, self.rule = segment, p_max, rule

    def forward(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        if not self.training:
            return x
        return sat_mask(x, segment=self.segment, p_max=self.p_max, rule=self.rule, generator=generator)

    def extra_repr(self) -> str:
        return f"segment={self.segment}, p_max={self.p_max}, rule={self.rule!r}"
