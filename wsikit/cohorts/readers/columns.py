"""Which column of a table means what."""

from dataclasses import dataclass
from pathlib import Path

from wsikit.cohorts.outcomes import TASKS
from wsikit.cohorts.readers.tables import DataFrame, Table, heading_key
from wsikit.errors import UsageError, WsikitError, suggest
from wsikit.interface.messages import Option
from wsikit.models.card import ModelCard

REGION = ("minx", "miny", "width", "height")
HEADINGS_KEY, RECORDED_ROLES = "headings", ("path", "patient", "slide")

HEADINGS = {
    "path": (
        *("path", "file_path", "file", "file_name", "image", "image_path", "image_name"),
        *("image_file", "slide_path", "slide_file", "wsi", "wsi_path"),
    ),
    "label": ("label", "labels", "class", "class_name"),
    "patient": (
        *("patient", "patient_id", "patients", "patient_no", "patient_number", "case", "case_id"),
        *("subject", "subject_id", "participant", "participant_id"),
    ),
    "slide": ("slide", "slide_id", "slide_name"),
    "site": ("site", "site_id", "hospital", "centre", "center"),
    "split": ("split",),
    "annotation": ("annotation", "annotations", "annotation_path", "annotation_file"),
    "mpp": ("mpp", "µm/px", "um/px", "microns_per_pixel"),
    **{edge: (edge,) for edge in REGION},
}
"""The headings that each role is known by. The first one wins over the others."""

# Missing the patients would leak them across a split. These often stand beside a usual heading.
_RARER_FOR_PATIENT = (
    *("patient_nr", "patient_num", "patient_code", "patient_name", "patient_barcode", "pid"),
    *("patient_identifier", "pat_id", "pt_id", "case_no", "case_nr", "case_number", "donor"),
    *("donor_id", "animal_id", "mouse_id", "mrn", "bcr_patient_barcode", "case_submitter_id"),
    "cases.submitter_id",
)
PATIENT_HEADINGS = (*HEADINGS["patient"], *_RARER_FOR_PATIENT, "cases.case_id", "submitter_id")
"""Those that a table of patients may keep its ids under. The GDC's tables have several."""


@dataclass(frozen=True)
class Columns:
    """Headings that replace the usual ones, and where to find what a table leaves out."""

    path: str | None = None
    label: str | None = None
    patient: str | None = None
    slide: str | None = None
    site: str | None = None
    split: str | None = None
    slide_folder: Path | None = None
    """Where to look for the files, whose names then need no folder or extension."""
    patient_table: Path | DataFrame | None = None
    """A table with a row per patient, whose columns are added to that patient's rows."""
    patient_pattern: str | None = None
    """A regular expression that finds the patient's id in a file's name."""
    feature_folder: Path | None = None
    """Where to look for another tool's feature files, which then stand for the slides."""
    where: tuple[str, ...] = ()
    """Conditions on the rows, each as `COLUMN=PATTERN`."""
    familiar: tuple[tuple[str, str], ...] = ()
    """A model's training table's heading for some roles, which serves if a table has it too."""
    task: str | None = None
    """`classification`, `regression` or `survival`. A time or an event column implies the last."""
    time: str | None = None
    event: str | None = None
    clinical: tuple[str, ...] = ()
    usual: tuple[str, ...] = ()
    """The headings of a model's own outcome, which serve where none are named."""
    fold: str | None = None
    """The column that gives each row's fold of a cross-validation."""

    def __post_init__(self) -> None:
        if self.task not in (None, *TASKS):
            raise UsageError(
                f"There is no {Option('task', self.task)}. {suggest(self.task or '', TASKS)}"
            )
        if (self.time or self.event) and self.task not in (None, "survival"):
            raise UsageError(
                f"{Option('time_column')} and {Option('event_column')} go with "
                f"{Option('task', 'survival')}."
            )
        if self.label and self.chosen_task == "survival":
            raise UsageError(
                f"Survival takes {Option('time_column')} and {Option('event_column')}, not "
                f"{Option('label_column')}."
            )

    @property
    def chosen_task(self) -> str:
        return self.task or ("survival" if self.time or self.event else "classification")

    @property
    def others_in_use(self) -> tuple[str, ...]:
        """The headings that have no role, and still bear on a result."""
        headings = [*self.clinical, *self.usual]
        if self.chosen_task == "survival":
            headings += [self.time or "time", self.event or "event"]
        if self.fold:
            headings.append(self.fold)
        return tuple(headings)

    @property
    def filtered(self) -> tuple[str, ...]:
        """The headings that `where` names."""
        return tuple(condition.partition("=")[0].strip() for condition in self.where)

    def require_unambiguous(self, table: Table) -> None:
        """Refuse a table in which two different columns answer to a heading that is in use."""
        keys = list(map(heading_key, table.header))
        for heading in (*self.others_in_use, *self.filtered):
            matches = [index for index, key in enumerate(keys) if key == heading_key(heading)]
            if _differ(table, matches):
                names = " and ".join(repr(table.header[index]) for index in matches)
                raise WsikitError(
                    f"{table.path}: the columns {names} could each be '{heading}'. Rename one."
                )

    def headings(self, role: str) -> tuple[str, ...]:
        named = getattr(self, role, None)
        familiar = (heading for own, heading in self.familiar if own == role)
        return (named,) if named else (*familiar, *HEADINGS[role])

    def find(self, table: Table, role: str) -> int | None:
        """The index of the column that plays `role`, if one does."""
        keys = [heading_key(heading) for heading in self.headings(role)]
        taken = {heading_key(getattr(self, other, None) or "") for other in HEADINGS}
        if not getattr(self, role, None):
            keys = [keys[0], *(key for key in keys[1:] if key not in taken)]
            if heading_key(self.path or "") == keys[0]:
                return None
        header = list(map(heading_key, table.header))
        if role in dict(self.familiar) and keys[0] not in header and len(keys) > 1:
            del keys[0]
        matches = [index for index, key in enumerate(header) if key == keys[0]] or [
            index for index, key in enumerate(header) if key in keys
        ]
        if not matches and role == "patient" and not self.patient:
            rarer = set(map(heading_key, _RARER_FOR_PATIENT)) - taken
            matches = [index for index, key in enumerate(header) if key in rarer]
        if _differ(table, matches):
            names = " and ".join(repr(table.header[index]) for index in matches)
            raise WsikitError(
                f"{table.path}: the columns {names} could each be the {role}. "
                f"Call the right one '{role}'."
            )
        return matches[0] if matches else None

    def locate(self, table: Table) -> dict[str, int]:
        """The column of each role that the table has. Slide ids stand in for missing paths."""
        roles = {role: index for role in HEADINGS if (index := self.find(table, role)) is not None}
        if self.path and "path" not in roles:
            raise UsageError(
                f"{table.path} has no column '{self.path}'. {suggest(self.path, table.header)}"
            )
        if "path" not in roles and "slide" in roles:
            roles["path"] = roles["slide"]
        if "minx" not in roles and "miny" not in roles:  # The size of an image is no region.
            return {role: index for role, index in roles.items() if role not in REGION}
        if absent := [edge for edge in REGION if edge not in roles]:
            raise WsikitError(
                f"{table.path}: a region needs {', '.join(REGION)}. Add {' and '.join(absent)}."
            )
        return roles


def _differ(table: Table, indices: list[int]) -> bool:
    """Return whether these columns differ in any row."""
    return any(row[index] != row[indices[0]] for index in indices[1:] for row in table.rows)


def familiar_headings(card: ModelCard) -> tuple[tuple[str, str], ...]:
    """Those that `train` was given for the columns of files, patients and slides."""
    named = card.training.get(HEADINGS_KEY)
    pairs = named.items() if isinstance(named, dict) else ()
    return tuple((role, str(heading)) for role, heading in pairs if role in RECORDED_ROLES)
