"""The copy check of a dataset that is being generated, against whatever real video is at hand."""

import logging
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from colofast.copying import CopyFinder
from colofast.data import Dataset, open_dataset, read_frames
from colofast.store import Lineage

logger = logging.getLogger(__name__)


def open_source(path: str | Path, lineage: Lineage) -> Dataset:
    """A real dataset, read as the model's run read it if it is that run's."""
    is_own = lineage.data and Path(lineage.data).resolve() == Path(path).resolve()
    names = ("labels", "layout", "attributes", "patient", "stills") if is_own else ()
    return open_dataset(path, **{name: lineage.reading[name] for name in names})


class CopyGuard:
    """Indexes the real clips when it is first asked."""

    def __init__(self, lineage: Lineage, source: Dataset | None, enabled: bool, progress: bool) -> None:
        self._lineage, self._source, self._enabled, self._progress = lineage, source, enabled, progress
        self._finders: list[CopyFinder] | None = None

    @property
    def has_run(self) -> bool:
        return bool(self._finders)

    def flagged(self, root: Path, indices: Mapping[str, int]) -> list[int]:
        """Those of the clips, given by their names under `root`, that may copy a real one."""
        if not (self._enabled and indices):
            return []
        if self._finders is None:
            height, width = next(read_frames(root / next(iter(indices)))).shape[:2]
            self._finders = [self._finder(real, height, width) for real in self._at_hand()]
            if not self._finders:
                logger.info("No copy check was run, as the training data is not at hand; `colofast evaluate` runs one")
        checks = [finder.check(root, list(indices)) for finder in self._finders]
        return sorted({indices[match.video] for check in checks for match in check.flagged})

    def close(self) -> None:
        for finder in self._finders or ():
            finder.close()

    def _at_hand(self) -> list[Dataset]:
        found, path = [self._source] if self._source else [], self._lineage.data
        if path and Path(path).exists() and not (self._source and self._is_training_data(self._source)):
            try:
                with warnings.catch_warnings(action="ignore"):  # training has given these
                    found.append(open_source(path, self._lineage))
            except ValueError as error:
                warnings.warn(f"the copy check cannot read the training data: {error}", stacklevel=2)
        return found

    def _is_training_data(self, real: Dataset) -> bool:
        return (real.opened or real.root).resolve() == Path(self._lineage.data or "/").resolve()

    def _finder(self, real: Dataset, height: int, width: int) -> CopyFinder:
        reading = self._lineage.reading if self._is_training_data(real) else {}
        framing = real.framing(height, width, 1, reading.get("clean", True), reading.get("crop", "auto"))
        training = [
            clip for clip in real.clips if clip.split == "train" and clip.group not in self._lineage.held_out_groups
        ]
        return CopyFinder(real, training, replace(framing, screen="none"), self._progress)
