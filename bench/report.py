"""Make the tables in docs/benchmarks.md and the README, and the plots in docs/plots, from bench/results."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bench import results

MARKED = re.compile(r"(<!-- (?P<name>results|headline) -->\n).*?(<!-- end -->)", re.DOTALL)
HEADLINE = (
    ("colodiff_640x512", "", "sample"),
    ("colodiff_640x512_fp8", "", "sample"),
    ("colodiff_stream_640x512", "", "sample"),
    ("colodiff_128", "", "sample"),
    ("vae_decode_640x512", "", "forward"),
    ("train_colodiff", "", "train"),
    ("endogen_b1", "", "sample"),
    ("train_endogen", "", "train"),
    ("timestream_attention", "B=1 F=16 P=1280 heads=16 dim=64 embed", "forward"),
    ("value_embed_attention", "B=64 N=256 heads=16 dim=64 embed", "forward"),
    ("kan_linear", "width=320", "forward"),
    ("kan_linear", "width=320", "train"),
)
PLOTTED = ("timestream_attention", "value_embed_attention", "kan_linear", "sat_mask", "patched_latte")
HEADER = ("Shape", "Mode", "colofast", "Eager", "Compiled", "Fastest rival", "Speed-up", "Of floor", "Peak MiB (eager)")


class Comparison(NamedTuple):
    case: str
    shape: str
    dtype: str
    mode: str
    rows: dict[str, dict[str, str]]  # by provider, of those that have a time

    def ms(self, provider: str) -> float:
        return float(self.rows[provider]["ms"]) if provider in self.rows else math.nan

    @property
    def fastest_rival(self) -> str:
        return min((name for name in self.rows if not name.startswith("colofast")), key=self.ms, default="")

    @property
    def speed_up(self) -> float:
        return self.ms(self.fastest_rival) / self.ms("colofast")


def comparisons(path: Path) -> list[Comparison]:
    grouped: dict[tuple[str, ...], dict[str, dict[str, str]]] = {}
    for row in results.read(path):
        if row["ms"]:
            grouped.setdefault(results.key_of(row), {})[row["provider"]] = row
    return [Comparison(case, shape, dtype, mode, rows) for (case, shape, dtype, mode), rows in grouped.items()]


def _number(value: float, form: str = "{:.3g}") -> str:
    return "-" if math.isnan(value) else f"{value:.0f}" if value >= 1000 else form.format(value)


def _cells(c: Comparison) -> list[str]:
    ours, eager = (c.rows.get(name, {}) for name in ("colofast", "eager"))
    peaks = [_number(float(row.get("peak_mib") or "nan"), "{:.0f}") for row in (ours, eager)]
    return [
        c.shape + ("" if c.dtype == "float16" else f", {c.dtype}"),
        c.mode,
        *(_number(c.ms(name)) for name in ("colofast", "eager", "compiled")),
        f"{_number(c.ms(c.fastest_rival))} {c.fastest_rival}",
        _number(c.speed_up, "**{:.2f}x**" if c.speed_up < 0.95 else "{:.2f}x"),
        _number(float(ours.get("floor_ms") or "nan") / c.ms("colofast"), "{:.0%}"),
        "{} ({})".format(*peaks),
    ]


def _table(header: tuple[str, ...], rows: list[list[str]]) -> str:
    kept = [index for index in range(len(header)) if any(row[index].strip("-() ") for row in rows)]
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(line[index] for index in kept) + " |\n" for line in lines)


def _plot(case: str, found: list[Comparison], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    found = sorted((c for c in found if "colofast" in c.rows), key=lambda c: (c.mode, c.ms("colofast")))
    figure = Figure(figsize=(9, 1.2 + 0.26 * len(found)), layout="constrained")
    axes = figure.subplots()
    labels = [" ".join(_cells(c)[:2]) for c in found]
    for provider, marker in ("eager", "s"), ("compiled", "^"), ("colofast", "o"):
        axes.plot([c.ms(provider) for c in found], labels, marker, label=provider)
    axes.plot([c.ms(c.fastest_rival) for c in found], labels, "kx", label="fastest rival")
    axes.set(xscale="log", xlabel="milliseconds", title=case)
    axes.grid(alpha=0.3)
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    path.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": case}):  # small, and the same each time
        figure.savefig(path, metadata={"Date": None})


def _time_tables(rows: list[dict[str, str]]) -> Iterator[str]:
    for (_, shape, _, mode), group in itertools.groupby(rows, results.key_of):
        parts = list(group)
        whole = sum(float(part["ms"]) for part in parts)
        cells = [[p["part"], p["calls"], _number(float(p["ms"])), f"{float(p['ms']) / whole:.1%}"] for p in parts]
        table = _table(("Part", "Calls", "ms", "Share"), [*cells, ["Whole", "", _number(whole), "100%"]])
        yield f"Where the time of {mode} at {shape} goes, in one profiled call at {parts[0]['commit']}:\n\n{table}"


def _sections(path: Path, docs: Path) -> Iterator[str]:
    rows = results.read(path)
    device, torch, triton, commit = (", ".join(sorted({row[name] for row in rows})) for name in results.COLUMNS[-4:])
    yield f"## {device}\n\ntorch {torch}{f', Triton {triton}' if triton else ''}; commit {commit}. Times are in ms.\n"
    for case, group in itertools.groupby(comparisons(path), lambda c: c.case):
        found = list(group)
        yield f"### `{case}`\n\n{_table(HEADER, [_cells(c) for c in found])}"
        for c in (c for c in found if "fp8" in case and "colofast" in c.rows):
            yield f"At {c.shape}, the error against half precision is {float(c.rows['colofast']['error']):.1%}.\n"
        yield from _time_tables([row for row in results.read(results.times_path(path)) if row["case"] == case])
        if case in PLOTTED and len(found) > 4:
            _plot(case, found, docs / "plots" / f"{path.stem}-{case}.svg")
            yield f"![{case} on {device}, from the smallest size to the largest](plots/{path.stem}-{case}.svg)\n"


def _headline(path: Path) -> str:
    found, rows = comparisons(path), []
    for case, shape, mode in HEADLINE:
        matches = (c for c in found if (c.case, c.mode) == (case, mode) and shape in c.shape and "colofast" in c.rows)
        if c := next(matches, None):
            cells = _cells(c)
            rows.append([f"`{case}` {mode}", cells[0], cells[2], cells[3], cells[5], cells[6]])
    header = ("Case", "Shape", "colofast, ms", "Eager, ms", "Fastest rival, ms", "Speed-up")
    return f"Measured on {results.read(path)[0]['device']}:\n\n{_table(header, rows)}"


def write(folder: Path, root: Path) -> None:
    paths = sorted((p for p in folder.glob("*.csv") if len(p.suffixes) == 1), key=lambda p: (p.stem == "cpu", p.stem))
    texts = {
        "results": "\n".join(section for path in paths for section in _sections(path, root / "docs")),
        "headline": _headline(paths[0]),
    }
    for page in root / "docs" / "benchmarks.md", root / "README.md":
        page.write_text(MARKED.sub(lambda m: m[1] + texts[m["name"]] + m[3], page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    write(results.FOLDER, results.ROOT)
