"""A field's answer does not depend on which way up it lies, and pen on it is flagged."""

import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import wsikit
from tests.builders import tissue_on_glass, write_tiff
from tests.planning.making import plan_sample, predict_plans
from tests.tiny_models import write_tiny_model
from wsikit.cohorts.samples import Sample
from wsikit.planning.options import TileOptions
from wsikit.results.maps.tissue_map import MapInputs, make_map
from wsikit.slides.synthetic import tissue_pixels

UNSHRUNK = Phase.explicit, Phase.generate  # Shrinking a failure would take minutes.
INKS = (215, 45, 60), (235, 110, 130), (120, 50, 170)


def turned(pixels, way):
    """One of the eight ways to turn and mirror."""
    return np.ascontiguousarray(np.rot90(pixels[:, ::-1] if way >= 4 else pixels, way))


def planned(pixels, mpp, model, folder):
    """Raw, as the tiny model learnt its kinds of tissue."""
    path = write_tiff(folder / "a.tif", pixels, mpp=mpp)
    return plan_sample(Sample(path, "a"), model, TileOptions(stain="none"))


@settings(max_examples=6, phases=UNSHRUNK, derandomize=True, database=None, deadline=None)
@given(
    size=st.tuples(st.integers(520, 1100), st.integers(520, 1100)),
    share=st.sampled_from([0, 0.3, 0.5, 1]),
    way=st.integers(1, 7),
)
@example(size=(1000, 1000), share=0, way=2)
@example(size=(1030, 780), share=0, way=1)
def test_turning_or_mirroring_a_field_keeps_its_tumour_area(
    tiny_model, tmp_path_factory, size, share, way
):
    field = tissue_pixels(size, "stroma", mpp=0.25).copy()
    edge = round(size[0] * share)
    field[:, :edge] = tissue_pixels(size, "tumor", mpp=0.25)[:, :edge]
    # A tile that the tumour's edge runs through may go either way: a column of 256 px.
    noise = 256 / size[0] if 0 < share < 1 else 0
    for pixels in field, turned(field, way):
        plan = planned(pixels, 0.25, tiny_model, tmp_path_factory.mktemp("field"))
        (probabilities,) = predict_plans([plan], tiny_model)
        inputs = MapInputs(probabilities, plan.grid, tiny_model.card.classes, plan.source.region)
        areas = np.array(list(make_map(inputs).areas.values()))
        assert areas.sum() == pytest.approx(np.prod(size), rel=0.1)  # A thin sliver is no tile.
        tumour = areas[tiny_model.card.classes.index("tumor")] / areas.sum()
        assert tumour == pytest.approx(share, abs=noise + 1e-6)


@pytest.mark.hub
def test_the_slivers_of_a_real_field_add_no_tumour_of_their_own(real_data, tmp_path):
    with wsikit.open_slide(real_data / "slides/CMU-1-Small-Region.svs") as slide:
        dermis = slide.read_region((800, 1800), (1000, 1000), mpp=0.25)
    paths = [
        write_tiff(tmp_path / f"{turn}.tif", turned(dermis, turn), mpp=0.25) for turn in (0, 2, 5)
    ]
    areas = []
    for row in wsikit.classify(paths, "resnet18", tmp_path / "out", workers=0):
        result = row.open()
        is_tumour = result.probabilities.argmax(1) == result.classes.index("tumor")
        is_sliver = (result.grid.cells == 3).any(1)
        assert is_sliver.sum() == 7
        assert is_tumour[is_sliver].mean() < 0.5
        areas.append(result.header.areas["tumor"])
    assert np.ptp(areas) < (150 * 0.495 / 1000) ** 2  # One tile.


def with_arc(pixels, ink, cover):
    """A cover of `None` is clear ink, which only filters the light."""
    stroke = Image.new("1", pixels.shape[1::-1])
    ImageDraw.Draw(stroke).arc((170, 120, 430, 380), 0, 270, fill=1, width=26)
    inked = pixels * np.divide(ink, 245)
    if cover is not None:
        inked = pixels * (1 - cover) + np.multiply(ink, cover)
    return np.where(np.asarray(stroke)[..., None], inked, pixels).astype(np.uint8)


@pytest.mark.parametrize("cover", [None, 0.75])
@pytest.mark.parametrize("ink", INKS)
def test_pen_that_lies_wholly_on_tissue_is_flagged(tiny_model, tmp_path, ink, cover):
    pixels = tissue_on_glass((600, 500), (100, 50, 400, 400), mpp=1)
    assert "pen" not in planned(pixels, 1, tiny_model, tmp_path).flags
    assert "pen" in planned(with_arc(pixels, ink, cover), 1, tiny_model, tmp_path).flags


@pytest.mark.parametrize("box", [(100, 50, 400, 400), (300, 50, 280, 400), (450, 50, 140, 400)])
@pytest.mark.parametrize("ink", INKS)
def test_pen_is_flagged_in_an_image_with_no_resolution(pixel_model, tmp_path, ink, box):
    pixels = tissue_on_glass((600, 500), box)
    assert "pen" not in planned(pixels, None, pixel_model, tmp_path).flags
    assert "pen" in planned(with_arc(pixels, ink, 0.9), None, pixel_model, tmp_path).flags


@pytest.fixture(scope="module")
def pixel_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("pixel"), scale="pixel")
