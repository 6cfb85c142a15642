"""What `wsikit models` shows: classifiers by organ and task, and backbones."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from wsikit.models.loading import bundled_cards
from wsikit.models.registry import BACKBONES
from wsikit.models.sources import tiatoolbox, wsinfer
from wsikit.models.vocabulary import ANY_ORGAN, organ_of

_OWN_MODEL = "For another organ or task, teach a model in `wsikit view`, or use `wsikit train`."


class _Classifier(NamedTuple):
    organ: str
    task: str
    name: str
    licence: str
    was_run: bool = False
    about: tuple[str, ...] = ()


def describe_models(organ: str | None = None) -> str:
    """With an `organ`, only the classifiers for it."""
    listed = sorted(_classifiers(), key=lambda each: (each.organ == ANY_ORGAN, each.organ))
    if organ is None:
        lines = ["Classifiers, for classify and evaluate:", *_by_organ(listed), "", _OWN_MODEL]
        return "\n".join([*lines, "", *_backbones()])
    wanted = organ_of(organ).strip().casefold()
    if found := [each for each in listed if wanted in each.organ.casefold()]:
        general = [each for each in listed if each.organ == ANY_ORGAN and each not in found]
        return "\n".join([*_by_organ([*found, *general]), "", _OWN_MODEL]).lstrip()
    known = ", ".join(dict.fromkeys(each.organ for each in listed if each.organ != ANY_ORGAN))
    return f"No model is listed for '{organ}'. There are models for: {known}.\n{_OWN_MODEL}"


def _classifiers() -> Iterator[_Classifier]:
    for card in bundled_cards():
        task = "find tumour" if len(card.classes) == 2 else "tissue classes"
        check = "withholds its label from other organs" if card.tissue_check else "no tissue check"
        about = card.describe(), f"classes: {', '.join(card.classes)}; {check}"
        yield _Classifier(organ_of(card.organ), task, card.name, card.licence, True, about)
    for name, it in wsinfer.ZOO.items():
        yield _Classifier(organ_of(it.organ), it.task, wsinfer.PREFIX + name, it.licence)
    for name, each in tiatoolbox.ZOO.items():
        yield _Classifier(organ_of(each.organ), each.task, tiatoolbox.PREFIX + name, each.licence)


def _by_organ(classifiers: list[_Classifier]) -> Iterator[str]:
    """Bundled models come first in their organ, and so do their tasks."""
    for organ, group in groupby(classifiers, lambda each: each.organ):
        own = list(group)
        width = max(len(each.name) for each in own)
        for task in dict.fromkeys(each.task for each in own):
            yield from ("", f"{organ.capitalize()}: {task}")
            for each in (each for each in own if each.task == task):
                state = "bundled, run" if each.was_run else "not run"
                yield f"  {each.name:{width}}  {state:12}  {each.licence}"
                yield from (f"      {line}" for line in each.about)
    yield ""
    yield "`not run`: wsikit's loader has not been run with the published weights."


def _backbones() -> Iterator[str]:
    yield "Backbones, for train and embed (* has been run with its real weights):"
    name_width = max(map(len, BACKBONES))
    about_width = max(len(entry.about) for entry in BACKBONES.values())
    for name, entry in BACKBONES.items():
        licence = entry.licence if entry.pretrained else "no weights: --mode scratch"
        mark = "*" if entry.verified else " "
        yield f"{mark} {name:{name_width}}  {entry.about:{about_width}}  {licence}"
    yield "  Also any timm name, hf-hub:OWNER/NAME, or NAME:FILE with your own weights."
