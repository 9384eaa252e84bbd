"""`python -m bench.prepare`: the CPU time of `prepare` beside that of decoding its input, and how it scales."""

import itertools
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
from PIL import Image

from colofast.data import read_frames
from colofast.data.preparing import prepare

SECOND = 25  # frames; one second is encoded, and then repeated
# Width, height, bits a second and seconds. The first is typical of HyperKvasir.
RECORDINGS = {"576p": (720, 576, 5_500_000, 48), "1080p": (1920, 1080, 16_000_000, 24)}
OUTPUTS = ((256, 1), (128, 1), (256, 3))  # side and frame interval
_MEASURED = """
import resource, sys
from colofast.cli import main
assert main(sys.argv[1:]) == 0
usage = resource.getrusage(resource.RUSAGE_SELF)
peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {int(peak) / 1024:.0f} MiB at most")
"""


def write_recording(path: Path, width: int, height: int, bit_rate: int, seconds: int) -> Path:
    """H.264 of a drifting, grainy red texture in a round field of view."""
    rng = np.random.default_rng(0)
    coarse = Image.fromarray(rng.integers(90, 240, (height // 30, width // 20), dtype=np.uint8))
    red = np.asarray(coarse.resize((width + 8 * SECOND, height), Image.Resampling.BICUBIC))
    rows, columns = np.ogrid[:height, :width]
    inside = np.hypot(rows - height / 2, columns - 0.58 * width) < 0.52 * height
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=SECOND, options={"b": str(bit_rate), "preset": "veryfast"})
        stream.cctx.width, stream.cctx.height = width, height
        packets = []
        for number in range(SECOND):
            shift = 8 * min(number, SECOND - number)  # there and back, so that a repeat is no cut
            level = (red[:, shift:][:, :width] + rng.integers(12, size=inside.shape, dtype=np.uint8)) * inside
            packets += stream.encode(av.VideoFrame.from_ndarray(np.stack([level, level // 2, level // 3], -1)))
        packets += stream.encode()
        for first in range(0, seconds * SECOND, SECOND):
            for packet in packets:
                assert packet.pts is not None and packet.dts is not None and packet.time_base
                copy = av.Packet(bytes(packet))
                copy.pts, copy.dts, copy.time_base = packet.pts + first, packet.dts + first, packet.time_base
                copy.stream, copy.is_keyframe = stream, packet.is_keyframe
                container.mux(copy)
    return path


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def decode_only(path: Path) -> None:
    with av.open(str(path)) as container:
        for _ in container.decode(video=0):
            pass


def compare(video: Path, output: Path) -> None:
    bare, rgb = cpu_seconds(lambda: decode_only(video)), cpu_seconds(lambda: sum(1 for _ in read_frames(video)))
    print(f"{video.stem}: {bare:.2f} s to decode, {rgb:.2f} s to decode to RGB")
    for side, interval in OUTPUTS:
        start = time.process_time()
        prepare(video, output, height=side, width=side, frame_interval=interval, progress=False)
        own = time.process_time() - start
        print(f"  to {side}x{side} at interval {interval}: {own:.2f} s; {own / bare:.2f}x and {own / rgb:.2f}x")
        shutil.rmtree(output)


def compare_frame_folder(video: Path, folder: Path, output: Path) -> None:
    folder.mkdir()
    for number, frame in enumerate(itertools.islice(read_frames(video), 8 * SECOND)):
        Image.fromarray(frame).save(folder / f"{number}.jpg", quality=90)
    rgb = cpu_seconds(lambda: sum(1 for _ in read_frames(folder)))
    own = cpu_seconds(lambda: prepare(folder, output, progress=False))
    print(f"JPEG frames of {video.stem}: {rgb:.2f} s to decode to RGB; to 256x256: {own:.2f} s; {own / rgb:.2f}x")


def scale(video: Path, folder: Path) -> None:
    """The whole command in a process of its own, on copies of one recording. Linux only."""
    for count in 10, 100:
        (videos := folder / f"{count}-videos").mkdir()
        for number in range(count):
            (videos / f"{number}.mp4").hardlink_to(video)
        arguments = ["prepare", str(videos), "-o", str(folder / str(count)), "--size", "128", "--workers", "2"]
        result = subprocess.run([sys.executable, "-c", _MEASURED, *arguments], capture_output=True, check=True)
        print(f"{count} videos: {result.stdout.decode().splitlines()[-1]}")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, recording in RECORDINGS.items():
            compare(write_recording(folder / f"{name}.mp4", *recording), folder / "prepared")
        compare_frame_folder(folder / "1080p.mp4", folder / "frames", folder / "prepared")
        scale(write_recording(folder / "short.mp4", 320, 240, 1_000_000, 4), folder)


if __name__ == "__main__":
    main()
