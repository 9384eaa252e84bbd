"""Make the tables in docs/benchmarks.md and the README, and the plots in docs/plots, from bench/results."""

import re
from pathlib import Path

from bench import report_cpu, report_gpu, results

MARKED = re.compile(r"(<!-- (?P<name>results|headline) -->\n).*?(<!-- end -->)", re.DOTALL)


def write(folder: Path, root: Path) -> None:
    standard = [path for path in folder.glob("*.csv") if len(path.suffixes) == 1]
    cards = sorted(path for path in standard if not path.stem.startswith(("cpu", "host")))
    if not cards and not report_cpu.standard_files(folder):
        raise SystemExit(f"{folder} has no results of a standard run; `python -m bench --threads 2` measures them")
    sections = [section for path in cards for section in report_gpu.sections(path, root / "docs")]
    texts = {
        "results": "\n".join([*sections, *report_cpu.sections(folder)]),
        "headline": report_gpu.headline(cards[0]) if cards else report_cpu.headline(folder),
    }
    for page in root / "docs" / "benchmarks.md", root / "README.md":
        page.write_text(MARKED.sub(lambda m: m[1] + texts[m["name"]] + m[3], page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    write(results.FOLDER, results.ROOT)
