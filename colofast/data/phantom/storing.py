"""A dataset of phantom clips."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from colofast.data.dataset import Annotated, write_dataset
from colofast.data.labels import Clip
from colofast.data.phantom.render import check_clip_size, render_phantom
from colofast.data.phantom.tissue import PHANTOM_ATTRIBUTES

FPS = 12.0
MAX_CLIPS = 1_000_000
# The first attribute changes fastest, so that even three clips show each finding.
_COMBINATIONS = [
    dict(zip(PHANTOM_ATTRIBUTES, reversed(values), strict=True))
    for values in itertools.product(*reversed(PHANTOM_ATTRIBUTES.values()))
]


def phantom_labels(number: int) -> dict[str, str]:
    """Clips take the 18 combinations of attributes in turn."""
    return dict(_COMBINATIONS[number % len(_COMBINATIONS)])


def write_phantom(
    folder: str | Path,
    clips: int = 72,
    *,
    frames: int = 16,
    height: int = 128,
    width: int = 128,
    seed: int = 0,
    device: str | torch.device | None = None,
    on_clip: Callable[[], None] = lambda: None,
) -> None:
    """Writes a new dataset with depth and masks. Each clip is a colon of its own, and so a group of its own.

    Args:
        folder: Where to write it.
        clips: How many. They take the 18 combinations of labels in turn.
        frames: Frames in a clip.
        height: In pixels. If a side is odd, clips are folders of PNG frames and not mp4 files.
        width: In pixels.
        seed: Two seeds share no colon.
        device: Where to render; by default the CPU.
        on_clip: Called after each clip.

    Example:
        >>> write_phantom("phantom", clips=2, frames=2, height=16, width=16)
    """
    check_clip_size(frames, height, width)
    if not 1 <= clips <= MAX_CLIPS:
        raise ValueError(f"the number of clips must be from 1 to {MAX_CLIPS}, not {clips}")

    def rendered() -> Iterator[Annotated]:
        for number in range(clips):
            colon, labels = seed * MAX_CLIPS + number, phantom_labels(number)  # so two seeds share no colon
            row = Clip(f"clips/{number + 1:04}.mp4", f"colon{colon}", labels)
            pixels, depth, mask = render_phantom(colon, labels, frames, height, width, device)
            if height % 2 or width % 2:  # an mp4 would be padded, and then not fit its depth
                row = replace(row, video=row.video.removesuffix(".mp4"))
            yield Annotated(row, pixels, depth, mask)
            on_clip()

    write_dataset(folder, rendered(), fps=FPS, synthetic=True)
