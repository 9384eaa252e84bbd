"""`colofast train colodiff`."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from colofast.cli.options import NumHeads
from colofast.cli.train_options import option, train_command


@train_command
def colodiff(
    preset: Annotated[str | None, option("demo, tiny, small, base, paper, paper-deep or endora-xl.", "small")] = None,
    init: Annotated[str | None, option("Start from a run, a model folder, or a Latte or Endora file.")] = None,
    num_heads: NumHeads = None,
    vae: Annotated[str | None, option("A folder, a Hub id, or none for pixels.", "--init's, else SD's")] = None,
    prediction: Annotated[
        Literal["noise", "v", "clean"] | None, option("What the model predicts.", "v for tiny and small")
    ] = None,
    label_dropout: Annotated[float | None, option("Share of clips trained without their label.", 0.1)] = None,
    context_share: Annotated[float | None, option("Share of clips whose first frames are given clean.", 0.25)] = None,
    max_context_frames: Annotated[int | None, option("The most frames that are given clean.", 4)] = None,
    context_noise: Annotated[int | None, option("The highest timestep that those frames are noised to.", 0)] = None,
    timestream: Annotated[bool | None, option("Ablation: without it, all blocks are spatial.")] = None,
    content_embed: Annotated[bool | None, option("Ablation: the embedding that is added to the values.")] = None,
    learn_prototypes: Annotated[bool | None, option("Ablation: without it, class codes are frozen.")] = None,
) -> Callable[..., Any]:
    """Train ColoDiff, a diffusion model of labelled clips."""
    from colofast.training import train_colodiff

    return train_colodiff
