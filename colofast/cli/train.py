"""`colofast train <model>`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from colofast.cli.options import Device, NumHeads, Precision, Quiet, parse_device, parse_size
from colofast.cli.terminal import say

app = typer.Typer(help="Train a model on a folder of clips.", no_args_is_help=True, rich_markup_mode=None)


def _option(description: str, default: object = None) -> Any:
    """Options are None unless given, so that a resumed run keeps its own values. The help shows the real default."""
    return typer.Option(help=description if default is None else f"{description} [default: {default}]")


@app.command()
def colodiff(
    context: typer.Context,
    data: Annotated[Path, typer.Argument(help="Class folders of videos or frame folders, or a dataset.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The run's folder.")],
    preset: Annotated[str | None, _option("demo, tiny, small, base, paper, paper-deep or endora-xl.", "small")] = None,
    init: Annotated[str | None, _option("Start from a run, a model folder, or a Latte or Endora file.")] = None,
    num_heads: NumHeads = None,
    size: Annotated[str | None, _option("WIDTHxHEIGHT.", "--init's, else 128x128")] = None,
    frames: Annotated[int | None, _option("Frames in a clip.", "--init's, else 16")] = None,
    frame_interval: Annotated[int | None, _option("Use every Nth frame of the source.", 1)] = None,
    holdout: Annotated[float | None, _option("Share of groups to hold out.", "the split column, else 0.1")] = None,
    vae: Annotated[str | None, _option("A folder, a Hub id, or none for pixels.", "--init's, else SD's")] = None,
    steps: Annotated[int | None, _option("The step to stop at.", 10000)] = None,
    batch_size: Annotated[int | None, _option("Clips in a step.", 8)] = None,
    optimizer: Annotated[
        Literal["adamw", "muon"] | None, _option("muon takes the linear layers, and AdamW the rest.", "adamw")
    ] = None,
    learning_rate: Annotated[float | None, _option("The highest learning rate.", 0.0001)] = None,
    warmup_steps: Annotated[int | None, _option("Steps over which the learning rate rises.", 0)] = None,
    decay_steps: Annotated[int | None, _option("Last steps, over which the learning rate falls to 0.", 0)] = None,
    weight_decay: Annotated[float | None, _option("Decoupled decay, on matrices.", 0.0)] = None,
    max_grad_norm: Annotated[float | None, _option("Clip gradients to this norm; 0 does not.", 1.0)] = None,
    ema_decay: Annotated[float | None, _option("Decay of the saved weight average, once warm.", 0.9999)] = None,
    precision: Annotated[Precision | None, _option("Of the activations.", "bf16 on a GPU, fp32 on a CPU")] = None,
    gradient_checkpointing: Annotated[bool | None, _option("Recompute activations, to save memory.")] = None,
    prediction: Annotated[
        Literal["noise", "v", "clean"] | None, _option("What the model predicts.", "v for tiny and small")
    ] = None,
    label_dropout: Annotated[float | None, _option("Share of clips trained without their label.", 0.1)] = None,
    context_share: Annotated[float | None, _option("Share of clips whose first frames are given clean.", 0.25)] = None,
    max_context_frames: Annotated[int | None, _option("The most frames that are given clean.", 4)] = None,
    context_noise: Annotated[int | None, _option("The highest timestep that those frames are noised to.", 0)] = None,
    timestream: Annotated[bool | None, _option("Ablation: without it, all blocks are spatial.")] = None,
    content_embed: Annotated[bool | None, _option("Ablation: the embedding that is added to the values.")] = None,
    learn_prototypes: Annotated[bool | None, _option("Ablation: without it, class codes are frozen.")] = None,
    seed: Annotated[int | None, _option("Seeds the weights, the order of clips and all noise.", 0)] = None,
    log_every: Annotated[int | None, _option("Steps between rows of log.csv.", 50)] = None,
    save_every: Annotated[int | None, _option("Steps between checkpoints.", 1000)] = None,
    cache: Annotated[Path | None, _option("Where latents are kept.", "~/.cache/colofast/latents")] = None,
    device: Device = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the run's last whole checkpoint.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in the output folder.")] = False,
    quiet: Quiet = False,
) -> None:
    """Train ColoDiff, a diffusion model of labelled clips."""
    options = dict(context.params)  # the parameters above, which have the library's names
    del options["size"], options["quiet"], options["device"]
    if size is not None:
        options["height"], options["width"] = parse_size(size)

    from colofast.training import train_colodiff

    state = train_colodiff(**options, device=parse_device(device), progress=not quiet)
    say(f"Saved {output} at step {state.step}; last loss {state.log[-1]['loss']:.4f}")
