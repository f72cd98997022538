"""The arguments that several commands share, and the flags for the API's groups of options."""

from collections.abc import Callable
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from vitedge.api.shared.flags import Flag, flags_of, with_parameters

MODEL_HELP = "A timm name, a Hugging Face id or folder, torchvision:NAME, or a vitedge bundle."
ModelName = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]
Bundle = Annotated[Path, Argument(metavar="BUNDLE", help="A bundle, or its run folder.")]
DATA_HELP = "Class folders, train/ and val/, or images with a table of labels."
Data = Annotated[Path, Option(metavar="DIR", help=DATA_HELP)]
Out = Annotated[Path, Option(metavar="DIR", help="The run folder to write.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each of its `**options`, which then hold what the API takes."""
    flags = {name: each for name, each in flags_of(command).items() if not each[1].only_in_python}

    def run(**given: Any) -> None:
        for name, (_, flag) in flags.items():
            if flag.default is True:
                given[name] = not given[name]
            elif flag.each:
                given[name] = given[name] or flag.default
            elif flag.parse and given[name] is not None:
                given[name] = flag.parse(flag.spelled(name), given[name])
        command(**given)

    run.__name__, run.__doc__ = command.__name__, command.__doc__
    parameters = [_parameter(name, kind, flag) for name, (kind, flag) in flags.items()]
    vars(run)["__signature__"] = with_parameters(command, parameters)
    return run


def _parameter(name: str, kind: Any, flag: Flag) -> Parameter:
    kind, default, text = flag.typed or kind, flag.default, flag.help
    if flag.each:
        listed = default if isinstance(default, str) else ", ".join(default)
        kind, default, text = list[str] | None, None, f"{text} [default: {listed}]"
    spelled = flag.spelled(name) + f"/--no-{name}" * flag.is_switch
    option = Option(spelled, metavar=flag.metavar or None, help=text)
    default = False if default is True else default
    annotation = Annotated[kind, option]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
