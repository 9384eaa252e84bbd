"""Options that several commands share, and the parsing of their values."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    import torch

Precision = Literal["fp32", "bf16", "fp16"]
ColoDiffSampler = Literal["dpm++", "ddim", "ancestral"]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. [default: a GPU where there is one]")]
Fp8 = Annotated[bool, typer.Option("--fp8", help="ColoDiff: linear layers in fp8, on a GPU that has it.")]
Labels = Annotated[list[str] | None, typer.Option(help="VALUE, or ATTRIBUTE=VALUE; repeat it for each attribute.")]
# How `prepare` and `train` read recordings.
Crop = Annotated[
    str | None, typer.Option(help="auto: the field of view; none: the centre; or WxH+LEFT+TOP. [default: auto]")
]
Clean = Annotated[bool | None, typer.Option(help="Crop, deinterlace, screen, and split at cuts. [default: clean]")]
Screen = Annotated[
    Literal["all", "text", "outside", "none"] | None,
    typer.Option(help="Leave out frames with text, frames from outside the body, or both. [default: all]"),
]
Patient = Annotated[
    str | None, typer.Option(help="The patient's column, folder for each first folder, or none. [default: found]")
]
LabelTable = Annotated[Path | None, typer.Option(help="A label table, CSV or .xlsx. [default: the one in the folder]")]
Layout = Annotated[
    Literal["auto", "plain"] | None, typer.Option(help="plain recognises no public dataset's layout. [default: auto]")
]
AttributeNames = Annotated[
    str | None, typer.Option(help="The only columns that are classes, such as finding,modality.")
]
NumHeads = Annotated[
    int | None, typer.Option(min=1, help="Attention heads of a Latte or Endora file whose width is not a standard one.")
]


def parse_size(text: str) -> tuple[int, int]:
    """`640x512`, width first as in video, gives (height, width). One number is a square."""
    match = re.fullmatch(r"\s*([1-9]\d*)(?:\s*[x×*]\s*([1-9]\d*))?\s*", text.lower())
    if not match:
        raise ValueError(f"cannot read the size {text!r}; write WIDTHxHEIGHT, such as 640x512")
    return int(match[2] or match[1]), int(match[1])


def parse_device(name: str | None) -> "torch.device | None":
    import torch

    if name is None:
        return None
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", *(["cuda", *gpus] if gpus else []), *(["mps"] if torch.backends.mps.is_available() else [])]
    if name not in present:
        raise ValueError(f"there is no device {name!r} here; use {' or '.join(present)}")
    return torch.device(name)


def parse_precision(name: Precision | None) -> "torch.dtype | None":
    from colofast.training.settings import PRECISIONS

    return PRECISIONS[name] if name else None


def parse_labels(texts: Sequence[str], attributes: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Each `--label` as attribute and value. A value that itself holds `=` is taken whole."""
    from colofast.pipelines.labels import label_indices

    merged: dict[str, str] = {}
    for text in (unicodedata.normalize("NFC", text) for text in texts):
        name, equals, value = text.partition("=")
        is_bare = not equals or any(text in values for values in attributes.values())
        indices = label_indices(text if is_bare else {name: value}, attributes)
        for (attribute, values), index in zip(attributes.items(), indices, strict=True):
            if index < len(values) and merged.setdefault(attribute, values[index]) != values[index]:
                raise ValueError(f"{attribute} cannot be both {merged[attribute]} and {values[index]}; give one")
    return merged
