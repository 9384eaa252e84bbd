"""Stand-ins for what an endoscope's recorder writes. Tissue is red, and all that must be cropped away is not."""

from fractions import Fraction

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

WIDTH, HEIGHT = 320, 240
VIEW = (100, 10, 316, 230)  # left, top, right, bottom


def tissue(frames, height=HEIGHT, width=WIDTH, seed=0, speed=6):
    """A drifting red texture, uint8 (frames, height, width, 3)."""
    coarse = np.random.default_rng(seed).integers(110, 250, (height // 24 + 2, (width + speed * frames) // 24 + 2))
    red = np.asarray(Image.fromarray(coarse.astype(np.uint8)).resize((width + speed * frames, height), Image.BICUBIC))
    strip = np.stack([red, red // 2, red // 3], -1)
    return np.stack([strip[:, speed * number :][:, :width] for number in range(frames)])


def screen(frames, shape="octagon", background=(0, 0, 0), texts=((4, 20), (4, 34), (4, 48), (4, 200)), ink="white"):
    """The frames seen through a field of view, with a patient's details and a running clock around it."""
    left, top, right, bottom = VIEW
    view = Image.new("1", (WIDTH, HEIGHT))
    if shape == "octagon":
        ImageDraw.Draw(view).regular_polygon(((left + right) / 2, (top + bottom) / 2, 116), 8, fill=1)
    else:
        getattr(ImageDraw.Draw(view), shape)(VIEW, fill=1)
    font, shown = ImageFont.load_default(13), []
    for number, frame in enumerate(frames):
        image = Image.fromarray(np.where(np.asarray(view)[..., None], frame, np.uint8(background)))
        for place in texts:
            ImageDraw.Draw(image).text(place, "DOE JANE 1957", ink, font)
        ImageDraw.Draw(image).text((4, 220), f"10:42:{number:02}", ink, font)
        shown.append(np.asarray(image))
    return np.stack(shown)


def is_only_tissue(frames):
    red, green, blue = np.moveaxis(np.asarray(frames).astype(int), -1, 0)
    return bool(((red > 70) & (red - green > 30) & (red - blue > 40)).all())


def write_video(path, frames, fps=25, codec="libx264", pixel_format="yuv420p", rotation=0, pixel_shape=1, **options):
    av = pytest.importorskip("av")
    path.parent.mkdir(parents=True, exist_ok=True)
    quality = {"crf": "14", "preset": "ultrafast"} if codec == "libx264" else {"b": "8M"}
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=fps, options=quality | options)
        stream.cctx.height, stream.cctx.width, stream.cctx.pix_fmt = *frames[0].shape[:2], pixel_format
        stream.cctx.sample_aspect_ratio = Fraction(pixel_shape)
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame))))
        container.mux(stream.encode())
    return path
