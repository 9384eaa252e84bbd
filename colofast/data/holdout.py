"""Divides clips into training and held-out ones, a whole group at a time."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from colofast.data.labels import Clip, name_some

DEFAULT_HOLDOUT = 0.1
DEFAULT_TEST = 0.2  # the papers' 8:2


def hold_out(clips: Sequence[Clip], share: float | None = None) -> tuple[list[Clip], list[Clip]]:
    """Returns the training clips and the held-out ones.

    `share` is the share of groups to hold out, and 0 trains on every clip. Otherwise `test` clips are in neither list.
    None follows the table's `split` column where it sets clips aside, and otherwise holds out a tenth, rounded down.
    """
    if share is None and any(clip.split != "train" for clip in clips):
        return _as_the_table_says(clips)
    if share is not None and not 0 <= share < 1:
        raise ValueError(f"holdout is a share of the groups, from 0 to below 1, got {share:g}")
    if share:
        _check_whole([replace(clip, split="train") if clip.split == "val" else clip for clip in clips])
        clips = [clip for clip in clips if clip.split != "test"]
    groups = {clip.group for clip in clips}
    if share is None:
        held = _pick_groups(clips, int(DEFAULT_HOLDOUT * len(groups)))
    else:
        held = _pick_groups(clips, max(round(share * len(groups)), share > 0))
    if share and not held:
        raise ValueError("no group can be held out without taking a class out of training; use --holdout 0")
    return [clip for clip in clips if clip.group not in held], [clip for clip in clips if clip.group in held]


def assign_splits(
    clips: Sequence[Clip], val: float | None = None, test: float | None = None, kept: Mapping[str, str] | None = None
) -> list[Clip]:
    """Gives shares of the groups the splits `test` and `val`, spread evenly over the classes.

    A share that is None keeps the clips' own split of that name. If they set none aside, it is the default, rounded
    down; `val` is also drawn where they have only `test`. Groups in `kept` stay in that split, and count to its share.
    """
    check_shares(val, test)
    own, kept = {clip.split for clip in clips}, kept or {}
    anew = {"test": test is not None or own == {"train"}, "val": val is not None or "val" not in own}
    clips = [replace(clip, split="train") if anew.get(clip.split) else clip for clip in clips]
    _as_the_table_says(clips)
    given = {clip.group: clip.split for clip in clips}
    if moved := sorted(
        group for group, was in kept.items() if given[group] != was and (given[group] != "train" or not anew[was])
    ):
        raise ValueError(
            f"these groups were prepared in another split than the input now gives them: {name_some(moved)}; "
            "a model may have trained on the earlier one, so prepare into a new folder"
        )
    clips = [replace(clip, split=kept.get(clip.group, clip.split)) for clip in clips]
    for split, share, default in ("test", test, DEFAULT_TEST), ("val", val, DEFAULT_HOLDOUT):
        if anew[split]:
            count = int(default * len(given)) if share is None else max(round(share * len(given)), share > 0)
            count -= list(kept.values()).count(split)
            held = _pick_evenly([clip for clip in clips if clip.split == "train"], count, kept.keys())
            if share and not held and not kept:
                raise ValueError(f"no group can go to {split} without taking a class out of training; use --{split} 0")
            clips = [replace(clip, split=split) if clip.group in held else clip for clip in clips]
    return clips


def check_shares(val: float | None, test: float | None) -> None:
    val, test = val or 0, test or 0
    if not (val >= 0 and test >= 0 and val + test < 1):
        raise ValueError(f"val and test are shares of the groups, together below 1, got {val:g} and {test:g}")


def _as_the_table_says(clips: Sequence[Clip]) -> tuple[list[Clip], list[Clip]]:
    training = [clip for clip in clips if clip.split == "train"]
    if not training:
        raise ValueError("no clip has the split 'train'; mark some, or use --holdout 0 to train on every clip")
    _check_whole(clips)
    return training, [clip for clip in clips if clip.split == "val"]


def _check_whole(clips: Sequence[Clip]) -> None:
    videos: dict[str, dict[str, str]] = defaultdict(dict)  # one of each group's, for each of its splits
    for clip in clips:
        videos[clip.group].setdefault(clip.split, clip.video)
    if divided := sorted(group for group, own in videos.items() if len(own) > 1):
        raise ValueError(
            f"these patients have clips in more than one split: {name_some(divided)}, such as "
            f"{' and '.join(videos[divided[0]].values())}; give all of a patient's clips one split"
        )


def _pick_groups(clips: Sequence[Clip], count: int) -> set[str]:
    """Up to `count` groups, never the last of a class."""
    classes = _classes_by_group(clips)
    groups_left = Counter(label for labels in classes.values() for label in labels)
    held: set[str] = set()
    for group in classes:
        if len(held) < count and all(groups_left[label] > 1 for label in classes[group]):
            held.add(group)
            groups_left.subtract(classes[group])
    return held


def _pick_evenly(clips: Sequence[Clip], count: int, fixed: Collection[str]) -> set[str]:
    """As `_pick_groups`, but each comes from the class that has so far given the smallest share of its groups."""
    classes = _classes_by_group(clips)
    waiting = defaultdict(list)
    for group in reversed(classes):
        for label in classes[group]:
            waiting[label].append(group)
    total = Counter({label: len(groups) for label, groups in waiting.items()})
    groups_left = total.copy()
    held: set[str] = set()
    while waiting and len(held) < count:
        label = max(waiting, key=lambda label: (groups_left[label] / total[label], total[label], label))
        group = waiting[label].pop()
        if not waiting[label]:
            del waiting[label]
        if group not in held and group not in fixed and all(groups_left[own] > 1 for own in classes[group]):
            held.add(group)
            groups_left.subtract(classes[group])
    return held


def _classes_by_group(clips: Sequence[Clip]) -> dict[str, set[tuple[str, str]]]:
    """In an order that comes from the groups' names, so every run agrees on it."""
    classes: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for clip in clips:
        classes[clip.group] |= {("", ""), *clip.labels.items()}  # all groups share ("", ""), so one always stays
    return dict(sorted(classes.items(), key=lambda item: hashlib.sha256(item[0].encode()).digest()))
