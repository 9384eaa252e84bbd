"""What a report calls things. It is meant for sharing, so by default it holds no name that a user chose."""

import re
from collections.abc import Sequence
from typing import Self

from colofast.data import Dataset
from colofast.data.labels import name_some

_GENERATED = re.compile(r"clips/\d{1,7}(\.mp4)?")


class Note(str):
    """A remark that names clips, in the place of `{}`. `shared` only counts them."""

    shared: str

    def __new__(cls, text: str, names: Sequence[str]) -> Self:
        note = super().__new__(cls, text.format(name_some(names)))
        note.shared = text.format(f"{len(names)} in all, named in the command's output")
        return note

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


class Naming:
    """Clips go by their number, counting from 1 in order of name. Generated clips keep the names that we gave them."""

    def __init__(self, real: Dataset, synthetic: Dataset, show_real: bool) -> None:
        self._real, self._is_ours, self._show = real, bool(synthetic.description.get("synthetic")), show_real
        self._real_numbers, self._synthetic_numbers = _numbers(real), _numbers(synthetic)

    def dataset(self, dataset: Dataset) -> str:
        return (
            dataset.root.resolve().name
            if self._show
            else "the real set"
            if dataset is self._real
            else "a synthetic set"
        )

    def real(self, video: str) -> str:
        return video if self._show else f"real clip {self._real_numbers[video]}"

    def synthetic(self, video: str) -> str:
        is_plain = self._show or (self._is_ours and _GENERATED.fullmatch(video))
        return video if is_plain else f"synthetic clip {self._synthetic_numbers[video]}"

    def either(self, video: str) -> str:
        return self.synthetic(video) if video in self._synthetic_numbers else self.real(video)

    def note(self, note: str) -> str:
        return note.shared if isinstance(note, Note) and not self._show else str(note)


def _numbers(dataset: Dataset) -> dict[str, int]:
    videos = dict.fromkeys([*(clip.video for clip in dataset.clips), *dataset.left_out])
    return {video: number for number, video in enumerate(videos, start=1)}
