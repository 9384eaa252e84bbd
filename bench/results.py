"""The results files: <card>.csv, <card>.details.csv with what is reported apart, and <card>.times.csv by part."""

import ast
import csv
import functools
import hashlib
import os
import re
import subprocess
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from bench import cpu
from colofast.files import staged

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "bench" / "results"
KEY = ("case", "shape", "dtype", "mode")
COLUMNS = (*KEY, "provider", "ms", "p20", "p80", "peak_mib", "floor_ms", "error", "device", "torch", "triton", "commit")
DETAIL_COLUMNS = (*KEY, "provider", "host_us", "warmup_s", "sources", "note")
TIME_COLUMNS = (*KEY, "part", "calls", "ms", "commit")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def card(device: torch.device) -> str:
    """A file name for the device: "NVIDIA H100 80GB HBM3" is h100, and "NVIDIA H100 PCIe" is h100-pcie."""
    if device.type == "cpu":
        return cpu.card()
    words = re.findall(r"[a-z0-9]+", device_name(device).lower())
    return "-".join(word for word in words if not re.fullmatch(r"nvidia|geforce|\d+gb|hbm\w+|sxm\w*", word))


def provenance(device: torch.device) -> dict[str, str]:
    """The last four columns. A copy of the source without its git history takes the commit from COLOFAST_COMMIT."""
    commit = os.environ.get("COLOFAST_COMMIT", "")
    if not commit and (ROOT / ".git").exists():
        commit = subprocess.run(
            ["git", "describe", "--always"], cwd=ROOT, capture_output=True, text=True
        ).stdout.strip()
    threads = f"{torch.get_num_threads()} CPU threads ({torch.backends.cpu.get_cpu_capability()})"
    return {
        "device": device_name(device) if device.type == "cuda" else threads,
        "torch": str(torch.__version__),
        "triton": metadata.version("triton") if device.type == "cuda" else "",
        "commit": commit,
    }


@functools.cache
def sources_digest() -> str:
    """Changes with the kernels, their tables and the ops that choose them, but not with Python's comments or layout."""
    code = [
        ast.dump(ast.parse(path.read_text("utf-8")))
        for folder in ("kernels", "colofast/ops")
        for path in sorted((ROOT / folder).glob("*.py"))
    ]
    texts = [
        path.read_text("utf-8")
        for pattern in ("kernels/configs/*.json", "csrc/**/*.h", "csrc/**/*.cpp")
        for path in sorted(ROOT.glob(pattern))
    ]
    return hashlib.sha256("".join(code + texts).encode()).hexdigest()[:10]


def key_of(row: dict[str, Any]) -> tuple[str, ...]:
    return tuple(row[name] for name in KEY)


def details_path(path: Path) -> Path:
    return path.with_suffix(".details.csv")


def times_path(path: Path) -> Path:
    return path.with_suffix(".times.csv")


def read(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text("utf-8").splitlines())) if path.exists() else []


def current_keys(path: Path, provider: str = "colofast") -> set[tuple[str, ...]]:
    """The keys for which `provider` has been measured with the present kernels."""
    rows = read(details_path(path))
    return {key_of(r) for r in rows if r["provider"] == provider and r["sources"] == sources_digest() and not r["note"]}


def replace_rows(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    """Save `rows` in place of those with the same keys, and keep the rest."""
    replace_in(path, COLUMNS, rows)
    replace_in(details_path(path), DETAIL_COLUMNS, rows)


def replace_in(path: Path, columns: Sequence[str], rows: Sequence[dict[str, Any]]) -> None:
    keys = set(map(key_of, rows))
    new = [{name: f"{x:.4g}" if isinstance(x, float) else x for name, x in row.items()} for row in rows]
    merged = [row for row in read(path) if key_of(row) not in keys] + new
    with staged(path, overwrite=True) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(sorted(merged, key=lambda row: row["case"]))
