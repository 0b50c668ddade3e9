"""Fill a template. The result is one file that holds its styles and scripts, and needs no network.

Templates escape every value, and scripts put names on the page only as text nodes.
"""

import re
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup, escape

from ..._text import duration, escape_controls

# A command's flag with its value, or a setting, which is hard to copy once it is broken across lines.
_FLAG = re.compile(r"(?<![\w-])(--[a-z][\w-]*(?:[ =]\d[\d.]*\b)?|[A-Z]+_[A-Z_]+(?:=\w+)?)")


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(duration=duration, inert=escape_controls, prose=_prose)
    return environment.get_template(template).render(asset=_asset, **values)


def _asset(path: str) -> Markup:
    return Markup(files(__package__).joinpath(path).read_text(encoding="utf-8"))


def _prose(text: str) -> Markup:
    """A sentence, with its flags set as code."""
    return Markup(_FLAG.sub(r"<code>\1</code>", str(escape(escape_controls(text)))))
