"""`classify` on a GPU against the bare forward pass. Random weights, so nothing is downloaded.

The rate is the extra tiles of a large slide over the extra time that it takes, after a warm-up.
"""

import argparse
import tempfile
import time
from pathlib import Path

import tissue_slide
import torch
from bare import bare_rate

import wsikit
from wsikit.inference.compute import Compute
from wsikit.inference.engine import engine_for
from wsikit.models.backbones import resolve_backbone
from wsikit.models.loading import save_model
from wsikit.models.network import Network, build_encoder, feature_width

SMALL_ACROSS = 32


def random_twin(name, folder):
    """A bundled model's architecture, or a whole backbone on 224 px tiles at 0.5 µm/px."""
    card = wsikit.load_model("resnet18" if "@" in name else name).card
    backbone, preprocessing = card.backbone, card.preprocessing
    if "@" in name:
        backbone = resolve_backbone(name.removesuffix("@224"), pretrained=False).backbone
        window = {"window_px": (224, 224), "mpp": 0.5, "input_px": 224}
        preprocessing = preprocessing.model_copy(update=window)
    backbone = backbone.model_copy(update={"repository": None, "revision": None})
    encoder = build_encoder(backbone, preprocessing.input_px)
    head = torch.nn.Linear(feature_width(encoder, preprocessing.input_px), len(card.classes))
    card = card.model_copy(update={"backbone": backbone, "preprocessing": preprocessing})
    return save_model(folder, card, Network(encoder, head, 1.0).state_dict())


def measure(name, pixels, arguments, folder):
    model = random_twin(name, folder / "model")
    preprocessing = model.preprocessing
    tile_um = preprocessing.window_px[0] * preprocessing.mpp
    small, large = (
        tissue_slide.build(folder, pixels, n, tile_um) for n in (SMALL_ACROSS, arguments.across)
    )
    tiles, seconds = [], []
    for index, slide in enumerate((small, small, large)):
        start = time.perf_counter()
        (row,) = wsikit.classify(slide, model, folder / str(index), device=arguments.device)
        seconds.append(time.perf_counter() - start)
        tiles.append(len(row.open().grid))
    rate = (tiles[2] - tiles[1]) / (seconds[2] - seconds[1])
    engine = engine_for(model, Compute(arguments.device))
    bare = bare_rate(engine, preprocessing.input_px, tiles[2] // 4)
    print(
        f"| {name} | {engine.compute.precision} | {bare:,.0f} | {rate:,.0f} | {rate / bare:.0%} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["resnet18", "vit_b16", "vit_b16@224", "uni@224"]
    )
    parser.add_argument("--tissue", type=Path, help=tissue_slide.TISSUE_HELP)
    parser.add_argument("--across", type=int, default=160, help="Tiles along the slide's side.")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    pixels = tissue_slide.texture(arguments.tissue)
    print("| Model | Precision | Bare, tiles/s | classify, tiles/s | Of bare |\n|" + " --- |" * 5)
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, pixels, arguments, Path(folder))


if __name__ == "__main__":
    main()
