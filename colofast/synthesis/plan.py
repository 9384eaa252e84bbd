"""Which clips a synthetic dataset has, and how each is named. Every process and resumed run works out the same ones.

No name or description holds anything of a real patient or file.
"""

import hashlib
import itertools
import json
import math
import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from colofast.data.labels import Clip, name_some
from colofast.pipelines.labels import label_indices
from colofast.specs import Attributes

MAX_CLIPS = 1_000_000
Labels = Mapping[str, str]
_COLUMNS = ("video", "model", "seed", "source")
MAX_REPLACEMENTS = 3  # of a clip that the copy check flags, before it is given up


class Template(NamedTuple):
    labels: Labels
    source: Clip | None = None  # the real clip that they are taken from


@dataclass(frozen=True)
class Share:
    """One class's clips, which take its templates in turn."""

    name: str
    count: int
    templates: Sequence[Template]


class Plan:
    """A sequence of templates, one for each clip, class after class. Its memory does not grow with their number."""

    def __init__(self, shares: Sequence[Share]) -> None:
        self.shares = shares
        self._starts = [0, *itertools.accumulate(share.count for share in shares)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Template:
        position = bisect_right(self._starts, index) - 1
        templates = self.shares[position].templates
        return templates[(index - self._starts[position]) % len(templates)]

    def templates(self) -> Iterator[Template]:
        """Each once, however many clips take it."""
        return (template for share in self.shares for template in share.templates)

    def digest(self, describe: Callable[[Clip], object]) -> str:
        """`describe` stands for a source clip. What it gives could be guessed from the digest."""
        digest = hashlib.sha256()
        for share in self.shares:
            templates = [(labels, source and describe(source)) for labels, source in share.templates]
            digest.update(json.dumps([share.count, templates], sort_keys=True).encode())
        return digest.hexdigest()


def clip_seed(seed: int, index: int, attempt: int = 0) -> int:
    """Distinct within a dataset. Counting on from `seed` itself would give seeds 1 and 2 nearly the same clips."""
    return (int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:4]) + index + attempt * MAX_CLIPS) % 2**32


def plan_from_attributes(attributes: Attributes, per_class: int, by: Sequence[str], fixed: Labels) -> Plan:
    """`per_class` clips for each combination of the values of `by`. Other attributes are `fixed`, or null."""
    label_indices(fixed, attributes)
    choices = {name: attributes[name] for name in _class_attributes(by, attributes) if name not in fixed}
    _check_total(per_class * math.prod(map(len, choices.values())))
    classes = ({**fixed, **dict(zip(choices, values, strict=True))} for values in itertools.product(*choices.values()))
    return Plan([Share(_name(labels.values()), per_class, [Template(labels)]) for labels in classes])


def plan_from_clips(
    clips: Sequence[Clip],
    attributes: Attributes,
    per_class: int | None,
    by: Sequence[str],
    fixed: Labels,
    usable: Callable[[Clip], bool] = lambda clip: True,
) -> Plan:
    """For each class among `clips`, `per_class` clips, or with None as many as bring it level with the largest.

    Each takes the labels of a `usable` clip of its class that has the `fixed` ones, so far as `attributes` has them.
    """
    label_indices(fixed, attributes)
    classes = _classes(clips, attributes, by)
    largest = max(map(len, classes.values()))
    matching = {key: [clip for clip in own if fixed.items() <= clip.labels.items()] for key, own in classes.items()}
    if not any(matching.values()):
        raise ValueError(f"no training clip is labelled {_name(fixed.values())}; leave out a --label")
    counts = {
        key: largest - len(classes[key]) if per_class is None else per_class for key in sorted(classes) if matching[key]
    }
    if per_class is None and not any(counts.values()):
        raise ValueError(f"there is nothing to balance: each class has {largest} training clips; use --per-class")
    _check_total(sum(counts.values()))

    shares = []
    for key, count in filter(lambda item: item[1], counts.items()):
        sources = itertools.islice(filter(usable, _group_by_group(matching[key])), count)
        templates = [Template({k: v for k, v in clip.labels.items() if k in attributes}, clip) for clip in sources]
        if not templates:
            raise ValueError(f"none of the training clips of the class {_name(key)} can be used")
        for template in templates:
            label_indices(template.labels, attributes)
        shares.append(Share(_name(key), count, templates))
    return Plan(shares)


def _classes(clips: Sequence[Clip], attributes: Attributes, by: Sequence[str]) -> dict[tuple[str, ...], list[Clip]]:
    own = {name for clip in clips for name in clip.labels}
    shared = [name for name in attributes if name in own]
    if not shared and (own or attributes):
        raise ValueError(
            f"the dataset's attributes ({', '.join(sorted(own)) or 'none'}) and the model's "
            f"({', '.join(attributes) or 'none'}) have nothing in common; give the dataset that it was trained on"
        )
    names, classes, unknown = _class_attributes(by, shared), defaultdict(list), []
    for clip in clips:
        if all(name in clip.labels for name in names):
            classes[tuple(clip.labels[name] for name in names)].append(clip)
        else:
            unknown.append(clip.video)
    if not classes:
        raise ValueError(f"no training clip has all of {', '.join(names)}; name fewer attributes with --by")
    if unknown:
        warnings.warn(f"not counted, for want of one of {', '.join(names)}: {name_some(unknown)}", stacklevel=3)
    return classes


def _class_attributes(by: Sequence[str], known: Iterable[str]) -> list[str]:
    known = list(known)
    if unknown := [name for name in by if name not in known]:
        raise ValueError(f"cannot form classes by {unknown[0]!r}; the attributes are {', '.join(known) or 'none'}")
    return [name for name in known if name in by or not by]


def _group_by_group(clips: Sequence[Clip]) -> Iterator[Clip]:
    """Every patient's first clip, then every patient's second, so that a few clips do not all come from one."""
    groups = defaultdict(list)
    for clip in clips:
        groups[clip.group].append(clip)
    ranked = ((rank, clip) for own in groups.values() for rank, clip in enumerate(own))
    return (clip for _, clip in sorted(ranked, key=lambda pair: pair[0]))


def _check_total(clips: int) -> None:
    if not 1 <= clips <= MAX_CLIPS:
        raise ValueError(f"a dataset has from 1 to {MAX_CLIPS:,} clips, not {clips:,}; change --per-class or --by")


def _name(values: Iterable[str]) -> str:
    return "/".join(values) or "unlabelled"


class Catalogue:
    """`sources` is all of the real dataset's clips where the synthetic ones show their content, and otherwise empty."""

    def __init__(
        self, plan: Plan, model: str, seed: int, suffix: str, sources: Sequence[Clip] = (), sampler: str | None = None
    ) -> None:
        self.plan, self.model, self._seed, self._suffix = plan, model, seed, suffix
        self.attempts: dict[int, int] = {}  # how often the copy check has flagged a clip, by its index
        self._settings = {"sampler": sampler} if sampler else {}
        self._clip_numbers = {clip.name: number for number, clip in enumerate(sources, start=1)}
        self._group_numbers = {clip.group: self._clip_numbers[clip.name] for clip in reversed(sources)}

    def indices(self) -> Iterator[int]:
        """Of the clips that the dataset has."""
        return filter(self.has, range(len(self.plan)))

    def has(self, index: int) -> bool:
        return self.attempts.get(index, 0) <= MAX_REPLACEMENTS

    def video(self, index: int) -> str:
        return f"clips/{index + 1:06}{self._suffix}"

    def seed(self, index: int) -> int:
        return clip_seed(self._seed, index, self.attempts.get(index, 0))

    def row(self, index: int) -> Clip:
        """Clips from one patient's depth share a group, so that a later split keeps them together."""
        labels, source = self.plan[index]
        number = self._group_numbers.get(source.group) if source else None
        group = f"synthetic-{self.seed(index)}" if number is None else f"synthetic-source-{number}"
        return Clip(self.video(index), group, labels)

    def details(self, index: int) -> str:
        """For the file's own comment."""
        pairs = [*self.plan[index].labels.items(), ("seed", self.seed(index)), *self._settings.items()]
        return " ".join(f"{name}={value}" for name, value in pairs)

    def manifest(self) -> Iterator[list[str]]:
        attributes = list(dict.fromkeys(name for template in self.plan.templates() for name in template.labels))
        yield [*_COLUMNS, *(f"label {name}" if name in _COLUMNS else name for name in attributes)]
        for index in self.indices():
            labels, source = self.plan[index]
            number = self._clip_numbers.get(source.name, "") if source else ""
            facts = self.video(index), self.model, str(self.seed(index)), str(number)
            yield [*facts, *(labels.get(name, "") for name in attributes)]
