import numpy as np
import pytest
import shapely
from PIL import Image

import wsikit
from tests.builders import write_tiff
from tests.results.making import make_scores, make_source
from tests.results.measures.arrays import Microarray, hard_array
from tests.results.measures.drawn import CORNER, GLASS, STROMA, disc, drawn_map
from wsikit.errors import WsikitError
from wsikit.results.measures.cores import CoreState, find_cores
from wsikit.tiling.grid import TileSpec, lay_grid
from wsikit.tiling.tissue import keep_tissue


def assert_named(array, tissue_map, corner=CORNER):
    cores = find_cores(tissue_map, "tma.svs")
    assert sorted(core.name for core in cores) == sorted(array.centres)
    assert [core.name for core in cores][: len(array.names)] == array.names
    for core in cores:
        if core.state != CoreState.OFF_GRID:
            truth = array.centres[core.name] * 1000 / tissue_map.mpp + corner
            assert core.shape.contains(shapely.Point(truth)), core.name
    assert {core.name for core in cores if core.state == CoreState.MISSING} == array.missing
    assert {core.name for core in cores if core.state == CoreState.BROKEN} == array.broken
    return cores


ARRAYS = {
    "plain": Microarray(),
    "small": Microarray(rows=2, cols=3),
    "turned": Microarray(turn_degrees=-30),
    "skewed": Microarray(skew_degrees=15, turn_degrees=-4),
    "bent": Microarray(cols=12, bend=0.8),
    "uneven": Microarray(pitch=(1.1, 1.1), jitter=0.07),
    "oblong steps": Microarray(pitch=(0.8, 1.7), turn_degrees=12),
    "nearly touching": Microarray(pitch=(0.68, 0.68), jitter=0.03),
    "large cores": Microarray(rows=3, cols=4, diameter=2, pitch=(2.8, 2.8)),
    "two blocks": Microarray(cols=8, wider_after_col=4, missing={"B4", "B5"}),
    "a column gone": Microarray(missing={f"{row}2" for row in "ABCDE"}),
    "two rows gone": Microarray(
        rows=7, missing={f"{row}{col}" for row in "CD" for col in "1234567"}
    ),
    "a first row of scraps": Microarray(broken={f"A{col}" for col in "1234567"}),
    "a mark before A1": Microarray(extras=[(-1, 0)]),
    "a mark off the grid": Microarray(extras=[(-1.5, -0.5)]),
    "a mark after the end": Microarray(extras=[(7, 4)]),
    "two marks": Microarray(extras=[(0, -2), (1, -2)]),
    "all at once": hard_array(),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_every_place_gets_its_name(name):
    array = ARRAYS[name]
    assert_named(array, array.map())


def test_the_cores_share_no_tissue_and_leave_none_out():
    array = ARRAYS["nearly touching"]
    tissue_map = array.map()
    cores = find_cores(tissue_map, "tma.svs")
    times_counted = sum(tissue_map.raster.inside(core.shape).astype(int) for core in cores)
    assert (times_counted[tissue_map.labels == STROMA] == 1).all()


def test_rows_after_z_have_two_letters():
    labels = np.full((28 * 40, 120), GLASS)
    cell = disc(np.zeros((40, 40)), 20, 20, 14)
    labels[np.tile(cell, (28, 3))] = STROMA
    names = [core.name for core in find_cores(drawn_map(labels, mpp=(1.0, 1.0)), "tma.svs")]
    assert names[-7:] == ["Z3", "AA1", "AA2", "AA3", "AB1", "AB2", "AB3"]


def scattered(labels):
    rng = np.random.default_rng(0)
    for row, col in rng.uniform(30, 470, (60, 2)):
        if (labels[disc(labels, row, col, 20)] == GLASS).all():
            labels[disc(labels, row, col, 15)] = STROMA


def needle_cores(labels):
    for top in range(20, 480, 60):
        labels[top : top + 30, 30:450] = STROMA


def section_beside_dots(labels):
    labels[200:, :] = STROMA
    for row in (40, 90):
        for col in (40, 90, 140):
            labels[disc(labels, row, col, 15)] = STROMA


@pytest.mark.parametrize(
    ("draw", "reason"),
    [
        (lambda labels: None, "fewer than 6 round pieces"),
        (lambda labels: labels.fill(STROMA), "fewer than 6 round pieces"),
        (needle_cores, "fewer than 6 round pieces"),
        (scattered, "no rows and columns"),
        (section_beside_dots, "much of its tissue lies outside"),
    ],
)
def test_a_slide_that_is_no_array_is_refused(draw, reason):
    labels = np.full((500, 500), GLASS)
    draw(labels)
    with pytest.raises(WsikitError, match=f"a.svs does not look like a tissue micro.*{reason}"):
        find_cores(drawn_map(labels, mpp=(1.0, 1.0)), "a.svs")


def map_of(path):
    """The map of a slide's detected tissue, all of which is stroma."""
    with wsikit.open_slide(path) as slide:
        tissue = wsikit.find_tissue(slide)
        source = make_source(slide.bounds, slide.mpp)
    tile_px = round(112 / source.mpp[0])
    grid = keep_tissue(lay_grid(source.region, None, TileSpec((tile_px, tile_px))), tissue)
    return make_scores(source, grid, np.eye(3)[[STROMA] * len(grid)], tissue=tissue).map


def test_cores_of_real_tissue_are_found_by_tissue_detection(real_data, tmp_path):
    texture = np.asarray(Image.open(real_data / "regions" / "breast-1008.jpg").reduce(4))
    array = hard_array()
    path = write_tiff(tmp_path / "tma.tif", array.pixels(texture, mpp=4), mpp=4)
    assert_named(array, map_of(path), corner=(0, 0))


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "OS-2-ndpi.ome.tif"])
def test_a_real_section_is_no_array(real_data, name):
    with pytest.raises(WsikitError, match="does not look like a tissue microarray"):
        find_cores(map_of(real_data / "slides" / name), name)
