"""Run the commands of a page of the manual, as its reader would type them."""

import re
import shlex
from pathlib import Path

import pytest

from wsikit_cli.app import main

DOCS = Path(__file__).parents[2] / "docs"


def commands(page):
    """The arguments of each `wsikit` line in the page's shell blocks."""
    text = (DOCS / page).read_text(encoding="utf-8")
    script = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", " ")
    lines = [shlex.split(line, comments=True) for line in script.splitlines()]
    return [words[1:] for words in lines if words[:1] == ["wsikit"]]


def run_page(page, swap=None):
    """In the working folder. `swap` replaces words, such as a large model's name by a small one's.

    `wsikit view` waits for its window to close, so the plugin's tests cover it.
    """
    assert commands(page)
    for words in commands(page):
        if words[0] != "view":
            with pytest.raises(SystemExit) as ended:
                main([str((swap or {}).get(word, word)) for word in words])
            assert not ended.value.code, words
