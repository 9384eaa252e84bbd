"""What a viewer can change, and its limits. The command line and the page are held to them by the same code."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from colofast.specs.colodiff import ColoDiffSampling

# A window cannot be cut short, so the steps stay well below the pipeline's own limit.
LIMITS = {"seed": (0, 2**32 - 1), "steps": (1, 100), "guidance": (0, 20), "fps": (1, 120)}
_WHOLE_NUMBERS = ("seed", "steps")


@dataclass(frozen=True)
class Settings:
    """The values of the page's controls.

    Attributes:
        label: A value for each attribute. An attribute that is left out has no label.
        seed: From 0 to 2³² - 1.
        steps: Denoising steps, from 1 to 100.
        guidance: From 0 to 20.
        fps: The most frames to play a second, from 1 to 120.
    """

    label: Mapping[str, str] = field(default_factory=dict)  # attribute -> value; an omitted attribute is null
    seed: int = 0
    steps: int = ColoDiffSampling.steps
    guidance: float = ColoDiffSampling.guidance
    fps: float = 30.0  # playback goes no faster, and generation keeps just ahead of it

    def __post_init__(self) -> None:
        for name, (low, high) in LIMITS.items():
            value, whole = getattr(self, name), name in _WHOLE_NUMBERS
            is_number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
            if not (is_number and low <= value <= high):
                kind, given = "whole number" if whole else "number", "empty" if value is None else reprlib.repr(value)
                raise ValueError(f"{name} must be a {kind} from {low} to {high}, not {given}")

    def changed(self, change: Any, attributes: Mapping[str, Any]) -> Self:
        """With the fields that `change` gives. Its label names only the attributes to change, and None clears one."""
        from colofast.pipelines.labels import label_indices

        if not isinstance(change, Mapping) or not change.keys() <= {"label", *LIMITS}:
            raise ValueError(f"a change may give label, {', '.join(LIMITS)}, not {reprlib.repr(change)}")
        label = change.get("label", {})
        if not isinstance(label, Mapping) or not all(isinstance(value, str | None) for value in label.values()):
            raise ValueError(f"a label gives a value for each attribute to change, not {reprlib.repr(label)}")
        label = {name: value for name, value in {**self.label, **label}.items() if value is not None}
        label_indices(label, attributes)
        return replace(self, **{**change, "label": label})
