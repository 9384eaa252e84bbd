"""`colofast convert`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from colofast.cli.options import NumHeads, Overwrite, Precision, parse_precision, parse_size
from colofast.cli.terminal import say

if TYPE_CHECKING:
    import torch

# The options that each class of model takes, besides --precision.
_OPTIONS = {
    "ColoDiff": ("num_heads", "class_names", "vae", "fps"),
    "EndoGen": ("class_names", "tokenizer", "size", "frames", "fps"),
    "DepthPilot": ("vae", "fps"),
}


def convert(
    context: typer.Context,
    source: Annotated[
        str, typer.Argument(help="A Latte, Endora, EndoGen or LlamaGen file, a run, a model folder or a built-in name.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model folder to write.")],
    num_heads: NumHeads = None,
    class_names: Annotated[
        str | None, typer.Option(help="Names for the classes, in order, between commas. [default: 0,1,2...]")
    ] = None,
    vae: Annotated[
        str | None, typer.Option(help="The VAE to record. [default: the source's, else stabilityai/sd-vae-ft-mse]")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="EndoGen: the tokenizer to record. [default: the source's, else LlamaGen's]")
    ] = None,
    size: Annotated[
        str | None, typer.Option(help="EndoGen: the frames' size, which its files do not store. [default: 128x128]")
    ] = None,
    frames: Annotated[
        int | None, typer.Option(min=1, help="EndoGen: frames in a clip, likewise. [default: 16]")
    ] = None,
    fps: Annotated[float | None, typer.Option(help="The frame rate to record. [default: the source's, else 8]")] = None,
    precision: Annotated[Precision, typer.Option(help="Of the stored weights.")] = "fp32",
    overwrite: Overwrite = False,
) -> None:
    """Turn another project's checkpoint into a model folder, or copy a model out of a run in order to share it."""
    from colofast.data.writing import check_fps
    from colofast.files import check_free
    from colofast.models.pretrained import recorded_name
    from colofast.models.sgp import check_tokenizer
    from colofast.outputs import check_writable
    from colofast.pipelines import importing, storage
    from colofast.pipelines.sharing import write_shareable
    from colofast.pipelines.sources import model_folder
    from colofast.training.lineage import trace_lineage

    if (output / "checkpoints").exists():
        raise ValueError(f"{output} is a run, whose model is its checkpoints'; name a new folder")
    check_writable(output)
    check_free(output, overwrite)
    if fps is not None:
        check_fps(fps)
    height, width = (None, None) if size is None else parse_size(size)
    dtype, autoencoder = parse_precision(precision), vae or tokenizer
    recorded = recorded_name(autoencoder) if autoencoder else None

    if not importing.is_imported(source):
        model_class = storage.read_description(folder := model_folder(source))["model_class"]
        _check_options(model_class, source, context.params)
        if num_heads:
            raise ValueError(f"--num-heads does not apply to {source}, which records its own; leave it out")
        if model_class not in storage.KINDS:
            _copy(folder, output, {"vae": recorded, "fps": fps}, dtype, overwrite)
            say(f"Wrote {output}: {model_class}")
            return
    saved = importing.open_model(source, num_heads=num_heads)
    model, model_class = saved.model, storage.kind_name(saved.model)
    _check_options(model_class, source, context.params)
    if class_names is None:
        advice = f"train a model without them, with --init {source}"
        trace_lineage(source).check_shareable(getattr(model.config, "attributes", {}), advice)
    else:
        model.config = _renamed(model.config, class_names, source)
    if size or frames:
        model = model.resized(model.config.sized(frames, height, width))
    if tokenizer:
        check_tokenizer(model.config, importing.load_tokenizer(tokenizer), tokenizer)
    write_shareable(
        output, *storage.describe_model(model.to(dtype), recorded or saved.vae_name, fps or saved.fps), overwrite
    )
    say(f"Wrote {output}: {_summary(model_class, model.config)}")


def _check_options(model_class: str, source: str, given: dict[str, Any]) -> None:
    for option in sorted({name for names in _OPTIONS.values() for name in names} - {*_OPTIONS.get(model_class, ())}):
        if given[option] is not None:
            raise ValueError(f"--{option.replace('_', '-')} does not apply to {source}, a {model_class}; leave it out")


def _copy(folder: Path, output: Path, changes: dict[str, Any], dtype: "torch.dtype | None", overwrite: bool) -> None:
    """For a model that needs other folders to be built, such as an adapter. It is not built."""
    from colofast.pipelines.sharing import write_shareable
    from colofast.pipelines.storage import read_description, read_folder_weights

    fields = read_description(folder) | {name: value for name, value in changes.items() if value is not None}
    weights = read_folder_weights(folder)
    # Knots stay in fp32, as they do when a KAN layer is cast.
    cast = {name: x.to(dtype) for name, x in weights.items() if x.is_floating_point() and not name.endswith(".grid")}
    write_shareable(output, fields, weights | cast, overwrite)


def _renamed(config: Any, class_names: str, source: str) -> Any:
    names = [name.strip() for name in class_names.split(",")]
    if [len(names)] != config.null_labels or not all(names):
        known = "; ".join(", ".join(values) for values in config.attributes.values()) or "none"
        raise ValueError(f"--class-names needs one name for each class of a single attribute; {source} has {known}")
    return replace(config, attributes=dict.fromkeys(config.attributes, names))


def _summary(model_class: str, config: Any) -> str:
    if model_class == "VQTokenizer":
        return f"a tokenizer of {config.vocab_size} codes, each for {config.downscale}x{config.downscale} pixels"
    return f"{config.depth} blocks of width {config.width}, {config.heads} heads, {config.frames} frames"
