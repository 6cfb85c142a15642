"""From a few outlines to a heatmap of a new slide. The slides are synthetic.

    python examples/outlines_to_heatmap.py OUT [BACKBONE]

The same with your own slides and QuPath outlines, on the command line:

    wsikit train outlines.csv --model resnet18 --out model --tile-size 128 --outside stroma
    wsikit classify new.svs --model model
"""

import json
import sys
from pathlib import Path

import shapely

import wsikit
from wsikit.slides.synthetic import array_painter, tissue_pixels, write_slide

SIZE_PX = 768, 512


def make_slide(path: Path, seed: int) -> shapely.Polygon:
    """Stroma with one nest of tumour, whose outline is returned."""
    pixels = tissue_pixels(SIZE_PX, "stroma", seed=seed)
    left = 128 * (seed % 4)
    pixels[128:384, left : left + 384] = tissue_pixels((384, 256), "tumor", seed=seed)
    write_slide(path, SIZE_PX, array_painter(pixels), downsamples=(1, 4))
    return shapely.box(left, 128, left + 384, 384)


def main(out: Path, backbone: str = "resnet18") -> None:
    table = ["path,annotation,patient"]
    for patient in range(4):
        outline = {
            "type": "Feature",
            "geometry": make_slide(out / f"{patient}.svs", patient).__geo_interface__,
            "properties": {"classification": {"name": "tumor"}},
        }
        (out / f"{patient}.geojson").write_text(json.dumps([outline]))
        table.append(f"{patient}.svs,{patient}.geojson,{patient}")
    (out / "outlines.csv").write_text("\n".join(table))

    trained = wsikit.train(
        out / "outlines.csv",
        backbone,
        out / "model",
        tile_size=128,
        input_size=128,
        outside="stroma",
        positive="tumor",
        organ="synthetic tissue",
    )
    print(f"Tile accuracy on held-out patients: {trained.metrics['accuracy']:.2f}")

    make_slide(out / "new.svs", seed=5)
    (row,) = wsikit.classify(out / "new.svs", trained.model, out / "results")
    print(f"Tumour area: {row.open().areas['tumor']:.4f} mm²")
    print(f"Heatmap: {row.result.with_suffix('.png')}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
