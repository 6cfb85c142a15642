"""Random codes that stand for names in what is sent to others, and the key to them."""

import secrets

# No vowels, so that no code spells a name, and nothing that looks like another character.
_ALPHABET = "BCDFGHJKMNPQRTVWXZ346789"
_LENGTH = 6


class Codes:
    """A code is drawn at random, so it tells nothing of its name and suits no other key."""

    HEADINGS = "code", "kind", "name", "path"

    def __init__(self) -> None:
        self._codes: dict[tuple[str, object], str] = {}
        self._rows: dict[str, tuple[str, str, str, str | None]] = {}

    def of(self, kind: str, name: str, *, identity: object = None, path: str | None = None) -> str:
        """Return a name's code, such as `S-4KT9BW` for a slide. It is the same each time.

        `identity` tells things apart, or together, where their names do not.
        """
        thing = kind, name if identity is None else identity
        while thing not in self._codes:
            letters = "".join(secrets.choice(_ALPHABET) for _ in range(_LENGTH))
            code = f"{kind[0].upper()}-{letters}"
            if code not in self._rows:
                self._codes[thing] = code
                self._rows[code] = code, kind, name, path
        return self._codes[thing]

    def rows(self) -> list[tuple[str, str, str, str | None]]:
        """Return the key, under `HEADINGS` and in the order of the codes."""
        return [self._rows[code] for code in sorted(self._rows)]
