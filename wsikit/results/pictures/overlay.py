"""The overlay picture: the slide beside its map, with the label, a legend and a scale bar.

Pillow draws it, because importing matplotlib takes longer than a small image's whole run.
"""

import math
import re
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from wsikit.errors import WsikitError
from wsikit.interface.messages import Option
from wsikit.results.pictures.blending import (
    UNREADABLE,
    blended_thumbnail,
    plain_thumbnail,
    ramp_colours,
    value_span,
    with_outline,
)
from wsikit.results.pictures.captions import Caption, looked, map_caption
from wsikit.results.pictures.certainty import unsure_below
from wsikit.results.pictures.colours import RAMP, SIGNED_RAMP, Colour
from wsikit.results.table import TileTable
from wsikit.results.wording import (
    advice,
    caveats,
    format_area,
    format_value,
    other_flags,
    outcome,
    rule_line,
)

_MARGIN, _ROW, _LEGEND_WIDTH, _MIN_WIDTH = 20, 26, 300, 900
_INK, _FAINT, _WARNING = (25, 25, 25), (95, 95, 95), (170, 60, 0)
_MARK, _PNG_HEADER_BYTES = b"Software\0wsikit", 33
_CJK = re.compile("[\u2e80-\ud7ff]")
_CJK_FONTS = "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "Arial Unicode.ttf", "msyh.ttc"


def save_overlay(result: TileTable, path: Path) -> None:
    save_marked(draw_overlay(result), path)


def save_marked(picture: Image.Image, path: Path) -> None:
    """The mark tells it from a picture of the user's own."""
    from imagecodecs import PNG, png_encode

    # Pillow tries every filter on every row, which takes three times as long.
    data = png_encode(np.asarray(picture), 1, strategy=PNG.STRATEGY.RLE, filter=PNG.FILTER.UP)
    with path.open("wb") as file:
        file.write(data[:_PNG_HEADER_BYTES])
        PngImagePlugin.putchunk(file, b"tEXt", _MARK)
        file.write(data[_PNG_HEADER_BYTES:])


def check_overlay_replaceable(path: Path) -> None:
    """Refuse to draw over a picture that is the user's own."""
    if path.exists():
        with path.open("rb") as file:
            if _MARK not in file.read(100):
                raise WsikitError(
                    f"{path} exists and is not a wsikit overlay, so it is kept. Move it, or use a "
                    f"new {Option('out')}."
                )


def draw_overlay(result: TileTable) -> Image.Image:
    header = result.header
    card = None if header.kind == "clusters" else result.card
    side = 900 if max(result.thumbnail.values.shape) > 600 else 400
    panels = with_outline(plain_thumbnail(result, side), result), blended_thumbnail(result, side)
    width, height = panels[0].size
    step = (0, height + _MARGIN) if width > 1.3 * height else (width + _MARGIN, 0)
    legend_x = step[0] + width + 2 * _MARGIN
    page_width = max(_MIN_WIDTH, legend_x + _LEGEND_WIDTH + _MARGIN)

    answer = outcome(header, card.positive_class if card else None)
    room_px = page_width - 2 * _MARGIN
    lines = [
        (header.source.name, 15, _FAINT),
        *((line, 22, _INK) for line in _wrapped(answer, room_px, 22)),
        *((line, 15, _WARNING) for line in _wrapped(advice(header), room_px, 15)),
        (rule_line(header), 15, _FAINT),
    ]
    lines = [line for line in lines if line[0]] + [(it, 15, _WARNING) for it in caveats(header)]
    if flags := other_flags(header):
        lines.append((f"Flags: {', '.join(flags)}", 15, _WARNING))
    for note in header.notes:
        lines += [(line, 15, _WARNING) for line in _wrapped(note, room_px, 15)]
    top = _MARGIN + sum(size + 9 for _, size, _ in lines) + 6
    bar_y = top + step[1] + height + 12
    footer_y = max(bar_y + 30, top + _ROW * (len(header.classes) + 6))
    page = Image.new("RGB", (page_width, footer_y + 18 + _MARGIN), "white")
    pen = ImageDraw.Draw(page)

    y = _MARGIN
    for text, size, colour in lines:
        write_line(pen, (_MARGIN, y), text, page_width - 2 * _MARGIN, size, colour)
        y += size + 9
    for index, panel in enumerate(panels):
        x, y = _MARGIN + index * step[0], top + index * step[1]
        page.paste(panel, (x, y))
        pen.rectangle((x - 1, y - 1, x + width, y + height), outline=(200, 200, 200))
    if header.source.coordinates != "none":
        _draw_scale_bar(pen, result, bar_y, width)
    _draw_legend(page, result, legend_x, top)
    organ = f"  ·  Organ: {card.organ}" if card else ""
    footer = f"Model: {header.provenance.model}{organ}  ·  For research, not diagnosis"
    write_line(pen, (_MARGIN, footer_y), footer, page_width - 2 * _MARGIN, 14, _FAINT)
    return page


def _draw_scale_bar(pen: ImageDraw.ImageDraw, result: TileTable, y: int, panel_px: int) -> None:
    mpp = result.header.source.mpp
    per_px = result.thumbnail.box.width * (mpp[0] if mpp else 1) / panel_px
    longest = per_px * max(panel_px / 3, 100)
    power = 10.0 ** math.floor(math.log10(longest))
    length = max(digit * power for digit in (1, 2, 5) if digit * power <= longest * 1.000001)
    if not mpp:
        text = f"{length:,g} px (resolution unknown)"
    else:
        text = f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"
    end = _MARGIN + round(length / per_px)
    pen.rectangle((_MARGIN, y + 6, end - 1, y + 10), fill=_INK)
    write_line(pen, (end + 8, y), text, 300, 14)


def _ramp_caption(result: TileTable) -> Caption | None:
    """Return the words for a map of continuous colours. A map of classes has none."""
    if result.explanation is not None:
        return looked(result.explanation.method)
    if result.header.kind in ("attention", "evidence"):
        return map_caption(result)
    if result.header.kind != "values":
        return None
    low, high = map(format_value, value_span(result))
    note = "Values beyond the ends take their colours"
    return Caption(f"{result.classes[0]} of each tile", low, high, note)


def _draw_legend(page: Image.Image, result: TileTable, x: int, y: int) -> None:
    pen, header = ImageDraw.Draw(page), result.header
    rows: list[tuple[Colour | None, str, str]]
    caption = _ramp_caption(result)
    if caption is not None:
        write_line(pen, (x, y), caption.title[0].upper() + caption.title[1:], _LEGEND_WIDTH)
        steps = np.tile(np.linspace(0, 1, _LEGEND_WIDTH), (14, 1))
        ramp = ramp_colours(steps, SIGNED_RAMP if header.kind == "evidence" else RAMP)
        page.paste(Image.fromarray(ramp[..., :3]), (x, y + _ROW))
        write_line(pen, (x, y + _ROW + 18), caption.low, 140, 13, _FAINT)
        write_line(pen, (x + _LEGEND_WIDTH, y + _ROW + 18), caption.high, 140, 13, _FAINT, "ra")
        write_line(pen, (x, y + 64), caption.note, 300, 13, _FAINT)
        y += 4 * _ROW
        scores = zip(header.classes, header.verdict.scores, strict=False) if header.verdict else ()
        rows = [(None, name, f"{score:.2f}") for name, score in scores]
        title = "Score per class" if rows else ""
    else:
        title = f"{'Cluster' if header.kind == 'clusters' else 'Predicted class'} and area"
        rows = [
            (colour, name, format_area(header.areas[name], header.area_unit))
            for name, colour in result.colours.items()
        ]
    if header.is_unfamiliar:
        title, rows = "Not a diagnosis", [(colour, name, "") for colour, name, _ in rows]
    elif header.kind == "probabilities" and result.explanation is None:
        below = y + _ROW * (len(rows) + 1 + bool(header.unreadable_tiles)) + 4
        bar = unsure_below(result.card)
        write_line(pen, (x, below), f"Faint tiles are under {bar:.0%} sure", 300, 13, _FAINT)
    if header.unreadable_tiles:
        rows.append((UNREADABLE, "unreadable tiles", f"{header.unreadable_tiles:,}"))
    write_line(pen, (x, y), title, _LEGEND_WIDTH)
    for colour, name, figure in rows:
        y += _ROW
        indent = 0 if colour is None else 26
        if colour is not None:
            pen.rectangle((x, y, x + 17, y + 17), fill=colour)
        room = _LEGEND_WIDTH - indent - _font(15).getlength(figure) - 8
        write_line(pen, (x + indent, y), name, room)
        write_line(pen, (x + _LEGEND_WIDTH, y), figure, _LEGEND_WIDTH, 15, _FAINT, "ra")


def _wrapped(text: str, room_px: float, size: int) -> list[str]:
    """The answer takes a line of its own before any is broken between words."""
    font, lines = _font(size), list[str]()
    parts = (
        [text] if font.getlength(text) <= room_px else re.split(r"(?<= –) |(?<=:) (?=unc)", text)
    )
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
    size: int = 15,
    colour: Colour = _INK,
    anchor: str = "la",
) -> None:
    """Draw one line. One that is too long loses its middle, since names differ at their ends."""
    font, shown = _font(size, has_cjk=bool(_CJK.search(text))), " ".join(text.splitlines())
    whole, keep = shown, min(len(shown) // 2, 150)
    while keep > 1 and font.getlength(shown) > room_px:
        keep -= 1
        shown = f"{whole[:keep]}…{whole[-keep:]}"
    pen.text(corner, shown, fill=colour, font=font, anchor=anchor)


@cache
def _font(size: int, has_cjk: bool = False) -> ImageFont.FreeTypeFont:
    """matplotlib's own font, or the system's for the scripts that it lacks."""
    for name in _CJK_FONTS if has_cjk else ():
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    matplotlib = find_spec("matplotlib")
    assert matplotlib is not None
    assert matplotlib.origin is not None
    file = Path(matplotlib.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(file, size, layout_engine=ImageFont.Layout.BASIC)
