"""A results file as comparisons between providers, and Markdown tables of them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bench import results

SLACK = 1.05  # we lose to a rival when we take more than this many times as long


class Comparison(NamedTuple):
    case: str
    shape: str
    dtype: str
    mode: str
    rows: dict[str, dict[str, str]]  # by provider, of those that have a time

    def ms(self, provider: str) -> float:
        return float(self.rows[provider]["ms"]) if provider in self.rows else math.nan

    def fastest_rival(self, *but: str) -> str:
        rivals = (name for name in self.rows if not name.startswith("colofast") and name not in but)
        return min(rivals, key=self.ms, default="")

    def loses_to(self, rival: str) -> bool:
        return self.ms("colofast") > SLACK * self.ms(rival)

    def speed_up(self, rival: str) -> str:
        """In bold where we lose."""
        return number(self.ms(rival) / self.ms("colofast"), "**{:.2f}x**" if self.loses_to(rival) else "{:.2f}x")


def comparisons(path: Path) -> list[Comparison]:
    grouped: dict[tuple[str, ...], dict[str, dict[str, str]]] = {}
    for row in results.read(path):
        timed = grouped.setdefault(results.key_of(row), {})
        if row["ms"]:
            timed[row["provider"]] = row
    return [Comparison(case, shape, dtype, mode, rows) for (case, shape, dtype, mode), rows in grouped.items()]


def number(value: float, form: str = "{:.3g}") -> str:
    return "-" if math.isnan(value) else f"{value:.0f}" if value >= 999.5 else form.format(value)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Without its empty columns."""
    kept = [index for index in range(len(header)) if any(row[index].strip("-() ") for row in rows)]
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(line[index] for index in kept) + " |\n" for line in lines) if kept else ""


def provenance(paths: Sequence[Path]) -> list[str]:
    """The devices, torch and Triton versions and commits of these files' rows."""
    rows = [row for path in paths for row in results.read(path)]
    return [", ".join(sorted({row[name] for row in rows})) for name in results.COLUMNS[-4:]]


def time_tables(path: Path, case: str | None = None) -> list[str]:
    """The profiles saved beside a results file: those of one case, or all."""
    profiles: dict[tuple[str, ...], list[dict[str, str]]] = {}
    for row in results.read(results.times_path(path)):
        if case in (None, row["case"]):
            profiles.setdefault(results.key_of(row), []).append(row)
    texts = []
    for (name, shape, _, mode), parts in profiles.items():
        whole = sum(float(part["ms"]) for part in parts)
        cells = [[p["part"], p["calls"], number(float(p["ms"])), f"{float(p['ms']) / whole:.1%}"] for p in parts]
        title = f"Where the time of `{name}` {mode} at {shape} goes, in one profiled call at {parts[0]['commit']}"
        texts.append(
            f"{title}:\n\n" + table(("Part", "Calls", "ms", "Share"), [*cells, ["Whole", "", number(whole), "100%"]])
        )
    return texts
