"""How each planned clip is named and described. Nothing here names a real patient or file."""

from collections.abc import Iterator, Sequence

from colofast.data import Clip
from colofast.synthesis.plan import Plan, clip_seed

_COLUMNS = ("video", "model", "seed", "source")
MAX_REPLACEMENTS = 3  # of a clip that the copy check flags, before it is given up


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
