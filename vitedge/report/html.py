"""What every page shares: escaped text, and pictures that lie within the file."""

import base64
import io
import re
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from PIL import Image

from vitedge.support.errors import printable

# A longer name would not fit a phone.
LONGEST_UNBROKEN = 36


def render(template: str, **values: Any) -> str:
    return _pages().get_template(template).render(values)


def data_address(picture: Image.Image | bytes, kind: str = "jpeg") -> str:
    if isinstance(picture, Image.Image):
        picture.save(file := io.BytesIO(), kind, quality=85)
        picture = file.getvalue()
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"


@cache
def _pages() -> Environment:
    pages = Environment(
        loader=PackageLoader("vitedge.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    pages.filters.update(with_code=_with_code, unbroken=_unbroken)
    return pages


def _with_code(text: str) -> Markup:
    """What stands between backticks is set as code."""
    parts = enumerate(re.split(r"`([^`]+)`", printable(text)))
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(part) if at % 2 else escape(part) for at, part in parts)


def _unbroken(text: str) -> Markup:
    """No name is parted at a hyphen."""
    parts = enumerate(
        re.split(rf"(?<!\S)(?=\S*-)(\S{{2,{LONGEST_UNBROKEN}}})(?!\S)", printable(text))
    )
    name = Markup('<span class="unbroken">{}</span>')
    return Markup().join(name.format(part) if at % 2 else escape(part) for at, part in parts)
