"""A result's figures and flags, as a panel says them."""

from wsikit.results.header import Header
from wsikit.results.rules import Rule
from wsikit.results.table import TileTable
from wsikit.results.wording import advice, caveats, other_flags, outcome
from wsikit_napari.scene.scene import Scene

_FLAGS = {
    "blur": "Part of the slide is out of focus.",
    "fold": "The section is folded over itself.",
    "pen": "There are pen marks. The map says nothing of the tissue under them.",
    "stain far from target": "The stain is far from the one that the model was trained on.",
    "stain not fitted": "The stain could not be normalised.",
    "doubtful resolution": "The resolution may be wrong.",
    "not H&E": "This does not look like H&E.",
    "unreadable tiles": "Part of the file is damaged, and is drawn black.",
    "unfamiliar tissue": "This tissue is unfamiliar to the model, so do not rely on its map.",
}


def warnings(header: Header) -> list[str]:
    """All that should make a reader doubt a result, in sentences."""
    flags = [_FLAGS.get(flag, f"Flagged: {flag}.") for flag in other_flags(header)]
    what_next = advice(header).replace("in `wsikit view`", "under Teach")
    return caveats(header) + flags + header.notes + [f"{what_next}."] * bool(what_next)


def title(scene: Scene) -> str:
    assert scene.result is not None
    return outcome(scene.result.header, scene.card.positive_class if scene.card else None)


def format_measure(result: TileTable, value: float) -> str:
    """Attention is shared among all the tiles, so fixed decimals would show 0.00."""
    return format(value, ".2f" if result.header.kind == "probabilities" else ".3g")


def format_share(share: float) -> str:
    """A small focus must not read as none, nor nearly all as all."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def shares(table: TileTable) -> dict[str, str]:
    """Each tissue class's share of the tissue."""
    glass = table.card.non_tissue_classes if table.header.kind == "probabilities" else ()
    areas = {name: area for name, area in table.areas.items() if name not in glass}
    total = sum(areas.values())
    return {name: format_share(area / total) for name, area in areas.items() if total}


def score_heading(header: Header) -> str:
    """What a header's `confidence` is under its rule."""
    rule = Rule.parse(header.rule or "mean")
    if rule.target is None and rule.name in ("largest-area", "vote"):
        return "Share"
    return "Score"
