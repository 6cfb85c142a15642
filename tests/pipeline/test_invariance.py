"""How the work is divided never shows in a result."""

import tempfile
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.builders import tissue_on_glass, write_svs
from tests.pipeline.running import run


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    """At a resolution that puts no tile on whole pixels."""
    pixels = tissue_on_glass((1300, 900), (100, 0, 1200, 700))
    return write_svs(tmp_path_factory.mktemp("slide") / "slide.svs", pixels, mpp=0.2527)


@settings(derandomize=True, deadline=None, max_examples=8, database=None)
@given(
    tile_px=st.sampled_from([96, 128, 200]),
    overlap_px=st.integers(0, 48),
    batch_size=st.integers(1, 40),
    block_windows=st.integers(1, 60),
    readers=st.integers(1, 6),
)
def test_a_result_depends_on_neither_batch_size_nor_block_size_nor_readers(
    slide, tiny_model, tile_px, overlap_px, batch_size, block_windows, readers
):
    cut = {"tile_px": tile_px, "overlap_px": overlap_px}
    with tempfile.TemporaryDirectory() as out:
        [usual] = run(slide, tiny_model, f"{out}/usual", **cut)
        with (
            patch("wsikit.pipeline.execution.scoring_jobs._MIN_TASK_WINDOWS", block_windows),
            patch("wsikit.pipeline.execution.executor.task_threads", return_value=readers),
        ):
            [other] = run(slide, tiny_model, f"{out}/other", batch_size=batch_size, **cut)
        assert_same(usual, other)


def test_a_result_does_not_depend_on_the_workers(slide, tiny_model, tmp_path):
    [here], [there] = (
        run(slide, tiny_model, tmp_path / str(workers), overlap_px=96, workers=workers)
        for workers in (0, 2)
    )
    assert here.tiles > 128
    assert_same(here, there)


def assert_same(first, second):
    assert first.status == "ok"
    assert (first.label, first.header.areas) == (second.label, second.header.areas)
    np.testing.assert_array_equal(first.open().grid.cells, second.open().grid.cells)
    np.testing.assert_allclose(first.open().probabilities, second.open().probabilities, atol=1e-4)
