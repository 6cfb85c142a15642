import shapely

from tests.results.making import make_source
from wsikit.pipeline.measure.parts import SlidePart, outlined_parts
from wsikit.slides.geometry import Box
from wsikit.viewing.measuring import save_outlines


def test_an_outline_that_was_traced_beyond_the_slide_can_be_opened_again(tmp_path):
    source = make_source(Box(0, 0, 800, 600))
    drawn = [
        SlidePart("over the edge", shapely.box(-300, 100, 200, 900)),
        SlidePart("beside the slide", shapely.box(-300, 100, 0, 200)),
    ]
    save_outlines(tmp_path / "a.geojson", drawn, source.bounds)
    [opened], _ = outlined_parts(tmp_path / "a.geojson", source)
    assert opened.name == "over the edge"
    assert opened.shape.equals(shapely.box(0, 100, 200, 600))
