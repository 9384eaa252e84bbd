"""The report's tables and plots for a GPU."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from bench.tables import Comparison, comparisons, number, provenance, table, time_tables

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


def _cells(c: Comparison) -> list[str]:
    ours, eager = (c.rows.get(name, {}) for name in ("colofast", "eager"))
    peaks = [number(float(row.get("peak_mib") or "nan"), "{:.0f}") for row in (ours, eager)]
    return [
        c.shape + ("" if c.dtype == "float16" else f", {c.dtype}"),
        c.mode,
        *(number(c.ms(name)) for name in ("colofast", "eager", "compiled")),
        f"{number(c.ms(c.fastest_rival()))} {c.fastest_rival()}",
        c.speed_up(c.fastest_rival()),
        number(float(ours.get("floor_ms") or "nan") / c.ms("colofast"), "{:.0%}"),
        "{} ({})".format(*peaks),
    ]


def _plot(case: str, found: list[Comparison], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    found = sorted((c for c in found if "colofast" in c.rows), key=lambda c: (c.mode, c.ms("colofast")))
    figure = Figure(figsize=(9, 1.2 + 0.26 * len(found)), layout="constrained")
    axes = figure.subplots()
    labels = [" ".join(_cells(c)[:2]) for c in found]
    for provider, marker in ("eager", "s"), ("compiled", "^"), ("colofast", "o"):
        axes.plot([c.ms(provider) for c in found], labels, marker, label=provider)
    axes.plot([c.ms(c.fastest_rival()) for c in found], labels, "kx", label="fastest rival")
    axes.set(xscale="log", xlabel="milliseconds", title=case)
    axes.grid(alpha=0.3)
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    path.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": case}):  # small, and the same each time
        figure.savefig(path, metadata={"Date": None})


def sections(path: Path, docs: Path) -> Iterator[str]:
    device, torch, triton, commit = provenance([path])
    yield f"## {device}\n\ntorch {torch}{f', Triton {triton}' if triton else ''}; commit {commit}. Times are in ms.\n"
    for case, group in itertools.groupby(comparisons(path), lambda c: c.case):
        found = list(group)
        yield f"### `{case}`\n\n{table(HEADER, [_cells(c) for c in found])}"
        for c in (c for c in found if "fp8" in case and "colofast" in c.rows):
            yield f"At {c.shape}, the error against half precision is {float(c.rows['colofast']['error']):.1%}.\n"
        yield from time_tables(path, case)
        if case in PLOTTED and len(found) > 4:
            _plot(case, found, docs / "plots" / f"{path.stem}-{case}.svg")
            yield f"![{case} on {device}, from the smallest size to the largest](plots/{path.stem}-{case}.svg)\n"


def headline(path: Path) -> str:
    found, rows = comparisons(path), []
    for case, shape, mode in HEADLINE:
        matches = (c for c in found if (c.case, c.mode) == (case, mode) and shape in c.shape and "colofast" in c.rows)
        if c := next(matches, None):
            cells = _cells(c)
            rows.append([f"`{case}` {mode}", cells[0], cells[2], cells[3], cells[5], cells[6]])
    header = ("Case", "Shape", "colofast, ms", "Eager, ms", "Fastest rival, ms", "Speed-up")
    return f"Measured on {provenance([path])[0]}:\n\n{table(header, rows)}"
