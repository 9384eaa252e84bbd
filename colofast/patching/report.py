"""What `patch` did, as data and as text."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

UNKNOWN = "not a layer that colofast replaces"
_KINDS_NAMED = 4
_SUPPORTED = """colofast.patch knows:
  as released: Latte, Endora, DiT, LlamaGen's and EndoGen's GPT and VQ model, and efficient-kan's KANLinear
  in diffusers: AutoencoderKL, LatteTransformer3DModel, and Stable Video Diffusion's UNet and temporal decoder
For another model, call colofast.ops or colofast.nn from its own code."""


@dataclass(frozen=True)
class Layer:
    """One module: its dotted path ("" for the model itself), its class's name, and what was gained or why not."""

    name: str
    kind: str
    detail: str


@dataclass(frozen=True, repr=False)
class PatchReport:
    """True when any layer of the model is now patched. Print it for a summary.

    Attributes:
        swapped: The layers that this call patched. Each has a `name`, a `kind` and a `detail`.
        already_patched: Those that an earlier call did.
        left: Those that were refused, with the reason as their `detail`, and the innermost layers outside any family.
    """

    swapped: list[Layer] = field(default_factory=list)
    already_patched: list[Layer] = field(default_factory=list)
    left: list[Layer] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.swapped or self.already_patched)

    def __repr__(self) -> str:
        lines = [] if self else ["Nothing was patched."]
        refused = [layer for layer in self.left if layer.detail != UNKNOWN]
        for title, layers in (("Swapped", self.swapped), ("Already patched", self.already_patched), ("Left", refused)):
            if layers:
                lines += [f"{title} ({len(layers)}):", *_summarise(layers)]
        if kinds := Counter(layer.kind for layer in self.left if layer.detail == UNKNOWN):
            named = ", ".join(kind for kind, _ in kinds.most_common(_KINDS_NAMED))
            more = " and others" if len(kinds) > _KINDS_NAMED else ""
            lines.append(printable(f"{'The rest is' if self or refused else 'It is'} made of {named}{more}."))
        return "\n".join(lines if self else [*lines, _SUPPORTED])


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
