"""Find each slide's feature file in a folder that another tool wrote."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from wsikit.cohorts.features.files import holds_no_features, is_feature_file, open_features
from wsikit.cohorts.features.tables import HDF5_SUFFIXES, is_hdf5
from wsikit.cohorts.readers.columns import Columns
from wsikit.cohorts.readers.paths import FileIndex, existing
from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError, WsikitError
from wsikit.files.documents import read_json
from wsikit.interface.messages import Option, template_of
from wsikit.models.encoder_names import stamp_features, trident_name
from wsikit.slides.discovery import RUN_MARKER, SearchNotes, find_slides
from wsikit.slides.formats.suffixes import IMAGE_SUFFIXES, SLIDE_ENDINGS, is_packed
from wsikit.slides.remote.paths import is_url


def find_feature_files(folder: Path) -> list[Path]:
    """Return one file for each slide. Of CLAM's two, only the `.h5` says where tiles lie."""
    if is_url(folder):
        return []
    files_by_slide = defaultdict(list)
    for path in _tool_files(folder):
        if not (is_hdf5(path) and holds_no_features(path)):
            is_clam = path.parent.name in ("h5_files", "pt_files")
            home = path.parent.parent if is_clam else path.parent
            files_by_slide[home, path.stem].append(path)
    found = []
    for paths in files_by_slide.values():
        found += list(filter(is_hdf5, paths)) or paths
    return sorted(found)


def slides_or_features(folder: Path, notes: SearchNotes | None = None) -> list[Path]:
    """Return the folder's slides, or else its feature files. STAMP leaves a picture beside each."""
    slides = find_slides(folder, notes)
    # Features are often kept beside the archive that they came in.
    pictures = [path for path in slides if not is_packed(path)]
    if any(path.suffix.lower() not in IMAGE_SUFFIXES for path in pictures):
        return slides
    files = find_feature_files(folder)
    has_features = {path.stem for path in pictures} <= {path.stem for path in files}
    if not (files and has_features):
        return slides
    if notes is not None:
        notes.other_files = max(notes.other_files - len(files), 0)
    return files


def is_of_another_tool(folder: Path) -> bool:
    """Return whether another tool wrote the folder, and not `embed`.

    Tile coordinates alone count, so that `embed` does not write among them. Where it has done so,
    the files count if they name another encoder than its own, which its exports would not.
    """
    if is_url(folder):
        return False
    marker = folder / RUN_MARKER
    if not marker.exists():
        return any(_tool_files(folder))
    files = find_feature_files(folder)
    if not files:
        return False
    described = open_features(files[0]).kind
    model = str(read_json(marker).get("model"))
    stamp_name, _ = stamp_features(model, described.width)
    is_named_alike = described.encoder in (None, model, trident_name(model), stamp_name)
    return not is_named_alike


def _tool_files(folder: Path) -> Iterator[Path]:
    """Yield what may be feature files under a folder, but none that is hidden or in a store."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".") and ".zarr" not in name]
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        yield from filter(is_feature_file, paths)


def file_index(columns: Columns, notes: SearchNotes | None = None) -> FileIndex | None:
    """Return the files among which a table's names are looked up, if a folder was given."""
    if columns.options.features is not None:
        folder = existing(columns.options.features)
        files = find_feature_files(folder)
        if not files:
            raise UsageError(
                f"{folder} holds no .h5 or .pt file of features. Give {Option('features')} a "
                "local folder that TRIDENT, CLAM or STAMP wrote, and not that of the tiles' "
                "coordinates."
            )
        return FeatureIndex(folder, files)
    if columns.options.slides is None:
        return None
    folder = existing(columns.options.slides)
    files = slides_or_features(folder, notes)
    if files and is_feature_file(files[0]):
        return FeatureIndex(folder, files)
    return FileIndex(folder, files)


class FeatureIndex(FileIndex):
    """Takes the name of a feature file, or that of its slide with any folder and extension."""

    def find(self, name: str) -> Path:
        """Return a slide's feature file. If it has none, the path does not exist."""
        stem = PureWindowsPath(name).name
        endings = (*SLIDE_ENDINGS, *HDF5_SUFFIXES, ".pt")
        for ending in endings:
            if stem.lower().endswith(ending):
                stem = stem[: -len(ending)]
                break
        try:
            for spelling in (name, name.removesuffix(PureWindowsPath(name).name) + stem, stem):
                path = super().find(spelling)
                if path and is_feature_file(path):
                    return path
        except WsikitError as error:
            raise WsikitError(
                f"{template_of(error)} Or name the folder of one encoder's features."
            ) from None
        return self.folder / f"{stem}.h5"

    def redirect(self, samples: list[Sample]) -> list[Sample]:
        """Return the slides that a folder listed, each with its feature file as its path."""
        return [replace(sample, path=self.find(sample.path.name)) for sample in samples]
