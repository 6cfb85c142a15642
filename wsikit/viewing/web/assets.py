"""The files of the page itself, which are the same for all results."""

from pathlib import Path

from xstatic.pkg import leaflet

PAGE = "index.html"

_OWN = Path(__file__).with_name("page")
_LEAFLET = Path(leaflet.BASE_DIR)

ASSETS = {
    PAGE: _OWN / PAGE,
    "page.css": _OWN / "page.css",
    "page.js": _OWN / "page.js",
    "list.js": _OWN / "list.js",
    "slide.js": _OWN / "slide.js",
    "layers.js": _OWN / "layers.js",
    "leaflet.css": _LEAFLET / "leaflet.css",
    "leaflet.js": _LEAFLET / "leaflet.js",
}
"""Each file by its name beside the page."""
