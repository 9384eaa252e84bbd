"""`colofast train depthpilot`."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from colofast.cli.train_options import option, train_command


@train_command
def depthpilot(
    stage: Annotated[
        Literal["1", "2", "joint"] | None,
        option(
            "1 trains the UNet without depth, 2 the depth encoder, gamma and ASD blocks alone, and joint all at once.",
            "1 without depth, 2 with --base or --init, else joint",
        ),
    ] = None,
    base: Annotated[
        str | None, option("An SVD folder or Hub id, or a stage-1 run. Stage 2 saves an adapter that names it.")
    ] = None,
    preset: Annotated[str | None, option("From scratch: tiny, small or paper.", "small")] = None,
    size: Annotated[str | None, option("WIDTHxHEIGHT.", "as trained before, else 256x256")] = None,
    vae: Annotated[str | None, option("A folder, a Hub id, or none for pixels.", "the base's, else SD's")] = None,
    image_encoder: Annotated[
        str | None, option("A folder, a Hub id, or none for colours alone.", "the base's, else facebook/dinov2-small")
    ] = None,
    depth_model: Annotated[
        str | None, option("A transformers depth estimator, by folder or Hub id.", "the dataset's depth")
    ] = None,
    inverse_depth: Annotated[bool | None, option("Larger depth values mean nearer.", "no, or the estimator's")] = None,
    reference_latent: Annotated[bool | None, option("Start each clip from its reference, as SVD does.", "no")] = None,
    image_dropout: Annotated[float | None, option("Share of clips trained without their reference.", 0.1)] = None,
    pda: Annotated[bool | None, option("Ablation: without it, depth does not enter.")] = None,
    asd: Annotated[bool | None, option("Ablation: the KAN blocks.")] = None,
    weight_decay: Annotated[float | None, option("Decoupled decay, on matrices.", 0.01)] = None,
) -> Callable[..., Any]:
    """Train DepthPilot, which makes video from a depth sequence and a reference image."""
    from colofast.training import train_depthpilot

    return train_depthpilot
