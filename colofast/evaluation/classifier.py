"""A 3D ResNet that is trained from scratch to name a clip's labels."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from colofast.data import Clip, attributes_of
from colofast.evaluation.learning import Arrays, flipped, optimise, seeded, shuffled_batches, to_pixels

_UNKNOWN = -1  # the target of a clip that has no value for an attribute
_PREDICTION_BATCH = 16
_RATE_TIMES_WIDTH = 0.048  # under Adam, a wider network needs a learning rate that is lower in proportion


def _convolution(inputs: int, outputs: int, span: int, size: int, stride: int) -> nn.Sequential:
    """Over `span` frames and `size` pixels."""
    kernel, padding = (span, size, size), (span // 2, size // 2, size // 2)
    return nn.Sequential(nn.Conv3d(inputs, outputs, kernel, stride, padding, bias=False), nn.BatchNorm3d(outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, span: int) -> None:
        super().__init__()
        stride = outputs // inputs  # a block that doubles the width halves every side
        self.first = _convolution(inputs, outputs, span, 3, stride)
        self.second = _convolution(outputs, outputs, span, 3, 1)
        self.shortcut = _convolution(inputs, outputs, 1, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.shortcut(x) + self.second(F.relu(self.first(x))))


class Classifier(nn.Module):
    """Four stages of `depth` blocks, and a head for each attribute. Width 64 and depth 2 make a 3D ResNet-18."""

    def __init__(self, attributes: Mapping[str, Sequence[str]], width: int, depth: int, span: int = 3) -> None:
        super().__init__()
        self.attributes = attributes
        widths = [width, *(width << stage for stage in range(4) for _ in range(depth))]
        self.body = nn.Sequential(
            _convolution(3, width, span, 5, 2),
            nn.ReLU(),
            nn.MaxPool3d((1, 2, 2), ceil_mode=True),
            *(_Block(inputs, outputs, span) for inputs, outputs in pairwise(widths)),
        )
        self.heads = nn.ModuleList(nn.Linear(widths[-1], len(values)) for values in attributes.values())

    def forward(self, clips: np.ndarray) -> tuple[Tensor, list[Tensor]]:
        """uint8 (B, F, H, W, 3) to features (B, 8 * width), and logits (B, values) for each attribute."""
        features = self.body(to_pixels(clips, next(self.parameters()).device)).mean((2, 3, 4))
        return features, [head(features) for head in self.heads]

    @torch.no_grad()
    def predict(self, clips: Arrays) -> list[dict[str, str]]:
        """Each clip's likeliest value of every attribute."""
        predictions = []
        for start in range(0, len(clips), _PREDICTION_BATCH):
            batch = np.stack([clips[index] for index in range(start, min(start + _PREDICTION_BATCH, len(clips)))])
            for row in torch.stack([logits.argmax(1) for logits in self(batch)[1]], 1).tolist():
                choices = zip(self.attributes.items(), row, strict=True)
                predictions.append({name: values[index] for (name, values), index in choices})
        return predictions


def train_classifier(
    clips: Arrays,
    labels: Sequence[Mapping[str, str]],
    *,
    attributes: Mapping[str, Sequence[str]] | None = None,
    steps: int = 300,
    batch_size: int = 16,
    width: int = 16,
    depth: int = 1,
    seed: int = 0,
    device: torch.device | str | None = None,
    on_step: Callable[[], None] | None = None,
) -> Classifier:
    """Trains a small 3D ResNet to tell the labels of clips. Its `predict(clips)` gives labels in the same form.

    Args:
        clips: uint8 (F, H, W, 3) arrays of one shape.
        labels: One dictionary for each clip, such as `{"finding": "polyp"}`.
        attributes: The values to tell apart; by default all in `labels`. Any other value teaches nothing.
        steps: Training steps.
        batch_size: Clips in a step.
        width: The channels of the first stage.
        depth: The blocks in each stage. 1 gives a ResNet-10, and 2 a ResNet-18.
        seed: Seeds the weights and the order of clips.
        device: Where to train; by default the CPU.
        on_step: Called after each step.

    Example:
        >>> clips = np.zeros((2, 2, 16, 16, 3), np.uint8)
        >>> classifier = train_classifier(clips, [{"finding": "normal"}, {"finding": "polyp"}], steps=1, batch_size=2)
        >>> len(classifier.predict(clips))
        2
    """
    if len(clips) != len(labels):
        raise ValueError(f"got {len(clips)} clips and {len(labels)} rows of labels; give one row for each clip")
    attributes = attributes or attributes_of(Clip("", "", row) for row in labels)
    if not attributes or not labels:
        raise ValueError("a classifier needs clips with labels, and got none")
    numbers = {name: {value: index for index, value in enumerate(values)} for name, values in attributes.items()}
    targets = torch.tensor([[numbers[name].get(row.get(name, ""), _UNKNOWN) for name in numbers] for row in labels])
    with seeded(seed):
        model = Classifier(attributes, width, depth, span=3 if len(clips[0]) > 1 else 1)
    model.to(device, memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
    rng = np.random.default_rng(seed)
    batches = shuffled_batches(len(clips), batch_size, rng)

    def next_loss() -> Tensor:
        batch = next(batches)
        heads = zip(model(flipped([clips[index] for index in batch], rng))[1], targets[batch].T.to(device), strict=True)
        # Summed, as a mean over a batch in which no clip has the attribute is NaN.
        losses = [F.cross_entropy(logits, wanted, ignore_index=_UNKNOWN, reduction="sum") for logits, wanted in heads]
        return torch.stack(losses).sum() / batch_size

    optimise(model, next_loss, steps, _RATE_TIMES_WIDTH / width, on_step)
    return model
