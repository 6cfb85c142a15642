"""Read a column of events as labs write them, and refuse one with two meanings."""

import re

from wsikit.cohorts.labels import label_key
from wsikit.cohorts.readers.tables import heading_key
from wsikit.errors import WsikitError
from wsikit.interface.messages import Option

_EVENTS = {
    True: {"event", "dead", "deceased", "died", "death", "expired", "dead with tumor"}
    | {"recurred", "recurrence", "relapse", "relapsed", "progressed", "progression"}
    | {"recurred/progressed", "uncensored"},
    False: {"censored", "no event", "alive", "living", "lost to follow up", "diseasefree"}
    | {"disease free", "no recurrence", "no relapse", "no progression"},
}
_CELLS_SHOWN = 8
_FLAGS = {True: {"1", "true", "t", "yes", "y"}, False: {"0", "false", "f", "no", "n"}}
# Under such a heading, 1 means an event in some tables and none in others.
_EITHER_WAY = re.compile(r"cens(?!us)|cnsr|alive|living|survived|survivor|(free|survival)$")


def read_events(texts: dict[str, str], where: str, heading: str) -> dict[str, bool]:
    """Return whether each cell is an event. `texts` gives each as the user's map left it."""
    meanings = {cell: _meaning(text, heading) for cell, text in texts.items()}
    unclear = sorted(cell for cell, event in meanings.items() if event is None)
    if unclear:
        shown = ", ".join(f"'{cell:.40}'" for cell in sorted(meanings)[:_CELLS_SHOWN])
        raise WsikitError(
            f"{where} is ambiguous: '{unclear[-1]:.40}' could mean an event or none. It holds "
            f"{shown}. Say what each means, with {Option('map', 'VALUE=event')} or "
            f"{Option('map', 'VALUE=censored')}, or leave its rows out with "
            f"{Option('ignore', 'VALUE')}."
        )
    # In a column of 1 and 2, or of 0, 1 and 2, the 1 is in doubt too.
    is_recoded = any(cell != text and label_key(cell).isdigit() for cell, text in texts.items())
    has_one_and_two = {"1", "2"} <= set(map(label_key, texts))
    if is_recoded and has_one_and_two and "1" in texts.values():
        raise WsikitError(
            f"{where} is ambiguous: beside a 2, '1' could mean an event or none. Pass "
            f"{Option('map', '1=event')} or {Option('map', '1=censored')}."
        )
    return {cell: bool(event) for cell, event in meanings.items()}


def _meaning(text: str, heading: str) -> bool | None:
    """Return whether a cell such as `1`, `Dead` or `1:DECEASED` is an event, if that is clear."""
    if text.startswith("-"):
        return None
    spaced = re.sub("[-_]", " ", label_key(text))
    code, _, words = map(str.strip, spaced.partition(":"))
    by_words = {event for event, known in _EVENTS.items() if (words or code) in known}
    by_code = {event for event, known in _FLAGS.items() if code in known}
    if not by_words and _EITHER_WAY.search(heading_key(heading)):
        return None
    meanings = by_words | by_code
    return meanings.pop() if len(meanings) == 1 else None
