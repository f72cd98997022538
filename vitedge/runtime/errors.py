"""Expected failures. Each message names the cause and a remedy."""


class VitedgeError(Exception):
    """The work failed."""

    exit_code = 1


class InputError(VitedgeError):
    """A path, model, recipe or option cannot be used."""

    exit_code = 2


def first_line(error: BaseException) -> str:
    """The gist of another library's error, short enough to quote in ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".: ") if lines else type(error).__name__


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that it cannot steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
