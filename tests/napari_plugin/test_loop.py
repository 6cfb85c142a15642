"""Classify, correct, retrain and classify again, with no terminal."""

import numpy as np

import wsikit
from tests.builders import write_image, write_svs
from wsikit.results.corrections.file import correct_regions
from wsikit.slides.synthetic import tissue_pixels
from wsikit.spreadsheet import write_csv


def write_original(folder):
    """Tumour and stroma tiles, with no lymphocytes."""
    rows = []
    for number in range(24):
        kind = ("tumor", "stroma")[number % 2]
        write_image(folder / f"{number}.png", kind=kind, size=(128, 128), seed=number)
        rows.append([f"{number}.png", kind, f"patient {number // 4}", 0.5])
    write_csv(folder / "labels.csv", ["path", "label", "patient", "mpp"], rows)
    return folder / "labels.csv"


def write_section(path, seed):
    """Stroma, tumour and lymphocytes, side by side in strips of 256 × 512 px."""
    kinds = "stroma", "tumor", "lymphocytes"
    return write_svs(path, np.hstack([tissue_pixels((256, 512), it, seed=seed) for it in kinds]))


def test_a_corrected_mistake_is_not_made_again_on_another_slide(desk, tmp_path, tiny_model):
    panels, original = desk.panels, write_original(tmp_path / "original")
    first = wsikit.train(original, tiny_model.folder, tmp_path / "first", stain="none").model
    slides = [write_section(tmp_path / f"{seed}.svs", seed) for seed in range(100, 103)]
    panels.classify.use_model(first.folder)

    def classify(slide):
        panels.session.open(slide)
        desk.click(panels.classify, "Classify the whole slide")
        return panels.session.result

    result = classify(slides[0])
    assert "lymphocytes" not in result.classes
    desk.click(panels.review, "Draw")
    desk.viewer.layers["drawn region"].add_rectangles([[0, 256], [256, 384]])
    panels.review.region_class.setEditText("lymphocytes")
    desk.click(panels.review, "Save region")
    # A new class needs a second slide to be scored on. A colleague has reviewed one.
    (other,) = wsikit.classify(slides[1], first, result.path.parent)
    strip = np.array([[512, 0], [768, 0], [768, 512], [512, 512]])
    correct_regions(other.open(), [strip], "lymphocytes")

    panels.train.original.line.setText(str(original))
    panels.train.out.line.setText(str(tmp_path / "second"))
    desk.click(panels.train, "Train")
    assert panels.classify.model.currentText() == "second"

    result = classify(slides[2])
    found = np.array(result.classes)[result.top_classes().values]
    assert (found == ["stroma"] * 2 + ["tumor"] * 2 + ["lymphocytes"] * 2).mean() > 0.9
