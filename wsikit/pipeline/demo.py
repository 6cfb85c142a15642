"""Classify a generated slide, so that a new install can be tried with no data."""

from pathlib import Path

from wsikit.interface.keywords import public
from wsikit.interface.progress import SILENT, Progress
from wsikit.pipeline.classify import classify
from wsikit.pipeline.summary import Row
from wsikit.slides.synthetic import write_slide

_SLIDE_PX = (3072, 2304)


@public
def demo(out: Path = Path("wsikit-demo"), *, progress: Progress = SILENT) -> Row:
    """Generate a synthetic slide in the folder `out`, and classify it with `colorectal_fast`.

    Examples
    --------
    >>> wsikit.demo().status
    'ok'
    """
    slide = out / "synthetic-slide.svs"
    progress.note(f"{slide} is synthetic, not real tissue: its result only shows how one looks.")
    if not slide.exists():
        write_slide(slide, _SLIDE_PX)
    [row] = classify(slide, "colorectal_fast", out / "results", progress=progress)
    return row
