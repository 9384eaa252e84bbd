"""`colofast train endogen` and `colofast train tokenizer`."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from colofast.cli.train_options import option, train_command


@train_command
def endogen(
    preset: Annotated[str | None, option("tiny, B, L or XL.", "B")] = None,
    init: Annotated[
        str | None, option("Start from a run, a model folder, a built-in name, or an EndoGen or LlamaGen file.")
    ] = None,
    tokenizer: Annotated[
        str | None, option("A folder, a Hub id or a LlamaGen file.", "--init's, else LlamaGen's")
    ] = None,
    size: Annotated[str | None, option("WIDTHxHEIGHT of a frame, which is square.", "--init's, else 128x128")] = None,
    frames: Annotated[int | None, option("Frames in a clip: 4, 9, 16, 25...", "--init's, else 16")] = None,
    weight_decay: Annotated[float | None, option("Decoupled decay, on matrices.", 0.05)] = None,
    dropout: Annotated[float | None, option("After attention and after the feed-forward branch.", 0.1)] = None,
    label_dropout: Annotated[float | None, option("Share of clips trained without their label.", 0.1)] = None,
    sgp: Annotated[bool | None, option("Ablation: without it, each frame is tokenised alone.")] = None,
    sat: Annotated[bool | None, option("Ablation: without it, no token is masked.")] = None,
    p_max: Annotated[float | None, option("SAT's rate of masking in the most uniform segments.", 0.3)] = None,
    sat_segment: Annotated[int | None, option("Tokens in one of SAT's segments.", 8)] = None,
    sat_rule: Annotated[
        Literal["paper", "released"] | None, option("SAT as the paper states it, or as its code does it.", "paper")
    ] = None,
) -> Callable[..., Any]:
    """Train EndoGen, which writes a clip's tokens one at a time."""
    from colofast.training.endogen import train_endogen

    return train_endogen


@train_command
def tokenizer(
    preset: Annotated[str | None, option("tiny (16x16 pixels a token), tiny-8 (8x8) or VQ-16.", "tiny")] = None,
    init: Annotated[str | None, option("Start from a run, a tokenizer's folder or a LlamaGen file.")] = None,
    vocab_size: Annotated[int | None, option("Codes in the codebook.", "512, or 16384 for VQ-16")] = None,
    size: Annotated[str | None, option("WIDTHxHEIGHT of a frame; use EndoGen's.", "128x128")] = None,
    frames: Annotated[int | None, option("Frames in a training mosaic: 1, 4, 9, 16...", 4)] = None,
    learning_rate: Annotated[float | None, option("The highest learning rate.", 0.001)] = None,
) -> Callable[..., Any]:
    """Train a small VQ tokenizer for EndoGen."""
    from colofast.training.tokenizer import train_tokenizer

    return train_tokenizer
