"""Splits that last: what a prepared folder has once put in a split stays there."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from colofast.data import names
from colofast.data.holdout import assign_splits
from colofast.data.labels import Clip, name_some
from colofast.data.preparing.cutting import cut_key


def marks(source: Clip, content: str | None) -> list[str]:
    """What a recording is known again by: its patient, its name, or its bytes."""
    known = cut_key("group", names.plain(source.group)), cut_key("video", source.video)
    return [*known, *([cut_key("content", content)] if content else [])]


def lasting_splits(
    sources: Sequence[Clip],
    contents: Mapping[str, str],
    earlier: Mapping[str, str],
    val: float | None,
    test: float | None,
) -> list[Clip]:
    """`earlier` gives the split of each of the `marks`, and `contents` the digests that are known, by video."""
    found: dict[str, dict[str, str]] = defaultdict(dict)  # for each group, a video of each split that it was in
    new = defaultdict(list)
    for source in sources:
        group, *own = marks(source, contents.get(source.video))
        known = [mark for mark in own if mark in earlier][:1]  # its bytes count only if it has a new name
        for mark in (*known, group):
            if mark in earlier:
                found[source.group].setdefault(earlier[mark], source.video)
        if not known:
            new[source.group].append(source.video)
    for group, videos in found.items():
        if len(videos) > 1:
            cause = f"without {name_some(new[group])}" if new[group] else "with the earlier table"
            raise ValueError(
                f"{' and '.join(f'{video} ({split})' for split, video in videos.items())} would now be one patient's, "
                f"and a split is never moved; prepare into a new folder, or here {cause}"
            )
    return assign_splits(sources, val, test, {group: next(iter(videos)) for group, videos in found.items()})
