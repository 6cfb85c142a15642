"""The bundled heads, with their real backbones, on a real slide."""

import numpy as np
import pytest

import wsikit
from wsikit.tiling.tissue import find_tissue


@pytest.mark.hub
def test_the_edge_of_the_tissue_is_not_called_fat(real_data, tmp_path):
    path = real_data / "slides/CMU-1-Small-Region.svs"
    result = wsikit.classify(path, "resnet18", tmp_path)[0].open()
    with wsikit.open_slide(path) as slide:
        at_edge = find_tissue(slide).fractions(result.grid.boxes_level0) < 0.7
    called = np.array(result.classes)[result.probabilities[at_edge].argmax(1)]
    assert len(called) > 20
    assert np.mean(called == "adipose") < 0.2
