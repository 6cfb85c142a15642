import shutil

import wsikit
from tests.builders import tissue_on_glass, write_svs


def test_a_regions_result_keeps_its_outline_and_says_so(desk, tmp_path, tiny_model):
    desk.drop(write_svs(tmp_path / "a.svs", tissue_on_glass((1536, 1024), (0, 0, 1536, 1024))))
    panel = desk.panels.classify
    panel.use_model(tiny_model.folder)
    assert not panel.run_region.isEnabled()
    desk.click(panel, "Draw a region")
    desk.trace((256, 256), (1280, 900))
    assert "trace right round" in desk.notice()
    desk.trace((100, 700), (500, 700), (300, 1000))
    desk.press("Ctrl+Z")
    desk.trace((256, 256), (1280, 256), (1280, 900))
    desk.click(panel, "Classify the region")
    x, y = (desk.panels.stage.result.boxes_level0[:, :2] + 64).T
    assert len(x) > 12
    assert ((y - 256) / 644 < (x - 256) / 1024 + 0.05).all()

    assert desk.panels.result.isVisible()
    assert "Only a region" in desk.panels.result.warning.text()
    marks = desk.marks()
    assert desk.colour_at(1100, 400, marks)[3] == 0
    assert desk.colour_at(400, 800, marks)[3] > 50
    assert desk.colour_at(768, 256, marks)[3] == 255


def test_a_missing_resolution_is_asked_for_and_a_cancelled_run_leaves_nothing(
    desk, tmp_path, tiny_model
):
    desk.drop(write_svs(tmp_path / "a.svs", mpp=None))
    panel, bar = desk.panels.classify, desk.panels.slide_bar
    assert "does not state its resolution" in bar.warning.text()
    panel.use_model(tiny_model.folder)
    desk.click(panel, "Classify the whole slide")
    assert desk.notice().endswith("Give its µm/px with the Resolution box.")
    desk.type(bar.mpp, "half")
    assert "takes a number" in desk.notice()

    desk.type(bar.mpp, "0,5")
    assert (desk.panels.stage.scene.mpp, bar.warning.text()) == ((0.5, 0.5), "")
    panel.run_slide.click()
    assert not panel.run_slide.isEnabled()
    assert panel.job_bar.bar.maximum() > 0, "A bar with no range is animated."
    advance = panel.job_bar.job.advance

    def cancel_at_the_first_tile(task, done, total):
        if task == "Tiles":
            panel.job_bar.job.cancel()
        advance(task, done, total)

    panel.job_bar.job.advance = cancel_at_the_first_tile
    desk.settle()
    assert panel.job_bar.note.text() == "Cancelled."
    assert panel.run_slide.isEnabled()
    assert desk.panels.stage.result is None
    assert not list(tmp_path.rglob("*.wsikit-draft"))

    desk.click(panel, "Classify the whole slide")
    assert desk.panels.stage.result.header.source.mpp == (0.5, 0.5)


def test_a_folder_is_classified_and_listed(desk, tmp_path, tiny_model, monkeypatch):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.svs").write_text("no slide")
    monkeypatch.setattr(
        "qtpy.QtWidgets.QFileDialog.getExistingDirectory", lambda *_: str(tmp_path / "in")
    )
    desk.panels.classify.use_model(tiny_model.folder)
    desk.click(desk.panels.classify, "Classify a folder of slides…")
    assert desk.column(desk.panels.cohort.table, 1) == ["Failed"]
    assert "a.svs is not a slide" in desk.notice()

    write_svs(tmp_path / "in/a.svs", tissue_on_glass((600, 600), kind="tumor"))
    write_svs(tmp_path / "in/b.svs", tissue_on_glass((600, 600)))
    desk.click(desk.panels.classify, "Classify a folder of slides…")
    assert desk.panels.cohort.isVisible()
    assert desk.column(desk.panels.cohort.table, 0) == ["a.svs", "b.svs"]
    assert desk.panels.stage.result.path.name == "a.zarr"


def test_no_model_is_chosen_until_the_organ_is_and_each_slide_is_asked_about(desk, tmp_path):
    panel = desk.panels.classify
    desk.drop(write_svs(tmp_path / "a.svs"))
    panel.organ.setCurrentText("breast")
    assert panel.model.currentText() == "vit_b16_breast"
    assert panel.model.findText("colorectal_fast") < 0
    desk.drop(write_svs(tmp_path / "b.svs", tissue_on_glass((600, 600))))
    assert (panel.organ.currentText(), panel.model.currentText()) == ("", "")
    desk.click(panel, "Classify the whole slide")
    assert desk.notice().endswith("Choose the slide's organ.")
    panel.organ.setCurrentText("another organ")
    assert panel.about.text().endswith("Make your own under Teach.")


def test_a_reopened_slide_shows_its_last_result(desk, tmp_path, tiny_model):
    slide = write_svs(tmp_path / "a.svs", tissue_on_glass((600, 600)), mpp=None)
    desk.drop(slide)
    desk.type(desk.panels.slide_bar.mpp, "0.5")
    desk.panels.classify.use_model(tiny_model.folder)
    desk.click(desk.panels.classify, "Classify the whole slide")
    result = desk.panels.stage.result
    desk.panels.stage.show(None)
    desk.drop(slide)
    assert desk.panels.stage.result.path == result.path
    assert desk.panels.result.isVisible()

    desk.panels.stage.show(None)
    shutil.rmtree(result.path)
    desk.drop(slide)
    assert desk.panels.result.label.text() == "Not classified yet"

    wsikit.teach(slide, project="Margins", backbone=tiny_model.folder, mpp=0.5).close()
    desk.panels.stage.show(None)
    desk.drop(slide)
    assert desk.panels.result.label.text() == "Taught in the project 'Margins'"
