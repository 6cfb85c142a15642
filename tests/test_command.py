import os
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import wsikit
from tests.builders import write_svs
from wsikit import open_result
from wsikit.interface.keywords import keywords_of
from wsikit.interface.messages import as_flag
from wsikit_cli import commands
from wsikit_cli.app import app
from wsikit_cli.short_help import MOST_NEEDED

HELP_SCRIPT = """
import contextlib, sys
from wsikit_cli.app import main
with contextlib.suppress(SystemExit):
    main(["--help"])
loaded = {"pydantic"} & set(sys.modules)  # Typer itself loads it to reach a command.
with contextlib.suppress(SystemExit):
    main(["train", "--help"])
print(sorted(loaded | {"numpy", "torch", "dask"} & set(sys.modules)))
"""


def test_help_lists_every_command_and_loads_nothing_heavy():
    *lines, loaded = subprocess.check_output(
        [sys.executable, "-c", HELP_SCRIPT], encoding="utf-8"
    ).splitlines()
    listed = set(re.findall(r"^\W+(\w+)  ", "\n".join(lines), re.MULTILINE))
    assert listed >= {module.name for module in pkgutil.iter_modules(commands.__path__)}
    assert loaded == "[]"


@pytest.mark.parametrize("command", ["", "classify", "models", "models import"])
def test_a_flag_is_shown_with_no_value(cli, command):
    shown = cli(*command.split(), "--help").out
    assert re.search(r"--help +Show this message", shown)
    assert "<bool>" not in shown


def test_redirected_output_is_written_whatever_the_code_page(tmp_path):
    slide = write_svs(tmp_path / "Łódź.svs")
    cyrillic = os.environ | {"PYTHONIOENCODING": "cp866"}  # It has neither Ł nor µ.
    command = [sys.executable, "-m", "wsikit_cli", "info", slide]
    written = subprocess.check_output(command, env=cyrillic).decode("utf-8")
    assert "Łódź.svs" in written
    assert "µm" in written


COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", MOST_NEEDED)
def test_help_shows_the_most_needed_options_and_help_all_the_rest(cli, monkeypatch, name):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 200)

    def listed(flag):
        return set(re.findall(r"^│ [* ]*(--[\w-]+)", cli(name, flag).out, re.MULTILINE))

    flags = {option.name: option.opts[0] for option in COMMANDS[name].params}
    del flags["data"]
    needed = {flags[keyword] for keyword in MOST_NEEDED[name]}
    assert listed("--help") == needed | {"--help", "--help-all"}
    assert listed("--help-all") == {*flags.values(), "--help"}


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"view", "models"}))
def test_every_option_is_a_keyword_of_the_function(name):
    function = wsikit.find_nuclei if name == "nuclei" else getattr(wsikit, name)
    keywords = keywords_of(function).keys()
    flags = [flag for option in COMMANDS[name].params for flag in option.opts if flag[0] == "-"]
    assert flags
    for flag in set(flags) - {"--help-all"}:
        assert flag in {as_flag(keyword, "") for keyword in keywords} | {"--rule", "--log-format"}


def test_the_python_example_runs(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        sys, "argv", ["", str(write_svs(tmp_path / "a.svs")), str(tiny_model.folder)]
    )
    runpy.run_path(str(Path(__file__).parents[1] / "examples/python_api.py"))
    (store,) = tmp_path.glob("wsikit-results/*.zarr")
    assert f"Label: {open_result(store).label}." in capsys.readouterr().out
