"""What a run is asked to do: the loop's settings, and those that say what is trained and on what."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Self

from colofast.training.run_folder import RunFolder
from colofast.training.settings import LoopSettings


@dataclass(frozen=True, kw_only=True)
class Recipe(LoopSettings):
    """Each model adds its own fields. None stands for the value that the preset or the initial model has."""

    preset: str | None = None
    init: str | None = None
    height: int | None = None
    width: int | None = None
    frames: int | None = None
    frame_interval: int = 1
    holdout: float | None = None  # see `colofast.data.hold_out`
    gradient_checkpointing: bool = False

    FREE_ON_RESUME: ClassVar = {"gradient_checkpointing", *asdict(LoopSettings())} - {"seed", "optimizer"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_at_least(1, "height", "width", "frames", "frame_interval")
        if self.preset and self.init:
            raise ValueError("--init brings its own architecture; leave out --preset")
        if (self.height is None) != (self.width is None):
            raise ValueError("give both height and width, or neither")

    @classmethod
    def for_run(cls, run: RunFolder, options: Mapping[str, Any]) -> Self:
        """The options over the defaults or, for a resumed run, over those that it recorded."""
        recorded = run.resumed.state.recipe if run.resumed else {}
        if unknown := sorted({*options, *recorded} - {field.name for field in fields(cls)}):
            raise ValueError(f"unknown option {unknown[0]!r}; use {', '.join(field.name for field in fields(cls))}")
        recorded = asdict(cls(**recorded)) if recorded else {}  # an option newer than the run had its default
        given = {name: value for name, value in options.items() if value is not None}
        given |= {name: str(value) for name, value in given.items() if isinstance(value, Path)}  # it is stored as JSON
        for name in sorted((given.keys() & recorded.keys()) - cls.FREE_ON_RESUME):
            if given[name] != recorded[name]:
                raise ValueError(
                    f"{run.path} was trained with {name} {recorded[name]}, and cannot resume with {given[name]}; "
                    f"to change that, start a new run with --init {run.path}"
                )
        recipe = cls(**(recorded | given))
        if run.resumed and recipe.steps < run.resumed.state.step:
            raise ValueError(f"{run.path} is already at step {run.resumed.state.step}; ask for more --steps")
        return recipe
