"""Only endoscopy gets in. The photographs are those that scikit-image and Matplotlib ship."""

import subprocess
import sys
from functools import cache
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from colofast.data import open_dataset, read_frames
from colofast.data.framing import FramedClip
from colofast.data.phantom import render_phantom
from colofast.data.phantom.storing import phantom_labels
from colofast.data.preparing import prepare
from colofast.data.screening import screen_run
from colofast.training import train_colodiff
from tests.recordings import is_only_tissue, tissue, write_video

pytest.importorskip("rapidocr")
SMALL = {"height": 64, "width": 64, "frames": 4, "progress": False}
PHOTOGRAPHS = {
    "matplotlib": ["mpl-data/sample_data/grace_hopper.jpg"],
    "skimage": [f"data/{name}.png" for name in ("astronaut", "camera", "motorcycle_left")],
}


@cache
def photographs():
    paths = (files(pytest.importorskip(name)) / path for name, own in PHOTOGRAPHS.items() for path in own)
    return [Image.open(path).convert("RGB") for path in paths]


def panned(photograph, frames=8, share=0.8, place=0.3, side=256):
    size = share * min(photograph.size)
    room = np.array(photograph.size) - size
    corners = (room * (place + 0.01 * number) for number in range(frames))
    return np.stack([photograph.resize((side, side), box=(*corner, *(corner + size))) for corner in corners])


def written_on(frames, text="DOE JANE 1961-04-02", size=14, ink="white", place=(40, 120)):
    images = [Image.fromarray(frame) for frame in frames]
    for image in images:
        ImageDraw.Draw(image).text(place, text, ink, ImageFont.load_default(size))
    return np.stack(images)


def share_left_out(runs, screen):
    return np.mean([reason is not None for run in runs for reason in screen_run(list(run), screen)])


@pytest.mark.parametrize(("gain", "haze"), [(1, 0), (0.6, 90), (0.5, 0)], ids=["clear", "hazy", "dim"])
def test_people_and_rooms_are_left_out(gain, haze):
    runs = [
        panned(each, 8, share, place) for each in photographs() for share in (0.6, 0.8, 1) for place in (0, 0.4, 0.9)
    ]
    runs = [(run * gain + haze).astype(np.uint8) for run in runs]
    print(f"{(share := share_left_out(runs, 'outside')):.1%} of {8 * len(runs)} frames")
    assert share >= 0.95


@pytest.mark.parametrize(("clips", "side"), [(18, 64), pytest.param(54, 192, marks=pytest.mark.slow)])
def test_the_phantom_stays(clips, side):
    runs = [render_phantom(number, phantom_labels(number), 8, side, side).frames for number in range(clips)]
    print(f"{(share := share_left_out(runs, 'all')):.1%} of {8 * clips} frames")
    assert share <= 0.01


def test_real_tissue_stays_with_its_dye_and_instruments(shared):
    dataset = open_dataset(shared / "data/polypgen")
    clips = [FramedClip(dataset.path(clip), dataset.framing(256, 256)) for clip in dataset.clips]
    kept = sum(1 for clip in clips for _ in clip.frames())
    print(f"{kept} of {16 * len(clips)} frames")
    assert kept >= 0.99 * 16 * len(clips)


@pytest.mark.parametrize(("size", "ink"), [(10, "white"), (14, "lime"), (30, "black")])
@pytest.mark.parametrize("shown", [slice(0, 20), slice(7, 13), slice(9, 10)], ids=["lasting", "passing", "one frame"])
def test_frames_with_text_go_and_the_rest_stay(size, ink, shown):
    frames = tissue(20, 256, 256)
    frames[shown] = written_on(frames[shown], "DOE JANE", size, ink)
    assert [number for number, why in enumerate(screen_run(list(frames), "text")) if why] == [*range(20)][shown]


@pytest.fixture
def videos(tmp_path):
    write_video(tmp_path / "in/face.mp4", [*panned(photographs()[0]), *tissue(12, 256, 256)])
    write_video(tmp_path / "in/name.mp4", written_on(tissue(8, 256, 256, seed=1, speed=0), size=18, place=(30, 120)))
    write_video(tmp_path / "in/plain.mp4", tissue(16, 256, 256, seed=2))
    return tmp_path / "in"


def test_prepare_leaves_out_and_lists(videos, tmp_path):
    for _ in range(2):
        summary = prepare(videos, tmp_path / "out", **SMALL)
        assert {"face.mp4 frames 0 to 7", "name.mp4 frames 0 to 7"} <= summary.left_out.keys()
        assert "text" in summary.left_out["name.mp4 frames 0 to 7"] and len(summary.clips) == 7
    assert all(is_only_tissue(list(read_frames(path))) for path in (tmp_path / "out/clips").iterdir())


def test_without_screening_the_sheet_shows_the_face_first(videos, tmp_path):
    prepare(videos, tmp_path / "out", screen="none", **SMALL)
    with Image.open(tmp_path / "out/contact_sheet.png") as sheet:
        assert (np.asarray(sheet)[:128, :128, 0] < 60).mean() > 0.2  # the dark uniform


def test_training_lists_them_on_every_run(videos, tmp_path):
    options = {"preset": "tiny", "vae": "none", "steps": 1, "batch_size": 1, "cache": tmp_path / "cache"}
    for _ in range(2):
        with pytest.warns(UserWarning) as caught:
            train_colodiff(videos, tmp_path / "run", overwrite=True, **options | SMALL | {"height": 8, "width": 8})
        said = " ".join(str(warning.message) for warning in caught)
        assert "face.mp4 frames 0 to 7" in said and "name.mp4 frames 0 to 7" in said
    assert sorted(len(np.load(path)) for path in (tmp_path / "cache").iterdir()) == [12, 16]


def test_losing_most_of_a_dataset_is_refused_with_the_way_to_keep_it(tmp_path):
    video = write_video(tmp_path / "a.mp4", [*panned(photographs()[0], 12), *tissue(4, 256, 256)])
    with pytest.raises(ValueError, match=r"12 of 16 frames.*--screen text"):
        prepare(video, tmp_path / "out", **SMALL)
    assert not (tmp_path / "out").exists()
    assert len(prepare(video, tmp_path / "out", screen="text", **SMALL).clips) == 4


def test_reading_text_downloads_and_reports_nothing(tmp_path):
    """ONNX Runtime keeps its reports, and a number for the machine, under the home folder."""
    Image.fromarray(written_on(tissue(1, 256, 256))[0]).save(tmp_path / "frame.png")
    script = (
        "import socket, numpy, PIL.Image; socket.socket.connect = None; from colofast.data.text import shows_text;"
        f"assert shows_text(numpy.asarray(PIL.Image.open({str(tmp_path / 'frame.png')!r})))"
    )
    environment = {"HOME": str(tmp_path), "PYTHONPATH": ":".join(sys.path)}
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], env=environment, check=True)
    assert [path.name for path in tmp_path.iterdir()] == ["frame.png"]
