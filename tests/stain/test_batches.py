import numpy as np
import pytest

import wsikit
from wsikit.errors import UsageError
from wsikit.slides.synthetic import tissue_pixels


@pytest.mark.parametrize("stain", ["macenko", "vahadane"])
def test_a_pale_and_a_dark_section_come_out_alike(stain):
    pale, dark = (tissue_pixels((192, 128), strength=strength) for strength in (0.7, 1.5))
    first, second = (wsikit.normalize_stain(pixels, stain=stain) for pixels in (pale, dark))
    assert (first.shape, first.dtype) == (pale.shape, np.uint8)
    assert np.abs(first - second.astype(int)).mean() < np.abs(pale - dark.astype(int)).mean() / 5
    towards = wsikit.normalize_stain(pale[None], stain=stain, target=dark)[0]
    assert np.abs(towards - dark.astype(int)).mean() < 8


def test_glass_is_left_as_it_is_and_other_arrays_are_refused(caplog):
    glass = np.full((64, 64, 3), 245, np.uint8)
    np.testing.assert_array_equal(wsikit.normalize_stain(glass), glass)
    assert "not normalised" in caplog.text
    for wrong in (glass / 255, glass.T, glass[..., 0], "a.png"):
        with pytest.raises(UsageError, match="uint8 RGB"):
            wsikit.normalize_stain(wrong)
