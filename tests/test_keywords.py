import inspect
import pickle
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from os import PathLike
from pathlib import Path, PurePath
from typing import Literal, TypedDict, Unpack

import numpy as np
import pytest

from wsikit.errors import UsageError, WsikitError
from wsikit.keywords import public
from wsikit.progress import SILENT, Progress


class More(TypedDict, total=False):
    label_column: str | None
    skip_unreadable: bool


@dataclass(frozen=True)
class Failed:
    path: Path
    error: str | None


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
    say: Exception | None = None,
    fail: bool = False,
    progress: Progress = SILENT,
    **more: Unpack[More],
):
    """Its own words."""
    given = dict(locals())
    progress.note(str(say))
    if fail:
        raise say
    return [Failed(Path("b --mpp 2.svs"), str(say))] if say else given


@pytest.mark.parametrize(
    ("said", "meant"),
    [
        ("Lower --tile-size.", "Lower tile_px=."),
        ("Use a new --out, or pass --overwrite.", "Use a new out=, or pass overwrite=True."),
        ("Pass --folds 3 or --stain none.", "Pass folds=3 or stain='none'."),
        ("--mpp was 0.5. Pass --skip-unreadable.", "mpp= was 0.5. Pass skip_unreadable=True."),
        ("Pass --ignore 'a --out b'.", "Pass ignore='a --out b'."),
        ("--out my results is a file.", "out='my results' is a file."),
        ("Pass --model xception:FILE.", "Pass model='xception:FILE'."),
        ("Run `wsikit train --model X`, or --model.", "Run `wsikit train --model X`, or model=."),
        ("x/--out/a--mpp.svs, --out.svs, c --copy 2.svs and scan --mpp 1.svs", None),
    ],
)
def test_errors_notes_and_rows_name_keywords(said, meant):
    class Notes(list):
        note = advance = list.append

    notes, arguments = Notes(), (["scan --mpp 1.svs"], "my results")
    with pytest.raises(WsikitError) as raised:
        run(*arguments, say=WsikitError(said), fail=True, progress=notes)
    [row] = run(*arguments, say=WsikitError(said))
    assert {str(pickle.loads(pickle.dumps(raised.value))), *notes, row.error} == {meant or said}


def test_a_row_keeps_the_name_of_its_file():
    assert (
        run(say=WsikitError("b --mpp 2.svs needs --mpp."))[0].error == "b --mpp 2.svs needs mpp=."
    )


@pytest.mark.parametrize("caller", ["wsikit_cli.commands.classify", "wsikit.pipeline.demo"])
def test_calls_from_wsikit_keep_the_flags_on_any_thread(caller):
    error = WsikitError("Give --mpp.")
    call = eval("lambda: run(say=e, fail=True)", {"__name__": caller, "run": run, "e": error})
    with ThreadPoolExecutor() as pool, pytest.raises(WsikitError, match="Give --mpp"):
        pool.submit(call).result()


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
