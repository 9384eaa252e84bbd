"""`colofast convert`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from colofast.cli.options import NumHeads, Overwrite, Precision, parse_precision
from colofast.cli.terminal import say


def convert(
    source: Annotated[str, typer.Argument(help="A Latte or Endora checkpoint, a run or a model folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model folder to write.")],
    num_heads: NumHeads = None,
    class_names: Annotated[
        str | None, typer.Option(help="Names for the classes, in order, between commas. [default: 0,1,2...]")
    ] = None,
    vae: Annotated[
        str | None, typer.Option(help="The VAE to record. [default: the source's, else stabilityai/sd-vae-ft-mse]")
    ] = None,
    fps: Annotated[float | None, typer.Option(help="The frame rate to record. [default: the source's, else 8]")] = None,
    precision: Annotated[Precision, typer.Option(help="Of the stored weights.")] = "fp32",
    overwrite: Overwrite = False,
) -> None:
    """Turn a Latte or Endora checkpoint into a model folder, or copy the model alone out of a run."""
    from colofast.data.writing import check_fps, check_writable
    from colofast.files import check_free
    from colofast.models import ColoDiff
    from colofast.pipelines import save_model
    from colofast.training.starting_point import open_weights

    check_writable(output)
    check_free(output, overwrite)
    if fps is not None:
        check_fps(fps)
    model, recorded_vae, recorded_fps = open_weights(source, num_heads)
    if class_names is not None:
        names, attributes = [name.strip() for name in class_names.split(",")], model.config.attributes
        if [len(names)] != model.config.null_labels or not all(names):
            known = "; ".join(", ".join(values) for values in attributes.values()) or "none"
            raise ValueError(f"--class-names needs one name for each class of a single attribute; {source} has {known}")
        model = ColoDiff.from_weights(
            replace(model.config, attributes=dict.fromkeys(attributes, names)), model.state_dict()
        )
    if vae and Path(vae).is_dir():
        vae = str(Path(vae).resolve())
    save_model(output, model.to(parse_precision(precision)), vae or recorded_vae, fps or recorded_fps, overwrite)
    config = model.config
    say(f"Wrote {output}: {config.depth} blocks of width {config.width}, {config.heads} heads, {config.frames} frames")
