import colorsys

import numpy as np
import pytest
import shapely
from PIL import Image

from tests.results.making import (
    BINARY,
    BOUNDS,
    MIL,
    TISSUES,
    make_card,
    make_source,
    make_tissue,
    write_result,
)
from wsikit.models.loading import bundled_cards
from wsikit.results.colours import RAMP, VERMILION, class_colours
from wsikit.results.maps.tissue_map import Mark
from wsikit.results.pictures.blending import (
    blended_thumbnail,
    picture_raster,
    plain_thumbnail,
    tissue_frame,
)
from wsikit.results.pictures.key import key_entries, key_title
from wsikit.results.pictures.overlay import draw_overlay
from wsikit.results.store import open_result
from wsikit.results.table import Explanation
from wsikit.results.units import format_area
from wsikit.results.wording import headline, rule_line
from wsikit.slides.geometry import Box


def nearest(pixel, colours):
    """The key of the colour that a blend with the grey tissue came from."""
    hue = np.subtract(pixel, np.mean(pixel))
    return min(colours, key=lambda k: np.abs(hue - 0.65 * (colours[k] - np.mean(colours[k]))).sum())


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return write_result(tmp_path_factory.mktemp("stored") / "a.zarr")


def test_each_class_is_outlined_and_lightly_filled_over_its_own_tissue_in_colour(stored):
    picture = blended_thumbnail(stored, 800)
    plain = plain_thumbnail(stored, picture_raster(stored, BOUNDS, 800))
    colours = class_colours(TISSUES)
    assert picture.size == (800, 600)
    for name, edge, inside in (("tumor", (299, 50), (200, 50)), ("stroma", (300, 50), (400, 50))):
        assert picture.getpixel(edge) == colours[name]
        under = np.array(plain.getpixel(inside))
        towards = colours[name] - under
        opacity = (picture.getpixel(inside) - under) @ towards / (towards @ towards)
        assert 0.2 < opacity < 0.5
        np.testing.assert_allclose(picture.getpixel(inside), under + opacity * towards, atol=2)


def test_the_picture_is_cropped_to_the_tissue_and_leaves_the_glass_bare(tmp_path):
    tissue = make_tissue()
    tissue.mask[:] = False
    tissue.mask[10:30, 20:40] = True
    thumbnail = np.full((600, 800, 3), 240, np.uint8)
    result = write_result(tmp_path / "a.zarr", tissue=tissue, thumbnail=thumbnail)
    assert tissue_frame(result) == pytest.approx((312, 132, 216, 216))
    rows, cols = np.nonzero((np.asarray(blended_thumbnail(result, 216)) != 240).any(axis=2))
    assert (rows.min(), rows.max(), cols.min(), cols.max()) == (8, 207, 8, 207)


def test_marks_are_drawn_and_what_was_not_examined_is_hatched_with_its_area(stored):
    result = open_result(stored.path)
    result.marks = [
        Mark(shapely.box(620, 40, 820, 140), "necrosis"),
        Mark(shapely.box(620, 140, 820, 340), excludes=True),
    ]
    entries = {entry.name: entry for entry in key_entries(result)}
    assert key_title(result) == "Predicted classes, edited by hand"
    assert entries["necrosis"].figure == "0.0050 mm²"
    assert entries["excluded by hand"][2:] == ("0.010 mm²", True)
    assert entries["necrosis"].colour not in result.colours.values()
    picture = np.asarray(blended_thumbnail(result, 800))
    assert tuple(picture[50, 500]) == entries["necrosis"].colour
    assert 0.1 < (picture[120:280, 520:680].max(axis=2) < 90).mean() < 0.3


def test_hatching_shows_on_what_is_as_dark_as_ink(tmp_path):
    result = write_result(tmp_path / "a.zarr", thumbnail=np.full((600, 800, 3), 35, np.uint8))
    result.marks = [Mark(shapely.box(620, 140, 820, 340), excludes=True)]
    hatched = np.asarray(blended_thumbnail(result, 800))[120:280, 520:680]
    assert np.ptp(hatched) > 60


def test_an_area_is_not_printed_more_finely_than_a_map_knows_it():
    printed = [format_area(area, "mm2") for area in (0, 0.000004, 0.000074, 0.00052, 0.0061, 1.54)]
    expected = ["0", "< 0.0001", "< 0.0001", "0.0005", "0.0061", "1.5"]
    assert printed == [f"{number} mm²" for number in expected]


def test_an_older_stores_picture_has_the_areas_of_the_map(stored):
    older = open_result(stored.path)
    whole_tiles = dict.fromkeys(stored.classes, 9.0)
    older.header = older.header.model_copy(update={"areas": whole_tiles, "map_version": 0})
    assert draw_overlay(older) == draw_overlay(stored)


@pytest.mark.parametrize("card", bundled_cards(), ids=lambda card: card.name)
def test_no_class_is_near_the_colour_of_tumour(card):
    colours = class_colours(card)
    assert colours.pop(card.positive_class) == VERMILION
    for colour in colours.values():
        hue, saturation, _ = colorsys.rgb_to_hsv(*colour)
        assert 360 * hue > 50 or not saturation


def test_the_scale_bar_is_as_long_as_it_says(stored):
    page = np.asarray(Image.open(stored.path.with_suffix(".png")))
    ink = (page == 25).all(axis=2)
    bar = ink[ink[:, 20:60].all(axis=1)][0, 20:].argmin()
    assert bar == 100  # 100 µm, on a panel of 400 px for 400 µm


def test_a_label_by_area_is_shown_as_such_with_the_tumour_area(stored):
    assert headline(stored.header, "tumor").endswith(" – Most area: stroma; tumor area 0.015 mm²")
    assert "not a diagnosis" in rule_line(stored.header)


@pytest.mark.parametrize("region", [Box(0, 0, 8000, 100), Box(0, 0, 3, 900)])
def test_odd_names_and_shapes_still_give_a_picture_with_every_class(tmp_path, region):
    card = make_card(TISSUES, classes=["background", "$x^$ 間質\n" + "long " * 60, "tumor"])
    source = make_source(region, name="標本 $\\frac$ " * 40)
    result = write_result(tmp_path / "標本.1.zarr", card=card, source=source)
    found = {colour for _, colour in Image.open(tmp_path / "標本.1.png").getcolors(2**24)}
    assert {result.colours[name] for name in card.classes[1:]} <= found


def test_attention_is_painted_on_a_ramp_and_not_as_a_class(tmp_path):
    result = write_result(tmp_path / "a.zarr", card=MIL, kind="attention")
    picture = blended_thumbnail(result, 800)
    ends = {"least": RAMP[0], "most": RAMP[-1]}
    assert [nearest(picture.getpixel((x, 50)), ends) for x in (50, 500)] == ["most", "least"]


def test_an_explanation_lies_on_the_part_that_the_model_saw(tmp_path):
    explanation = Explanation("Grad-CAM", np.float32([[0, 1]]), Box(220, 40, 600, 600))
    result = write_result(tmp_path / "a.zarr", card=BINARY, explanation=explanation)
    picture = blended_thumbnail(result, 800)
    colours = {"least": RAMP[0], "most": RAMP[-1], "unseen": (9, 9, 9)}
    seen = [nearest(picture.getpixel((x, 50)), colours) for x in (50, 150, 650, 750)]
    assert seen == ["unseen", "least", "most", "unseen"]
    assert result.explanation.method == "Grad-CAM"
