import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from colofast.data import Clip
from colofast.evaluation.metrics import classification_scores, frechet_distance, inception_score, overlap_scores
from colofast.evaluation.scores import halves

linalg = pytest.importorskip("scipy.linalg")
torchmetrics = pytest.importorskip("torchmetrics")


def features(count, width, shift=0.0):
    return torch.randn(count, width, dtype=torch.float64) @ torch.randn(width, width, dtype=torch.float64) + shift


def test_frechet_distance_agrees_with_scipy():
    first, second = features(200, 24), features(150, 24, shift=0.7)
    a, b = np.cov(first.numpy().T), np.cov(second.numpy().T)
    expected = (first.mean(0) - second.mean(0)).square().sum().item() + np.trace(a + b - 2 * linalg.sqrtm(a @ b).real)
    assert frechet_distance(first, second) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("counts", [(300, 200), (9, 14), (9, 200)])
def test_frechet_distance_agrees_with_torchmetrics_also_with_fewer_samples_than_features(counts):
    from torchmetrics.image.fid import FrechetInceptionDistance

    identity = torch.nn.Identity()
    identity.num_features = 32
    theirs = FrechetInceptionDistance(identity)
    first, second = features(counts[0], 32), features(counts[1], 32, shift=0.5)
    theirs.update(first, real=True)
    theirs.update(second, real=False)
    assert frechet_distance(first, second) == pytest.approx(theirs.compute().item(), rel=1e-6)


@given(st.integers(2, 40), st.integers(1, 40), st.floats(-100, 100))
def test_a_shift_adds_its_squared_length(count, width, shift):
    first = features(count, width)
    assert frechet_distance(first, first + shift) == pytest.approx(width * shift**2, abs=1e-7, rel=1e-9)


@pytest.mark.filterwarnings("ignore:Metric `InceptionScore`")
def test_inception_score_agrees_with_torchmetrics():
    from torchmetrics.image.inception import InceptionScore

    logits, theirs = features(120, 7), InceptionScore(torch.nn.Identity())
    theirs.update(logits)
    torch.manual_seed(5)  # which draws its splits
    assert inception_score(logits, seed=5) == pytest.approx([value.item() for value in theirs.compute()], rel=1e-9)


def test_certain_and_varied_predictions_score_the_number_of_classes():
    assert inception_score(1e4 * torch.eye(4).repeat(2000, 1))[0] == pytest.approx(4, rel=0.01)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=30))
def test_classification_scores_agree_with_torchmetrics(pairs):
    truth, predicted = torch.tensor(pairs).T
    ours = classification_scores(*([str(value) for value in column.tolist()] for column in (truth, predicted)))
    theirs = torchmetrics.functional.classification
    for name, metric, average in [
        ("Precision", theirs.multiclass_precision, "macro"),
        ("Recall", theirs.multiclass_recall, "macro"),
        ("F1", theirs.multiclass_f1_score, "macro"),
        ("Accuracy", theirs.multiclass_accuracy, "micro"),
    ]:
        assert ours[name] == pytest.approx(metric(predicted, truth, 4, average).item(), abs=1e-6)
    each = theirs.multiclass_f1_score(predicted, truth, 4, "none")
    assert ours[f"F1 of {truth[0]}"] == pytest.approx(each[truth[0]].item(), abs=1e-6)


def test_overlap_scores_agree_with_torchmetrics():
    true, predicted = torch.rand(2, 500) < 0.3
    ours = overlap_scores(int((true & predicted).sum()), int(true.sum()), int(predicted.sum()))
    theirs = torchmetrics.functional.classification
    assert ours["Dice"] == pytest.approx(theirs.binary_f1_score(predicted, true).item())
    assert ours["IoU"] == pytest.approx(theirs.binary_jaccard_index(predicted, true).item())


@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from("abc")), max_size=40), st.integers(0, 99))
def test_halves_hold_every_clip_and_share_no_patient(clips, seed):
    rows = [Clip(str(number), str(group), {"finding": value}) for number, (group, value) in enumerate(clips)]
    first, second = halves(rows, seed)
    assert sorted(first + second) == list(range(len(rows)))
    assert not {rows[number].group for number in first} & {rows[number].group for number in second}
    assert bool(second) == (len({row.group for row in rows}) > 1)


def test_halves_hold_each_class_alike():
    rows = [Clip(str(number), str(number), {"finding": value}) for number, value in enumerate("aaaaaaaabbbbcc")]
    for half in halves(rows):
        assert "".join(sorted(rows[number].labels["finding"] for number in half)) == "aaaabbc"
