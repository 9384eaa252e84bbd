"""Does synthetic video help? Trains on real clips, then on real and synthetic, and tests on held-out patients."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import torch

from colofast.data import Clip, Dataset, attributes_of
from colofast.data.labels import name_some
from colofast.data.provenance import Seen
from colofast.evaluation.classifier import train_classifier
from colofast.evaluation.clips import ClipSet, stored
from colofast.evaluation.metrics import classification_scores, overlap_scores
from colofast.evaluation.segmenter import train_segmenter
from colofast.options.evaluation import PRESETS, EvaluationOptions
from colofast.progress import progress_bar

_Figures = dict[tuple[str, str], float]  # by task and metric
_Trial = Callable[[bool, int, Callable[[], None]], _Figures]  # with synthetic or not, the seed, and `on_step`


@dataclass(frozen=True)
class Spread:
    mean: float
    std: float
    by_seed: list[float]

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.mean(values), statistics.stdev(values), list(values))


@dataclass(frozen=True)
class Comparison:
    task: str
    metric: str
    real: Spread
    with_synthetic: Spread
    gain: Spread  # each seed against itself


@dataclass(frozen=True)
class Experiment:
    network: str
    steps: int
    height: int
    width: int
    real_clips: int
    synthetic_clips: int
    test_clips: int
    test_groups: int
    comparisons: list[Comparison]


def check_unseen(synthetic: Dataset, seen: Seen, test: Sequence[Clip], *, trust: bool) -> bool:
    """Raises if the generator saw a test group. Returns False where that is unknown and the user vouches for it."""
    if not test:
        raise ValueError(
            "the downstream tests need held-out patients, and the real clips have none; "
            "train the generator with a --holdout, or give the clips a split column"
        )
    if leaked := sorted({clip.group for clip in test}.intersection(seen.groups)):
        raise ValueError(
            f"the generator of {synthetic.root} saw the held-out patients {name_some(leaked)}, so a gain on them would "
            "prove nothing; train it again without them, and without any model or generated clips that saw them"
        )
    if not seen.complete and not trust:
        raise ValueError(
            f"cannot tell whether the generator of {synthetic.root} saw the held-out patients: its record is missing, "
            "or holds video that is not among the real clips; if you know that it never saw them, add --trust-holdout"
        )
    return seen.complete


@dataclass(frozen=True)
class Downstream:
    """Both arms of a test get the same first weights, steps and batch size for a seed."""

    training: ClipSet
    synthetic: ClipSet
    test: ClipSet
    settings: EvaluationOptions
    device: torch.device
    progress: bool = False

    def attributes(self) -> dict[str, tuple[str, ...]]:
        """Those with two classes in real training, one of them in the synthetic clips, and labels to test on."""
        synthetic, tested = attributes_of(self.synthetic.rows), attributes_of(self.test.rows)
        return {
            name: values
            for name, values in attributes_of(self.training.rows).items()
            if len(values) > 1 and name in tested and set(values) & set(synthetic.get(name, ()))
        }

    def can_segment(self) -> bool:
        """There are masks to train on, and masks to test on that are not all empty."""
        has_clips = bool(_with_masks(self.training) and self.synthetic)
        return has_clips and any(clip[..., 3].any() for clip in self._shrunk(self.test).masked())

    def check(self) -> None:
        """Raises now what would otherwise end the evaluation late."""
        for _ in chain(self._shrunk(self.training).masked(), self._shrunk(self.test).masked()):
            pass
        if not self.attributes() and not self.can_segment():
            raise ValueError(
                "no downstream test can run: classification needs an attribute with two classes, named alike in the "
                "training, held-out and synthetic clips, and segmentation needs masks for training and held-out clips"
            )

    def classification(self) -> Experiment | None:
        if not (attributes := self.attributes()):
            return None
        preset = PRESETS[self.settings.preset]

        def teaches(row: Clip) -> bool:
            return any(row.labels.get(name) in values for name, values in attributes.items())

        real, synthetic = (self._shrunk(clips.where(teaches)) for clips in (self.training, self.synthetic))
        test = self._shrunk(self.test.where(lambda row: attributes.keys() & row.labels.keys()))
        with stored(real) as alone, stored(chain(alone, synthetic)) as together, stored(test) as held_out:

            def trial(with_synthetic: bool, seed: int, on_step: Callable[[], None]) -> _Figures:
                clips = together if with_synthetic else alone
                model = train_classifier(
                    clips,
                    [row.labels for row in (*real.rows, *synthetic.rows)[: len(clips)]],
                    attributes=attributes,
                    steps=self._steps,
                    width=preset.classifier_width,
                    depth=preset.classifier_depth,
                    seed=seed,
                    device=self.device,
                    on_step=on_step,
                )
                results, figures = list(zip(test.rows, model.predict(held_out), strict=True)), {}
                for name in attributes:
                    pairs = [(row.labels[name], guess[name]) for row, guess in results if name in row.labels]
                    for metric, value in classification_scores(*zip(*pairs, strict=True)).items():
                        figures[f"Classification of {name}", metric] = value
                return figures

            network = f"3D ResNet-{2 + 8 * preset.classifier_depth} of width {preset.classifier_width}"
            return self._experiment(network, trial, real, synthetic, test)

    def segmentation(self) -> Experiment | None:
        if not self.can_segment():
            return None
        real, test = self._shrunk(_with_masks(self.training)), self._shrunk(_with_masks(self.test))
        synthetic, width = self._shrunk(self.synthetic), PRESETS[self.settings.preset].segmenter_width
        with (
            stored(chain.from_iterable(real.masked())) as labelled,
            stored(chain.from_iterable(synthetic)) as unlabelled,
            stored(test.masked()) as held_out,
        ):
            train = partial(train_segmenter, labelled, steps=self._steps, width=width, device=self.device)

            def trial(with_synthetic: bool, seed: int, on_step: Callable[[], None]) -> _Figures:
                model = train(unlabelled if with_synthetic else None, seed=seed, on_step=on_step)
                counts = np.zeros(3, np.int64)
                for clip in held_out:
                    true, predicted = clip[..., 3] > 0, model.predict(clip[..., :3])
                    counts += [(true & predicted).sum(), true.sum(), predicted.sum()]
                return {("Segmentation", metric): value for metric, value in overlap_scores(*counts.tolist()).items()}

            return self._experiment(f"U-Net of width {width}", trial, real, synthetic, test)

    @property
    def _steps(self) -> int:
        return self.settings.steps or PRESETS[self.settings.preset].steps

    def _shrunk(self, clips: ClipSet) -> ClipSet:
        return clips.shrunk(PRESETS[self.settings.preset].longest_side)

    def _experiment(self, network: str, trial: _Trial, real: ClipSet, synthetic: ClipSet, test: ClipSet) -> Experiment:
        seeds = range(self.settings.seed, self.settings.seed + self.settings.seeds)
        with progress_bar(f"Training the {network}", 2 * len(seeds) * self._steps, show=self.progress) as step:
            without, with_synthetic = ([trial(arm, seed, step) for seed in seeds] for arm in (False, True))
        comparisons = []
        for key in without[0]:
            before, after = ([figures[key] for figures in arm] for arm in (without, with_synthetic))
            gains = [new - old for old, new in zip(before, after, strict=True)]
            comparisons.append(Comparison(*key, Spread.of(before), Spread.of(after), Spread.of(gains)))
        counts = len(real), len(synthetic), len(test), len({row.group for row in test.rows})
        return Experiment(network, self._steps, *real.shape[1:], *counts, comparisons)


def _with_masks(clips: ClipSet) -> ClipSet:
    return clips.where(lambda row: clips.dataset.annotation(row, "masks"))
