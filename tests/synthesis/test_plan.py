from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from colofast.data import Clip, attributes_of
from colofast.synthesis.plan import clip_seed, plan_from_attributes, plan_from_clips

ATTRIBUTES = {"finding": ("normal", "polyp", "ulcer"), "light": ("wli", "nbi")}


def counted(plan, *names):
    return Counter(tuple(plan[index].labels.get(name) for name in names) for index in range(len(plan)))


def clips_of(*labels):
    return [Clip(f"{n}.mp4", f"patient{n}", dict(zip(ATTRIBUTES, own, strict=False))) for n, own in enumerate(labels)]


def test_classes_are_the_combinations_of_the_attributes_left_open():
    assert list(counted(plan_from_attributes(ATTRIBUTES, 3, (), {}), *ATTRIBUTES).values()) == [3] * 6
    by_light = plan_from_attributes(ATTRIBUTES, 2, ["light"], {})
    assert counted(by_light, *ATTRIBUTES) == {(None, "wli"): 2, (None, "nbi"): 2}
    polyps = plan_from_attributes(ATTRIBUTES, 1, (), {"finding": "polyp"})
    assert counted(polyps, *ATTRIBUTES) == {("polyp", "wli"): 1, ("polyp", "nbi"): 1}
    assert counted(plan_from_attributes({}, 4, (), {})) == {(): 4}


@given(st.lists(st.tuples(*map(st.sampled_from, ATTRIBUTES.values())), max_size=30), st.booleans())
def test_balancing_levels_every_class_with_the_largest(labels, by_finding):
    labels = [*labels, ("normal", "wli"), *[("polyp", "wli")] * 40]
    names = ["finding"] if by_finding else list(ATTRIBUTES)
    plan = plan_from_clips(clips_of(*labels), ATTRIBUTES, None, names, {})
    real = Counter(own[: len(names)] for own in labels)
    assert real + counted(plan, *names) == dict.fromkeys(real, max(real.values()))
    assert counted(plan, *ATTRIBUTES).keys() <= set(labels)  # no combination that was never seen


def test_a_label_balances_one_class_against_all():
    clips = clips_of(*[("normal", "wli")] * 5, ("polyp", "wli"), ("ulcer", "wli"))
    assert counted(plan_from_clips(clips, ATTRIBUTES, None, (), {"finding": "ulcer"}), "finding") == {("ulcer",): 4}


def test_sources_are_spread_over_patients_and_unusable_ones_passed_over():
    clips = [Clip(name, name[0]) for name in ("a1", "a2", "a3", "b1", "b2", "c1")]
    plan = plan_from_clips(clips, {}, 7, (), {}, lambda clip: clip.video != "b1")
    assert [plan[index].source.video for index in range(7)] == ["a1", "c1", "a2", "b2", "a3", "a1", "c1"]


def test_a_clip_of_unknown_class_is_named_and_not_counted():
    with pytest.warns(UserWarning, match="not counted.*1.mp4"):
        assert len(plan_from_clips(clips_of(("polyp", "wli"), ("polyp",)), ATTRIBUTES, 2, (), {})) == 2


def test_plans_that_cannot_be_made_are_refused():
    clips = clips_of(("polyp", "wli"), ("cyst", "wli"))
    for arguments, message in [
        ((ATTRIBUTES, 1, (), {}), "unknown finding 'cyst'"),
        ((attributes_of(clips), None, (), {}), "nothing to balance"),
        ((attributes_of(clips), 0, (), {}), "from 1 to 1,000,000 clips, not 0"),
        (({"organ": ("colon",)}, 1, (), {}), "nothing in common"),
        ((ATTRIBUTES, 1, ["organ"], {}), "cannot form classes by 'organ'"),
        ((ATTRIBUTES, 1, (), {"light": "nbi"}), "no training clip is labelled nbi"),
    ]:
        with pytest.raises(ValueError, match=message):
            plan_from_clips(clips, *arguments)
    with pytest.raises(ValueError, match="from 1 to 1,000,000 clips"):
        plan_from_attributes({str(number): ("a", "b") for number in range(60)}, 1, (), {})


def test_neighbouring_seeds_share_no_clip():
    seeds = [clip_seed(seed, index) for seed in (0, 1, 2**32 - 1) for index in range(1000)]
    assert len(set(seeds)) == 3000 and 0 <= min(seeds) <= max(seeds) < 2**32
