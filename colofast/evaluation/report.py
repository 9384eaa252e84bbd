"""Writes an evaluation as one HTML page that needs no other file, and the same figures as JSON."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from colofast.data import SYNTHETIC_NOTICE, Dataset, read_frames
from colofast.data.reading import visible_entries
from colofast.evaluation.clips import ClipSet
from colofast.evaluation.results import Evaluation
from colofast.files import check_free, staged, write_versioned_json
from colofast.outputs import check_writable

FORMAT_NAME, FORMAT_VERSION = "colofast-evaluation", 1
HTML_NAME, JSON_NAME = "report.html", "report.json"
_GALLERY_CLIPS, _PAIRS, _PICTURE_SIDE = 18, 12, 192
_BINS = 50


def check_output(folder: str | Path, overwrite: bool) -> None:
    folder = Path(folder)
    if folder.suffix.lower() in (".html", ".json"):
        raise ValueError(f"the output is a folder for {HTML_NAME} and {JSON_NAME}; use {folder.with_suffix('')}")
    check_writable(folder)
    if folder.is_dir() and {entry.name for entry in visible_entries(folder)} - {HTML_NAME, JSON_NAME}:
        raise ValueError(f"{folder} is a folder that holds other files; name a new one")
    for name in (HTML_NAME, JSON_NAME):
        check_free(folder / name, overwrite)


def write_report(evaluation: Evaluation, folder: str | Path, *, overwrite: bool = False) -> None:
    """Unless `show_real` is set, the page has no real frame and no flagged clip."""
    figures = evaluation.figures()
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    templates.filters["histogram"] = _histogram
    show_real = evaluation.settings.show_real
    copies = evaluation.copies
    hidden = {*(match.video for match in copies.flagged), *copies.unchecked} if copies else set()
    # A set that is not marked as synthetic may be real video, given in the wrong place.
    may_show = show_real or bool(evaluation.synthetic.dataset.description.get("synthetic"))
    page = templates.get_template(HTML_NAME).render(
        **figures,
        notice=SYNTHETIC_NOTICE,
        show_real=show_real,
        naming=evaluation.naming,
        synthetic_gallery=list(_gallery(evaluation.synthetic.where(lambda row: may_show and row.video not in hidden))),
        real_gallery=list(_gallery(evaluation.real)) if show_real else [],
        pairs=list(_nearest_pairs(evaluation)) if show_real else [],
    )
    with (
        staged(Path(folder, HTML_NAME), overwrite=overwrite) as html,
        staged(Path(folder, JSON_NAME), overwrite=overwrite) as data,
    ):
        html.write_text(page, encoding="utf-8", errors="backslashreplace")  # a file's name need not be UTF-8
        write_versioned_json(data, FORMAT_NAME, FORMAT_VERSION, figures)


def _histogram(distances: Iterable[float]) -> list[float]:
    """The share of the distances in each of equal steps from 0 to 1."""
    counts, _ = np.histogram(list(distances), _BINS, (0, 1))
    return (counts / max(counts.sum(), 1)).tolist()


def _gallery(clips: ClipSet) -> Iterator[dict[str, Any]]:
    """The first clips of each class in turn, so that none is picked for its looks."""
    by_class = defaultdict(list)
    for index, row in enumerate(clips.rows):
        by_class[tuple(sorted(row.labels.items()))].append(index)
    in_turn = (index for index in chain.from_iterable(zip_longest(*by_class.values())) if index is not None)
    small, fps = clips.shrunk(_PICTURE_SIDE), clips.fps
    for index in islice(in_turn, _GALLERY_CLIPS):
        yield {"row": clips.rows[index], "picture": _picture(small[index], fps)}


def _nearest_pairs(evaluation: Evaluation) -> Iterator[dict[str, Any]]:
    matches = evaluation.copies.matches if evaluation.copies else []
    for match in sorted(matches, key=lambda match: match.distance)[:_PAIRS]:
        synthetic = _still(evaluation.synthetic.dataset, match.video, match.frame)
        real = _still(evaluation.real.dataset, match.nearest, match.nearest_frame)
        yield {"match": match, "synthetic": synthetic, "real": real}


def _still(dataset: Dataset, video: str, frame: int) -> str:
    return _picture(islice(read_frames(dataset.root / video), frame, frame + 1), dataset.fps)


def _picture(frames: Iterable[np.ndarray], fps: float) -> str:
    """A data URL of an animated WebP, which plays with no script."""
    images, file = [Image.fromarray(frame) for frame in frames], io.BytesIO()
    for image in images:
        image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    images[0].save(file, "WEBP", save_all=True, append_images=images[1:], duration=round(1000 / fps), quality=85)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
