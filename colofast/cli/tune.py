"""`colofast tune`."""

from typing import Annotated

import typer

from colofast.cli import options as shared
from colofast.cli.terminal import say
from colofast.options.declaring import as_flag

RECORDING_SHARE = 0.5  # of the budget, at most, for a named model's clip


def tune(
    model: Annotated[
        str | None,
        typer.Option("--model", "-m", help="Tune for this model, as in `generate`. [default: common shapes]"),
    ] = None,
    size: shared.Size = None,
    frames: Annotated[int | None, typer.Option(min=1, help="Frames in a clip. [default: as trained]")] = None,
    budget: Annotated[float, typer.Option(help="Seconds. What is most valuable goes first.")] = 300,
    op: Annotated[list[str] | None, typer.Option(help="Only this op, such as kan_linear; repeat it.")] = None,
    device: shared.Device = None,
    precision: shared.RunPrecision = None,
    fp8: shared.Fp8 = False,
    ship: Annotated[bool, typer.Option("--ship", help="In a checkout: also write kernels/configs.")] = False,
    quiet: shared.Quiet = False,
    **parts: str,
) -> None:
    """Measure which kernels and tile sizes are fastest on this device, and remember them for later runs."""
    if not budget > 0:
        raise ValueError(f"--budget must be a positive number of seconds, not {budget:g}")
    given = {"size": size, "frames": frames, "precision": precision, "fp8": fp8, **parts}
    if model is None and (misplaced := [name for name, value in given.items() if value]):
        raise ValueError(f"{as_flag(misplaced[0])} describes a model's run; name one with --model, or leave it out")
    height, width = (None, None) if size is None else shared.parse_size(size)

    import torch

    from colofast.devices import default_device
    from colofast.tuning import report, saving
    from colofast.tuning.common_cases import common_cases
    from colofast.tuning.model_cases import model_cases
    from colofast.tuning.tuner import Finding, Tuner

    where = shared.parse_device(device) or default_device()
    if where.type not in ("cuda", "cpu"):
        raise ValueError(f"there are no kernels to tune on {where}; use cpu or cuda")
    where = torch.empty(0, device=where).device  # with its index, as the tensors that look up the tables have it
    shipped = saving.shipped_path(where) if ship else None
    pipe = None if model is None else shared.load_pipeline(model, str(where), precision, fp8, **parts)

    tuner = Tuner(where, budget)
    if pipe is None:
        subject, cases = "common shapes", list(common_cases(where))
    else:
        subject = f"{pipe.spec.name} at {f'{width}x{height}' if size else 'its own size'}"
        subject += f", {frames} frames" if frames else ""
        cases = model_cases(pipe, height, width, frames, RECORDING_SHARE * budget)
    present = sorted({case.op for case in cases})
    if unknown := [name for name in op or [] if name not in present]:
        raise ValueError(f"there is no op {unknown[0]!r} to tune here; choose from {', '.join(present)}")

    def show(finding: Finding) -> None:
        if not quiet:
            say(f"{finding.name} {finding.key}: {report.outcome(finding)}")

    try:
        tuner.run([case for case in cases if not op or case.op in op], show)
    finally:  # also after Ctrl-C
        print(report.markdown(tuner, subject))
    if tuner.cache.is_saving and tuner.cache.path.exists():
        say(f"The results are in {tuner.cache.path}; delete that file to go back to the defaults")
    if shipped and not saving.is_rehearsal():
        saving.ship(where)
        say(f"Wrote {shipped}")
