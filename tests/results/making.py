"""Results with known answers, made with no network."""

from pathlib import Path

import numpy as np

from tests.builders import tissue_on_glass
from wsikit.cohorts.samples import Sample
from wsikit.models.card import ModelCard, migrated
from wsikit.pipeline.scores import TileScores
from wsikit.planning.plan import Feed, TilePlan
from wsikit.results.header import Provenance, Source
from wsikit.results.kinds import kind_named
from wsikit.slides.geometry import Box
from wsikit.stain.group import GroupStain
from wsikit.tiling.grid import TileSpec, lay_grid
from wsikit.tiling.tissue import TissueMask

BOUNDS = Box(120, 40, 800, 600)
PROVENANCE = Provenance(model="known")
TISSUES = ModelCard(
    name="known",
    backbone={"name": "none", "architecture": "test_resnet"},
    preprocessing={
        "scale": "physical",
        "window_px": (100, 100),
        "mpp": 0.5,
        "input_px": 32,
        "mean": (0.5, 0.5, 0.5),
        "std": (0.5, 0.5, 0.5),
        "stain": "none",
    },
    classes=("background", "stroma", "tumor"),
    positive_class="tumor",
    non_tissue_classes=("background",),
    rule="largest-area",
    organ="colon",
)


def make_card(card, uncertain=None, **changes):
    """A changed card, as it would be loaded from a file."""
    fields = card.model_dump() | changes | {"calibration": {"uncertain_below": uncertain}}
    if "rule" not in changes and card.rule == card.default_rule:
        fields["rule"] = "mean"  # Nobody chose it, so it follows the changes.
    return migrated(ModelCard(**fields))


BINARY = make_card(TISSUES, classes=("normal", "tumor"), non_tissue_classes=(), rule="mean")
MIL = make_card(BINARY, rule="attention")
MEAN_POOLED = make_card(MIL, format_version=2, slide_head={"features": 4, "pooling": "mean"})


def make_source(bounds=BOUNDS, mpp=(0.5, 0.5), name="a.svs"):
    size = bounds.x + bounds.width, bounds.y + bounds.height
    return Source(
        name=name,
        path=name,
        fingerprint="0",
        size_level0=size,
        bounds=bounds,
        region=bounds,
        mpp=mpp,
    )


def make_tissue(box=BOUNDS):
    size = box.fitted(80)
    thumbnail = tissue_on_glass(size, (0, 0, *size))
    return TissueMask(np.ones(size[::-1], bool), box, thumbnail, 0.0)


def quadrants(grid):
    """Tumour in the first 300 × 200 px, background from 400 px down, and stroma elsewhere."""
    x, y = (grid.boxes_level0[:, :2] - grid.origin_level0).T
    top = np.where(y >= 400, 0, np.where((x < 300) & (y < 200), 2, 1))
    return np.eye(3, dtype=np.float32)[top] * np.float32(0.85) + np.float32(0.05)


def write_result(
    path,
    *,
    card=TISSUES,
    kind="probabilities",
    source=None,
    overlap=0,
    keep=None,
    unreadable=(),
    **finish,
):
    """By default the tiles in the far corner, past 400 × 400 px, are off tissue."""
    source = source or make_source()
    grid = lay_grid(source.region, None, TileSpec((100, 100), overlap))
    off_tissue = (grid.boxes_level0[:, :2] - grid.origin_level0 >= 400).all(axis=1)
    grid = grid.select(~off_tissue if keep is None else keep)
    values = quadrants(grid)
    if kind == "attention":
        values = values[:, 2] / values[:, 2].sum()
        finish["slide_probabilities"] = np.array([0.2, 0.8])
    elif kind == "evidence":
        values = 10 * values[:, 2] - 6
        finish["slide_probabilities"] = np.array([0.2, 0.8])
    elif len(card.classes) == 2:
        values = np.column_stack([1 - values[:, 2], values[:, 2]])
    readable = ~np.isin(np.arange(len(grid)), unreadable)
    return make_scores(source, grid, values, card, kind, readable, **finish).save(
        path, overwrite=True
    )


def make_scores(source, grid, values, card=TISSUES, kind="probabilities", readable=None, **more):
    """`more` holds fields of the plan or of the scores."""
    readable = np.ones(len(grid), bool) if readable is None else readable
    values = np.array(values, np.float32).reshape(len(grid), -1 if len(grid) else len(card.classes))
    values[~readable] = np.nan
    tissue = more.pop("tissue", make_tissue(source.region))
    plan = TilePlan(
        Sample(Path(source.path), source.name),
        source,
        grid,
        grid.tile_level0,
        (Feed(card.preprocessing, more.pop("stain", GroupStain())),),
        tissue=tissue,
        thumbnail=more.pop("thumbnail", tissue and tissue.thumbnail),
        flags=more.pop("flags", ()),
    )
    provenance = Provenance(model=card.name)
    output_kind = kind_named(kind)
    model_card = card if output_kind.takes_rule else None
    return TileScores(plan, values, readable, output_kind, provenance, model_card, **more)
