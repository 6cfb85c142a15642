"""Parse the outlines in QuPath GeoJSON, and in the XML of ASAP, ImageScope, HALO and NDP.view."""

import gzip
import io
import json
import re
import zlib
from pathlib import Path

from defusedxml import DefusedXmlException, ElementTree
from shapely.errors import ShapelyError

from wsikit.errors import WsikitError
from wsikit.interface.messages import Option, template_of
from wsikit.tiling.annotation_files.asap import parse_asap
from wsikit.tiling.annotation_files.hamamatsu import parse_ndpa
from wsikit.tiling.annotation_files.imagescope import parse_layers
from wsikit.tiling.annotation_files.outlines import AnnotationFile, UnclearOutlineError
from wsikit.tiling.annotation_files.qupath import parse_geojson

MAX_VERTICES = 2_000_000
MAX_BYTES = 128 * 2**20
FILE_NAME = re.compile(r"(.+)\.(?:geojson|json|xml|annotations|ndpa)(?:\.gz)?", re.IGNORECASE)
"""The name of a file of outlines. Its group is the part that names the slide."""

_IMAGE_SUFFIXES = ".png", ".tif", ".tiff", ".bmp", ".gif", ".jpg", ".jpeg"
_XML_PARSERS = {
    "ASAP_Annotations": parse_asap,
    "Annotations": parse_layers,
    "annotations": parse_ndpa,
}
_MALFORMED = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    SyntaxError,
    OverflowError,
    RecursionError,
    ShapelyError,
)


def is_mask_image(path: Path) -> bool:
    """Return whether an annotation is a picture of the classes, and no file of outlines."""
    return path.suffix.lower() in _IMAGE_SUFFIXES


def parse_annotations(path: Path, *, of_nuclei: bool = False) -> AnnotationFile:
    """Return a file's outlines in its own coordinates, whichever of the formats it is in."""
    if is_mask_image(path):
        raise WsikitError(
            f"{path} is a mask, which only training with {Option('mode', 'dense')} or nuclei "
            "takes. Give outlines instead."
        )
    data = _read_within_limits(path)
    try:
        if _is_json(data):
            return parse_geojson(json.loads(data), of_nuclei=of_nuclei)
        root = ElementTree.fromstring(data)
        return _XML_PARSERS[root.tag](root)
    except DefusedXmlException as error:
        raise WsikitError(f"{path} defines XML entities, which are unsafe. Remove them.") from error
    except UnclearOutlineError as error:
        raise WsikitError(f"In {path}, {template_of(error)}") from error
    except _MALFORMED as error:
        raise WsikitError(
            f"{path} is not QuPath GeoJSON, or XML from ASAP, ImageScope, HALO or NDP.view, or it "
            f"is damaged ({type(error).__name__}: {error!s:.100}). Export it again."
        ) from error


def _read_within_limits(path: Path) -> bytes:
    """Return a file's unpacked bytes, and refuse one that is empty or too large to parse."""
    try:
        data = _unpacked(path) if path.stat().st_size <= MAX_BYTES else None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise WsikitError(f"{path} is damaged ({error}). Export it again.") from error
    except OSError as error:
        raise WsikitError(f"{path} cannot be opened: {error.strerror}.") from error
    if data is None or _most_vertices(data) > MAX_VERTICES:
        raise WsikitError(
            f"{path} is over the limit of {MAX_VERTICES:,} vertices or {MAX_BYTES >> 20} MiB. "
            "Export only the annotations, without cells."
        )
    if not re.search(rb"[!-~]", data):
        raise WsikitError(f"{path} is empty. Export it again.")
    return data


def _most_vertices(data: bytes) -> int:
    """Count the brackets and the opening tags, since each vertex has one."""
    opening_tags = data.count(b"<") - data.count(b"</")
    return data.count(b"[") + data.count(b"{") + opening_tags


def _unpacked(path: Path) -> bytes | None:
    """Return a file's bytes, or None if it unpacks to more than the limit. It is stopped there."""
    data = path.read_bytes()
    if data.startswith(b"PK\3\4"):
        raise WsikitError(f"{path} is a zip archive. Unpack it, or export it with gzip.")
    if data.startswith(b"\x1f\x8b"):
        with gzip.open(io.BytesIO(data)) as file:
            data = file.read(MAX_BYTES + 1)
    return data if len(data) <= MAX_BYTES else None


def _is_json(data: bytes) -> bool:
    opening = re.search(rb"[\[{<]", data)
    return opening is not None and opening[0] != b"<"
