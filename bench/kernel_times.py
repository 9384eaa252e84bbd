"""Where a workload's time goes: by kernel on a GPU, by operator on a CPU, and by part on either."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch.autograd import DeviceType

from bench import cpu, results
from bench.measure import compiler_settings
from bench.registry import Scale
from bench.run import workloads_by_key
from bench.timing import release_memory
from colofast.tuning.calls import Call
from colofast.tuning.timing import seconds_of

# A kernel or operator belongs to the first part whose pattern is in its name.
PARTS = {
    "GELU and rounding to fp8": r"_to_fp8_|aten::gelu",
    "Transformer norms": r"modulated_norm|layer_norm",
    "Fused attention across frames": r"timestream",
    "Attention": r"attention|add_embedding|sdpa|flash|fmha",
    "Decoder norms, sums and uint8": r"group_norm|batch_norm|residual_add|to_uint8",
    "Convolutions": r"conv(?!ert)|fprop|dgrad|wgrad|nhwc",
    "Matrix products": r"gemm|gemv|nvjet|cutlass|splitk|aten::(add|b|_scaled_)?mm|::(_mkl)?_?linear(_pointwise)?$",
    "Copies": r"memcpy|copy",
    "Other kernels": r"",
}
REST = "Host and waiting, less overlap"


class Timed(NamedTuple):
    name: str
    calls: int | None
    ms: float


def profile(call: Call, device: torch.device) -> tuple[list[Timed], float]:
    """One warm call's kernels, slowest first, and its whole time in ms."""
    call()
    call()
    with torch.profiler.profile() as profiler:
        whole = 1000 * seconds_of(call, device)[1]
    on_gpu = device.type == "cuda"
    kernels = [
        Timed(event.key, event.count, (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1000)
        for event in profiler.key_averages()
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU) and not event.is_user_annotation
    ]
    return sorted(kernels, key=lambda kernel: -kernel.ms), whole


def by_part(kernels: Sequence[Timed], whole: float) -> list[Timed]:
    """The parts, slowest first, and then the rest, so that they add up to `whole`."""
    parts: dict[str, list[Timed]] = {}
    for kernel in kernels:
        part = next(part for part, pattern in PARTS.items() if re.search(pattern, kernel.name, re.IGNORECASE))
        parts.setdefault(part, []).append(kernel)
    sums = [Timed(part, sum(k.calls or 0 for k in own), sum(k.ms for k in own)) for part, own in parts.items()]
    return [*sorted(sums, key=lambda part: -part.ms), Timed(REST, None, whole - sum(k.ms for k in kernels))]


def _show(title: str, rows: Sequence[Timed]) -> None:
    print(title)
    for row in rows:
        name = re.sub(r"void |at::native::|\(anonymous namespace\)::", "", row.name)
        print(f"{row.ms:9.3f} ms {f'{row.calls}x' if row.calls else '':>7} {name[:130]}", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.kernel_times", description=__doc__)
    parser.add_argument("pattern", help="a regular expression for 'case shape dtype mode'")
    parser.add_argument("--provider", default="colofast")
    parser.add_argument("--most", type=int, default=25, help="kernels to list")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to exercise the harness")
    parser.add_argument(
        "--save", nargs="?", type=Path, const=results.FOLDER, metavar="FOLDER", help="keep the parts for bench.report"
    )
    cpu.add_options(parser)
    options = parser.parse_args(arguments)
    cpu.apply_options(options, "bench.kernel_times", arguments)
    if options.save and (options.provider != "colofast" or (options.small and options.save == results.FOLDER)):
        parser.error("only colofast's times at the real sizes are saved with the results")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    scale: Scale = "small" if options.small else "gpu" if device.type == "cuda" else "cpu"
    if options.save and scale == "cpu" and (reason := cpu.unfairness()):
        parser.error(f"these times cannot be saved: {reason}")
    if device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # rivals capture graphs on the current stream
    workloads = [own for key, own in workloads_by_key(scale).items() if re.search(options.pattern, " ".join(key))]
    if not workloads:
        parser.error("nothing matches; `python -m bench --list` names the workloads")

    for workload in workloads:
        if options.provider in (providers := workload.build(device)):
            with compiler_settings(workload, device):
                kernels, whole = profile(providers[options.provider](), device)
            parts = by_part(kernels, whole)
            _show(f"{' '.join(workload.key)}: {whole:.2f} ms", parts)
            _show("The slowest kernels:", kernels[: options.most])
            if options.save:
                common = dict(zip(results.KEY, workload.key, strict=True)) | results.provenance(device)
                rows = [common | {"part": part.name, "calls": part.calls, "ms": part.ms} for part in parts]
                path = results.times_path(options.save / f"{results.card(device)}.csv")
                results.replace_in(path, results.TIME_COLUMNS, rows)
        del providers
        release_memory()


if __name__ == "__main__":
    main()
