import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colofast.data import Clip, attributes_of, hold_out


def clips_of(rows):
    return [Clip(f"clip{number}", str(group), {"label": label}) for number, (group, label) in enumerate(rows)]


@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 12), st.sampled_from("abc")), max_size=30), st.floats(0.01, 0.99))
def test_groups_stay_whole_classes_stay_in_training_and_order_is_irrelevant(rows, share):
    clips = clips_of([("x", "a"), ("y", "a"), *rows])
    training, held = hold_out(clips, share)
    assert held
    assert len(training) + len(held) == len(clips)
    assert not {clip.group for clip in training} & {clip.group for clip in held}
    assert attributes_of(training) == attributes_of(clips)
    assert hold_out(clips[::-1], share)[1] == held[::-1]


@pytest.mark.parametrize(("groups", "share", "held"), [(20, None, 2), (9, None, 0), (20, 0, 0), (20, 0.25, 5)])
def test_number_of_groups_held_out(groups, share, held):
    assert len(hold_out(clips_of((group, "a") for group in range(groups)), share)[1]) == held


def test_test_clips_are_trained_on_only_with_a_share_of_zero():
    clips = [Clip(split, split, split=split) for split in ("train", "val", "test")]
    assert hold_out(clips) == (clips[:1], clips[1:2])
    assert sorted(clip.split for part in hold_out(clips, 0.1) for clip in part) == ["train", "val"]
    assert hold_out(clips, 0) == (clips, [])


@pytest.mark.parametrize(
    ("clips", "share", "message"),
    [
        ([Clip("a", "p"), Clip("b", "p", split="test")], None, "more than one split: p"),
        ([Clip("a", "p"), Clip("b", "p", split="test")], 0.5, "more than one split: p"),
        ([Clip("a", "p", split="val")], None, "no clip has the split 'train'"),
        (clips_of([(1, "a"), (2, "b")]), 0.5, "use --holdout 0"),
        (clips_of([(1, "a")]), 20, "share of the groups"),
    ],
)
def test_bad_splits(clips, share, message):
    with pytest.raises(ValueError, match=message):
        hold_out(clips, share)
