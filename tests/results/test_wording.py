import pytest

from tests.results.making import write_result
from wsikit.results.flags import Flag
from wsikit.results.wording import flag_sentences


@pytest.mark.parametrize(
    ("flag", "quality", "words"),
    [
        (Flag.PEN, {"possibly_inked_mm2": 0.07}, "There may be ink"),
        (Flag.PEN, {"possibly_inked_mm2": 0.07, "inked_tissue_fraction": 0.1}, "There are pen"),
        (Flag.PEN, {"pen_fraction": 0.1}, "There are pen"),
        (Flag.FOLD, {"possibly_folded_mm2": 0.2, "folded_mm2": 0}, "The section may be folded"),
        (Flag.FOLD, {"folded_mm2": 0.2}, "The section is folded"),
    ],
)
def test_what_only_looks_like_ink_or_a_fold_is_not_stated_as_one(tmp_path, flag, quality, words):
    header = write_result(tmp_path / "a.zarr", flags=[flag]).header
    [sentence] = flag_sentences(header.model_copy(update={"quality": quality}))
    assert sentence.startswith(words)
