"""Before the first stroke: start a project, open one, correct the open result or add this slide."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from qtpy.QtWidgets import QCheckBox, QLineEdit, QWidget

from wsikit.errors import UsageError, WsikitError
from wsikit.models.backbones.registry import BACKBONES
from wsikit.projects.earlier import earlier_strokes_of
from wsikit.projects.project import has_project, list_projects, unused_name
from wsikit.teaching.encoders import DEFAULT_BACKBONE, SCALES
from wsikit.viewing.scene import Scene
from wsikit_napari.panels.teach.state import TeachState
from wsikit_napari.qt.jobs import JobBar
from wsikit_napari.qt.notice import in_panel_words, tell
from wsikit_napari.qt.widgets import (
    MenuEntries,
    button,
    choice,
    column,
    form,
    heading,
    main_button,
    menu_button,
    stack,
    text,
)

if TYPE_CHECKING:
    from wsikit.teaching.session import Session

_ABOUT_STARTING = (
    "Name your own classes, and paint a few examples of each. The map follows every stroke. "
    "A project keeps its classes, slides, strokes and models, so you can stop at any time."
)
_ABOUT_CORRECTING = "Keep this model's classes, and paint only where its map is wrong."
_ABOUT_ADDING = "This slide is not in the project."
_UNTITLED = "My project"


class Setup(QWidget):
    def __init__(self, state: TeachState) -> None:
        super().__init__()
        self._state = state
        self.name = QLineEdit()
        self.scale = choice()
        self.scale.addItem("automatic", None)
        for name, side_um in SCALES.items():
            self.scale.addItem(f"{name} (tiles of {side_um:g} µm)", name)
        self.backbone = choice(*_backbone_names())
        self.backbone.setEditable(True)
        self.backbone.setToolTip("The network that describes tiles. Type any name or model folder.")
        self.more = QCheckBox("More settings")
        self.projects = menu_button("Open a project", self._projects)
        self.job_bar = JobBar()

        settings = form(("Scale", self.scale), ("Backbone", self.backbone))
        settings.hide()
        self.more.toggled.connect(settings.setVisible)
        self._about_resuming = text()
        self._resuming = column(self._about_resuming, main_button("Go on with it", self._resume))
        self._about_earlier = text()
        self._earlier = column(
            self._about_earlier,
            button("Start with these strokes", partial(self.start, earlier_strokes=True)),
        )
        self._starting = column(
            self._resuming,
            self.projects,
            heading("Start a new project"),
            text(_ABOUT_STARTING),
            form(("Its name", self.name)),
            self.more,
            settings,
            main_button("Start teaching", self.start),
            self._earlier,
        )
        self._correcting = column(
            heading("Or mend this model"),
            text(_ABOUT_CORRECTING),
            button("Correct this map", self.correct),
        )
        self._adding = column(
            text(_ABOUT_ADDING), main_button("Teach with this slide too", self.add)
        )
        choices = column(self._starting, self._correcting, self._adding)
        stack(self, choices, self.job_bar, margin=0)
        self.job_bar.busy.connect(choices.setDisabled)
        state.changed.connect(self._follow_state)
        self._follow_state()

    def start(self, earlier_strokes: bool = False) -> None:
        """Start a new project on the open slide, with what an earlier release kept if asked."""
        scene = self._require_scene()
        name = self.name.text()
        if has_project(name):
            raise UsageError(f"There is a project '{name}' already. Open it, or type another name.")
        scale = self.scale.currentData()
        typed = self.backbone.currentText().strip()
        backbone = None if typed in ("", DEFAULT_BACKBONE) else typed

        def make_session() -> "Session":
            from wsikit.teaching.teach import teach

            assert scene.slide is not None
            return teach(
                scene.slide,
                project=name,
                scale=scale,
                backbone=backbone,
                earlier_strokes=earlier_strokes,
            )

        self._begin(make_session)
        assert self.job_bar.job is not None
        self.job_bar.job.returned.connect(lambda _: self.name.setModified(False))
        # The mend is often another scale or backbone.
        self.job_bar.job.failed.connect(lambda _: self.more.setChecked(True))

    def open_project(self, name: str, *, turn_to_it: bool = True) -> None:
        """Go on with a project. With `turn_to_it`, one of its slides is shown if none is."""
        scene = self._state.stage.scene

        def make_session() -> "Session":
            from wsikit.projects.project import open_project
            from wsikit.teaching.teach import teach

            members = open_project(name).contents.members
            is_member = scene is not None and scene.fingerprint in members
            # The open slide is given by its path, which the project lacks if the file has moved.
            slides = [scene.slide.path] if scene and scene.slide and is_member else []
            return teach(slides, project=name)

        self._begin(make_session, turn_to_it)

    def correct(self) -> None:
        """Open this result's own project of corrections, unless its slide is being corrected."""
        scene = self._require_scene()
        if self.job_bar.job is not None:
            return
        if self._state.slide is not None and self._is_correcting_model_of(scene):
            self.add()
            return

        def make_session() -> "Session":
            from wsikit.teaching.teach import correct

            assert scene.result is not None
            return correct(scene.result, scene.slide)

        self._begin(make_session)

    def add(self) -> None:
        """Add the open slide to the project, in place of itself at another resolution."""
        scene = self._require_scene()
        session = self._state.session
        assert session is not None
        assert scene.slide is not None
        is_known = scene.fingerprint in session.project.contents.sources
        patient = scene.result.header.source.patient if scene.result and not is_known else None
        base_result = scene.result if self._is_correcting_model_of(scene) else None
        add_slide = partial(session.add_slide, scene.slide, patient, result=base_result)
        self.job_bar.run(
            lambda _: add_slide(), lambda _: self._state.follow_scene(), "Finding the tissue…"
        )

    def _resume(self) -> None:
        name = self._require_scene().project
        if name is not None:
            self.open_project(name)

    def _projects(self) -> MenuEntries:
        entries: MenuEntries = {name: partial(self.open_project, name) for name in list_projects()}
        return entries or {"You have no project yet": lambda: None}

    def _is_correcting_model_of(self, scene: Scene) -> bool:
        session = self._state.session
        base = session.encoder.base if session else None
        return base is not None and base.card == scene.card

    def _begin(self, make_session: "Callable[[], Session]", turn_to_it: bool = False) -> None:
        def work(_: object) -> "Session":
            session = make_session()
            job = self.job_bar.job
            if job is None or job.cancelled:
                session.close()
            return session

        def begin(session: "Session") -> None:
            self._state.begin(session)
            if turn_to_it and self._state.slide is None and session.slides:
                self._state.open(session.slides[-1])
            if session.lost:
                cause = in_panel_words(session.lost[0])
                tell(self, f"Some slides are left out, so the map may differ. {cause}")

        self.job_bar.run(work, begin, "Loading the network, finding the tissue…")

    def _require_scene(self) -> Scene:
        scene = self._state.stage.scene
        if scene is None or scene.slide is None:
            raise UsageError("Open a slide first, or locate the one that has moved.")
        return scene

    def _follow_state(self) -> None:
        scene = self._state.stage.scene
        result = self._state.stage.result
        is_teaching = self._state.session is not None
        is_correctable = result is not None and result.kind.gives_probabilities
        self._starting.setVisible(not is_teaching)
        self._correcting.setVisible(not is_teaching and is_correctable)
        self._adding.setVisible(is_teaching and scene is not None and self._state.slide is None)
        if not is_teaching:
            self._offer_for(scene)

    def _offer_for(self, scene: Scene | None) -> None:
        """Suggest a name, and offer the work that has been done on this slide before."""
        if not self.name.isModified():
            self.name.setText(unused_name(_UNTITLED))
        project = scene.project if scene else None
        self._resuming.setVisible(project is not None)
        self._about_resuming.setText(f"This slide is in the project '{project}'.")
        about_earlier = _describe_earlier_strokes(scene)
        self._earlier.setVisible(bool(about_earlier))
        self._about_earlier.setText(about_earlier)


def _describe_earlier_strokes(scene: Scene | None) -> str:
    """Return a sentence about the strokes that an earlier release kept with a slide, if any."""
    if scene is None or scene.fingerprint is None:
        return ""
    try:
        review = earlier_strokes_of(scene.fingerprint)
    except WsikitError as error:
        return in_panel_words(error)
    standing = review.standing if review else []
    classes = dict.fromkeys(stroke.label for stroke in standing if stroke.label)
    if not classes:
        return ""
    return f"An earlier version of wsikit kept strokes with this slide: {', '.join(classes)}."


def _backbone_names() -> list[str]:
    """Return the backbones that have pretrained weights, with the default first."""
    names = [DEFAULT_BACKBONE]
    for name, backbone in BACKBONES.items():
        if backbone.pretrained and name != DEFAULT_BACKBONE:
            names.append(name)
    return names
