"""Draws the pictures in docs/images again: `python recipes/pictures.py`."""

from pathlib import Path

import numpy as np
import torch

import colofast
from colofast.data import contact_sheet, save_clips
from colofast.data.phantom import PHANTOM_ATTRIBUTES, render_phantom

FOLDER = Path(__file__).parent.parent / "docs" / "images"
COLUMNS = [("normal", "good"), ("polyp", "good"), ("colitis", "good"), ("normal", "fair"), ("normal", "poor")]
ROWS = [
    [{"finding": finding, "modality": modality, "preparation": preparation} for finding, preparation in COLUMNS]
    for modality in PHANTOM_ATTRIBUTES["modality"]
]


def draw_phantom() -> None:
    stills = [[render_phantom(1, labels, 1, 160, 160).frames[0] for labels in row] for row in ROWS]
    save_clips(np.array(stills), FOLDER / "phantom.jpg", overwrite=True)


def draw_demo() -> None:
    """Seeds 0 to 9 as they come, at the command's defaults."""
    labels = [own for row in ROWS for own in row]
    clips = colofast.load("demo")(labels, generator=[torch.Generator().manual_seed(seed) for seed in range(10)])
    moments = clips.frames.reshape(len(ROWS), len(COLUMNS), *clips.frames.shape[1:]).transpose(2, 0, 1, 3, 4, 5)
    sheets = np.stack([contact_sheet(moment) for moment in moments])
    save_clips(sheets, FOLDER / "demo.gif", fps=clips.fps, overwrite=True)


if __name__ == "__main__":
    draw_phantom()
    draw_demo()
