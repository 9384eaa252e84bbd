"""Crops and scales frames of a video in its own format, so that none is converted at its full size."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from colofast.data.field_of_view import Box
from colofast.data.reading import UnusableClip

if TYPE_CHECKING:
    from av import VideoFrame
    from av.filter import Graph


class VideoFitter:
    """Gives arrays for the format "rgb24", and otherwise PyAV's frames. `size` is (width, height)."""

    def __init__(self, path: Path, box: Box, size: tuple[int, int], interlaced: bool, pixel_format: str) -> None:
        self._path, self._box, self._size, self._interlaced, self._format = path, box, size, interlaced, pixel_format
        self._graphs: dict[tuple[int, int, str], Graph] = {}

    def __call__(self, frame: "VideoFrame") -> "VideoFrame | np.ndarray":
        graphs = self._graphs
        if (kind := (frame.width, frame.height, frame.format.name)) not in graphs:
            if any(abs(width / height * frame.height / frame.width - 1) > 0.01 for width, height, _ in graphs):
                raise UnusableClip(f"{self._path} changes its proportions part-way; cut it in two there")
            graphs[kind] = self._graph(frame)
        graphs[kind].vpush(frame)
        fitted = graphs[kind].vpull()
        return fitted.to_ndarray() if self._format == "rgb24" else fitted

    def _graph(self, frame: "VideoFrame") -> "Graph":
        from av.filter import Graph

        turns = round(frame.rotation / 90) % 4
        box, size = self._box, self._size
        for _ in range(turns):  # back to how the frame is stored
            box, size = Box(1 - box.bottom, box.left, 1 - box.top, box.right), size[::-1]
        source = f"{frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/25"
        crop = f"iw*{box.right - box.left:f}:ih*{box.bottom - box.top:f}:iw*{box.left:f}:ih*{box.top:f}:exact=1"
        filters = [
            ("buffer", f"video_size={source}:colorspace={frame.colorspace}:range={frame.color_range}"),
            *[("field", "top")] * self._interlaced,  # one moment, where both fields would show two
            ("crop", crop),
            ("scale", f"{size[0]}:{size[1]}:flags=bicubic"),
            ("format", self._format),
            *[("transpose", "cclock")] * turns,
            ("buffersink", None),
        ]
        graph = Graph()
        graph.threads = 1  # clips are worked on side by side instead
        graph.link_nodes(*(graph.add(name, arguments) for name, arguments in filters)).configure()
        return graph
