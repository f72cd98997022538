"""Write docs/commands.md from the command line itself, so that the two cannot part."""

from collections import defaultdict
from pathlib import Path

import typer

from vitedge.cli import app

PAGE = Path(__file__).parents[1] / "docs/commands.md"
OPENING = """\
<!-- Written by `make docs`. Change vitedge/cli.py or vitedge/commands/options.py instead. -->
# Commands

`vitedge COMMAND --help` has an example and the options of one command. [Your model](models.md)
lists the forms of MODEL, and [results](results.md) has the exit codes.
"""


def reference() -> str:
    commands, takers = typer.main.get_command(app).commands, defaultdict(list)
    lines = [OPENING, "| Command | What it does |", "|---|---|"]
    for name, command in commands.items():
        needed = [x for x in command.params if x.required or x.param_type_name == "argument"]
        lines.append(_row(" ".join([name, *map(_spelled, needed)]), command.help))
        for option in (each for each in command.params if each not in needed):
            takers[_row(_spelled(option), _explained(option))].append(name)
    lines += ["", "## Options", "", "| Option | Meaning | Commands |", "|---|---|---|"]
    lines += [f"{row} {', '.join(names)} |" for row, names in sorted(takers.items())]
    return "\n".join(lines) + "\n"


def _spelled(parameter) -> str:
    flags = parameter.opts if parameter.param_type_name == "option" else []
    return " ".join(filter(None, [*flags, parameter.metavar]))


def _explained(option) -> str:
    default = option.default
    if default is None or isinstance(default, bool):
        return option.help
    said = " ".join(map(str, default)) if isinstance(default, tuple) else default
    return f"{option.help} [default: {said}]"


def _row(code: str, text: str) -> str:
    """Markdown's dialects differ on a bar in a table's code, so slashes part the choices."""
    return f"| `{code.replace('|', '/')}` | {text} |"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
