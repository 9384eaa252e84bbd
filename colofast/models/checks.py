"""Checks of the tensors that go into a model and come out of it."""

import torch
from torch import Tensor

from colofast.specs import Attributes


def check_indices(name: str, indices: Tensor, count: int) -> None:
    """Raise unless all are rows of a table of `count`. Out of range, a GPU's lookup would end the CUDA context."""
    if indices.is_floating_point() or indices.dtype == torch.bool:
        raise ValueError(f"{name} must be integers, not {indices.dtype}")
    if torch.compiler.is_compiling() or indices.is_meta or indices.numel() == 0:
        return
    if indices.is_cuda and torch.cuda.is_current_stream_capturing():  # a graph cannot read values back
        return
    lowest, highest = torch.stack(indices.aminmax()).tolist()
    if lowest < 0 or highest >= count:
        raise ValueError(f"{name} must be from 0 to {count - 1}, and got {lowest if lowest < 0 else highest}")


def label_table(labels: Tensor, batch: int, attributes: Attributes, reads_values: bool) -> Tensor:
    """`labels` as (batch, attributes), or a ValueError. The index after an attribute's last value is its null."""
    table = labels[:, None] if labels.ndim == 1 else labels
    if table.shape != (batch, len(attributes)) or labels.is_floating_point():
        raise ValueError(
            f"labels must be integers shaped {(batch, len(attributes))}, one column for each of the model's "
            f"attributes, and got {labels.dtype} {tuple(labels.shape)}"
        )
    for column, (name, values) in enumerate(attributes.items() if reads_values else ()):
        check_indices(f"labels of {name!r}", table[:, column], len(values) + 1)
    return table


def check_finite(is_finite: Tensor | bool, work: str, part: str) -> None:
    """Raise unless `is_finite`. Rounding to pixels or to tokens would hide NaN and infinity, so ask before it."""
    if not is_finite:
        raise ValueError(
            f"{work} gave NaN or infinity: its input holds some, or {part} is damaged or overflows this precision; "
            "try fp32"
        )
