"""What a run is asked to do: the loop's settings, and those that say what is trained and on what."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Self

from colofast.data.framing import check_framing
from colofast.training.config_files import read_config, under
from colofast.training.run_folder import RunFolder
from colofast.training.settings import LoopSettings

# A run that does not record one of these began before it existed, and must go on seeing its clips as it did.
_AS_BEFORE: dict[str, Any] = {"clean": False, "layout": "plain", "screen": "none", "reads_as_before": True}


@dataclass(frozen=True, kw_only=True)
class Recipe(LoopSettings):
    """Each model adds its own fields. None stands for the value that the preset or the initial model has."""

    preset: str | None = None
    init: str | None = None
    height: int | None = None
    width: int | None = None
    frames: int | None = None
    frame_interval: int = 1
    crop: str = "auto"  # this and the next two are those of `colofast.data.framing.Framing`
    clean: bool = True
    screen: str | None = None
    labels: str | None = None  # this and the next three are those of `colofast.data.open_dataset`
    layout: str = "auto"
    attributes: str | None = None  # names, with commas between them
    patient: str | None = None
    reads_as_before: bool = False  # with the groups and classes of release 0.2, which began the run
    balance: bool = False
    epochs: float | None = None  # in place of `steps`
    holdout: float | None = None  # see `colofast.data.hold_out`
    gradient_checkpointing: bool = False

    FREE_ON_RESUME: ClassVar = {"gradient_checkpointing", "labels", "epochs", *asdict(LoopSettings())} - {
        "seed",
        "optimizer",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_at_least(1, "height", "width", "frames", "frame_interval")
        check_framing(self.crop, self.clean, self.screen)
        if self.epochs is not None and not 0 < self.epochs < math.inf:
            raise ValueError(f"epochs must be more than 0, got {self.epochs}")
        if self.preset and self.init:
            raise ValueError("--init brings its own architecture; leave out --preset")
        if (self.height is None) != (self.width is None):
            raise ValueError("give both height and width, or neither")

    @classmethod
    def for_run(cls, run: RunFolder, options: Mapping[str, Any], config: str | Path | None = None) -> Self:
        """The options over a config file's, over the defaults or, for a resumed run, over those that it recorded."""
        recorded = run.resumed.state.recipe if run.resumed else {}
        names = [field.name for field in fields(cls)]
        if unknown := sorted(options.keys() - (set(names) - {"reads_as_before"})):
            raise ValueError(f"unknown option {unknown[0]!r}; use {', '.join(names)}")
        if recorded.keys() - names:
            raise ValueError(f"{run.path} is a run of another kind of model; resume it with that model's command")
        recorded = asdict(cls(**_AS_BEFORE | recorded)) if recorded else {}  # newer options had their defaults
        given = {name: value for name, value in options.items() if value is not None}
        given |= {name: str(value) for name, value in given.items() if isinstance(value, Path)}  # it is stored as JSON
        if {"steps", "epochs"} <= given.keys():
            raise ValueError("give --steps or --epochs, not both")
        from_file = read_config(config, cls, cls.__name__.removesuffix("Recipe").lower()) if config else {}
        given = under(given, from_file)
        for name in sorted((given.keys() & recorded.keys()) - cls.FREE_ON_RESUME):
            if given[name] != recorded[name]:
                raise ValueError(
                    f"{run.path} was trained with {name} {recorded[name]}, and cannot resume with {given[name]}; "
                    f"to change that, start a new run with --init {run.path}"
                )
        recipe = cls(**(recorded | given))
        if run.resumed and not recipe.epochs and recipe.steps < run.resumed.state.step:
            raise ValueError(f"{run.path} is already at step {run.resumed.state.step}; ask for more --steps")
        return recipe
