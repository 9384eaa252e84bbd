"""The arithmetic of each score, on features, logits or predictions."""

import statistics
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

IS_SPLITS = 10


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """The Fréchet distance between the Gaussians that fit two sets of features.

    With covariances AᵀA and BᵀB, the trace of their product's root is the sum of the singular values of ABᵀ. That
    stays exact and quick with fewer samples than features, where a matrix square root is neither.

    Args:
        first: (samples, width).
        second: (other samples, width).

    Example:
        >>> features = torch.randn(10, 4)
        >>> round(frechet_distance(features, features + 1), 3)
        4.0
    """
    first, second = first.double(), second.double()
    a, b = (torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5, mode="r").R for x in (first, second))
    means = (first.mean(0) - second.mean(0)).square().sum()
    return max(0.0, float(means + a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()))


def inception_score(logits: Tensor, seed: int = 0) -> tuple[float, float]:
    """The Inception score's mean and standard deviation over ten random splits.

    Args:
        logits: (samples, classes).
        seed: Fixes the splits.

    Example:
        >>> round(inception_score(torch.zeros(20, 5))[0], 3)
        1.0
    """
    order = torch.randperm(len(logits), generator=torch.Generator().manual_seed(seed))
    scores = []
    for split in logits[order].double().softmax(1).tensor_split(IS_SPLITS):
        entropy_of_mean, mean_entropy = torch.special.entr(split.mean(0)).sum(), torch.special.entr(split).sum(1).mean()
        scores.append(float((entropy_of_mean - mean_entropy).exp()))
    return statistics.mean(scores), statistics.stdev(scores)


def classification_scores(truth: Sequence[str], predicted: Sequence[str]) -> dict[str, float]:
    """Precision, recall and F1 averaged over the classes that are present or predicted, and each present class's F1."""
    present, named = Counter(truth), Counter(predicted)
    hits = Counter(value for value, guess in zip(truth, predicted, strict=True) if value == guess)
    classes = sorted(present | named)
    f1 = {value: 2 * hits[value] / (present[value] + named[value]) for value in classes}
    return {
        "Precision": statistics.mean(hits[value] / max(named[value], 1) for value in classes),
        "Recall": statistics.mean(hits[value] / max(present[value], 1) for value in classes),
        "F1": statistics.mean(f1.values()),
        "Accuracy": hits.total() / len(truth),
        **{f"F1 of {value}": f1[value] for value in sorted(present)},
    }


def overlap_scores(shared: int, true: int, predicted: int) -> dict[str, float]:
    """From counts of foreground pixels: in both masks, in the true ones and in the predicted ones."""
    return {"Dice": 2 * shared / (true + predicted), "IoU": shared / (true + predicted - shared)}
