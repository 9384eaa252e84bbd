"""Scores of synthetic clips, overall and for each class, beside what real clips score against each other."""

import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise, product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.data import Clip, attributes_of
from colofast.evaluation.clips import ClipSet
from colofast.evaluation.metrics import IS_SPLITS, frechet_distance, inception_score
from colofast.evaluation.networks import Network
from colofast.progress import progress_bar

FEWEST_CLIPS = 4
MOST_PAIRS = 256
_Numbers = Sequence[int]  # of clips: the real ones first, then the synthetic


@dataclass
class Score:
    name: str
    network: str
    better: str  # "lower", "higher", or "nearer to real"
    attribute: str | None  # None for all classes together
    label: str | None
    real_clips: int
    synthetic_clips: int
    half_clips: tuple[int, int]
    value: float | None = None
    std: float | None = None  # over splits or pairs
    real_halves: float | None = None  # the same score, with one half of the real clips in the synthetic ones' place
    at_half_size: float | None = None  # the value from as many clips as `real_halves` had, since size biases a score
    notes: list[str] = field(default_factory=list)

    def has_enough(self, what: str, fewest: int = FEWEST_CLIPS, **counts: int) -> bool:
        if min(counts.values()) < fewest:
            found = " and ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items())
            self.notes.append(f"Too few clips for {what}: {found}, and it takes {fewest}.")
        return min(counts.values()) >= fewest


@dataclass(frozen=True)
class _Subset:
    attribute: str | None
    label: str | None
    real: _Numbers
    synthetic: _Numbers  # shuffled
    halves: tuple[_Numbers, _Numbers]

    def score(self, name: str, network: str, better: str) -> Score:
        halves = len(self.halves[0]), len(self.halves[1])
        return Score(name, network, better, self.attribute, self.label, len(self.real), len(self.synthetic), halves)


def halves(rows: Sequence[Clip], seed: int = 0) -> tuple[list[int], list[int]]:
    """Divides clips' numbers in two with like classes, a whole group at a time. The larger half comes first."""
    members = defaultdict(list)
    for number, row in enumerate(rows):
        members[row.group].append(number)
    groups = list(members.values())
    random.Random(seed).shuffle(groups)
    sides: tuple[list[int], list[int]] = ([], [])
    held = [Counter[frozenset](), Counter[frozenset]()]
    for group in sorted(groups, key=len, reverse=True):
        classes = [frozenset(rows[number].labels.items()) for number in group]
        *_, side = min((sum(held[side][value] for value in classes), len(sides[side]), side) for side in (0, 1))
        sides[side].extend(group)
        held[side].update(classes)
    return sides if len(sides[0]) >= len(sides[1]) else sides[::-1]


@torch.no_grad()
def score_clips(
    real: ClipSet, synthetic: ClipSet, networks: Sequence[Network], *, seed: int = 0, progress: bool = False
) -> list[Score]:
    """Every score that `networks` give. Only features are kept in memory."""
    if not networks:
        return []

    def read(number: int) -> np.ndarray:
        return real[number] if number < len(real) else synthetic[number - len(real)]

    embedded: list[list[tuple[Tensor, Tensor | None]]] = [[] for _ in networks]
    with progress_bar("Taking features", len(real) + len(synthetic), show=progress) as step:
        for clip in map(read, range(len(real) + len(synthetic))):
            for network, found in zip(networks, embedded, strict=True):
                features, logits = network.embed(clip)
                if not features.isfinite().all():
                    raise ValueError(f"the network {network.name} gave features that are not numbers; check its file")
                found.append((features.cpu(), None if logits is None else logits.cpu()))
            step()

    jobs: list[tuple[Callable[[_Subset], Score], _Subset]] = []
    for network, found in zip(networks, embedded, strict=True):
        subsets = list(_subsets(real.rows, synthetic.rows, network.trained_on, seed))
        all_features, all_logits = zip(*found, strict=True)
        jobs += product(_scorers(network, all_features, all_logits, read, seed), subsets)
    scores = []
    with progress_bar("Scoring", len(jobs), show=progress) as step:
        for scorer, subset in jobs:
            scores.append(scorer(subset))
            step()
    return scores


def _scorers(
    network: Network, features: Sequence[Tensor], logits: Sequence[Tensor], read: Callable[[int], np.ndarray], seed: int
) -> Iterator[Callable[[_Subset], Score]]:
    yield partial(_distance, network, features)
    if logits[0] is not None:
        yield partial(_classifier_score, network, logits, seed)
    if lpips := network.perceptual_distance:
        yield partial(_diversity, "LPIPS diversity", "AlexNet, LPIPS v0.1", lambda a, b: lpips(read(a), read(b)))
    elif network.per_frame:
        name = f"Feature diversity ({network.name})"
        yield partial(_diversity, name, network.name, lambda a, b: _cosine_distance(features[a], features[b]))


def _subsets(real: Sequence[Clip], synthetic: Sequence[Clip], left_out: frozenset[str], seed: int) -> Iterator[_Subset]:
    """All the clips, then each class of each attribute that both sets have."""
    rows, shared = [*real, *synthetic], attributes_of(real).keys() & attributes_of(synthetic).keys()
    classes = [(name, value) for name, values in attributes_of(rows).items() if name in shared for value in values]
    for name, value in [(None, None), *classes]:
        numbers = [number for number, row in enumerate(rows) if name is None or row.labels.get(name) == value]
        reals = [number for number in numbers if number < len(real) and real[number].video not in left_out]
        first, second = ([reals[index] for index in half] for half in halves([rows[number] for number in reals], seed))
        others = [number for number in numbers if number >= len(real)]
        rng = random.Random(seed)
        for part in (first, second, others):  # the synthetic last, so that every generator meets the same baseline
            rng.shuffle(part)
        yield _Subset(name, value, reals, others, (first, second))


def _gather(rows: Sequence[Tensor], numbers: _Numbers) -> Tensor:
    return torch.cat([rows[number] for number in numbers])


def _distance(network: Network, features: Sequence[Tensor], subset: _Subset) -> Score:
    score, (first, second) = subset.score(network.distance_name, network.name, "lower"), subset.halves

    def between(reference: _Numbers, sample: _Numbers) -> float:
        return frechet_distance(_gather(features, reference), _gather(features, sample))

    if score.has_enough("this score", real=score.real_clips, synthetic=score.synthetic_clips):
        score.value = between(subset.real, subset.synthetic)
        rows_per_clip, width = features[0].shape
        if rows_per_clip * min(score.real_clips, score.synthetic_clips) <= width:
            score.notes.append(f"Fewer samples than the network's {width} features, which inflates the score.")
    if score.has_enough("the baseline", in_one_half=len(first), in_the_other=len(second)):
        score.real_halves = between(first, second)
        if len(subset.synthetic) >= len(second):
            score.at_half_size = between(first, subset.synthetic[: len(second)])
        elif score.value is not None:
            score.notes.append("Fewer synthetic clips than a real half has, so the baseline is not like for like.")
    return score


def _classifier_score(network: Network, logits: Sequence[Tensor], seed: int, subset: _Subset) -> Score:
    score, (first, second) = subset.score(network.logits_name, network.name, "higher"), subset.halves
    fewest = max(FEWEST_CLIPS, -(-2 * IS_SPLITS // len(logits[0])))  # a split of one frame always scores 1
    if score.has_enough("this score", fewest, synthetic=score.synthetic_clips):
        score.value, score.std = inception_score(_gather(logits, subset.synthetic), seed)
    if score.has_enough("the baseline", fewest, in_one_half=len(first), in_the_other=len(second)):
        score.real_halves = statistics.mean(inception_score(_gather(logits, half), seed)[0] for half in subset.halves)
        if len(subset.synthetic) >= len(second):
            score.at_half_size = inception_score(_gather(logits, subset.synthetic[: len(second)]), seed)[0]
    return score


def _diversity(name: str, network: str, between: Callable[[int, int], float], subset: _Subset) -> Score:
    """The mean distance, frame by frame, between clips paired at random."""
    score, (first, second) = subset.score(name, network, "nearer to real"), subset.halves
    if score.has_enough("this score", synthetic=score.synthetic_clips):
        distances = [between(*pair) for pair in pairwise(subset.synthetic[: MOST_PAIRS + 1])]
        score.value, score.std = statistics.mean(distances), statistics.stdev(distances)
    if score.has_enough("the baseline", in_one_half=len(first), in_the_other=len(second)):
        score.real_halves = statistics.mean(map(between, first[:MOST_PAIRS], second))
        score.at_half_size = score.value  # a mean does not depend on the number of pairs
    return score


def _cosine_distance(first: Tensor, second: Tensor) -> float:
    return float(1 - F.cosine_similarity(first, second).mean())
