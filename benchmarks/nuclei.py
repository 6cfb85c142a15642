"""How well nuclei are found on MoNuSeg, beside a plain watershed.

    python benchmarks/nuclei.py MONUSEG_FOLDER [--model MODEL] [--record]

The folder has `Tissue_Images/NAME.tif` and `Annotations/NAME.xml`. Nuclei are found at 0.5 µm/px,
and matched at the 0.25 µm/px at which they were outlined.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from defusedxml import ElementTree
from PIL import Image, ImageDraw
from scipy import ndimage
from skimage.color import rgb2hed
from skimage.feature import peak_local_max
from skimage.filters import threshold_otsu
from skimage.morphology import remove_small_objects
from skimage.segmentation import watershed

import wsikit
from wsikit.evaluation.nuclei import Matches, match_nuclei, pooled
from wsikit.inference.compute import Compute
from wsikit.models.card import NUCLEI_UNET
from wsikit.models.folder import save_model
from wsikit.models.history import ModelFigures
from wsikit.models.nuclei.maps import MPP, separate_nuclei
from wsikit.training.nuclei.learner import Learner

FIELD_MPP = 0.25
SHRINK = round(MPP / FIELD_MPP)
# The training recipe and the thresholds were chosen on these, and never on the others.
CHOSEN_ON = {"21-5786", "A7-A13E", "AR-A1AS", "B0-5710", "CH-5767", "G9-6362"}


def outlined_nuclei(path: Path, size_px: tuple[int, int]) -> np.ndarray:
    """Return a label image of an ImageScope file's outlines. A later one covers an earlier one."""
    labels = Image.new("I", size_px)
    pen = ImageDraw.Draw(labels)
    for number, region in enumerate(ElementTree.parse(path).iter("Region"), 1):
        points = [(float(point.get("X")), float(point.get("Y"))) for point in region.iter("Vertex")]
        if len(points) > 2:
            pen.polygon(points, number)
    return np.asarray(labels)


def plain_watershed(pixels: np.ndarray) -> np.ndarray:
    """Return the nuclei by haematoxylin, Otsu's threshold and a watershed of the distance."""
    haematoxylin = ndimage.gaussian_filter(rgb2hed(pixels)[..., 0], 1)
    mask = ndimage.binary_fill_holes(haematoxylin > threshold_otsu(haematoxylin))
    mask = remove_small_objects(ndimage.binary_opening(mask), max_size=20)
    distance = ndimage.gaussian_filter(ndimage.distance_transform_edt(mask), 1)
    peaks = peak_local_max(distance, min_distance=5, threshold_abs=1, exclude_border=False)
    markers = np.zeros(mask.shape, np.int32)
    markers[tuple(peaks.T)] = np.arange(1, len(peaks) + 1)
    return watershed(-distance, markers, mask=mask)


def show(title: str, matches: list[Matches]) -> None:
    total = pooled(matches)
    misses = [abs(field.count_ratio - 1) for field in matches]
    print(
        f"{title:28} {len(matches):2} fields, {total.outlined:5,} nuclei: "
        f"F1 {total.f1_centre:.3f} by centre, {total.f1_overlap:.3f} by overlap; "
        f"count {total.count_ratio - 1:+.1%}, off by {np.mean(misses):.1%} a field"
    )


def record(model: wsikit.Model, matches: list[Matches]) -> None:
    """Write the figures of these fields into the model's card."""
    total = pooled(matches)
    figures = ModelFigures(
        method=f"{len(matches)} fields of MoNuSeg on which nothing was trained or chosen",
        f1_centre=round(total.f1_centre, 3),
        f1_overlap=round(total.f1_overlap, 3),
        count_ratio=round(total.count_ratio, 3),
    )
    save_model(model.folder, model.card.model_copy(update={"figures": figures}), {}, base=model)


def main(folder: Path, model_name: str, is_recorded: bool) -> None:
    model = wsikit.load_model(model_name)
    learner = Learner(model.network(), model.preprocessing, Compute("cpu").resolved())
    results: dict[str, dict[str, Matches]] = {"network": {}, "watershed": {}}
    separating_s = area_mm2 = 0.0
    for path in sorted(folder.glob("Annotations/*.xml")):
        image = folder / "Tissue_Images" / f"{path.stem}.tif"
        with wsikit.open_slide(image, override_mpp=FIELD_MPP) as slide:
            width, height = slide.size_level0
            pixels = slide.read_region((0, 0), (width // SHRINK, height // SHRINK), MPP)
        outlined = outlined_nuclei(path, (width, height))
        maps = learner.maps(pixels)
        start = time.process_time()
        by_network = separate_nuclei(maps)
        separating_s += time.process_time() - start
        area_mm2 += width * height * (FIELD_MPP / 1000) ** 2
        patient = path.stem.removeprefix("TCGA-")[:7]
        for method, found in (("network", by_network), ("watershed", plain_watershed(pixels))):
            enlarged = found.repeat(SHRINK, axis=0).repeat(SHRINK, axis=1)
            results[method][patient] = match_nuclei(outlined, enlarged)
    for method, fields in results.items():
        held_out = [fields[name] for name in fields.keys() - CHOSEN_ON]
        if is_recorded and method == "network":
            record(model, held_out)
        show(f"{method}, never chosen on", held_out)
        show(f"{method}, all", list(fields.values()))
    print(f"Separating the nuclei took {separating_s / area_mm2:.3f} CPU s per mm².")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=NUCLEI_UNET)
    parser.add_argument("--record", action="store_true", help="Put the figures in its card.")
    arguments = parser.parse_args()
    main(arguments.folder, arguments.model, arguments.record)
