from dataclasses import replace

import numpy as np
import pytest
import torch

from colofast.data.framing import Framing
from colofast.evaluation import EvaluationOptions, frechet_distance
from colofast.evaluation.clips import ClipSet
from colofast.evaluation.networks import other_network
from colofast.evaluation.scores import score_clips
from colofast.evaluation.small_networks import small_network
from tests.evaluation.subjects import FRAMES, FRESH, SIDE, blurred, phantom, write_clips

FRAME_DISTANCE, VIDEO_DISTANCE = "Fréchet frame distance (small ResNet)", "Fréchet video distance (small 3D ResNet)"


def clips_of(dataset):
    return ClipSet(dataset, dataset.clips, FRAMES, Framing(SIDE, SIDE, clean=False))


def mean_colours(clip):
    colours = torch.tensor(clip.mean((1, 2)))
    return colours, colours / 20


COLOURS = other_network("colours", mean_colours, per_frame=True)


def test_blur_worsens_the_frame_scores_and_shuffling_the_video_score(real, fresh, tmp_path):
    settings, cpu = EvaluationOptions(), torch.device("cpu")
    networks = [small_network(clips_of(real), settings, cpu, per_frame=per_frame) for per_frame in (True, False)]

    def overall(dataset):
        scores = score_clips(clips_of(real), clips_of(dataset), networks)
        print(dataset.root.name, [(score.value, score.real_halves) for score in scores if score.attribute is None])
        return {score.name: score for score in scores if score.attribute is None}

    def altered(name, change):
        subjects = (subject._replace(frames=change(subject.frames), masks=None) for subject in map(phantom, FRESH))
        return overall(write_clips(tmp_path / name, subjects))

    sharp, soft = overall(fresh), altered("blurred", lambda frames: blurred(frames, 1.5))
    shuffled = altered("shuffled", np.random.default_rng(0).permutation)
    assert soft[FRAME_DISTANCE].value > 2 * sharp[FRAME_DISTANCE].value
    for name in ("Classifier score (small ResNet)", "Feature diversity (small ResNet)"):
        assert soft[name].value < sharp[name].value
    assert shuffled[VIDEO_DISTANCE].value > 2 * sharp[VIDEO_DISTANCE].value
    assert shuffled[FRAME_DISTANCE].value == pytest.approx(sharp[FRAME_DISTANCE].value, rel=1e-4)
    for name in (FRAME_DISTANCE, VIDEO_DISTANCE):  # a perfect generator is level with the baseline
        assert 0.5 < sharp[name].at_half_size / sharp[name].real_halves < 2
        assert sharp[name].real_clips == len(real.clips) // 2


def test_a_class_is_scored_on_its_own_clips(real, fresh):
    scores = score_clips(clips_of(real), clips_of(fresh), [COLOURS])
    score = next(score for score in scores if score.label == "nbi")
    sets = [clips_of(dataset).where(lambda row: row.labels["modality"] == "nbi") for dataset in (real, fresh)]
    expected = frechet_distance(*(torch.cat([mean_colours(clip)[0] for clip in clips]) for clips in sets))
    assert score.value == pytest.approx(expected)
    assert (score.real_clips, score.synthetic_clips, score.half_clips) == (54, 36, (27, 27))
    assert len(scores) == 3 * (1 + 3 + 2) and not {"FID", "IS"} & {score.name for score in scores}


def test_every_generator_meets_the_same_baseline(real, fresh):
    some = replace(clips_of(real), rows=real.clips[:24])
    first, second = (score_clips(some, replace(clips_of(fresh), rows=fresh.clips[:n]), [COLOURS]) for n in (6, 18))
    assert [score.real_halves for score in first] == [score.real_halves for score in second]
    assert "not like for like" in first[0].notes[0] and not second[0].notes


def test_a_collapsed_generator_has_no_diversity(real, tmp_path):
    collapsed = write_clips(tmp_path / "collapsed", [phantom(FRESH[0])] * 5)
    score = next(score for score in score_clips(clips_of(real), clips_of(collapsed), [COLOURS]) if "div" in score.name)
    assert score.value == pytest.approx(0, abs=1e-9) and score.real_halves > 0.01


def test_too_few_clips_is_said_plainly(real, fresh):
    one_patient = replace(clips_of(real), rows=[replace(row, group="one") for row in real.clips[:12]])
    scores = score_clips(one_patient, replace(clips_of(fresh), rows=fresh.clips[:6]), [COLOURS])
    overall, polyp = scores[0], next(score for score in scores if score.label == "polyp")
    assert overall.value > 0 and overall.real_halves is None and polyp.value is None
    assert overall.notes == ["Too few clips for the baseline: 12 in one half and 0 in the other, and it takes 4."]
    assert polyp.notes[0] == "Too few clips for this score: 4 real and 2 synthetic, and it takes 4."
