import numpy as np
import openslide

from wsikit.slides.synthetic import STAINS, tissue_pixels, write_slide


def test_the_seed_decides_the_pixels():
    assert np.array_equal(tissue_pixels((64, 48), seed=1), tissue_pixels((64, 48), seed=1))
    assert not np.array_equal(tissue_pixels((64, 48), seed=1), tissue_pixels((64, 48), seed=2))


def test_the_pixels_are_mixtures_of_the_two_stains():
    density = -np.log(tissue_pixels((128, 128)).reshape(-1, 3) / 245)
    assert np.abs(density @ np.cross(*STAINS)).mean() < 0.01


def test_openslide_reads_the_slide_and_its_levels_agree(tmp_path):
    with openslide.OpenSlide(write_slide(tmp_path / "a.svs", (1024, 768), mpp=0.25)) as slide:
        assert slide.properties["openslide.mpp-x"] == "0.25"
        assert slide.level_downsamples == (1, 4, 16)
        fine = slide.read_region((0, 0), 0, (1024, 768)).reduce(16)
        coarse = slide.read_region((0, 0), 1, (256, 192)).reduce(4)
    assert np.abs(np.asarray(fine, int) - coarse).mean() < 2
