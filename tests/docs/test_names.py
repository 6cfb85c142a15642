"""Every Python name that the manual and the examples show can be imported."""

import ast
import json
import pkgutil
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLES = [*sorted(ROOT.glob("examples/*.py")), *sorted(ROOT.glob("examples/*.ipynb"))]

# It does not match in a path such as `.wsikit.tmp` or `docs/wsikit.md`.
DOTTED_NAME = re.compile(r"(?<![\w./-])wsikit(?:\.\w+)+")
FROM_IMPORT = re.compile(r"^ *(from wsikit[\w.]* import (?:\([^)]*\)|.+))", re.MULTILINE)

# What the manual and the examples of 0.2.0 showed. Programs use these, whatever is shown today.
RELEASED = {
    "wsikit": """
        Model Result Sample Slide TileDataset TilePlan TileScores TissueMask WsikitError __version__
        add_check aggregate check classify cluster compare demo distill embed evaluate explain
        export find_tissue import_model info load_model measure normalize normalize_stain
        open_result open_slide plan_tiles predict read_summary teach tile train
    """,
    "wsikit.cohorts.audit": "DataOptions",
    "wsikit.pipeline.summary": "read_rows",
    "wsikit.results.corrections.file": """
        correct_regions correct_tile read_corrections redo_correction undo_correction
    """,
    "wsikit.slides.synthetic": "KINDS array_painter tissue_pixels write_slide",
    "wsikit.stain.macenko": "is_stained optical_density",
    "wsikit.tiling.annotations": "label_tiles read_annotations",
    "wsikit.tiling.grid": "TileSpec lay_grid",
    "wsikit.training.retraining": "retrain",
}


def text_of(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix != ".ipynb":
        return text
    return "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"])


def names_in(text):
    names = set(DOTTED_NAME.findall(text))
    for line in FROM_IMPORT.findall(text):
        [statement] = ast.parse(line).body
        names.update(f"{statement.module}.{alias.name}" for alias in statement.names)
    return names


def missing(names):
    lost = []
    for name in sorted(names):
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            lost.append(name)
    return lost


def test_names_are_found_in_prose_and_in_imports_and_a_lost_one_is_noticed():
    text = "Call `wsikit.gone(x)`.\nfrom wsikit.tiling.grid import (\n    TileSpec,\n    lost,\n)"
    assert missing(names_in(text)) == ["wsikit.gone", "wsikit.tiling.grid.lost"]


def test_every_name_that_is_shown_imports():
    shown = set()
    for path in PAGES + EXAMPLES:
        shown |= names_in(text_of(path))
    assert {"wsikit.open_slide", "wsikit.Model.from_module"} <= shown
    assert missing(shown) == []


@pytest.mark.parametrize("module", RELEASED)
def test_every_name_that_was_released_imports(module):
    assert missing(f"{module}.{name}" for name in RELEASED[module].split()) == []
