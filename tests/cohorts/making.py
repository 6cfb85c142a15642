"""Small labelled data sets."""

import zlib

from tests.builders import write_image


def write_images(folder, *names, size=(64, 64), kind="tumor"):
    """A different picture under each name."""
    return [
        write_image(folder / name, kind=kind, size=size, seed=zlib.crc32(name.encode()))
        for name in names
    ]


def write_table(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def finding(findings, text):
    """The one finding whose message holds `text`."""
    (found,) = (found for found in findings if text in found.message)
    return found
