"""A run's findings in Markdown, for a user to paste into a report. It holds no path."""

import math
from collections import Counter

from colofast.kernels import tables
from colofast.tuning.candidates import spelled
from colofast.tuning.saving import is_rehearsal
from colofast.tuning.tuner import Finding, Tuner

HEADER = ("Setting", "Key", "Timed on", "Before", "After", "PyTorch", "Library", "Result")


def outcome(finding: Finding) -> str:
    unchanged = "out of time" if finding.is_cut_short else "unchanged"
    rejected = ", ".join(f"{count} {reason}" for reason, count in finding.rejected.items())
    result = unchanged if finding.winner is None else f"now {spelled(finding.winner)}"
    return result + (f" (of {finding.tried}: {rejected})" if rejected else "")


def _cells(finding: Finding) -> list[str]:
    first, *others = finding.cases
    times = finding.before, finding.after, finding.pytorch, finding.library
    return [
        finding.name,
        finding.key,
        f"{first.op} {first.shape}" + (f" and {len(others)} more" if others else ""),
        *("" if math.isnan(ms) else f"{ms:.4g}" for ms in times),
        outcome(finding),
    ]


def markdown(tuner: Tuner, subject: str) -> str:
    """`subject` says what was tuned for."""
    lines = [
        f"Tuned for {subject} on {tables.card(tuner.device)}; {tables.versions()}. Times are in ms for a call.",
        "",
    ]
    if is_rehearsal():
        lines += ["This is the null GPU: the times mean nothing, and nothing is saved.", ""]
    rows = [HEADER, ["---"] * len(HEADER), *map(_cells, tuner.findings.values())]
    lines += [f"| {' | '.join(row)} |" for row in rows] if tuner.findings else ["Nothing was measured."]
    for (op, reason), count in Counter((case.op, reason) for case, reason in tuner.skipped).items():
        lines += ["", f"Left out: {op} at {count} of its shapes ({reason})."]
    if tuner.waiting:
        lines += ["", f"Keys that were not reached: {len(tuner.waiting)}."]
    if tuner.unsurveyed:
        lines += ["", f"Shapes that were not looked at: {tuner.unsurveyed}."]
    return "\n".join(lines)
