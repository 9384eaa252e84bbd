"""The `colofast` command. Each command imports torch inside its function, so that `--help` answers at once."""

from collections.abc import Sequence

import typer
from safetensors import SafetensorError  # what a full disk raises there

from colofast.cli import convert, evaluate, generate, info, live, phantom, prepare, train
from colofast.cli.terminal import messages_on_stderr, say

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")  # in torch's words, on a GPU and on a CPU

app = typer.Typer(
    help="Train and run fast generators of endoscopy video. For research, not for diagnosis.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(generate.generate)
app.command()(live.live)
app.command()(prepare.prepare)
app.add_typer(train.app, name="train")
app.command()(evaluate.evaluate)
app.command()(convert.convert)
app.command()(phantom.phantom)
app.command()(info.info)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. A mistake in the input is one line; only a bug has a traceback."""
    try:
        with messages_on_stderr():
            app(arguments, prog_name="colofast")
    except SystemExit as ending:  # how typer always ends
        return int(ending.code or 0)
    except (ValueError, OSError, FloatingPointError, SafetensorError) as error:
        say(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not any(text in str(error) for text in _OUT_OF_MEMORY):
            raise
        say("error: out of memory; try a smaller --size, fewer --frames, or a smaller --batch-size or --clips")
    return 1
