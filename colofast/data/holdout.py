"""Divides clips into training and held-out ones, a whole group at a time."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence

from colofast.data.dataset import name_some
from colofast.data.labels import Clip

DEFAULT_HOLDOUT = 0.1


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
    """Up to `count` groups, never the last of a class. The order comes from the names, so every run agrees on it."""
    classes: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for clip in clips:
        classes[clip.group] |= {("", ""), *clip.labels.items()}  # all groups share ("", ""), so one always stays
    groups_left = Counter(label for labels in classes.values() for label in labels)
    held: set[str] = set()
    for group in sorted(classes, key=lambda name: hashlib.sha256(name.encode()).digest()):
        if len(held) < count and all(groups_left[label] > 1 for label in classes[group]):
            held.add(group)
            groups_left.subtract(classes[group])
    return held
