"""What the models' examples share: a window of a clip, its labels as indices, and the balance of classes."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from colofast.data import Clip
from colofast.specs import Attributes
from colofast.training.examples.batches import Example, Examples
from colofast.training.examples.clips import EncodedClips


class Windows:
    """Windows of `frames` frames. An epoch takes as many from a clip as would fit, each at a random start.

    A subclass adds `draw`, which makes it `Examples`.
    """

    def __init__(self, clips: EncodedClips, frames: int) -> None:
        self.clips, self.frames = clips, frames
        self._ends = np.cumsum([encoded.frames // frames for _, encoded in clips], dtype=np.int64)

    def __len__(self) -> int:
        return int(self._ends[-1]) if self.clips else 0

    def window(self, position: int, rng: np.random.Generator | None = None) -> tuple[Clip, np.ndarray]:
        """The clip's row, and (frames, ...) of what the cache holds for it. With no `rng`, windows lie end to end."""
        number = int(np.searchsorted(self._ends, position, side="right"))
        clip, encoded = self.clips[number]
        aligned = (position - (self._ends[number - 1] if number else 0)) * self.frames
        start = aligned if rng is None else rng.integers(encoded.frames - self.frames + 1)
        return clip, encoded.read(int(start), self.frames)


class BalancedExamples:
    """Draws every class, which is a combination of labels, equally often. Examples are drawn with replacement."""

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


def training_indices(labels: Mapping[str, str], attributes: Attributes) -> np.ndarray:
    """int64 (attributes,). A value that is missing, or that only held-out clips have, is null."""
    indices = [
        values.index(labels[name]) if labels.get(name) in values else len(values) for name, values in attributes.items()
    ]
    return np.array(indices, np.int64)


def drop_labels(indices: np.ndarray, nulls: Sequence[int], rate: float, rng: np.random.Generator) -> np.ndarray:
    """All labels go at once, for guidance's null pass. With several, each also goes alone, so it can be omitted."""
    dropped = (rng.random() < rate) | ((rng.random(len(nulls)) < rate) & (len(nulls) > 1))
    return np.where(dropped, np.array(nulls, np.int64), indices)
