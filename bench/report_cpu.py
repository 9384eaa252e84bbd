"""The report's tables for a CPU, with the instruction sets side by side."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from bench.cpu import STANDARD_THREADS
from bench.tables import Comparison, comparisons, number, provenance, table, time_tables

TITLES = {"avx512": "AVX-512", "avx2": "AVX2", "portable": "Portable"}
FILE_NAME = re.compile(rf"cpu-(?P<set>{'|'.join(TITLES)})(-threads-(?P<threads>\d+))?")
HEADLINE = (  # case, a part of the shape, mode
    ("colodiff_640x512", "", "sample"),
    ("vae_decode_640x512", "", "forward"),
    ("vae_encode_640x512", "", "forward"),
    ("svd_unet", "unet=svd", "forward"),
    ("svd_decode", "", "forward"),
    ("depthpilot_256", "", "sample"),
    ("tokenizer_decode", "", "forward"),
    ("timestream_attention", "P=1280", "forward"),
    ("kan_linear", "rows=4500", "forward"),
)
Key = tuple[str, str, str]  # case, shape, mode
Columns = dict[str, dict[Key, Comparison]]  # by the title of an instruction set


def _by_key(path: Path) -> dict[Key, Comparison]:
    return {(c.case, c.shape, c.mode): c for c in comparisons(path)}


def standard_files(folder: Path) -> dict[str, Path]:
    return {title: path for name, title in TITLES.items() if (path := folder / f"cpu-{name}.csv").exists()}


def _columns(folder: Path) -> tuple[Columns, list[Key]]:
    columns = {title: _by_key(path) for title, path in standard_files(folder).items()}
    return columns, sorted(dict.fromkeys(key for found in columns.values() for key in found), key=lambda key: key[0])


def _side_by_side(
    columns: Columns, keys: Sequence[Key], names: Sequence[str], cells: Callable[[Comparison], list[str]]
) -> str:
    """For each instruction set, our time and then the columns that `cells` fills."""
    header = ["Case", "Shape", *(name for title in columns for name in (f"{title}, ms", *names))]
    rows = []
    for key in keys:
        row = [f"`{key[0]}` {key[2]}", key[1]]
        for found in columns.values():
            row += cells(found[key]) if key in found else ["-"] * (1 + len(names))
        rows.append(row)
    return table(header, rows)


def _named(c: Comparison, rival: str) -> str:
    return f"{c.speed_up(rival)} {rival}" if rival else "-"


def _full_cells(c: Comparison) -> list[str]:
    if "colofast" not in c.rows:
        return ["-" if "yardstick" in c.case else "**failed**", f"{number(c.ms('eager'))} ms", "-", "-"]
    other = c.fastest_rival("eager", "compiled")
    return [number(c.ms("colofast")), c.speed_up("eager"), c.speed_up("compiled"), _named(c, other)]


def headline(folder: Path) -> str:
    columns, keys = _columns(folder)
    chosen = [key for case, shape, mode in HEADLINE for key in keys if (case, mode) == key[::2] and shape in key[1]]
    body = _side_by_side(
        columns, chosen, ["Speed-up"], lambda c: [number(c.ms("colofast")), _named(c, c.fastest_rival())]
    )
    return f"On {STANDARD_THREADS} CPU threads in fp32, against the fastest rival:\n\n{body}"


def _losses(title: str, found: dict[Key, Comparison]) -> str:
    lost = [f"`{c.case}` {c.mode} at {c.shape}" for c in found.values() if c.loses_to("eager")]
    return f"- {title}: {len(lost) or 'none'} of {len(found)}" + (": " if lost else "") + "; ".join(lost) + ".\n"


def _threads_table(folder: Path) -> str:
    """Our time at each number of threads, for the workloads that were measured at more than one."""
    times: dict[tuple[Key, str], dict[int, float]] = {}
    for path in sorted(folder.glob("cpu-*.csv")):
        if name := FILE_NAME.fullmatch(path.stem):
            for key, c in _by_key(path).items():
                times.setdefault((key, name["set"]), {})[int(name["threads"] or STANDARD_THREADS)] = c.ms("colofast")
    times = {row: own for row, own in sorted(times.items()) if len(own) > 1}
    counts = sorted({count for own in times.values() for count in own})
    rows = [
        [f"`{case}` {mode}", shape, TITLES[name]]
        + [f"{number(own[n])} ({number(own[min(own)] / own[n], '{:.2f}x')})" if n in own else "-" for n in counts]
        for ((case, shape, mode), name), own in times.items()
    ]
    return table(["Case", "Shape", "Instruction set", *(f"{n} thread{'s' * (n > 1)}" for n in counts)], rows)


def sections(folder: Path) -> Iterator[str]:
    files, (columns, keys) = standard_files(folder), _columns(folder)
    if files:
        _, torch, _, commit = provenance(list(files.values()))
        yield (
            f"## {STANDARD_THREADS} CPU threads\n\ntorch {torch}; commit {commit}; fp32. After our time come our "
            "speed-ups over eager, compiled and the fastest other rival.\n"
        )
        yield "Rows more than 5% slower than eager:\n\n" + "".join(_losses(*column) for column in columns.items())
        yield _side_by_side(columns, keys, ["Eager", "Compiled", "Other"], _full_cells)
    if threads := _threads_table(folder):
        yield f"## Speed against threads\n\nOur time in ms, and its speed-up over the fewest threads.\n\n{threads}"
    for title, path in files.items():
        if profiles := time_tables(path):
            yield from (f"## Profiles on {title}\n", *profiles)
