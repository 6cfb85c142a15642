import math

import openslide
import pytest

from tests import builders
from wsikit import open_slide
from wsikit.errors import WsikitError
from wsikit.tiling.annotation_files import FILE_NAME
from wsikit.tiling.annotations import read_annotations


def write_ndpa(path, x, y):
    """A square of 20 µm and a circle of 5 µm in radius on (x, y) nm, a pin and an open line."""
    corners = [(x + dx, y + dy) for dx, dy in ((0, 0), (20_000, 0), (20_000, 20_000), (0, 20_000))]
    points = "".join(f"<point><x>{x}</x><y>{y}</y></point>" for x, y in corners)
    drawn = {
        "Tumor": f'"freehand"><closed>1</closed><pointlist>{points}</pointlist>',
        "Duct": f'"circle"><x>{x - 10_000}</x><y>{y}</y><radius>5000</radius>',
        "Line": f'"freehand"><closed>0</closed><pointlist>{points}</pointlist>',
        "Pin": f'"pin"><x>{x}</x><y>{y}</y>',
    }
    views = "".join(
        f"<ndpviewstate><title>{title}</title><coordformat>nanometers</coordformat><x>7</x><y>7</y>"
        f"<annotation type={shape}</annotation></ndpviewstate>"
        for title, shape in drawn.items()
    )
    path.write_text(f'<?xml version="1.0" encoding="utf-8"?><annotations>{views}</annotations>')
    return path


def test_nanometres_from_the_glass_centre_become_pixels(tmp_path):
    slide = open_slide(builders.write_svs(tmp_path / "a.svs"))
    file = write_ndpa(tmp_path / "a.ndpi.ndpa", 4_050_000, -2_000_000)
    assert FILE_NAME.fullmatch(file.name)[1] == "a.ndpi"
    with pytest.raises(WsikitError, match="scanner's own NDPI"):
        read_annotations(file, slide)
    slide.reader.centre_nm = 4_000_000, -2_000_000
    areas = read_annotations(file, slide).areas
    assert sorted(areas) == ["Duct", "Tumor"]
    assert areas["Tumor"].bounds == (700, 450, 740, 490)
    assert areas["Duct"].area == pytest.approx(math.pi * 100, rel=0.001)


def test_a_real_scan_says_where_its_centre_is(tmp_path, real_data):
    path = real_data / "slides" / "test3-DAPI-2-(387).ndpi"
    facts = openslide.OpenSlide(path).properties
    centre = [int(facts[f"hamamatsu.{axis}OffsetFromSlideCentre"]) for axis in "XY"]
    slide = open_slide(path)
    square = read_annotations(write_ndpa(tmp_path / "a.ndpa", *centre), slide).areas["Tumor"]
    assert square.bounds[:2] == pytest.approx([side / 2 for side in slide.size_level0])
