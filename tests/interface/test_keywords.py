import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

import numpy as np
import pytest

from wsikit.errors import UsageError
from wsikit.interface.keywords import public
from wsikit.interface.messages import Option
from wsikit.interface.progress import SILENT, Progress


@dataclass
class More:
    label_column: str | None
    skip_unreadable: bool


@public
def run(
    inputs: str | PathLike[str] | Iterable[str | PathLike[str]] = "a.svs",
    out: Path = Path("out"),
    *,
    tile_px: int | None = None,
    mpp: float | None = None,
    folds: int = 5,
    fit: Literal["squash", "crop"] = "squash",
    ignore: Sequence[str] = (),
    map: Mapping[str, str] | None = None,
    region: tuple[float, float, float, float] | None = None,
    say: str = "",
    progress: Progress = SILENT,
    **more: Annotated[Any, More],
):
    """Its own words."""
    given = dict(locals())
    progress.note(say)
    return given


def test_a_note_reaches_the_caller_with_keywords():
    class Notes(list):
        note = advance = list.append

    notes = Notes()
    run(say=f"Lower {Option('tile_px')}.", progress=notes)
    assert notes == ["Lower tile_px=."]


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"tile_px": "224"}, "tile_px= takes a whole number or None, not the str '224'"),
        ({"tile_px": True}, "tile_px= takes a whole number"),
        ({"tile_px": 22.4}, "tile_px= takes a whole number"),
        ({"folds": None}, "folds= takes a whole number, not None"),
        ({"ignore": "DEB"}, "ignore= takes a list, not the str 'DEB'"),
        ({"inputs": ["a", 3]}, "inputs= takes .* not one that holds the int 3"),
        ({"map": {"a": None}}, "map= takes"),
        ({"region": (1, 2, 3)}, "region= takes a tuple of 4"),
        ({"fit": "crap"}, "fit= cannot be 'crap'. Did you mean 'crop'"),
        ({"progress": True}, "progress= takes a Progress"),
        ({"skip_unreadable": "no"}, "skip_unreadable= takes True or False"),
        ({"tile_size": 1}, "no keyword 'tile_size'. Did you mean 'tile_px'"),
        ({"label_col": "x"}, "Did you mean 'label_column'"),
    ],
)
def test_a_wrong_argument_is_named(keywords, words):
    with pytest.raises(UsageError, match=words):
        run(**keywords)


def test_numpy_numbers_paths_and_iterators_are_taken():
    inputs = (PurePath(name) for name in "ab")
    got = run(inputs, "o", tile_px=np.int64(8), mpp=np.float32(0.5), region=np.arange(4))
    assert (type(got["tile_px"]), type(got["mpp"])) == (int, float)
    assert (got["out"], got["region"]) == (Path("o"), (0, 1, 2, 3))
    assert got["inputs"] == [PurePath("a"), PurePath("b")]


def test_the_function_keeps_its_signature_and_docstring():
    assert run.__doc__ == "Its own words."
    assert inspect.signature(run).parameters["folds"].default == 5
