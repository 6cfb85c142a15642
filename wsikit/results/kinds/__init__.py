"""The kinds of output. Each is a module with an `OutputKind`, and an entry in `KINDS`."""

from wsikit.errors import WsikitError
from wsikit.models.card import ModelCard
from wsikit.results.kinds.base import OutputKind
from wsikit.results.kinds.clusters import CLUSTERS
from wsikit.results.kinds.dense import DENSE
from wsikit.results.kinds.features import FEATURES
from wsikit.results.kinds.nuclei import NUCLEI
from wsikit.results.kinds.probabilities import PROBABILITIES
from wsikit.results.kinds.slide_level import ATTENTION, EVIDENCE
from wsikit.results.kinds.values import VALUES

KINDS: list[OutputKind] = [
    PROBABILITIES,
    VALUES,
    ATTENTION,
    EVIDENCE,
    CLUSTERS,
    FEATURES,
    DENSE,
    NUCLEI,
]
"""Where two kinds take the same card, the later one wins, so list a new kind last."""


def kind_of(card: ModelCard) -> OutputKind:
    """Return the kind of output that a card's model gives."""
    return next(kind for kind in reversed(KINDS) if kind.is_given_by(card))


def kind_named(name: str, holder: object = "A result") -> OutputKind:
    """Return the kind that a stored result or a results folder names. `holder` is for the error."""
    for kind in KINDS:
        if kind.name == name:
            return kind
    raise WsikitError(f"{holder} holds {name!r}, which this wsikit does not know. Upgrade wsikit.")
