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
_FLAGS = {True: {"1", "true", "t", "yes", "y"}, False: {"0", "false", "f", "no", "n"}}
# Under such a heading, 1 means an event in some tables and none in others.
_EITHER_WAY = re.compile(r"cens(?!us)|cnsr|alive|living|survived|survivor|(free|survival)$")


def read_events(texts: dict[str, str], where: str, heading: str) -> dict[str, bool]:
    """Whether each cell is an event. `texts` gives each as the user's map left it."""

    def meaning(text: str) -> bool | None:
        code, _, words = (it.strip() for it in re.sub("[-_]", " ", label_key(text)).partition(":"))
        worded = {event for event, known in _EVENTS.items() if (words or code) in known}
        flagged = {event for event, known in _FLAGS.items() if code in known}
        if text.startswith("-") or (_EITHER_WAY.search(heading_key(heading)) and not worded):
            return None
        return (worded | flagged).pop() if len(worded | flagged) == 1 else None

    meanings = {cell: meaning(text) for cell, text in texts.items()}
    # In a column of 1 and 2, or of 0, 1 and 2, the 1 is in doubt too.
    if unclear := sorted(cell for cell, event in meanings.items() if event is None):
        shown = ", ".join(f"'{cell:.40}'" for cell in sorted(meanings)[:8])
        raise WsikitError(
            f"{where} is ambiguous: '{unclear[-1]:.40}' could mean an event or none. It holds "
            f"{shown}. Say what each means, with {Option('map', 'VALUE=event')} or "
            f"{Option('map', 'VALUE=censored')}, or leave its rows out with "
            f"{Option('ignore', 'VALUE')}."
        )
    is_recoded = any(cell != text and label_key(cell).isdigit() for cell, text in texts.items())
    if is_recoded and {"1", "2"} <= set(map(label_key, texts)) and "1" in texts.values():
        raise WsikitError(
            f"{where} is ambiguous: beside a 2, '1' could mean an event or none. Pass "
            f"{Option('map', '1=event')} or {Option('map', '1=censored')}."
        )
    return {cell: bool(event) for cell, event in meanings.items()}
