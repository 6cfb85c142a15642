import ast
import pickle
import re
from pathlib import Path

import pytest
import typer

import wsikit
from tests.builders import tissue_on_glass, write_tiff
from wsikit.cohorts.findings import Finding
from wsikit.errors import WsikitError
from wsikit.interface.messages import Option, as_flag, template_of, with_flags
from wsikit.pipeline.summary import read_rows
from wsikit_cli.app import app

LIBRARY = sorted(Path(wsikit.__file__).parent.rglob("*.py"))


@pytest.mark.parametrize(
    ("option", "in_python", "in_the_command"),
    [
        (Option("tile_px"), "tile_px=", "--tile-size"),
        (Option("skip_unreadable", True), "skip_unreadable=True", "--skip-unreadable"),
        (Option("folds", 3), "folds=3", "--folds 3"),
        (Option("stain", "none"), "stain='none'", "--stain none"),
        (Option("out", Path("my results")), "out='my results'", "--out 'my results'"),
        (Option("ignore", "a --out b"), "ignore='a --out b'", "--ignore 'a --out b'"),
        (Option("out", "https://me:pw@a.org/b?sig=c"), "out='https://a.org/b'", None),
    ],
)
def test_each_front_end_spells_an_option_even_after_pickling(option, in_python, in_the_command):
    error = pickle.loads(pickle.dumps(WsikitError(f"Give {option}.")))
    assert str(error) == f"Give {in_python}."
    assert with_flags(error) == f"Give {in_the_command or '--out https://a.org/b'}."


def test_a_name_that_looks_like_a_flag_stays_as_it_is():
    error = WsikitError(f"scan --mpp 1.svs needs {Option('mpp')}.")
    assert str(error) == "scan --mpp 1.svs needs mpp=."
    assert with_flags(error) == "scan --mpp 1.svs needs --mpp."


def test_a_message_inside_another_is_spelled_with_it():
    inner = WsikitError(f"Give {Option('mpp')}.")
    finding = Finding("error", f"Pass {Option('overwrite', True)}.", (str(inner),))
    outer = WsikitError(f"Refused. {template_of(finding)}")
    assert str(outer) == "Refused. Pass overwrite=True. [Give mpp=.]"
    assert with_flags(outer) == "Refused. Pass --overwrite. [Give --mpp.]"


def test_a_stored_error_names_keywords_in_python_and_flags_in_files(tmp_path, tiny_model):
    write_tiff(tmp_path / "a.tif", tissue_on_glass(), mpp=None)
    out = tmp_path / "out"
    wsikit.classify([tmp_path / "a.tif"], tiny_model.folder, out, workers=0)
    [row] = read_rows(out)
    assert "with mpp=" in row.error
    assert "with --mpp" in (out / "summary.csv").read_text()


def flags_of(command):
    flags = {flag for parameter in command.params for flag in parameter.opts}
    for subcommand in getattr(command, "commands", {}).values():
        flags |= flags_of(subcommand)
    return flags


def test_every_option_that_a_message_names_is_a_flag_of_the_command():
    named = set()
    for file in LIBRARY:
        named |= set(re.findall(r"""\bOption\(["'](\w+)["']""", file.read_text()))
    flags = flags_of(typer.main.get_command(app))
    assert len(named) > 40
    assert {keyword for keyword in named if as_flag(keyword, "") not in flags} == set()


def test_no_sentence_of_the_library_spells_a_flag():
    spelled = []
    for file in LIBRARY:
        tree = ast.parse(file.read_text())
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and node not in docstrings:
                outside_commands = re.sub(r"`[^`]*(`|$)", "", str(node.value))
                if re.search(r"\w,? --[a-z]", outside_commands):
                    spelled.append(f"{file.name}:{node.lineno}")
    # The catalogue of models is printed by the command alone.
    assert [place for place in spelled if not place.startswith("listing.py")] == []
