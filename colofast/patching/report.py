"""What `patch` did, as data and as text."""

import re
from collections import defaultdict
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Layer:
    """One module: its dotted path ("" for the model itself), its class's name, and what was gained or why not."""

    name: str
    kind: str
    detail: str


@dataclass(frozen=True, repr=False)
class PatchReport:
    """True when any layer of the model is now patched. Print it for a summary."""

    swapped: list[Layer] = field(default_factory=list)
    already_patched: list[Layer] = field(default_factory=list)
    left: list[Layer] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.swapped or self.already_patched)

    def __repr__(self) -> str:
        lines = [] if self else ["Nothing was patched."]
        sections = {"Swapped": self.swapped, "Already patched": self.already_patched, "Left": self.left}
        for title, layers in sections.items():
            if layers:
                lines += [f"{title} ({len(layers)}):", *_summarise(layers)]
        return "\n".join(lines)


def _summarise(layers: list[Layer]) -> list[str]:
    """One line for all the layers of one class that met the same end."""
    groups = defaultdict(list)
    for layer in layers:
        groups[layer.kind, layer.detail].append(layer.name or "the model")
    lines = []
    for (kind, detail), names in groups.items():
        places = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
        lines.append(printable(f"  {kind} ({places}): {detail}"))
    return lines


def printable(text: str) -> str:
    """Escapes control characters, which a layer's name or an error's message could carry to a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
