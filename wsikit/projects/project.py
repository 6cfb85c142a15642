"""A project, whose every step can be undone, and how to find one by its name."""

import hashlib
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from wsikit.errors import UsageError, WsikitError
from wsikit.files.cache import home_dir
from wsikit.projects.actions import (
    Action,
    AddResult,
    AddStrokes,
    Contents,
    IncludeSlide,
    NamePatient,
)
from wsikit.projects.journal import Entry, Journal, Title, read_title
from wsikit.results.header import Source, read_header
from wsikit.results.marks.records import Correction, Review

_SUFFIX = ".jsonl"
_KEY_LENGTH = 12
_MAX_NAME_LENGTH = 120
_MAX_STEM_LENGTH = 40


class Step(NamedTuple):
    """One thing that the user did, which is undone as a whole."""

    description: str
    actions: Sequence[Action]
    is_undone: bool = False
    """Whether it starts out undone, as when it is copied from an older record."""

    @property
    def slides(self) -> list[str]:
        """The fingerprints of the slides that it changes. A change to a class names none."""
        of_slides = AddStrokes, IncludeSlide, NamePatient
        return [action.slide for action in self.actions if isinstance(action, of_slides)]

    def concerns(self, slide: str) -> bool:
        """Return whether it changes this slide's examples or patient, or a class of all slides."""
        if any(isinstance(action, IncludeSlide) for action in self.actions):
            return False
        return not self.slides or slide in self.slides


class Project:
    """The work of one study. Nothing that is painted in it reaches another project.

    Each change is on disk when the call returns. Any thread, and several programs, may use it.

    Attributes
    ----------
    contents : Contents
        The project as it stands. It is replaced at each change, and never edited.
    """

    def __init__(self, path: Path, name: str) -> None:
        self._journal = Journal(path, Title(name=name))
        self._lock = threading.RLock()
        self._journal.catch_up()
        self._replay()

    def __repr__(self) -> str:
        return f"<Project {self.name!r} of {len(self.slides)} slides>"

    @property
    def name(self) -> str:
        return self._journal.title.name

    @property
    def path(self) -> Path:
        """The project's file."""
        return self._journal.path

    @property
    def slides(self) -> list[Source]:
        """The project's slides, in the order that they were added."""
        contents = self.contents
        return [source for key, source in contents.sources.items() if key in contents.members]

    @property
    def models(self) -> list[Path]:
        """The folders of the models that were saved from it, the newest last."""
        return [Path(folder) for folder in self.contents.models]

    @property
    def results(self) -> list[Path]:
        """The latest result of each slide that was classified for it."""
        return [Path(path) for path in self.contents.results.values()]

    def owns(self, result: Path) -> bool:
        """Return whether a stored result is of one of its slides, or by one of its models."""
        header = read_header(result)
        model_folder = Path(str(header.provenance.recorded.get("model_folder")))
        return (
            header.source.fingerprint in self.contents.members or model_folder.parent in self.models
        )

    def add_result(self, path: Path | str) -> None:
        """Make a stored result the one that the viewer shows for its slide in this project."""
        store = Path(path).absolute()
        slide = read_header(store).source.fingerprint
        if self.contents.results.get(slide) != str(store):
            self.note([AddResult(slide=slide, path=str(store))])

    def review(self, source: Source) -> Review:
        """Return a slide's strokes, with its patient and the classes' colours."""
        contents = self.contents
        patient = contents.patients.get(source.fingerprint)
        return Review.model_construct(
            source=source.model_copy(update={"patient": patient}),
            corrections=contents.strokes.get(source.fingerprint, []),
            colours={name: bytes(rgb).hex().upper() for name, rgb in contents.colours.items()},
        )

    def unseen(self, review: Review) -> list[Correction]:
        """Return the strokes of a review that this project has never held, even undone."""
        seen: set[object] = set()
        for entry in self._journal.entries:
            for action in entry.actions:
                if isinstance(action, AddStrokes) and action.slide == review.source.fingerprint:
                    seen.update(stroke.key for stroke in action.strokes)
        return [stroke for stroke in review.corrections if stroke.key not in seen]

    def do(self, *steps: Step) -> None:
        """Take steps that can be undone."""
        with self._editing() as journal:
            entries = []
            undoings: list[Entry] = []
            for index, step in enumerate(steps, len(journal.entries)):
                entries.append(Entry(description=step.description, actions=tuple(step.actions)))
                if step.is_undone:
                    undoings.insert(0, Entry(undo=index))
            journal.append([*entries, *undoings])

    def note(self, actions: Sequence[Action]) -> None:
        """Record facts that are not the user's to undo, such as where a slide is."""
        with self._editing() as journal:
            journal.append([Entry(actions=tuple(actions))])

    def to_undo(self, slide: str | None = None) -> Step | None:
        """Return the last step, or the last that concerns the slide with this fingerprint."""
        with self._lock:
            return self._step_at(self._last(self._done, slide))

    def to_redo(self, slide: str | None = None) -> Step | None:
        """Return the step that was last undone, unless another has been taken since."""
        with self._lock:
            return self._step_at(self._last(self._undone, slide))

    def undo(self, slide: str | None = None) -> Step | None:
        """Take back the step that `to_undo` gives, and return it."""
        with self._editing() as journal:
            index = self._last(self._done, slide)
            if index is not None:
                journal.append([Entry(undo=index)])
            return self._step_at(index)

    def redo(self, slide: str | None = None) -> Step | None:
        """Take again the step that `to_redo` gives, and return it."""
        with self._editing() as journal:
            index = self._last(self._undone, slide)
            if index is not None:
                journal.append([Entry(redo=index)])
            return self._step_at(index)

    @contextmanager
    def _editing(self) -> Iterator[Journal]:
        with self._lock, self._journal.locked():
            if self._replayed != len(self._journal.entries):
                self._replay()
            yield self._journal
            self._replay()

    def _replay(self) -> None:
        """Work out which steps stand, and the contents that they give."""
        entries = self._journal.entries
        standing = set()
        undone: list[int] = []
        for index, entry in enumerate(entries):
            if entry.undo is not None:
                standing.discard(entry.undo)
                undone.append(entry.undo)
            elif entry.redo is not None:
                standing.add(entry.redo)
                undone = [other for other in undone if other != entry.redo]
            else:
                standing.add(index)
                if entry.description:
                    undone = []
        contents = Contents()
        for index in sorted(standing):
            for action in entries[index].actions:
                action.apply(contents)
        self.contents = contents
        self._done = [index for index in sorted(standing) if entries[index].description]
        self._undone = undone
        self._replayed = len(entries)

    def _last(self, indices: list[int], slide: str | None) -> int | None:
        for index in reversed(indices):
            step = self._step_at(index)
            if step and (slide is None or step.concerns(slide)):
                return index
        return None

    def _step_at(self, index: int | None) -> Step | None:
        if index is None:
            return None
        entry = self._journal.entries[index]
        return Step(entry.description or "", entry.actions)


def list_projects() -> list[str]:
    """Return the names of your projects, starting with the one that was changed last.

    Returns
    -------
    list of str
        Give one to `teach` as its `project`, to go on with it.

    Examples
    --------
    >>> wsikit.teach("slide.svs", project="Margins", backbone="tiny-model").close()
    >>> wsikit.list_projects()[0]
    'Margins'
    """
    return list(_stored_names().values())


def has_project(name: str) -> bool:
    """Return whether there is a project of this name, in any letter case."""
    return _path_of(_tidied(name)) is not None


def open_project(name: str) -> Project:
    """Return the project of this name, in any letter case. A new one is stored once it changes."""
    name = _tidied(name)
    return Project(_path_of(name) or _new_path(name, name.casefold()), name)


def project_for(origin: str, name: str) -> Project:
    """Return the project of someone who has named none: the same `origin` gives the same one.

    If it is new, it is called `name`, with a number if that is taken.
    """
    for path in home_dir("projects").glob(f"*-{_key(origin)}{_SUFFIX}"):
        return Project(path, name)
    name = unused_name(name)
    return Project(_new_path(name, origin), name)


def unused_name(name: str) -> str:
    """Return the first of `name`, `name 2`, `name 3` and so on that no project has."""
    stem = _tidied(name[: _MAX_NAME_LENGTH // 2])
    taken = {other.casefold() for other in list_projects()}
    unused = stem
    number = 1
    while unused.casefold() in taken:
        number += 1
        unused = f"{stem} {number}"
    return unused


def _stored_names() -> dict[Path, str]:
    """Return each project's file and name, the last changed first. Others are passed over."""
    found = []
    for path in home_dir("projects").glob(f"[!.]*{_SUFFIX}"):
        with suppress(WsikitError, OSError):
            found.append((path.stat().st_mtime_ns, path, read_title(path).name))
    return {path: name for _, path, name in sorted(found, reverse=True)}


def _path_of(name: str) -> Path | None:
    for path, stored in _stored_names().items():
        if stored.casefold() == name.casefold():
            return path
    return None


def _new_path(name: str, identity: str) -> Path:
    stem = re.sub(r"[^a-z0-9]+", "-", name.casefold())[:_MAX_STEM_LENGTH].strip("-")
    return home_dir("projects") / f"{stem or 'project'}-{_key(identity)}{_SUFFIX}"


def _key(identity: str) -> str:
    return hashlib.sha256(identity.encode()).hexdigest()[:_KEY_LENGTH]


def _tidied(name: str) -> str:
    printable = "".join(char if char.isprintable() else " " for char in name)
    tidied = " ".join(printable.split())
    if not 0 < len(tidied) <= _MAX_NAME_LENGTH:
        raise UsageError(f"Give the project a name of 1 to {_MAX_NAME_LENGTH} characters.")
    return tidied
