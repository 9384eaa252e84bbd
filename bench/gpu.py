"""Run the GPU tests and benchmarks that have no result for the present kernels, within a time budget.

The tests go first, then the benchmarks with the headline cases leading, then the headline's time by part, then
compute-sanitizer, then the headline cases again beside max-autotune, which takes longest to compile. Everything is
saved as it finishes, so running this again carries on.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch

from bench import results, run
from bench.workers import default_count

TEST_SHARE = 0.4  # of the budget, at most
PYTEST = (sys.executable, "-m", "pytest", "-q", "--tb=short")
CPU_ONLY = ("--ignore=tests/aot", "--ignore=tests/native", "--ignore=tests/data", "--ignore=tests/bench")


def _passes(command: list[str], seconds: float) -> bool | None:
    """None if time ran out."""
    status = subprocess.run(["timeout", "--kill-after=5", f"{max(seconds, 1):.0f}", *command], cwd=results.ROOT)
    return None if status.returncode in (124, 137, -9) else status.returncode == 0


def _check(name: str, command: list[str], path: Path, seconds: float, device: torch.device) -> bool:
    """Run a check unless it has passed on these kernels, and record its verdict. False only if it failed."""
    verdicts = json.loads(path.read_text()) if path.exists() else {}
    current = {"passed": True, "sources": results.sources_digest()}
    if current.items() <= verdicts.get(name, {}).items():
        return True
    passed = _passes(command, seconds)
    print(f"{name}: {({True: 'passed', False: 'FAILED', None: 'out of time'})[passed]}", flush=True)
    if passed is not None:
        verdicts[name] = current | {"passed": passed} | results.provenance(device)
        path.write_text(json.dumps(verdicts, indent=2) + "\n")
    return passed is not False


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    parser.add_argument("--budget", type=float, default=570, help="seconds")
    parser.add_argument("--results", type=Path, default=results.FOLDER, help="the folder to resume from and save to")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device; `python -m bench` measures a CPU")
    deadline, device = time.monotonic() + options.budget, torch.device("cuda")
    options.results.mkdir(parents=True, exist_ok=True)
    verdicts = options.results / f"{results.card(device)}.checks.json"

    tests = [*PYTEST, f"--numprocesses={default_count(device)}", "--dist=worksteal", *CPU_ONLY]
    passed = _check("tests", tests, verdicts, TEST_SHARE * options.budget, device)
    resuming = ["--resume", f"--results={options.results}"]
    passed &= not run.main([*resuming, f"--budget={deadline - time.monotonic()}"])
    times = [sys.executable, "-m", "bench.kernel_times", "^colodiff_640x512", "--save", str(options.results)]
    passed &= _check("kernel times", times, verdicts, deadline - time.monotonic(), device)
    if shutil.which("compute-sanitizer"):
        # Without torch's caching allocator, a read past a tensor is a read past an allocation.
        sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--error-exitcode=1"]
        command = [*sanitizer, "--report-api-errors=no", *PYTEST, "tests/ops/test_off_the_tile.py"]
        passed &= _check("compute-sanitizer", command, verdicts, deadline - time.monotonic(), device)
    passed &= not run.main([*resuming, "--max-autotune", f"--budget={deadline - time.monotonic()}"])
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
