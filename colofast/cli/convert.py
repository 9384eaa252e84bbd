"""`colofast convert`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from colofast.cli import options as shared
from colofast.cli.terminal import say
from colofast.options import Precision, as_flag, options_of
from colofast.specs import SPECS


def convert(
    source: Annotated[
        str, typer.Argument(help="A Latte, Endora, EndoGen or LlamaGen file, a run, a model folder or a built-in name.")
    ],
    output: Annotated[Path, shared.output("The model folder to write.")],
    class_names: Annotated[
        str | None, typer.Option(help="Names for the classes, in order, between commas. [default: 0,1,2...]")
    ] = None,
    size: Annotated[
        str | None, typer.Option(help="EndoGen: the frames' size, which its files do not store. [default: 128x128]")
    ] = None,
    frames: Annotated[
        int | None, typer.Option(min=1, help="EndoGen: frames in a clip, likewise. [default: 16]")
    ] = None,
    fps: Annotated[float | None, typer.Option(help="The frame rate to record. [default: the source's, else 8]")] = None,
    precision: Annotated[Precision, typer.Option(help="Of the stored weights.")] = "fp32",
    overwrite: shared.Overwrite = False,
    **options: Any,
) -> None:
    """Turn another project's checkpoint into a model folder, or copy a model out of a run in order to share it."""
    from colofast.data.writing import check_fps
    from colofast.files import check_free
    from colofast.models.pretrained import recorded_name
    from colofast.outputs import check_writable
    from colofast.pipelines.loading import check_local_parts
    from colofast.store import SavedModel, load_model, trace_lineage
    from colofast.store.sharing import share_model

    if (output / "checkpoints").exists():
        raise ValueError(f"{output} is a run, whose model is its checkpoints'; name a new folder")
    check_writable(output)
    check_free(output, overwrite)
    if fps is not None:
        check_fps(fps)
    height, width = (None, None) if size is None else shared.parse_size(size)
    given = {name: recorded_name(part) for name, part in shared.taken(options, shared.part_options()).items()}
    saved = load_model(source, None, importing=options, with_base=False, **given)
    model, spec = saved.model, saved.spec

    applies = {
        "size": spec.resizable,
        "frames": spec.resizable,
        "fps": spec.pipeline,
        "class_names": model.config.classes,
    }
    for name, value in {"size": size, "frames": frames, "fps": fps, "class_names": class_names}.items():
        if value is not None and not applies[name]:
            raise ValueError(f"{as_flag(name)} does not apply to {source} ({spec.name}); leave it out")
    if class_names is None:
        trace_lineage(source).check_shareable(model.config.classes, f"train a model without them, with --init {source}")
    else:
        model.config = _renamed(model.config, class_names, source)
    if size or frames:
        model = model.resized(model.config.sized(frames, height, width))
    check_local_parts(saved)
    share_model(
        output, SavedModel(model.to(shared.parse_precision(precision)), saved.parts, fps or saved.fps), overwrite
    )
    say(f"Wrote {output}: {spec.name}, {model.config.summary}")


def _renamed(config: Any, class_names: str, source: str) -> Any:
    names = [name.strip() for name in class_names.split(",")]
    if [len(names)] != [len(values) for values in config.classes.values()] or not all(names):
        known = "; ".join(", ".join(values) for values in config.classes.values())
        raise ValueError(f"--class-names needs one name for each class of a single attribute; {source} has {known}")
    return replace(config, attributes=dict.fromkeys(config.classes, names))


def convert_command() -> shared.Command:
    importers = [(spec, spec.importer) for spec in SPECS.values() if spec.importer]
    importing = [options_of(spec.recipe)[name] for spec, importer in importers for name in importer.options]
    return shared.with_options(convert, [*importing, *shared.part_options().values()])
