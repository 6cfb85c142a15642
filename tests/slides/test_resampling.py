import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from wsikit.slides.resampling import resize
from wsikit.slides.synthetic import tissue_pixels

PIXELS = tissue_pixels((160, 120))
starts = st.floats(0, 50)
sides = st.integers(1, 200)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(starts, starts, st.floats(51, 160) | st.just(160), st.just(120), st.tuples(sides, sides))
def test_a_resize_is_pillows_but_for_rounding(left, top, right, bottom, size):
    edges = left, top, right, bottom
    expected = Image.fromarray(PIXELS).resize(size, Image.Resampling.BICUBIC, edges)
    change = resize(PIXELS, size, edges).astype(int) - expected
    assert np.abs(change).max() <= 3
