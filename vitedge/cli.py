"""The command line: what each command takes. Results go to stdout, and all else to stderr.

Each command lives beside its function in `commands/`, and loads only once it runs.
"""

import logging
import os
import shutil
import sys
import warnings
from importlib import import_module
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer
from typer.core import TyperCommand

from vitedge.commands import options
from vitedge.commands.options import Flag, flags_in
from vitedge.runtime.errors import VitedgeError, escape_unencodable_output, printable
from vitedge.support import defaults
from vitedge.version import __version__

MISSED_BUDGET = 3
MODEL_HELP = "A timm name, a Hugging Face id or folder, torchvision:NAME, or a vitedge bundle."
DATA_HELP = "Class folders, images with a table of labels or with masks, or good parts alone."
REQUIRED = Parameter.empty
# These libraries read their level as they are imported.
ONLY_ERRORS = {"TORCH_LOGS": "-all", "TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error"}
# For each command, an example and its main options. With None, all are.
USUAL = {
    "finetune": (
        "facebook/dinov2-small --data parts --out runs/parts",
        "--group-by --ok-class --max-escape --max-false-rejects --size --roi",
    ),
    "compress": (
        "runs/parts --data parts --max-drop 1 --out runs/small",
        "--recipe --max-drop --target --device",
    ),
    "search": (
        "runs/parts --data parts --max-drop 1 --out runs/fast",
        "--max-drop --max-latency --time-budget --target --device",
    ),
    "predict": ("runs/parts photo.jpg", "--json --maps"),
    "evaluate": ("runs/parts --data new-parts", "--json --device"),
    "compare": (
        "runs/parts runs/small --data new-parts --max-drop 0.5",
        "--max-drop --out --json",
    ),
    "benchmark": ("runs/parts runs/small", "--threads --device --duration --json"),
    "export": (
        "runs/parts --target openvino --out runs/openvino",
        "--target --precision --calibration --data",
    ),
    "pack": ("runs/parts --for cpp --out parts-cpp", None),
    "drift": ("runs/guarded this-week", None),
    "inspect": ("facebook/dinov2-small", "--data --out --json"),
    "report": ("runs/small runs/fast --out compared.html", None),
    "recipes": ("fast", None),
    "doctor": ("", None),
    "cache": ("", None),
    "demo": ("", None),
}

app = Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"vitedge {__version__}")
        raise Exit


@app.callback()
def vitedge_command(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Make Vision Transformers fit edge devices, and measure what it cost.

    Start with `vitedge demo`. For your own images, `finetune` makes a model, `search` makes it
    fast, and `predict` runs it. `vitedge COMMAND --help` has an example of each.

    Exit codes: 0 success, 1 failure, 2 bad usage or input, 3 a missed budget, or drift.
    """


class _Command(TyperCommand):
    """Its `--help` leads with an example and the options that most people need."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        assert self.name
        example, main = USUAL[self.name]
        with formatter.section("Example"):
            formatter.write(f"  vitedge {self.name} {example}".rstrip() + "\n")
        sections: dict[str, list[Any]] = {"Arguments": [], "Options": [], "More options": []}
        for each in self.get_params(ctx):
            is_main = each.required or main is None or each.opts[0] in main.split()
            title = "Options" if is_main else "More options"
            is_argument = each.param_type_name == "argument"
            sections["Arguments" if is_argument else title].append(each.get_help_record(ctx))
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


def _command(name: str, summary: str, group: Any, *own: Parameter) -> None:
    """`NAME_command` is given its `own` arguments, and a value for each option of the `group`.

    It says whether to exit as for a missed budget.
    """
    flags = {
        key: x for key, x in (flags_in(group) if group else {}).items() if not x[1].only_in_python
    }

    def run(**given: Any) -> None:
        for key, (_, flag) in flags.items():
            if flag.default is True:
                given[key] = not given[key]
            elif flag.each:
                given[key] = given[key] or flag.default
            elif flag.parse and given[key] is not None:
                given[key] = flag.parse(flag.spelled(key), given[key])
        if "data" in given:
            import_module("vitedge.commands.preflight").refuse_early(name, given)
        if getattr(import_module(f"vitedge.commands.{name}"), f"{name}_command")(**given):
            raise Exit(MISSED_BUDGET)

    vars(run)["__signature__"] = Signature([*own, *(_flag(key, *flags[key]) for key in flags)])
    app.command(name, cls=_Command, help=summary)(run)


def _parameter(name: str, kind: Any, spelling: Any, default: Any = REQUIRED) -> Parameter:
    annotation = Annotated[kind, spelling]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _argument(name: str, kind: Any, metavar: str, text: str, default: Any = REQUIRED) -> Parameter:
    return _parameter(name, kind, Argument(metavar=metavar, help=text), default)


def _path(name: str, metavar: str, text: str, default: Any = REQUIRED) -> Parameter:
    return _parameter(name, Path, Option(metavar=metavar, help=text), default)


def _flag(name: str, kind: Any, flag: Flag) -> Parameter:
    kind, default, text = flag.typed or kind, flag.default, flag.help
    if flag.each:
        listed = default if isinstance(default, str) else ", ".join(default)
        kind, default, text = list[str] | None, None, f"{text} [default: {listed}]"
    spelled = flag.spelled(name) + f"/--no-{name}" * flag.is_switch
    option = Option(spelled, metavar=flag.metavar or None, help=text)
    return _parameter(name, kind, option, False if default is True else default)


MODEL = _argument("model", str, "MODEL", MODEL_HELP)
BUNDLE = _argument("bundle", Path, "BUNDLE", "A bundle, or its run folder.")
DATA, OUT = _path("data", "DIR", DATA_HELP), _path("out", "DIR", "The run folder to write.")
JSON = _parameter("as_json", bool, Option("--json", help="Print JSON."), False)

# In the order of `--help`.
_command(
    "finetune",
    "Teach a model your classes, your good parts or your masks.",
    options.FinetuneOptions,
    MODEL,
    DATA,
    OUT,
)
_command(
    "compress",
    "Compress a model, and measure it beside CNN baselines.",
    options.CompressOptions,
    MODEL,
    DATA,
    OUT,
)
_command(
    "search",
    "Find the fastest model within your accuracy budget.",
    options.SearchOptions,
    MODEL,
    DATA,
    OUT,
)
_command(
    "export",
    "Write a model as a bundle, as it is or in another precision.",
    options.ExportOptions,
    MODEL,
    OUT,
)
_command(
    "evaluate",
    "Measure a model's accuracy, on images or clips.",
    options.EvaluateOptions,
    MODEL,
    DATA,
    JSON,
)
_command(
    "compare",
    "Show what a new model changes against an old one.",
    options.CompareOptions,
    _argument("old", str, "OLD", MODEL_HELP),
    _argument("new", str, "NEW", "The model that is to replace it."),
    _path("data", "DIR", "Your images, with or without labels."),
    JSON,
)
_command(
    "predict",
    "Run a bundle on images or clips.",
    options.PredictOptions,
    BUNDLE,
    _argument("images", list[Path], "FILE_OR_DIR...", "Images, clips, or folders of them."),
    JSON,
)
_command(
    "pack",
    "Write just what a device needs of a bundle.",
    options.PackOptions,
    BUNDLE,
    _parameter(
        "kind", str, Option("--for", metavar="python|cpp|deepstream", help="What will run it.")
    ),
    _path("out", "DIR", "A new folder to write."),
    JSON,
)
_command(
    "drift",
    "Say whether new images differ from a bundle's training images.",
    options.ThreadOptions,
    BUNDLE,
    _argument("images", list[Path], "FILE_OR_DIR...", "About 100, or more."),
    JSON,
)
_command(
    "benchmark",
    "Time models against each other, and under a sustained load.",
    options.BenchmarkOptions,
    _argument("models", list[str], "MODEL...", MODEL_HELP),
    JSON,
)
_command(
    "inspect",
    "Show a model's size and blocks, and look inside it.",
    options.InspectOptions,
    MODEL,
    JSON,
)
_command(
    "report",
    "Compare finished runs, or write one in another format.",
    options.ReportOptions,
    _argument("runs", list[Path], "RUN...", "Run folders, or results files."),
    _path("out", "FILE", "Ending in .html, .md, .csv, .json, .png or .svg."),
)
_command(
    "recipes",
    "List the recipes that ship with vitedge.",
    None,
    _argument("name", str | None, "[NAME]", "Print this one, to start your own from.", None),
)
_command(
    "doctor",
    "Show what is installed, and which targets work.",
    options.DeviceOptions,
    JSON,
)
_command(
    "cache",
    "Show the cache's size, or clear it.",
    None,
    _parameter("clear", bool, Option("--clear", help="Delete all that is not in use."), False),
)
_command(
    "demo",
    "Draw sample images, and run the whole job on them.",
    None,
    OUT.replace(default=Path(defaults.DEMO_FOLDER)),
)


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        kind = "warning: " if record.levelno >= logging.WARNING else ""
        return kind + printable(record.getMessage())


class _EachWarningOnce(logging.Filter):
    """A warning is given as soon as it is known, and the results then hold it too."""

    def __init__(self) -> None:
        super().__init__()
        self._given: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self._given
        if record.levelno >= logging.WARNING:
            self._given.add(record.getMessage())
        return is_new


def _quieten_libraries() -> None:
    """Their warnings are for those who call them. `python -W default -m vitedge` shows them."""
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
        logging.getLogger().addHandler(logging.NullHandler())
        for name, value in ONLY_ERRORS.items():
            os.environ.setdefault(name, value)


def main(arguments: list[str] | None = None) -> None:
    escape_unencodable_output()
    _quieten_libraries()
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter())
    handler.addFilter(_EachWarningOnce())
    log = logging.getLogger("vitedge")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="vitedge")
    except VitedgeError as error:
        _fail(error)
    except OSError as error:
        remedy = "Mend that and run the same command again; finished work is kept."
        _fail(VitedgeError(f"{_cause_of(error)}. {remedy}"))


def _cause_of(error: OSError) -> str:
    """A copy of a folder lists every file that failed, with its source and its destination."""
    is_listed = isinstance(error, shutil.Error) and isinstance(error.args[0], list)
    return str(error.args[0][0][2] if is_listed else error)


def _fail(error: VitedgeError) -> None:
    print(error.for_terminal(), file=sys.stderr)
    sys.exit(error.exit_code)
