from pathlib import Path

import wsikit
from tests.docs.pages import run_page
from wsikit.slides.synthetic import write_slide


def test_the_tutorial_runs(tiny_model, tmp_path, monkeypatch):
    """A tiny model stands in for those that are downloads."""
    monkeypatch.chdir(tmp_path)
    Path("slides").mkdir()
    write_slide(Path("slide.svs"), (1536, 1152))
    write_slide(Path("slides/second.svs"), (1152, 1152))
    run_page(
        "tutorials/first-slide.md", dict.fromkeys(["vit_b16", "vit_b16_breast"], tiny_model.folder)
    )
    assert list(wsikit.read_summary("results")["status"]) == ["ok", "ok"]
    for made in "results/slide.png", "colon-results/slide.png", "slide-map.geojson", "measures.csv":
        assert Path(made).stat().st_size
