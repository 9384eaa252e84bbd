"""Phantom clips, and what can be done to them."""

import hashlib
import io
import json
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image, ImageFilter

from colofast.data import Clip, open_dataset, write_dataset
from colofast.data.dataset import Annotated
from colofast.data.phantom import render_phantom
from colofast.data.phantom.storing import phantom_labels

FRAMES, SIDE = 8, 32
REAL, FRESH = range(108), range(108, 180)


class Subject(NamedTuple):
    frames: np.ndarray
    labels: dict
    masks: np.ndarray | None = None


@cache
def phantom(number, frames=FRAMES, side=SIDE):
    labels = phantom_labels(number)
    clip = render_phantom(number, labels, frames, side, side)
    return Subject(clip.frames, {name: labels[name] for name in ("finding", "modality")}, clip.mask)


def write_clips(folder, subjects, prefix="patient", suffix="", trained_on=None):
    """PNG frames unless a suffix is given. `trained_on` are the groups in the generator's record."""
    rows = (
        Annotated(Clip(f"clips/{number}{suffix}", f"{prefix}{number}", labels), frames, masks=masks)
        for number, (frames, labels, masks) in enumerate(subjects)
    )
    write_dataset(folder, rows, fps=12, synthetic=True)
    if trained_on is not None:
        record_generator(folder, trained_on)
    return open_dataset(folder)


def record_generator(folder, groups, complete=True):
    """As release 0.2 did, by name."""
    hashes = [hashlib.scrypt(name.casefold().encode(), salt=b"1", n=2**12, r=8, p=1, dklen=16) for name in groups or ()]
    record = groups and {"salt": b"1".hex(), "scrypt": [each.hex() for each in hashes], "complete": complete}
    path = folder / "dataset.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"generator": {"training_groups": record}}))


def each_frame(frames, change):
    return np.stack([change(Image.fromarray(frame)) for frame in frames])


def blurred(frames, radius):
    return each_frame(frames, lambda image: image.filter(ImageFilter.GaussianBlur(radius)))


def reencoded(frames, crf=28):
    av = pytest.importorskip("av")
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=12, options={"crf": str(crf), "threads": "1"})
        stream.cctx.height, stream.cctx.width = frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
        container.mux(stream.encode())
    file.seek(0)
    with av.open(file) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
