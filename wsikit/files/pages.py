"""HTML pages that load nothing, and in which users' text stays text."""

import base64
import html
import io
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from wsikit.interface.messages import with_flags

if TYPE_CHECKING:
    import jinja2

PICTURE_PX = 640
"""The longer side of a slide in a notebook."""


def load_template(file: Path, **filters: Callable[..., object]) -> "jinja2.Template":
    """Return a template that escapes every value, and refuses a name that was not passed."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(file.parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"with_flags": with_flags} | filters
    return environment.get_template(file.name)


def image_url(content: bytes, kind: str) -> str:
    """Return a picture as an `img`'s `src`. `kind` is such as `jpeg` or `svg+xml`."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def captioned(picture: np.ndarray | Image.Image, subject: object) -> str:
    """Return HTML for a notebook: RGB pixels, under the `repr` of what they show."""
    file = io.BytesIO()
    Image.fromarray(np.asarray(picture)).save(file, "PNG")
    caption = html.escape(repr(subject).strip("<>"))
    url = image_url(file.getvalue(), "png")
    return f'<p>{caption}</p><img src="{url}" alt="" style="max-width: 100%; max-height: 900px">'
