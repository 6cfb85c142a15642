import pytest

import wsikit
from tests.builders import glass, tissue_on_glass, write_svs
from tests.results.making import write_result
from wsikit.viewing.wording import format_share, listed_slides, result_warnings, score_heading


@pytest.mark.parametrize(
    ("share", "printed"), [(0, "0%"), (0.001, "<1%"), (0.5, "50%"), (0.999, ">99%"), (1, "100%")]
)
def test_a_share_is_never_rounded_to_none_or_all(share, printed):
    assert format_share(share) == printed


def test_flags_become_sentences_and_advice_comes_last(tmp_path):
    result = write_result(tmp_path / "a.zarr", flags=("blur", "unfamiliar tissue", "from later"))
    sentences = result_warnings(result.header, "over there")
    assert "Part of the slide is out of focus." in sentences
    assert "Flagged: from later." in sentences
    assert sentences[-1].endswith("or teach a model over there.")


def test_a_folders_list_says_why_a_slide_has_no_label(tmp_path, tiny_model):
    write_svs(tmp_path / "in/ward/a.svs", tissue_on_glass((600, 600), kind="tumor"))
    write_svs(tmp_path / "in/ward/b.svs", glass((600, 600)))
    (tmp_path / "in/ward/c.svs").write_text("no slide")
    rows = wsikit.classify(
        tmp_path / "in", tiny_model, tmp_path / "out", workers=0, rule="largest-area"
    )
    listed = listed_slides(rows)
    assert [slide.name for slide in listed] == ["a.svs", "b.svs", "c.svs"]
    assert [slide.label for slide in listed] == [rows[0].label, "No tissue", "Failed"]
    assert score_heading(rows) == "Share"
    assert listed[0].score.endswith("%")
