"""The `colofast` command. Each command imports torch inside its function, so that `--help` answers at once."""

from collections.abc import Sequence

import typer
from safetensors import SafetensorError  # what a full disk raises there

from colofast.cli import convert, evaluate, generate, info, live, phantom, prepare, train, tune
from colofast.cli.options import part_options, with_options
from colofast.cli.terminal import messages_on_stderr, say
from colofast.extras import MissingExtra, naming_extras
from colofast.options import PrepareOptions, options_of
from colofast.options.evaluation import EvaluationOptions
from colofast.specs import SPECS
from colofast.specs.colodiff import ColoDiffSampling

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")  # in torch's words, on a GPU and on a CPU


def build_app() -> typer.Typer:
    """The commands, for the models that are registered now."""
    training = typer.Typer(help="Train a model on a folder of clips.", no_args_is_help=True, rich_markup_mode=None)
    for spec in SPECS.values():
        training.command(spec.command, help=spec.summary, short_help=spec.summary)(train.train_command(spec))
    app = typer.Typer(
        help="Train and run fast generators of endoscopy video. For research, not for diagnosis.",
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.add_typer(training, name="train")
    for command in (
        generate.generate_command(),
        with_options(live.live, options_of(ColoDiffSampling).values()),
        with_options(prepare.prepare, options_of(PrepareOptions).values()),
        with_options(evaluate.evaluate, options_of(EvaluationOptions).values()),
        convert.convert_command(),
        phantom.phantom,
        with_options(tune.tune, part_options().values()),
        info.info,
    ):
        app.command(short_help=(command.__doc__ or "").partition("\n")[0])(command)  # which is wrapped, not cut
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. A mistake in the input is one line; only a bug has a traceback."""
    try:
        with messages_on_stderr(), naming_extras():
            build_app()(arguments, prog_name="colofast")
    except SystemExit as ending:  # how typer always ends
        return int(ending.code or 0)
    except (ValueError, OSError, FloatingPointError, MissingExtra, SafetensorError) as error:
        say(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not any(text in str(error) for text in _OUT_OF_MEMORY):
            raise
        say("error: out of memory; try a smaller --size, fewer --frames, or a smaller --batch-size or --clips")
    return 1
