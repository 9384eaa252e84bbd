"""Commands' parameters, made from the declared options, and the parsing of their values."""

import functools
import inspect
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from colofast.options import DTYPE_NAMES, Option, Precision, Sampling, as_flag, options_of
from colofast.specs import SPECS

if TYPE_CHECKING:
    import torch

    from colofast.pipelines import Pipeline

Command = Callable[..., None]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. [default: a GPU where there is one]")]
# Those of a command that runs a model.
ModelName = Annotated[
    str, typer.Option("--model", "-m", help="A run, a model folder, a Hub id, a checkpoint file or a built-in name.")
]
Labels = Annotated[list[str] | None, typer.Option(help="VALUE, or ATTRIBUTE=VALUE; repeat it for each attribute.")]
Size = Annotated[str | None, typer.Option(help="WIDTHxHEIGHT. [default: as trained]")]
RunPrecision = Annotated[Precision | None, typer.Option(help="[default: half on a GPU, fp32 on a CPU]")]
Fp8 = Annotated[bool, typer.Option("--fp8", help="ColoDiff: linear layers in fp8, on a GPU that has it.")]
if TYPE_CHECKING:
    from colofast.pipelines import Pipeline


class Request(NamedTuple):
    load: Callable[[], "Pipeline"]  # slow, so a job calls it once it has checked the rest
    labels: list[str]
    given: Mapping[str, Any]  # the sampling options on the command line
    shape: Mapping[str, Any]  # the pipeline's `height`, `width` and `num_frames`
    output: Path
    seed: int | None
    fps: float | None
    overwrite: bool
    progress: bool

    def sampling(self, pipe: "Pipeline") -> Sampling:
        """The given options over the model's defaults. One that the model lacks is refused, not ignored."""
        if foreign := [name for name in self.given if name not in options_of(pipe.spec.sampling)]:
            raise ValueError(f"{as_flag(foreign[0])} does not apply to {pipe.spec.name}; leave it out")
        return pipe.spec.sampling(**self.given)


def output(description: str) -> Any:
    return typer.Option("--output", "-o", help=description)


def shown_default(option: Option) -> str:
    default = option.default if option.shown is None else option.shown
    return {"True": "yes", "False": "no", "None": ""}.get(str(default), str(default).removesuffix(".0"))


def _parameter(option: Option) -> inspect.Parameter:
    """It is None unless given, so that a resumed run keeps its own value. The help shows the real default."""
    name, kind = ("size", str) if option.name == "height" else (option.name, option.kinds[0])
    text = f"{option.help} [default: {shown}]" if (shown := shown_default(option)) else option.help
    annotation = Annotated[kind | None, typer.Option(help=text)]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_options(function: Command, options: Iterable[Option]) -> Command:
    """A command with the parameters of `function`, and `options` for its `**` one, which gets those that are given."""
    *own, _ = inspect.signature(function).parameters.values()
    own = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in own]
    added = {parameter.name: parameter for parameter in (_parameter(each) for each in options if each.help)}

    @functools.wraps(function)
    def command(**values: Any) -> None:
        given = {name: value for name, value in values.items() if value is not None or name not in added}
        if "size" in given.keys() & added.keys():
            given["height"], given["width"] = parse_size(given.pop("size"))
        function(**given)

    parameters = [*own, *added.values()]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def part_options() -> dict[str, Option]:
    """One for each frozen part of any model."""
    titles = {name: title for spec in SPECS.values() for name, title in spec.part_options.items()}
    return {name: Option(name, str, None, f"Stands in for the recorded {title}.") for name, title in titles.items()}


def taken(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Takes those of `names` that are there out of `options`."""
    return {name: options.pop(name) for name in names if name in options}


def load_pipeline(model: str, device: str | None, precision: Precision | None, fp8: bool, **parts: Any) -> "Pipeline":
    from colofast.pipelines import load

    return load(model, parse_device(device), parse_precision(precision), fp8=fp8, **parts)


def parse_size(text: str) -> tuple[int, int]:
    """`640x512`, width first as in video, gives (height, width). One number is a square."""
    match = re.fullmatch(r"\s*([1-9]\d*)(?:\s*[x×*]\s*([1-9]\d*))?\s*", text.lower())
    if not match:
        raise ValueError(f"cannot read the size {text!r}; write WIDTHxHEIGHT, such as 640x512")
    return int(match[2] or match[1]), int(match[1])


def parse_device(name: str | None) -> "torch.device | None":
    import torch

    from colofast.devices import check_device

    if name is None:
        return None
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", *(["cuda", *gpus] if gpus else []), *(["mps"] if torch.backends.mps.is_available() else [])]
    if name not in present:
        raise ValueError(f"there is no device {name!r} here; use {' or '.join(present)}")
    check_device(torch.device(name))
    return torch.device(name)


def parse_precision(name: Precision | None) -> "torch.dtype | None":
    import torch

    return getattr(torch, DTYPE_NAMES[name]) if name else None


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
