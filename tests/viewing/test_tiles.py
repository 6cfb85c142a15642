from tests.results.making import write_result
from tests.viewing.marked import write_marked
from wsikit.viewing.scene import open_scene
from wsikit.viewing.tiles import explained_tile, ranked_tiles, tile_box, tile_caption


def test_tiles_are_ranked_by_a_channel_or_by_doubt(tmp_path):
    result = open_scene(write_marked(tmp_path)).result
    highest, second = ranked_tiles(result, "tumor", 2)
    assert (highest.value, second.value) == ("0.99", "0.90")
    assert tile_box(result, highest.tile) == (1350, 750, 150, 150)
    assert tile_caption(result, highest.tile) == "This tile: tumor 0.99, stroma 0.01"
    assert ranked_tiles(result, None, 1) == [(0, "stroma", "0.40")]


def test_a_tile_that_cannot_be_shown_says_why(tmp_path):
    result = write_result(tmp_path / "a.zarr", unreadable=[3])
    assert tile_caption(result, 3) == "This tile is unreadable"
    assert explained_tile(open_scene(result.path), 0, 50) == (None, "Locate the slide first")
