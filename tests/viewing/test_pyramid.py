import numpy as np
import pytest

from tests.builders import position_pixels, write_tiff
from wsikit.slides.opening import open_slide
from wsikit.viewing import pyramid


@pytest.fixture
def flat_slide(tmp_path):
    with open_slide(write_tiff(tmp_path / "a.tif", position_pixels((2501, 1203)))) as slide:
        yield slide


def test_a_slide_of_one_level_gets_levels_that_slice_like_arrays(flat_slide):
    levels = pyramid.Pyramid(flat_slide).levels
    assert [level.shape[1] for level in levels] == [2501, 1250, 625, 313]
    whole = position_pixels((2501, 1203))
    for key in (np.s_[500:1100, 511:1030], np.s_[7, -1], np.s_[..., 1], np.s_[::-3, 9:9]):
        np.testing.assert_array_equal(levels[0][key], whole[key])
    np.testing.assert_allclose(levels[2], position_pixels(levels[2].shape[1::-1]), atol=2)


def test_a_huge_flat_slide_shows_at_once_and_sharpens_later(flat_slide, monkeypatch):
    monkeypatch.setattr(pyramid, "_COSTLY_PIXELS", 0)
    monkeypatch.setattr(pyramid, "_COSTLY_REDUCTION", 3)
    lazy = pyramid.Pyramid(flat_slide)
    assert (lazy.levels[2][:] == 128).all()
    list(lazy.sharpen())
    expected = position_pixels(lazy.levels[2].shape[1::-1])
    np.testing.assert_allclose(lazy.levels[2][50:, 90:], expected[50:, 90:], atol=2)
