"""`python -m bench.copies`: the time of the copy check at 200 and at 2,000 clips on each side."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from colofast.copying import check_copies
from colofast.data import Clip, Dataset, open_dataset, write_dataset

FRAMES, SIDE, COUNTS = 16, 64, (200, 2000)
COPY_EVERY = 20  # of the synthetic clips, one in so many is a real one cropped to a corner


def rendered(first: int, count: int) -> list[np.ndarray]:
    """Drifting random textures. The phantom would take twenty minutes to render."""
    clips = []
    for seed in range(first, first + count):
        coarse = np.random.default_rng(seed).integers(60, 250, (SIDE // 6, (SIDE + 2 * FRAMES) // 6), np.uint8)
        red = np.asarray(Image.fromarray(coarse).resize((SIDE + 2 * FRAMES, SIDE), Image.Resampling.BICUBIC))
        strip = np.stack([red, red // 2, red // 3], -1)
        clips.append(np.stack([strip[:, 2 * number :][:, :SIDE] for number in range(FRAMES)]))
    return clips


def with_copies(real: list[np.ndarray], fresh: list[np.ndarray]) -> Iterator[np.ndarray]:
    corner = 0, 0, 0.8 * SIDE, 0.8 * SIDE
    for number, (source, own) in enumerate(zip(real, fresh, strict=True)):
        cropped = (Image.fromarray(frame).resize((SIDE, SIDE), box=corner) for frame in source)
        yield own if number % COPY_EVERY else np.stack(list(map(np.asarray, cropped)))


def stored(folder: Path, clips: list[np.ndarray]) -> Dataset:
    rows = ((Clip(f"clips/{number}.mp4", str(number)), frames) for number, frames in enumerate(clips))
    write_dataset(folder, rows, fps=12, synthetic=True)
    return open_dataset(folder)


def main() -> None:
    real = rendered(0, COUNTS[-1])
    synthetic = list(with_copies(real, rendered(COUNTS[-1], COUNTS[-1])))
    with tempfile.TemporaryDirectory() as scratch:
        sets = stored(Path(scratch, "real"), real), stored(Path(scratch, "synthetic"), synthetic)
        for count in COUNTS:
            first, second = (Dataset(each.root, each.clips[:count], each.fps, each.description) for each in sets)
            start = time.perf_counter()
            found = check_copies(first, second, first.clips)
            seconds, flags = time.perf_counter() - start, np.array(list(map(found.flags, found.matches)))
            copies = flags[::COPY_EVERY]
            print(
                f"{count} clips on each side: {seconds:.1f} s; flagged {copies.sum()} of {len(copies)} copies and "
                f"{flags.sum() - copies.sum()} of {count - len(copies)} fresh clips, below {found.threshold:.3f}"
            )


if __name__ == "__main__":
    main()
