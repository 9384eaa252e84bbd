"""`colofast train <model>`. Each model's command has a file of its own."""

import typer

from colofast.cli import train_colodiff, train_depthpilot, train_endogen

app = typer.Typer(help="Train a model on a folder of clips.", no_args_is_help=True, rich_markup_mode=None)
app.command()(train_colodiff.colodiff)
app.command()(train_depthpilot.depthpilot)
app.command()(train_endogen.endogen)
app.command()(train_endogen.tokenizer)
