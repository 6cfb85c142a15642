"""Every example in a docstring of the library is run, each in a folder of its own that holds:

slide.svs     a generated section at 0.5 µm/px
tiny-model/   sees 128 px at 0.5 µm/px, and knows glass, fat, stroma, tumor and lymphocytes
tiles.csv     path, label (stroma or tumor), patient and mpp of 48 tiles from 12 patients
results/      what `classify` made of the slide with that model

`wsikit` and `np` are imported already.
"""

import ast
import doctest
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import wsikit
from wsikit.slides.synthetic import tissue_pixels, write_slide

_PACKAGE = Path(wsikit.__file__).parent


def _examples():
    """Found in the source, so that collecting them imports nothing."""
    for file in sorted(_PACKAGE.rglob("*.py")):
        if ">>>" not in (source := file.read_text(encoding="utf-8")):
            continue
        module = ".".join(file.relative_to(_PACKAGE.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(source)):
            documented = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
            if documented and ">>>" in (text := ast.get_docstring(node) or ""):
                name = f"{module}.{getattr(node, 'name', '')}"
                yield pytest.param(module.removesuffix(".__init__"), text, id=name)


@pytest.fixture(scope="session")
def example_files(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("examples")
    write_slide(folder / "slide.svs", (1536, 1152))
    shutil.copytree(tiny_model.folder, folder / "tiny-model")
    (folder / "tiles").mkdir()
    rows = ["path,label,patient,mpp"]
    for index in range(48):
        kind, path = ("stroma", "tumor")[index % 2], f"tiles/{index}.png"
        Image.fromarray(tissue_pixels((128, 128), kind, seed=index)).save(folder / path)
        rows.append(f"{path},{kind},P{index // 4},0.5")
    (folder / "tiles.csv").write_text("\n".join(rows))
    return folder


@pytest.mark.parametrize(("module", "text"), list(_examples()))
def test_example(module, text, example_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path / "work"))
    if '"results' in text:
        wsikit.classify("slide.svs", "tiny-model", "results")
    names = vars(import_module(module)) | {"wsikit": wsikit, "np": np}
    example = doctest.DocTestParser().get_doctest(text, names, module, None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    outcome = runner.run(example, out=report.append)
    assert outcome.attempted
    assert not outcome.failed, "".join(report)


@pytest.mark.parametrize("name", wsikit.__all__)
def test_a_public_name_has_an_example(name):
    subject = getattr(wsikit, name)
    assert subject is wsikit.WsikitError or ">>>" in subject.__doc__
