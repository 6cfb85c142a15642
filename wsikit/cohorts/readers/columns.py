"""Which column of a table means what."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from wsikit.cohorts.options import DataOptions
from wsikit.cohorts.readers.tables import Table, heading_key
from wsikit.errors import UsageError, WsikitError, suggest
from wsikit.models.card import ModelCard

REGION = ("minx", "miny", "width", "height")
RECORDED_ROLES = "path", "patient", "slide"
"""The roles whose headings a card records, in `training.headings`."""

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
    """Finds each role's column in a table, by the user's options and by what a model was taught."""

    options: DataOptions = field(default_factory=DataOptions)
    familiar: Mapping[str, str] = field(default_factory=dict)
    """A model's training table's heading for some roles, which serves if a table has it too."""
    outcome_headings: tuple[str, ...] = ()
    """The headings of a model's own outcome, which serve where none are named."""

    @classmethod
    def for_model(cls, options: DataOptions, card: ModelCard) -> "Columns":
        """Return the columns of a model's inputs, which may be headed as its training table was."""
        recorded = card.training.headings or {}
        familiar = {}
        for role in RECORDED_ROLES:
            if role in recorded:
                familiar[role] = recorded[role]
        return cls(options, familiar)

    @classmethod
    def for_scoring(cls, options: DataOptions, card: ModelCard) -> "Columns":
        """Return the columns of the data that a model is scored on. The model settles the task."""
        task = card.outcome.task if card.outcome else "classification"
        names_a_task = options.task or options.names_survival_columns
        if names_a_task and options.chosen_task != task:
            raise UsageError(
                f"{card.name} was trained for {task}, and cannot be scored for "
                f"{options.chosen_task}."
            )
        columns = cls.for_model(options.changed(task=task), card)
        return replace(columns, outcome_headings=card.outcome.headings if card.outcome else ())

    def without_patient_column(self) -> "Columns":
        """Return the same columns, as if the user had named none for the patients."""
        return replace(self, options=self.options.changed(patient_column=None))

    @property
    def others_in_use(self) -> tuple[str, ...]:
        """The headings that have no role, and still bear on a result."""
        options = self.options
        headings = [*options.clinical, *self.outcome_headings]
        if options.chosen_task == "survival":
            headings += [options.time_column or "time", options.event_column or "event"]
        if options.fold_column:
            headings.append(options.fold_column)
        return tuple(headings)

    @property
    def filtered(self) -> tuple[str, ...]:
        """The headings that `where` names."""
        return tuple(condition.partition("=")[0].strip() for condition in self.options.where)

    def require_unambiguous(self, table: Table) -> None:
        """Refuse a table in which two different columns answer to a heading that is in use."""
        for heading in (*self.others_in_use, *self.filtered):
            matches = _indices(table, [heading_key(heading)])
            if _differ(table, matches):
                raise WsikitError(
                    f"{table.path}: the columns {_names(table, matches)} could each be "
                    f"'{heading}'. Rename one."
                )

    def headings(self, role: str) -> tuple[str, ...]:
        """Return the headings that a role's column may have, the likeliest first."""
        named = self.options.heading(role)
        if named:
            return (named,)
        if role in self.familiar:
            return self.familiar[role], *HEADINGS[role]
        return HEADINGS[role]

    def find(self, table: Table, role: str) -> int | None:
        """Return the index of the column that plays `role`, if one does."""
        matches = self._matches(table, role)
        if _differ(table, matches):
            raise WsikitError(
                f"{table.path}: the columns {_names(table, matches)} could each be the {role}. "
                f"Call the right one '{role}'."
            )
        return matches[0] if matches else None

    def _matches(self, table: Table, role: str) -> list[int]:
        best, *others = map(heading_key, self.headings(role))
        if self.options.heading(role):
            return _indices(table, [best])
        if best == heading_key(self.options.path_column or ""):
            return []
        # A heading that the user gave to one role plays no other.
        taken = {heading_key(self.options.heading(other) or "") for other in HEADINGS}
        others = [key for key in others if key not in taken]
        choices = [[best]]
        if role in self.familiar:
            choices.append(others[:1])
        choices.append(others)
        if role == "patient":
            rarer = map(heading_key, _RARER_FOR_PATIENT)
            choices.append([key for key in rarer if key not in taken])
        for keys in choices:
            matches = _indices(table, keys)
            if matches:
                return matches
        return []

    def locate(self, table: Table) -> dict[str, int]:
        """Return the column of each role that the table has. Slide ids may stand in for paths."""
        roles = {}
        for role in HEADINGS:
            index = self.find(table, role)
            if index is not None:
                roles[role] = index
        path_column = self.options.path_column
        if path_column and "path" not in roles:
            advice = suggest(path_column, table.header)
            raise UsageError(f"{table.path} has no column '{path_column}'. {advice}")
        if "path" not in roles and "slide" in roles:
            roles["path"] = roles["slide"]
        if "minx" not in roles and "miny" not in roles:  # The size of an image is no region.
            return {role: index for role, index in roles.items() if role not in REGION}
        absent = [edge for edge in REGION if edge not in roles]
        if absent:
            raise WsikitError(
                f"{table.path}: a region needs {', '.join(REGION)}. Add {' and '.join(absent)}."
            )
        return roles


def _indices(table: Table, keys: list[str]) -> list[int]:
    """Return the columns whose heading has one of these keys."""
    return [index for index, heading in enumerate(table.header) if heading_key(heading) in keys]


def _names(table: Table, indices: list[int]) -> str:
    return " and ".join(repr(table.header[index]) for index in indices)


def _differ(table: Table, indices: list[int]) -> bool:
    """Return whether these columns differ in any row."""
    return any(row[index] != row[indices[0]] for index in indices[1:] for row in table.rows)
