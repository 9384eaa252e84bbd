"""What an evaluation found."""

from dataclasses import asdict, dataclass
from typing import Any

from colofast import __version__
from colofast.evaluation.clips import Clips
from colofast.evaluation.copies import NO_PROOF, CopyCheck
from colofast.evaluation.downstream import Experiment
from colofast.evaluation.scores import Score
from colofast.evaluation.settings import Settings


@dataclass(frozen=True)
class Evaluation:
    real: Clips
    synthetic: Clips
    settings: Settings
    scores: list[Score]
    copies: CopyCheck | None
    experiments: list[Experiment]
    notes: list[str]  # what was left out, or weakens the result

    def figures(self) -> dict[str, Any]:
        """The content of report.json, from which every number in report.html comes."""
        frames, height, width = self.synthetic.shape
        return {
            "colofast": __version__,
            "real": _summary(self.real),
            "synthetic": _summary(self.synthetic),
            "protocol": {
                "frames": frames,
                "height": height,
                "width": width,
                "frame_interval": self.real.framing.frame_interval,
                "holdout": self.settings.holdout,
                "seed": self.settings.seed,
            },
            "notes": self.notes,
            "scores": [asdict(score) for score in self.scores],
            "copy_check": _copy_figures(self.copies) if self.copies else None,
            "downstream": [asdict(experiment) for experiment in self.experiments],
        }


def _summary(clips: Clips) -> dict[str, Any]:
    dataset = clips.dataset
    return {"name": dataset.root.resolve().name, "clips": len(dataset.clips), "scored": len(clips), "fps": dataset.fps}


def _copy_figures(check: CopyCheck) -> dict[str, Any]:
    return {
        "caveat": NO_PROOF,
        "threshold": check.threshold,
        "unchecked": check.unchecked,
        "flagged": len(check.flagged),
        "clips": [asdict(match) | {"flagged": check.flags(match)} for match in check.matches],
        "real_controls": [asdict(match) for match in check.controls],
    }
