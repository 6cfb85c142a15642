import io

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from tests.builders import write_image
from wsikit.cohorts.audit import audit
from wsikit.cohorts.pictures import duplicates as copies
from wsikit.slides.synthetic import tissue_pixels


def resaved(image, quality=60):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


def groups_of(folder, pictures):
    for number, pixels in enumerate(pictures):
        write_image(folder / "x" / f"{number:02}.png", np.asarray(pixels))
    return audit([folder]).groups.tolist()


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image,
        *(lambda image, way=way: resaved(image.transpose(way)) for way in Image.Transpose),
        lambda image: resaved(image.resize((90, 90))),
        lambda image: ImageEnhance.Brightness(image).enhance(0.85),
    ],
)
def test_a_copy_joins_its_original_and_no_other_image(tmp_path, change):
    first, other = (Image.fromarray(tissue_pixels((150, 150), seed=seed)) for seed in (1, 2))
    assert groups_of(tmp_path, [first, other, change(first)]) == [0, 1, 0]


def test_blank_tiles_are_no_copies_even_if_they_share_an_edge(tmp_path):
    glass = [tissue_pixels((150, 150), "glass", seed=seed).copy() for seed in range(4)]
    for pixels in glass[2:]:
        pixels[:40, :60] = 30
    white = [np.full((150, 150, 3), 255, np.uint8)] * 2
    assert groups_of(tmp_path, glass + white) == list(range(6))


def test_only_a_few_pairs_per_image_are_compared(monkeypatch):
    pictures = np.random.default_rng(0).integers(256, size=(3000, 32, 32), dtype=np.uint8)
    pictures[2999] = pictures[5].T
    compared, likeness = [], copies._likeness
    monkeypatch.setattr(
        copies, "_likeness", lambda pairs: compared.extend(pairs) or likeness(pairs)
    )
    assert copies.find_copies(pictures).tolist() == [[5, 2999]]
    assert len(compared) < len(pictures)


def test_the_oral_set_has_its_known_copies_and_eight_turned_or_resaved_ones(real_data):
    cohort = audit([real_data / "oral"])
    conflicts, repeats = (found.items for found in cohort.findings if "copies" in found.message)
    assert (len(cohort), len(conflicts), len(repeats)) == (1224 - 2 * 17, 14 + 3, 2 + 5)
    assert "Normal/Normal_100x_72.jpg (Normal) = OSCC/OSCC_100x_347.jpg (OSCC)" in conflicts


def test_real_glass_and_fat_hold_no_copies(real_data, tmp_path):
    for name in ("background", "adipose"):
        (tmp_path / name).symlink_to(real_data / "colorectal" / name)
    cohort = audit([tmp_path])
    assert len(set(cohort.groups)) == len(cohort) == 625 + 536
