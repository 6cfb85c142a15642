"""A result's figures and flags, as a panel says them."""

from wsikit.results.header import Header
from wsikit.results.rules import Rule
from wsikit.results.table import TileTable

_FLAGS = {
    "blur": "Much of the slide is out of focus.",
    "pen": "There are pen marks. Tissue under them was not classified.",
    "stain far from target": "The stain is far from the one that the model was trained on.",
    "stain not fitted": "The stain could not be normalised.",
    "not H&E": "This does not look like H&E.",
    "unreadable tiles": "Part of the file is damaged, and is drawn black.",
    "unfamiliar tissue": "This tissue is unfamiliar to the model, so do not rely on its map.",
}


def warnings(header: Header) -> list[str]:
    """All that should make a reader doubt a result, in sentences."""
    part = ["Only the outlined region was examined."] if header.source.part else []
    return part + [_FLAGS.get(flag, f"{flag}.") for flag in header.flags]


def format_measure(result: TileTable, value: float) -> str:
    """Attention is shared among all the tiles, so fixed decimals would show 0.00."""
    return format(value, ".2g" if result.header.kind == "attention" else ".2f")


def format_share(share: float) -> str:
    """A small focus must not read as none, nor nearly all as all."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def shares(table: TileTable) -> dict[str, str]:
    """Each tissue class's share of the tissue."""
    areas = {k: v for k, v in table.areas.items() if k not in table.card.non_tissue_classes}
    total = sum(areas.values())
    return {name: format_share(area / total) for name, area in areas.items() if total}


def score_heading(header: Header) -> str:
    """What a header's `confidence` is under its rule."""
    rule = Rule.parse(header.rule or "mean")
    if rule.target is None and rule.name in ("largest-area", "vote"):
        return "Share"
    return "Score"
