"""Work belongs to a project: it comes back whole, stays out of other work, and can be undone."""

import shutil

import numpy as np
import pytest

import wsikit
from tests.teaching.conftest import KINDS, paint_bands, write_bands
from tests.tiny_models import write_tiny_model
from wsikit.errors import WsikitError
from wsikit.teaching.teach import correct


def everything(session):
    slides = [(slide.name, slide.patient, slide.labels().tolist()) for slide in session.slides]
    return list(session.colours.items()), slides


def test_two_studies_of_one_slide_share_no_stroke(teach, bands):
    paint_bands(teach(bands[0], project="Tissue types").slides[0])
    other = teach(bands[0], project="Invasion")
    assert other.counts() == {}
    other.slides[0].label_tiles([0], "not invasive")
    assert teach(project="tissue types").counts() == dict.fromkeys(KINDS, 4)
    assert teach(bands[0]).counts() == {}


def test_a_mistyped_name_opens_no_empty_project(teach, bands):
    teach(bands[0], project="Margins")
    with pytest.raises(WsikitError, match=r"no project 'Margin'.* Did you mean 'Margins'"):
        wsikit.teach(project="Margin")
    assert wsikit.list_projects() == ["Margins"]


@pytest.mark.parametrize("kind", ["own", "ensemble", "taught"])
def test_a_correction_with_nothing_painted_changes_nothing(
    teach, bands, tmp_path, kind, monkeypatch
):
    models = [write_tiny_model(tmp_path / f"m{seed}", seed=seed) for seed in range(2)]
    monkeypatch.setattr("wsikit.teaching.encoders.DEFAULT_BACKBONE", str(models[0].folder))
    monkeypatch.setattr("wsikit.teaching.encoders._DEFAULT_STAGES", (3, 4))
    study = teach(bands[0])
    paint_bands(study.slides[0])
    if kind == "taught":
        models = [study.save(tmp_path / "taught").model]
    elif kind == "own":
        models = models[:1]
        teach(bands[0], model=models[0]).slides[0].label_tiles(range(30), "adipose")
    study.rename_class("tumor", "not invasive")
    result = wsikit.classify(bands[0], models, tmp_path / "out", ensemble=True)[0].open()
    with correct(result) as session:
        session.wait()
        assert session.classes == result.classes
        found = session.slides[0].probabilities()
    np.testing.assert_allclose(found, result.probabilities, atol=1e-3)


def test_the_corrections_of_a_result_come_back_by_name_and_from_that_result(
    bands, tiny_model, tmp_path
):
    result = wsikit.classify(bands[0], tiny_model, tmp_path / "out")[0].open()
    with correct(result) as session:
        session.slides[0].label_tiles([0, 1], "scar")
    with correct(result) as again, wsikit.teach(project=session.project.name) as by_name:
        assert again.counts() == by_name.counts() == session.counts()
    with pytest.raises(WsikitError, match="does not correct"):
        wsikit.teach(project=session.project.name, model=write_tiny_model(tmp_path / "m", seed=3))


def test_the_name_alone_brings_back_the_same_map(teach, bands, tmp_path):
    first = teach(bands, project="Skin", stain="none")
    first.add_class("lymphocytes")
    first.add_class("unused")
    paint_bands(first.slides[1])
    paint_bands(first.slides[0], KINDS[:2])
    first.slides[1].patient = "B"
    first.wait()
    saved = first.save(tmp_path / "skin")
    [row] = wsikit.classify(bands[0], saved.folder, tmp_path / "out")
    first.project.add_result(row.result)
    first.close()
    with wsikit.teach(project="Skin") as again:
        again.wait()
        assert everything(again) == everything(first)
        assert (again.project.models, again.project.results) == ([saved.folder], [row.result])
        for before, after in zip(first.slides, again.slides, strict=True):
            np.testing.assert_array_equal(after.probabilities(), before.probabilities())


def test_a_slide_that_has_moved_is_named_and_keeps_its_strokes(teach, bands, tmp_path):
    path = write_bands(tmp_path / "here.svs", 3)
    paint_bands(teach([bands[0], path], project="Moved").slides[1])
    moved = shutil.move(path, tmp_path / "there.svs")
    session = teach(project="Moved")
    assert "here.svs has moved" in session.lost[0]
    session.add_slide(moved)
    assert (session.lost, session.counts()) == ([], dict.fromkeys(KINDS, 4))
    assert teach(project="Moved").slides[1].name == "there.svs"


def test_undo_after_removing_a_class_brings_it_back_and_takes_nothing_else(teach, bands):
    session = teach(bands)
    for slide in session.slides:
        paint_bands(slide)
    before = everything(session)
    session.remove_class("stroma")
    assert session.counts() == {"tumor": 8, "lymphocytes": 8}
    assert session.slides[0].undo()
    assert everything(session) == before


def test_every_action_is_undone_and_redone_even_after_a_restart(teach, bands):
    session = teach(bands[0], project="Undo")
    actions = [
        lambda: session.add_class("fat"),
        lambda: paint_bands(session.slides[0], KINDS[:1]),
        lambda: session.add_slide(bands[1]),
        lambda: session.find_clusters(3).name(0, "found"),
        lambda: session.set_colour("stroma", (1, 2, 3)),
        lambda: session.rename_class("stroma", "Collagen"),
        lambda: setattr(session.slides[1], "patient", "B"),
        lambda: session.slides[0].label_tiles(range(30), None),
        lambda: session.rename_class("found", "collagen"),
        lambda: session.remove_slide(session.slides[1]),
        lambda: session.remove_class("collagen"),
    ]
    states = [everything(session)]
    for act in actions:
        act()
        session.wait()
        states.append(everything(session))
        assert states[-1] != states[-2]

    again = teach(project="Undo")
    for state in reversed(states[:-1]):
        assert again.undo()
        assert everything(again) == state
    assert again.undo() is None
    for state in states[1:]:
        assert again.redo()
        assert everything(again) == state
    assert again.redo() is None


def test_a_slides_undo_leaves_the_other_slides_strokes(teach, bands):
    session = teach(bands)
    for slide in session.slides:
        paint_bands(slide, KINDS[:1])
    assert (session.slides[0].undo(), session.slides[0].undo()) == (True, False)
    assert session.counts() == {"stroma": 4}
