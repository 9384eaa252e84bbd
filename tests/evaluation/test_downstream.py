from dataclasses import replace

import numpy as np
import pytest
import torch

from colofast.data import hold_out
from colofast.data.labels import write_labels
from colofast.data.provenance import groups_seen_by_generator
from colofast.evaluation import evaluate, train_classifier, train_segmenter
from colofast.evaluation.downstream import check_unseen
from colofast.evaluation.segmenter import fixmatch_loss
from tests.evaluation.subjects import FRESH, REAL, phantom, record_generator, write_clips

QUICK = {"frame_network": "none", "downstream": True, "preset": "tiny", "seeds": 2, "frames": 2, "progress": False}


def with_splits(dataset, splits):
    rows = [replace(row, split=split) for row, split in zip(dataset.clips, splits, strict=True)]
    write_labels(rows, dataset.root / "labels.csv")
    return dataset.root


def test_the_classifier_learns_from_clips_that_lack_some_labels(device):
    subjects = [phantom(number) for number in REAL]
    labels = [{"modality": subject.labels["modality"]} if n % 2 else {} for n, subject in enumerate(subjects)]
    model = train_classifier([subject.frames for subject in subjects], labels, steps=50, device=device)
    predicted = model.predict([phantom(number).frames for number in FRESH])
    assert (
        np.mean([row == {"modality": phantom(n).labels["modality"]} for row, n in zip(predicted, FRESH, strict=True)])
        > 0.9
    )


def test_a_seed_fixes_the_classifier_and_leaves_the_callers_random_numbers():
    clips, labels = [phantom(number).frames[:2] for number in REAL[:4]], [phantom(number).labels for number in REAL[:4]]
    before = torch.get_rng_state()
    first, again, other = (train_classifier(clips, labels, steps=2, seed=seed).heads[0].weight for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other) and torch.equal(before, torch.get_rng_state())


def test_the_segmenter_finds_polyps_with_fixmatch(device):
    labelled = np.concatenate([np.concatenate([s.frames, s.masks[..., None]], -1) for s in map(phantom, REAL)])
    unlabelled = np.concatenate([phantom(number).frames for number in FRESH[:36]])
    model = train_segmenter(labelled, unlabelled, steps=150, batch_size=8, device=device)
    true = np.concatenate([phantom(number).masks for number in FRESH[36:]])
    predicted = model.predict(np.concatenate([phantom(number).frames for number in FRESH[36:]]))
    assert 2 * (true & predicted).sum() / (true.sum() + predicted.sum()) > 0.4


@pytest.mark.parametrize("seed", range(3))
def test_a_short_run_does_not_end_on_empty_masks(seed):
    labelled = np.concatenate([np.concatenate([s.frames, s.masks[..., None]], -1)[::4] for s in map(phantom, REAL)])
    assert train_segmenter(labelled, steps=120, seed=seed).predict(labelled[..., :3]).mean() > 0.01


def test_fixmatch_teaches_only_confident_pixels_on_an_altered_copy():
    weak, strong, seen = torch.tensor([[[4.0, -4.0, 2.0, -2.0]]]), torch.zeros(1, 1, 4, requires_grad=True), []

    def model(pixels):
        seen.append(pixels)
        return weak if len(seen) == 1 else strong

    fixmatch_loss(model, torch.rand(1, 3, 1, 4), np.random.default_rng(0)).backward()
    assert strong.grad.sign().flatten().tolist() == [-1, 1, 0, 0] and not torch.equal(*seen)


def test_well_labelled_synthetic_clips_teach_and_mislabelled_ones_mislead(tmp_path):
    def subjects(numbers, swap=False):
        for subject in map(phantom, numbers):
            is_nbi = (subject.labels["modality"] == "nbi") != swap
            yield subject._replace(labels={"modality": "nbi" if is_nbi else "wli"}, masks=None)

    # Real training shows each light with one finding only, and once.
    real = write_clips(tmp_path / "real", subjects([0, 5, *REAL[18:36]]))
    with_splits(real, ["train"] * 2 + ["test"] * 18)
    results = {}
    for swap in (False, True):
        synthetic = write_clips(tmp_path / f"{swap}", subjects(FRESH[:36], swap), trained_on=["patient0", "patient1"])
        found = evaluate(real.root, synthetic.root, steps=40, copy_check=False, **QUICK)
        (experiment,) = found.experiments
        results[swap] = next(row for row in experiment.comparisons if row.metric == "Accuracy")
    assert (experiment.real_clips, experiment.synthetic_clips, experiment.test_groups) == (2, 36, 18)
    assert results[False].real == results[True].real  # the arm without synthetic clips does not depend on them
    assert results[False].with_synthetic.mean > 0.9 > 0.3 > results[True].with_synthetic.mean
    assert results[True].gain.mean == pytest.approx(results[True].with_synthetic.mean - results[True].real.mean)
    assert any("No segmentation test" in note for note in found.notes)


def test_test_clips_are_preferred_and_copies_of_them_are_not_trained_on(tmp_path, device):
    real = with_splits(write_clips(tmp_path / "real", map(phantom, REAL[:12])), ["train"] * 6 + ["val", "test"] * 3)
    synthetic = write_clips(tmp_path / "synthetic", map(phantom, [7, *FRESH[:3]]), trained_on=["patient0"])
    found = evaluate(real, synthetic.root, steps=2, device=device, **QUICK)
    assert [(each.real_clips, each.test_clips) for each in found.experiments] == [(6, 3), (6, 3)]
    assert all(each.synthetic_clips < 4 for each in found.experiments)
    assert any("copies of test clips: clips/0" in note for note in found.notes)


def test_a_generator_that_saw_a_test_patient_is_refused_whatever_the_user_says(real, tmp_path):
    group = hold_out(real.clips)[1][0].group
    synthetic = write_clips(tmp_path / "synthetic", map(phantom, FRESH[:2]), trained_on=[group.upper()])
    with pytest.raises(ValueError, match=f"saw the held-out patients {group},"):
        evaluate(real.root, synthetic.root, tmp_path / "report", trust_holdout=True, **QUICK)
    assert not (tmp_path / "report").exists()


@pytest.mark.parametrize(
    ("groups", "complete"), [(None, True), (["patient0"], False), (["the same patients under other names"], True)]
)
def test_a_generator_whose_patients_are_unknown_needs_the_users_word(real, tmp_path, groups, complete):
    synthetic = write_clips(tmp_path / "synthetic", map(phantom, FRESH[:1]))
    record_generator(synthetic.root, groups, complete=complete)
    seen = groups_seen_by_generator(synthetic.root, real)
    with pytest.raises(ValueError, match="--trust-holdout"):
        check_unseen(synthetic, seen, real.clips[2:4], trust=False)
    assert not check_unseen(synthetic, seen, real.clips[2:4], trust=True)


def test_tests_that_cannot_run_are_refused(tmp_path):
    bare = write_clips(tmp_path / "bare", (phantom(n)._replace(labels={}, masks=None) for n in REAL[:4])).root
    with pytest.raises(ValueError, match="need held-out patients"):
        evaluate(bare, bare, holdout=0, **QUICK)
    with pytest.raises(ValueError, match="no downstream test can run"):
        evaluate(bare, bare, holdout=0.5, trust_holdout=True, **QUICK)


def test_missing_masks_are_refused_before_any_training(tmp_path, monkeypatch):
    subjects = [phantom(0)._replace(masks=phantom(0).masks[:1]), *map(phantom, REAL[1:6])]
    real = with_splits(write_clips(tmp_path / "real", subjects), ["train"] * 3 + ["test"] * 3)
    monkeypatch.setattr("colofast.evaluation.downstream.train_classifier", None)
    with pytest.raises(ValueError, match="each frame needs a map"):
        evaluate(real, real, trust_holdout=True, **QUICK)
