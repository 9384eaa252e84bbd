"""Draws every class equally often, however few clips it has."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from colofast.training.batches import Example, Examples
from colofast.training.clips import EncodedClips


class BalancedExamples:
    """A class is a combination of labels. A sample picks one, and then one of its examples, both with replacement."""

    def __init__(self, clips: EncodedClips, examples: Callable[[EncodedClips], Examples]) -> None:
        by_class = defaultdict(list)
        for clip, encoded in clips:
            by_class[tuple(sorted(clip.labels.items()))].append((clip, encoded))
        self._classes = [examples(by_class[labels]) for labels in sorted(by_class)]
        self._length = sum(map(len, self._classes))

    def __len__(self) -> int:
        return self._length

    def draw(self, position: int, rng: np.random.Generator) -> Example:
        examples = self._classes[rng.integers(len(self._classes))]
        return examples.draw(int(rng.integers(len(examples))), rng)
