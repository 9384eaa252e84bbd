"""Divides clips into training and held-out ones, a whole group at a time."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from colofast.data.labels import Clip, name_some

DEFAULT_HOLDOUT = 0.1
DEFAULT_TEST = 0.2  # the papers' 8:2


def hold_out(clips: Sequence[Clip], share: float | None = None) -> tuple[list[Clip], list[Clip]]:
    """Returns the training clips and the held-out ones.

    `share` is the share of groups to hold out, and 0 trains on every clip. None follows the table's `split` column
    where it sets clips aside (`test` clips are then in neither list), and otherwise holds out a tenth, rounded down.
    """
    if share is None and any(clip.split != "train" for clip in clips):
        return _as_the_table_says(clips)
    if share is not None and not 0 <= share < 1:
        raise ValueError(f"holdout is a share of the groups, from 0 to below 1, got {share:g}")
    groups = {clip.group for clip in clips}
    if share is None:
        held = _pick_groups(clips, int(DEFAULT_HOLDOUT * len(groups)))
    else:
        held = _pick_groups(clips, max(round(share * len(groups)), share > 0))
    if share and not held:
        raise ValueError("no group can be held out without taking a class out of training; use --holdout 0")
    return [clip for clip in clips if clip.group not in held], [clip for clip in clips if clip.group in held]


def assign_splits(clips: Sequence[Clip], val: float | None = None, test: float | None = None) -> list[Clip]:
    """Gives shares of the groups the splits `test` and `val`, spread evenly over the classes.

    A share that is None keeps the clips' own split of that name. If they set none aside, it is the default, rounded
    down; `val` is also drawn where they have only `test`.
    """
    check_shares(val, test)
    own = {clip.split for clip in clips}
    anew = {"test": test is not None or own == {"train"}, "val": val is not None or "val" not in own}
    clips = [replace(clip, split="train") if anew.get(clip.split) else clip for clip in clips]
    _as_the_table_says(clips)
    groups = len({clip.group for clip in clips})
    for split, share, default in ("test", test, DEFAULT_TEST), ("val", val, DEFAULT_HOLDOUT):
        if anew[split]:
            count = int(default * groups) if share is None else max(round(share * groups), share > 0)
            held = _pick_evenly([clip for clip in clips if clip.split == "train"], count)
            if share and not held:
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
    if divided := {clip.group for clip in training} & {clip.group for clip in clips if clip.split != "train"}:
        raise ValueError(
            f"these groups have clips both in and out of training: {name_some(sorted(divided))}; "
            "give all of a group's clips one split"
        )
    return training, [clip for clip in clips if clip.split == "val"]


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


def _pick_evenly(clips: Sequence[Clip], count: int) -> set[str]:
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
        if group not in held and all(groups_left[own] > 1 for own in classes[group]):
            held.add(group)
            groups_left.subtract(classes[group])
    return held


def _classes_by_group(clips: Sequence[Clip]) -> dict[str, set[tuple[str, str]]]:
    """In an order that comes from the groups' names, so every run agrees on it."""
    classes: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for clip in clips:
        classes[clip.group] |= {("", ""), *clip.labels.items()}  # all groups share ("", ""), so one always stays
    return dict(sorted(classes.items(), key=lambda item: hashlib.sha256(item[0].encode()).digest()))
