import runpy
import subprocess
import sys
from pathlib import Path

from tests.builders import write_svs
from wsikit import open_result

HELP_SCRIPT = """
import contextlib, sys
from wsikit_cli.app import main
with contextlib.suppress(SystemExit):
    main(["--help"])
print(sorted({"numpy", "torch", "dask", "pydantic"} & set(sys.modules)))
"""


def test_help_lists_every_command_and_loads_nothing_heavy():
    *lines, loaded = subprocess.check_output(
        [sys.executable, "-c", HELP_SCRIPT], text=True
    ).splitlines()
    commands = {line.split()[0] for line in lines[lines.index("Commands:") + 1 :]}
    assert commands >= {"classify", "export", "train", "evaluate", "demo", "info", "tile", "view"}
    assert commands >= {"normalize", "models", "aggregate", "check", "compare", "embed", "explain"}
    assert loaded == "[]"


def test_the_python_example_runs(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        sys, "argv", ["", str(write_svs(tmp_path / "a.svs")), str(tiny_model.folder)]
    )
    runpy.run_path(str(Path(__file__).parents[1] / "examples/python_api.py"))
    (store,) = tmp_path.glob("wsikit-results/*.zarr")
    assert f"Label: {open_result(store).label}." in capsys.readouterr().out
