import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from colofast.copying import DUPLICATE
from colofast.data import fit_frame, hold_out, open_dataset, read_frames
from colofast.data.framing import FramedClip, Framing
from colofast.evaluation import check_copies, evaluate
from tests.clips import write_frames
from tests.evaluation.subjects import FRESH, REAL, Subject, blurred, each_frame, phantom, reencoded, write_clips


def with_one_frame(source, other):
    return np.concatenate([other[:3], source[5:6], other[4:]])


# Each makes a synthetic clip from a training clip and an unrelated one.
DISGUISES = {
    "re-encoded": lambda source, other: reencoded(source),
    "mirrored": lambda source, other: reencoded(source[:, :, ::-1]),
    "upside down": lambda source, other: source[:, ::-1],
    "turned": lambda source, other: np.rot90(source, axes=(1, 2)),
    "shifted in time": lambda source, other: reencoded(np.concatenate([source[5:], other[:5]])),
    "backwards": lambda source, other: source[::-1],
    "one frame": lambda source, other: reencoded(with_one_frame(source, other)),
    "one mirrored frame": lambda source, other: reencoded(with_one_frame(source[:, :, ::-1], other)),
    "blurred": lambda source, other: blurred(source, source.shape[1] / 48),
    "noisy": lambda source, other: np.random.default_rng(0).normal(source, 6).clip(0, 255).astype(np.uint8),
    "darker and grey": lambda source, other: (0.6 * source.mean(-1, keepdims=True)).repeat(3, -1).astype(np.uint8),
    "enlarged": lambda source, other: each_frame(source, lambda image: image.resize((96, 80))),
}


def zoomed(frames, left, top, side):
    box = np.array([left, top, left + side, top + side]) * frames.shape[1]
    return reencoded(each_frame(frames, lambda image: image.resize(image.size, Image.BICUBIC, tuple(box))))


def moved(frames, degrees=0, shift=(0, 0), scale=1):
    def move(image):
        small, whole = image.resize([round(side * scale) for side in image.size]), Image.new("RGB", image.size)
        whole.paste(small, [(whole.width - small.width) // 2] * 2)
        return whole.rotate(degrees, Image.BICUBIC, translate=[round(each * image.width) for each in shift])

    return reencoded(each_frame(frames, move))


MOVES = {
    "shifted": lambda source, other: moved(source, shift=(0.1, 0)),
    "shifted both ways": lambda source, other: moved(source, shift=(-0.1, 0.1)),
    "cropped to a corner": lambda source, other: zoomed(source, 0, 0.2, 0.8),
    "cropped and mirrored": lambda source, other: zoomed(source, 0.2, 0.05, 0.8)[:, :, ::-1],
    "zoomed in": lambda source, other: zoomed(source, 0.1, 0.1, 0.8),
    "zoomed out": lambda source, other: moved(source, scale=0.8),
    "turned by 10": lambda source, other: moved(source, 10),
    "turned and cropped": lambda source, other: zoomed(moved(source, -10), 0.1, 0.1, 0.8),
    "one cropped frame": lambda source, other: with_one_frame(zoomed(source, 0, 0, 0.8), other),
}


def assert_nearly_all_moved_ones_found(real, folder, sources, others):
    planted = [(name, video) for name in MOVES for video in sources]
    found = check(real, folder, [MOVES[name](sources[video], others[video]) for name, video in planted])
    missed = [
        (name, match.distance)
        for (name, _), match in zip(planted, found.matches, strict=True)
        if not found.flags(match)
    ]
    print(f"{len(planted) - len(missed)} of {len(planted)} moved copies flagged; missed {missed}")
    assert len(missed) <= 0.05 * len(planted)


def check(real, folder, clips, **options):
    synthetic = write_clips(folder, (Subject(frames, {}) for frames in clips))
    return check_copies(real, synthetic, hold_out(real.clips)[0], **options)


def assert_all_found(real, folder, sources, others):
    """`sources` and `others` are frames by the name of a real clip."""
    planted = [(name, video) for name in DISGUISES for video in sources]
    found = check(real, folder, [DISGUISES[name](sources[video], others[video]) for name, video in planted])
    for (name, video), match in zip(planted, found.matches, strict=True):
        assert found.flags(match) and match.nearest == video, (name, match)
        if name == "one frame":
            assert (match.frame, match.nearest_frame) == (3, 5)
    print(f"farthest copy {max(match.distance for match in found.matches):.3f}, threshold {found.threshold:.3f}")


def test_disguised_copies_are_flagged(real, tmp_path):
    sources = {f"clips/{number}": phantom(number).frames for number in REAL[:6]}
    others = {f"clips/{number}": phantom(FRESH[number]).frames for number in REAL[:6]}
    assert_all_found(real, tmp_path / "planted", sources, others)


def test_moved_copies_are_flagged(tmp_path):
    clips = [phantom(number, 8, 64) for number in range(24)]
    sources, others = ({f"clips/{n}": clips[start + n].frames for n in range(5)} for start in (0, 19))
    assert_nearly_all_moved_ones_found(write_clips(tmp_path / "real", clips[:19]), tmp_path / "moved", sources, others)


def test_few_fresh_clips_are_flagged(real, fresh):
    training, held_out = hold_out(real.clips)
    found = check_copies(real, fresh, training)
    assert len(found.flagged) <= 0.01 * len(fresh.clips)
    assert {clip.video for clip in held_out} <= {match.video for match in found.controls}
    assert DUPLICATE < found.threshold <= 0.85 * min(match.distance for match in found.controls)


@pytest.mark.slow
def test_copies_and_fresh_clips_at_the_demo_size(tmp_path):
    clips = [phantom(number, 16, 64) for number in range(400)]
    real = write_clips(tmp_path / "real", clips[:200], suffix=".mp4")
    sources, others = ({f"clips/{n}.mp4": clips[start + n].frames for n in range(18)} for start in (0, 200))
    assert_all_found(real, tmp_path / "planted", sources, others)
    assert_nearly_all_moved_ones_found(real, tmp_path / "moved", sources, others)
    found = check(real, tmp_path / "fresh", [clip.frames for clip in clips[200:]])
    print(f"{len(found.flagged)} of 200 fresh clips flagged")
    assert len(found.flagged) <= 2


@pytest.mark.slow
def test_copies_of_real_colonoscopy_are_flagged(shared, tmp_path):
    real = open_dataset(shared / "data/polypgen")
    frames = {clip.video: read_frames(real.path(clip)) for clip in real.clips}
    sources = {video: np.stack([fit_frame(frame, 128, 128) for frame in clip]) for video, clip in frames.items()}
    others = dict.fromkeys(sources, phantom(0, 16, 128).frames)
    assert_all_found(real, tmp_path / "planted", sources, others)
    assert_nearly_all_moved_ones_found(real, tmp_path / "moved", sources, others)


def test_a_recording_filed_under_two_patients_hides_no_copy(tmp_path):
    real = write_clips(tmp_path / "real", [*map(phantom, REAL[:10]), phantom(0)])
    found = check(real, tmp_path / "synthetic", [blurred(phantom(3).frames, 0.7)])
    assert [match.nearest for match in found.flagged] == ["clips/3"]
    assert {match.video for match in found.duplicates} == {"clips/0", "clips/10"}


def test_a_copy_of_a_held_out_clip_is_flagged_too(real, tmp_path):
    clip = hold_out(real.clips)[1][0]
    (match,) = check(real, tmp_path / "synthetic", [np.stack(list(read_frames(real.path(clip))))]).flagged
    assert match.nearest == clip.video and match.nearest_is_held_out


def test_blank_frames_are_no_copies_and_hide_none(tmp_path):
    def after_black(number):
        return np.concatenate([np.zeros_like(phantom(number).frames[:1]), phantom(number).frames])

    real = write_clips(tmp_path / "real", (Subject(after_black(number), {}) for number in REAL[:20]))
    found = check(real, tmp_path / "synthetic", [0 * after_black(0), after_black(2)])
    assert [match.video for match in found.flagged] == ["clips/1"] and not found.duplicates


def test_one_patient_gives_no_controls_and_copies_are_still_flagged(real, tmp_path):
    lone = replace(real, clips=tuple(replace(clip, group="one") for clip in real.clips[:4]))
    found = check(lone, tmp_path / "synthetic", [phantom(FRESH[0]).frames, phantom(1).frames])
    assert not found.controls and [match.video for match in found.flagged] == ["clips/1"]


def test_frames_far_into_long_clips_are_compared(tmp_path):
    filler = [np.repeat(phantom(number).frames[:1], 300, 0) for number in (1, 2)]
    real, copy = (np.concatenate([start, phantom(0).frames[:1]]) for start in filler)
    (match,) = check(write_clips(tmp_path / "real", [Subject(real, {})]), tmp_path / "synthetic", [copy]).flagged
    assert (match.frame, match.nearest_frame) == (300, 300)


def test_a_copy_is_found_in_a_raw_recording_as_training_cropped_it(tmp_path):
    for number in range(3):
        screen = np.zeros((8, 80, 128, 3), np.uint8)
        screen[:, 8:72, 56:120] = phantom(number, 8, 64).frames
        write_frames(tmp_path / f"raw/polyp/{number}", screen)
    seen = np.stack([frame for _, frame in FramedClip(tmp_path / "raw/polyp/1", Framing(32, 32)).frames()])
    write_clips(tmp_path / "synthetic", [Subject(seen, {})])
    found = evaluate(tmp_path / "raw", tmp_path / "synthetic", frame_network="none", progress=False).copies
    assert found.matches[0].nearest == "polyp/1" and found.matches[0].distance < 0.05


def test_unlisted_files_are_checked_and_damaged_ones_are_named(real, tmp_path):
    write_clips(tmp_path / "synthetic", map(phantom, FRESH[:3]))
    shutil.copytree(real.path(real.clips[7]), tmp_path / "synthetic/clips/stray")
    sorted((tmp_path / "synthetic/clips/1").iterdir())[2].write_bytes(b"damaged")
    with pytest.warns(UserWarning, match="stray"):
        found = evaluate(real.root, tmp_path / "synthetic", frame_network="none", progress=False)
    assert "clips/stray" in [match.video for match in found.copies.flagged]
    assert found.copies.unchecked == ["clips/1"] and len(found.synthetic) == 2
    assert any("a copy could be missed: clips/1" in note for note in found.notes)
