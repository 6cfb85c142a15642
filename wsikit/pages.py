"""HTML pages that load nothing, and in which users' text stays text."""

import base64
from collections.abc import Callable
from pathlib import Path

import jinja2


def load_template(file: Path, **filters: Callable[..., object]) -> jinja2.Template:
    """Every value is escaped, and a name that was not passed is an error."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(file.parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= filters
    return environment.get_template(file.name)


def image_url(content: bytes, kind: str) -> str:
    """For an `img`'s `src`. `kind` is such as `jpeg` or `svg+xml`."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
