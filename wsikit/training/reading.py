"""How a model's training data was read, so that retraining can read it the same way."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import model_validator

from wsikit.cohorts.findings import refuse_errors
from wsikit.cohorts.options import PLACES, DataOptions
from wsikit.cohorts.readers.columns import REGION, Columns
from wsikit.cohorts.readers.labelled import read_labelled
from wsikit.files.atomic import replacing
from wsikit.files.documents import Record, read_json
from wsikit.interface.progress import Progress
from wsikit.models.folder import model_folder
from wsikit.models.model import Model
from wsikit.slides.remote.paths import as_path

if TYPE_CHECKING:
    import pandas as pd

# With the report, and not in the card: the options may name files.
_FILE = ".wsikit-data-options.json"
_ROLES = "label", "patient", "slide", "site", "split", "annotation", "mpp"


_RELEASED_PLACES = {
    "slide_folder": "slides",
    "feature_folder": "features",
    "patient_table": "patients",
}


class _Stored(Record):
    digest: str
    """Of the model, since another may have been written to the folder since."""
    options: DataOptions

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Give the options that releases 0.1.0 and 0.2.0 stored the names of their keywords."""
        if not isinstance(stored.get("columns"), dict):
            return stored
        options = {
            "map": stored.get("renames", {}),
            "ignore": stored.get("ignored", ()),
            "group_by": stored.get("group_by", "patient"),
            "where": stored.get("where", ()),
        }
        for name, value in stored["columns"].items():
            for keyword in (_RELEASED_PLACES.get(name), f"{name}_column", name):
                if keyword in DataOptions.model_fields:
                    options[keyword] = value
                    break
        return {"digest": stored.get("digest"), "options": options}


def report_folder(model: Model) -> Path | None:
    """The `out` that the model was trained into, if it is still there."""
    folder = model.folder
    return folder.parent if folder and model_folder(folder.parent) == folder else None


def keep_options(model: Model, options: DataOptions) -> None:
    """Store the options with the report. A DataFrame of patients has to be given again."""
    folder = report_folder(model)
    if folder is None or not options.given:
        return
    places: dict[str, str | None] = {}
    for name in PLACES:
        place = getattr(options, name)
        places[name] = None
        if isinstance(place, str | Path):
            # As text, a URL has no password or signature.
            places[name] = str(as_path(place).expanduser().absolute())
    stored = _Stored(digest=model.digest, options=options.changed(**places, skip_unreadable=False))
    with replacing(folder / _FILE) as draft:
        draft.write_text(stored.model_dump_json(exclude_defaults=True), "utf-8")


def kept_options(model: Model) -> DataOptions:
    """Return the options that the model's data was read with, or else the defaults."""
    folder = report_folder(model)
    if folder is None or not (folder / _FILE).is_file():
        return DataOptions()
    stored = _Stored.checked(read_json(folder / _FILE), folder / _FILE)
    return stored.options if stored.digest == model.digest else DataOptions()


def as_plain_table(data: Path, options: DataOptions, progress: Progress) -> "pd.DataFrame":
    """The data under the usual headings and its final labels, to stand beside other tables."""
    import pandas as pd

    samples, findings = read_labelled([data], Columns(options))
    refuse_errors(findings)
    for finding in findings:
        progress.note(str(finding))
    rows = [
        {"path": str(sample.path.absolute())}
        | {role: getattr(sample, role) for role in _ROLES}
        | dict(zip(REGION, sample.region or (), strict=False))
        for sample in samples
    ]
    frame = pd.DataFrame(rows, dtype=object).dropna(axis=1, how="all")
    return frame.map(lambda it: str(it.absolute()) if isinstance(it, Path) else it)
