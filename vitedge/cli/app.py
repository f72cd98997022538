"""Each command is a few lines over the public API, which loads only once a command runs."""

from importlib import import_module
from typing import Annotated

from typer import Exit, Option, Typer

import vitedge

# In the order of `--help`. Each is the function of that name, in the module of that name.
COMMANDS = (
    *("compress", "search", "finetune", "export", "evaluate", "compare", "predict"),
    *("pack", "drift", "benchmark", "inspect", "report", "recipes", "doctor", "cache", "demo"),
)

app = Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"vitedge {vitedge.__version__}")
        raise Exit


@app.callback()
def vitedge_command(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Make Vision Transformers fit edge devices, and measure what it cost.

    Exit codes: 0 success, 1 failure, 2 bad usage or input, 3 a missed budget, or drift.
    """


for name in COMMANDS:
    app.command()(getattr(import_module(f"vitedge.cli.{name}"), name))
