import numpy as np
import pytest
from PIL import Image

from tests.results.making import BINARY, MIL, TISSUES, make_card, make_source, write_result
from wsikit.results.colours import RAMP, class_colours
from wsikit.results.pictures.blending import blended_thumbnail
from wsikit.results.table import Explanation
from wsikit.results.wording import headline, rule_line
from wsikit.slides.geometry import Box


def nearest(pixel, colours):
    """The key of the colour that a blend with the grey tissue came from."""
    hue = np.subtract(pixel, np.mean(pixel))
    return min(colours, key=lambda k: np.abs(hue - 0.65 * (colours[k] - np.mean(colours[k]))).sum())


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return write_result(tmp_path_factory.mktemp("stored") / "a.zarr")


def test_each_class_is_painted_on_its_own_tissue(stored):
    picture = blended_thumbnail(stored, 800)
    colours = class_colours(TISSUES)
    assert picture.size == (800, 600)
    spots = {(298, 198): "tumor", (302, 198): "stroma", (298, 202): "stroma"}
    assert {spot: nearest(picture.getpixel(spot), colours) for spot in spots} == spots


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
    assert set(class_colours(result.card).values()) <= found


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
