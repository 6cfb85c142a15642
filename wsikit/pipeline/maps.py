"""Find a slide's map among the results of a classifier, to count nuclei by it."""

from collections import defaultdict
from pathlib import Path

from wsikit.errors import UsageError
from wsikit.interface.messages import Option
from wsikit.pipeline.folder.state import Folder
from wsikit.pipeline.summary import Row, read_rows
from wsikit.results.header import Source
from wsikit.results.store import open_result
from wsikit.results.wording import examined
from wsikit.slides.discovery import is_result
from wsikit.slides.geometry import Box


class MapFolder:
    """The maps of a results folder or of one store, by the content of their slides."""

    def __init__(self, path: Path, option: Option) -> None:
        self._by_fingerprint: dict[str, dict[Box | None, Path]] = defaultdict(dict)
        self._untrusted: set[Path] = set()
        self.has_regions = False
        """Whether any map covers only a part of its slide."""
        classes: dict[str, None] = {}
        for row in _rows(path, option):
            header = row.header
            if header is not None and row.result is not None:
                self._by_fingerprint[header.source.fingerprint][header.source.part] = row.result
                classes |= dict.fromkeys(header.areas)
                self.has_regions |= examined(header.source) is not None
                if header.is_unfamiliar or header.unreadable_tiles:
                    self._untrusted.add(row.result)
        self.classes = list(classes)
        """The model's classes, and then those that only the user's marks have."""
        if not self.classes:
            raise UsageError(
                f"{path} holds no map of classes. Give {option} the {Option('out')} of "
                "`wsikit classify` with a model of tiles."
            )

    def store_of(self, fingerprint: str, region: Box | None) -> Path | None:
        """Return the map of this very region, or of the whole slide, or else the slide's only."""
        stores = self._by_fingerprint.get(fingerprint, {})
        if len(stores) == 1:
            return next(iter(stores.values()))
        return stores.get(region) or stores.get(None)

    def trusted_store_of(self, source: Source) -> Path | None:
        """Return the map of a result's slide, unless it has holes or is of unfamiliar tissue."""
        store = self.store_of(source.fingerprint, source.part)
        return None if store in self._untrusted else store


def _rows(path: Path, option: Option) -> list[Row]:
    if is_result(path):
        result = open_result(path)
        return [Row(path.stem, path, result=path.absolute(), header=result.header)]
    if Folder(path).marker() is None:
        raise UsageError(f"{option} needs a results folder, and {path} is not one.")
    return read_rows(path)
