"""What an evaluation found."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from colofast import __version__
from colofast.copying import NO_PROOF, CopyCheck, Match
from colofast.evaluation.clips import ClipSet
from colofast.evaluation.downstream import Experiment
from colofast.evaluation.naming import Naming
from colofast.evaluation.scores import Score
from colofast.options.evaluation import EvaluationOptions


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found.

    Attributes:
        scores: Each score, overall and for each class.
        copies: The copy check, whose `flagged` lists the suspect clips, or None if it was skipped.
        experiments: The downstream tests.
        notes: What was left out, or weakens the result.
    """

    real: ClipSet
    synthetic: ClipSet
    settings: EvaluationOptions
    scores: list[Score]
    copies: CopyCheck | None
    experiments: list[Experiment]
    notes: list[str]  # what was left out, or weakens the result

    @property
    def naming(self) -> Naming:
        return Naming(self.real.dataset, self.synthetic.dataset, self.settings.show_real)

    def figures(self) -> dict[str, Any]:
        """The content of report.json, from which every number in report.html comes."""
        (frames, height, width), naming = self.synthetic.shape, self.naming
        return {
            "colofast": __version__,
            "real": _summary(self.real, naming.dataset(self.real.dataset)),
            "synthetic": _summary(self.synthetic, naming.dataset(self.synthetic.dataset)),
            "protocol": {
                "frames": frames,
                "height": height,
                "width": width,
                "frame_interval": self.real.framing.frame_interval,
                "holdout": self.settings.holdout,
                "seed": self.settings.seed,
            },
            "notes": list(map(naming.note, self.notes)),
            "scores": [asdict(score) for score in self.scores],
            "copy_check": _copy_figures(self.copies, naming) if self.copies else None,
            "downstream": [asdict(experiment) for experiment in self.experiments],
        }


def _summary(clips: ClipSet, name: str) -> dict[str, Any]:
    dataset = clips.dataset
    return {"name": name, "clips": len(dataset.clips), "scored": len(clips), "fps": dataset.fps}


def _copy_figures(check: CopyCheck, naming: Naming) -> dict[str, Any]:
    def row(match: Match, name: Callable[[str], str]) -> dict[str, Any]:
        return asdict(match) | {"video": name(match.video), "nearest": naming.real(match.nearest)}

    return {
        "caveat": NO_PROOF,
        "threshold": check.threshold,
        "unchecked": list(map(naming.either, check.unchecked)),
        "flagged": len(check.flagged),
        "clips": [row(match, naming.synthetic) | {"flagged": check.flags(match)} for match in check.matches],
        "real_controls": [row(match, naming.real) for match in check.controls],
    }
