"""How a model's training data was read, so that retraining can read it the same way."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from wsikit.cohorts.audit import DataOptions
from wsikit.cohorts.findings import refuse_errors
from wsikit.cohorts.labels import ClassMap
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
_PLACES = "_folder", "_table"
_ROLES = "label", "patient", "slide", "site", "split", "annotation", "mpp"


class _Stored(Record):
    digest: str
    """Of the model, since another may have been written to the folder since."""
    columns: dict[str, str | None]
    renames: dict[str, str]
    ignored: tuple[str, ...]
    group_by: str
    where: tuple[str, ...] = ()


def report_folder(model: Model) -> Path | None:
    """The `out` that the model was trained into, if it is still there."""
    folder = model.folder
    return folder.parent if folder and model_folder(folder.parent) == folder else None


def keep_options(model: Model, options: DataOptions) -> None:
    """A DataFrame of patients is not kept, so it has to be given again."""
    if (folder := report_folder(model)) and not options.is_plain:
        columns = {
            # As text, a URL has no password or signature.
            name: str(as_path(value).expanduser().absolute())
            if name.endswith(_PLACES)
            else str(value)
            for name, value in vars(options.columns).items()
            if isinstance(value, str | Path)
        }
        given = {"columns": columns, "group_by": options.group_by} | asdict(options.class_map)
        stored = _Stored.model_validate(
            given | {"digest": model.digest, "where": options.columns.where}
        )
        with replacing(folder / _FILE) as draft:
            draft.write_text(stored.model_dump_json(), "utf-8")


def kept_options(model: Model) -> DataOptions:
    folder = report_folder(model)
    if folder and (path := folder / _FILE).is_file():
        stored = _Stored.checked(read_json(path), path)
        if stored.digest == model.digest:
            columns = {
                name: as_path(value) if value and name.endswith(_PLACES) else value
                for name, value in stored.columns.items()
                if name in vars(Columns())
            }
            class_map = ClassMap(stored.renames, stored.ignored)
            return DataOptions(Columns(**columns, where=stored.where), class_map, stored.group_by)  # type: ignore[arg-type]
    return DataOptions()


def as_plain_table(data: Path, options: DataOptions, progress: Progress) -> "pd.DataFrame":
    """The data under the usual headings and its final labels, to stand beside other tables."""
    import pandas as pd

    samples, findings = read_labelled([data], options.columns, options.class_map)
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
