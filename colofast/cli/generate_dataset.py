"""`colofast generate` with `--per-class` or `--balance`, for a whole dataset."""

from colofast.cli.options import Request, parse_device, parse_labels
from colofast.cli.terminal import say
from colofast.extras import require
from colofast.options import DatasetOptions, options_of


def write_dataset(request: Request, asked: DatasetOptions, model: str, device: str | None) -> None:
    from colofast.store import trace_lineage
    from colofast.synthesis import generate_dataset
    from colofast.synthesis.copies import open_source
    from colofast.synthesis.folder import SyntheticFolder
    from colofast.synthesis.makers import label_attributes
    from colofast.training.processes import join_processes

    if asked.copy_check:
        require("data")
    SyntheticFolder(request.output, request.overwrite)  # refuses a taken folder before the model has loaded
    real = asked.balance or asked.source
    source = open_source(real, trace_lineage(model)) if real else None
    processes, _ = join_processes(parse_device(device))  # first: it makes each one's own GPU the current one
    pipe = request.load()
    declared = options_of(pipe.spec.sampling)
    sampling = {
        name: value
        for name, value in request.sampling(pipe).arguments().items()
        if not (name in declared and declared[name].is_per_clip)
    }
    sampling["sampler"] = request.given.get("sampler")  # not the default in its place: a stopped dataset has its own
    generate_dataset(
        pipe,
        request.output,
        model=model,
        per_class=asked.per_class,
        balance=asked.balance is not None,
        source=source,
        by=asked.by or (),
        label=parse_labels(request.labels, label_attributes(pipe, source)),
        seed=request.seed,
        batch_size=asked.batch_size,
        lossless=asked.lossless,
        fps=request.fps,
        copy_check=asked.copy_check,
        overwrite=request.overwrite,
        progress=request.progress,
        **sampling | dict(request.shape),
    )
    if processes.is_main_process:
        say(f"{request.output} is finished; its manifest.csv lists its synthetic clips")
    processes.end_training()  # closes the process group
