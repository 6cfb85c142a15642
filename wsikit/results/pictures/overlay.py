"""The overlay picture: the slide beside its map, with the label, a legend and a scale bar.

Pillow draws it, because importing matplotlib takes longer than a small image's whole run.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from wsikit.errors import WsikitError
from wsikit.interface.messages import Option
from wsikit.results.colours import Colour
from wsikit.results.kinds.base import Caption, looked_caption
from wsikit.results.pictures.blending import (
    UNREADABLE,
    blended_thumbnail,
    plain_thumbnail,
    ramp_colours,
    with_outline,
)
from wsikit.results.table import TileTable
from wsikit.results.units import format_area
from wsikit.results.wording import (
    advice,
    caveats,
    other_flags,
    outcome,
    rule_line,
)

# Lengths and the sizes of type are in pixels.
_MARGIN = 20
_ROW = 26
_LINE_GAP = 9
_SWATCH = 17
_RAMP_HEIGHT = 14
_LEGEND_WIDTH = 300
_MIN_WIDTH = 900
_LARGE_PANEL = 900
_SMALL_PANEL = 400
_LARGEST_SMALL_THUMBNAIL = 600
_HEADLINE_SIZE = 22
_TEXT_SIZE = 15
_FOOTER_SIZE = 14
_NOTE_SIZE = 13
# Panels that are this many times wider than high go one above the other.
_WIDE_ASPECT = 1.3
_MOST_CHARACTERS_AT_AN_END = 150

_INK = 25, 25, 25
_FAINT = 95, 95, 95
_WARNING = 170, 60, 0
_FRAME = 200, 200, 200

_MARK = b"Software\0wsikit"
_PNG_HEADER_BYTES = 33
_MARKED_WITHIN_BYTES = 100
# After the organ's dash, or before "uncertain".
_BEFORE_THE_ANSWER = re.compile(r"(?<= –) |(?<=:) (?=unc)")
_CJK = re.compile("[\u2e80-\ud7ff]")
_CJK_FONTS = "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "Arial Unicode.ttf", "msyh.ttc"


class _Line(NamedTuple):
    text: str
    size: int
    colour: Colour


class _LegendRow(NamedTuple):
    colour: Colour | None
    name: str
    figure: str


def save_overlay(result: TileTable, path: Path) -> None:
    save_marked(draw_overlay(result), path)


def save_marked(picture: Image.Image, path: Path) -> None:
    """Write a PNG with the mark that tells it from a picture of the user's own."""
    from imagecodecs import PNG, png_encode

    # Pillow tries every filter on every row, which takes three times as long.
    data = png_encode(np.asarray(picture), 1, strategy=PNG.STRATEGY.RLE, filter=PNG.FILTER.UP)
    with path.open("wb") as file:
        file.write(data[:_PNG_HEADER_BYTES])
        PngImagePlugin.putchunk(file, b"tEXt", _MARK)
        file.write(data[_PNG_HEADER_BYTES:])


def check_overlay_replaceable(path: Path) -> None:
    """Refuse to draw over a picture that is the user's own."""
    if not path.exists():
        return
    with path.open("rb") as file:
        start = file.read(_MARKED_WITHIN_BYTES)
    if _MARK not in start:
        raise WsikitError(
            f"{path} exists and is not a wsikit overlay, so it is kept. Move it, or use a new "
            f"{Option('out')}."
        )


def draw_overlay(result: TileTable) -> Image.Image:
    """Return the page: the answer, the slide beside its map, the legend and the model's name."""
    header = result.header
    is_large = max(result.thumbnail.values.shape) > _LARGEST_SMALL_THUMBNAIL
    side = _LARGE_PANEL if is_large else _SMALL_PANEL
    panels = with_outline(plain_thumbnail(result, side), result), blended_thumbnail(result, side)
    width, height = panels[0].size
    is_wide = width > _WIDE_ASPECT * height
    step_x, step_y = (0, height + _MARGIN) if is_wide else (width + _MARGIN, 0)
    legend_x = step_x + width + 2 * _MARGIN
    page_width = max(_MIN_WIDTH, legend_x + _LEGEND_WIDTH + _MARGIN)
    room_px = page_width - 2 * _MARGIN

    lines = _heading(result, room_px)
    top = _MARGIN + sum(line.size + _LINE_GAP for line in lines) + 6
    bar_y = top + step_y + height + 12
    legend_bottom = top + _ROW * (len(header.classes) + 6)
    footer_y = max(bar_y + 30, legend_bottom)
    page = Image.new("RGB", (page_width, footer_y + 18 + _MARGIN), "white")
    pen = ImageDraw.Draw(page)

    y = _MARGIN
    for line in lines:
        write_line(pen, (_MARGIN, y), line.text, room_px, line.size, line.colour)
        y += line.size + _LINE_GAP
    for index, panel in enumerate(panels):
        x = _MARGIN + index * step_x
        y = top + index * step_y
        page.paste(panel, (x, y))
        pen.rectangle((x - 1, y - 1, x + width, y + height), outline=_FRAME)
    if header.source.coordinates != "none":
        _draw_scale_bar(pen, result, bar_y, width)
    _draw_legend(page, result, legend_x, top)
    write_line(pen, (_MARGIN, footer_y), _footer(result), room_px, _FOOTER_SIZE, _FAINT)
    return page


def _heading(result: TileTable, room_px: int) -> list[_Line]:
    """Return the lines above the panels: the slide's name, its answer, and every warning."""
    header = result.header

    def wrapped(text: str, size: int, colour: Colour) -> list[_Line]:
        return [_Line(part, size, colour) for part in _wrapped(text, room_px, size)]

    positive_class = result.card.positive_class if header.rule else None
    lines = [_Line(header.source.name, _TEXT_SIZE, _FAINT)]
    lines += wrapped(outcome(header, positive_class), _HEADLINE_SIZE, _INK)
    lines += wrapped(advice(header), _TEXT_SIZE, _WARNING)
    lines.append(_Line(rule_line(header), _TEXT_SIZE, _FAINT))
    lines += [_Line(caveat, _TEXT_SIZE, _WARNING) for caveat in caveats(header)]
    flags = other_flags(header)
    if flags:
        lines.append(_Line(f"Flags: {', '.join(flags)}", _TEXT_SIZE, _WARNING))
    for note in header.notes:
        lines += wrapped(note, _TEXT_SIZE, _WARNING)
    return [line for line in lines if line.text]


def _footer(result: TileTable) -> str:
    parts = [f"Model: {result.header.provenance.model}"]
    if result.header.rule:
        parts.append(f"Organ: {result.card.organ}")
    return "  ·  ".join([*parts, "For research, not diagnosis"])


def _draw_scale_bar(pen: ImageDraw.ImageDraw, result: TileTable, y: int, panel_px: int) -> None:
    """Draw the longest round length that fits a third of a panel, in µm or in level-0 pixels."""
    mpp = result.header.source.mpp
    length_per_px = result.thumbnail.box.width * (mpp[0] if mpp else 1) / panel_px
    longest = length_per_px * max(panel_px / 3, 100)
    power = 10.0 ** math.floor(math.log10(longest))
    length = max(digit * power for digit in (1, 2, 5) if digit * power <= longest * 1.000001)
    if not mpp:
        text = f"{length:,g} px (resolution unknown)"
    elif length >= 1000:
        text = f"{length / 1000:g} mm"
    else:
        text = f"{length:g} µm"
    end = _MARGIN + round(length / length_per_px)
    pen.rectangle((_MARGIN, y + 6, end - 1, y + 10), fill=_INK)
    write_line(pen, (end + 8, y), text, _LEGEND_WIDTH, _FOOTER_SIZE)


def _ramp_caption(result: TileTable) -> Caption | None:
    """Return the words for a map of continuous colours. A map of classes has none."""
    if result.explanation is not None:
        return looked_caption(result.explanation.method)
    return None if result.kind.has_classes else result.kind.caption(result)


def _draw_legend(page: Image.Image, result: TileTable, x: int, y: int) -> None:
    pen = ImageDraw.Draw(page)
    header = result.header
    caption = _ramp_caption(result)
    if caption is None:
        title = f"{result.kind.class_noun.capitalize()} and area"
        rows = [
            _LegendRow(colour, name, format_area(header.areas[name], header.area_unit))
            for name, colour in result.colours.items()
        ]
        note = result.kind.faint_note(result)
    else:
        _draw_ramp(page, caption, result.kind.ramp, x, y)
        y += 4 * _ROW
        scores = header.verdict.scores if header.verdict else []
        rows = [
            _LegendRow(None, name, f"{score:.2f}")
            for name, score in zip(header.classes, scores, strict=False)
        ]
        title = "Score per class" if rows else ""
        note = None
    if header.is_unfamiliar:
        title = "Not a diagnosis"
        rows = [row._replace(figure="") for row in rows]
        note = None
    if header.unreadable_tiles:
        rows.append(_LegendRow(UNREADABLE, "unreadable tiles", f"{header.unreadable_tiles:,}"))

    write_line(pen, (x, y), title, _LEGEND_WIDTH)
    for row in rows:
        y += _ROW
        _draw_legend_row(pen, row, x, y)
    if note:
        write_line(pen, (x, y + _ROW + 4), note, _LEGEND_WIDTH, _NOTE_SIZE, _FAINT)


def _draw_ramp(
    page: Image.Image, caption: Caption, colours: Sequence[Colour], x: int, y: int
) -> None:
    pen = ImageDraw.Draw(page)
    write_line(pen, (x, y), caption.title[0].upper() + caption.title[1:], _LEGEND_WIDTH)
    steps = np.tile(np.linspace(0, 1, _LEGEND_WIDTH), (_RAMP_HEIGHT, 1))
    page.paste(Image.fromarray(ramp_colours(steps, colours)[..., :3]), (x, y + _ROW))
    ends_y = y + _ROW + _RAMP_HEIGHT + 4
    end_px = _LEGEND_WIDTH / 2 - 10
    write_line(pen, (x, ends_y), caption.low, end_px, _NOTE_SIZE, _FAINT)
    write_line(pen, (x + _LEGEND_WIDTH, ends_y), caption.high, end_px, _NOTE_SIZE, _FAINT, "ra")
    write_line(pen, (x, ends_y + 20), caption.note, _LEGEND_WIDTH, _NOTE_SIZE, _FAINT)


def _draw_legend_row(pen: ImageDraw.ImageDraw, row: _LegendRow, x: int, y: int) -> None:
    indent = 0
    if row.colour is not None:
        pen.rectangle((x, y, x + _SWATCH, y + _SWATCH), fill=row.colour)
        indent = _ROW
    room_px = _LEGEND_WIDTH - indent - _font(_TEXT_SIZE).getlength(row.figure) - 8
    write_line(pen, (x + indent, y), row.name, room_px)
    write_line(pen, (x + _LEGEND_WIDTH, y), row.figure, _LEGEND_WIDTH, _TEXT_SIZE, _FAINT, "ra")


def _wrapped(text: str, room_px: float, size: int) -> list[str]:
    """Return text in lines that fit. It is broken before the answer first, then between words."""
    font = _font(size)
    parts = [text] if font.getlength(text) <= room_px else _BEFORE_THE_ANSWER.split(text)
    lines: list[str] = []
    for part in filter(None, parts):
        lines.append("")
        for word in part.split():
            if lines[-1] and font.getlength(f"{lines[-1]} {word}") > room_px:
                lines.append("")
            lines[-1] = f"{lines[-1]} {word}".lstrip()
    return lines


def write_line(
    pen: ImageDraw.ImageDraw,
    corner: tuple[int, int],
    text: str,
    room_px: float,
    size: int = _TEXT_SIZE,
    colour: Colour = _INK,
    anchor: str = "la",
) -> None:
    """Draw one line. One that is too long loses its middle, since names differ at their ends."""
    font = _font(size, has_cjk=bool(_CJK.search(text)))
    whole = " ".join(text.splitlines())
    shown = whole
    kept_at_each_end = min(len(whole) // 2, _MOST_CHARACTERS_AT_AN_END)
    while kept_at_each_end > 1 and font.getlength(shown) > room_px:
        kept_at_each_end -= 1
        shown = f"{whole[:kept_at_each_end]}…{whole[-kept_at_each_end:]}"
    pen.text(corner, shown, fill=colour, font=font, anchor=anchor)


@cache
def _font(size: int, has_cjk: bool = False) -> ImageFont.FreeTypeFont:
    """Return matplotlib's own font, or the system's for the scripts that it lacks."""
    for name in _CJK_FONTS if has_cjk else ():
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    matplotlib = find_spec("matplotlib")
    assert matplotlib is not None
    assert matplotlib.origin is not None
    file = Path(matplotlib.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(file, size, layout_engine=ImageFont.Layout.BASIC)
