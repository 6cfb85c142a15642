"""Before the first stroke: start from nothing, from the open result, or add this slide."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from qtpy.QtWidgets import QWidget

from wsikit.errors import UsageError
from wsikit.models.backbones.registry import BACKBONES
from wsikit.teaching.encoders import DEFAULT_BACKBONE, SCALES
from wsikit.viewing.scene import Scene
from wsikit_napari.panels.teach.state import TeachState
from wsikit_napari.qt.jobs import JobBar
from wsikit_napari.qt.notice import in_panel_words, tell
from wsikit_napari.qt.widgets import button, choice, column, form, heading, main_button, stack, text

if TYPE_CHECKING:
    from wsikit.teaching.session import Session

_ABOUT_STARTING = (
    "Name your own classes, and paint a few examples of each. The map follows every stroke. "
    "Your examples are kept with the slide, so you can stop at any time."
)
_ABOUT_CORRECTING = "Keep this model's classes, and paint only where its map is wrong."
_ABOUT_ADDING = "This slide is not one of those that you are teaching with."


class Setup(QWidget):
    def __init__(self, state: TeachState) -> None:
        super().__init__()
        self._state = state
        self.scale = choice()
        for name, side_um in SCALES.items():
            self.scale.addItem(f"{name} (tiles of {side_um:g} µm)", name)
        self.scale.setCurrentIndex(self.scale.findData("glands"))
        self.backbone = choice(*_backbone_names())
        self.backbone.setEditable(True)
        self.backbone.setToolTip("The network that describes tiles. Type any name or model folder.")
        self.job_bar = JobBar()

        self._starting = column(
            heading("Make a model"),
            text(_ABOUT_STARTING),
            form(("Classes differ in their", self.scale), ("Backbone", self.backbone)),
            main_button("Start teaching", self.start),
        )
        self._correcting = column(
            heading("Or mend this one"),
            text(_ABOUT_CORRECTING),
            button("Correct this map", self.correct),
        )
        self._adding = column(
            text(_ABOUT_ADDING),
            main_button("Teach with this slide too", self.add),
            button("Finish, and start anew", partial(state.begin, None)),
        )
        choices = column(self._starting, self._correcting, self._adding)
        stack(self, choices, self.job_bar, margin=0)
        self.job_bar.busy.connect(choices.setDisabled)
        state.changed.connect(self._follow_state)
        self._follow_state()

    def start(self) -> None:
        """Start teaching a new model on the open slide."""
        scene = self._require_scene()
        scale = self.scale.currentData()
        backbone = self.backbone.currentText().strip() or None

        def make_session() -> "Session":
            from wsikit.teaching.teach import teach

            assert scene.slide is not None
            return teach(scene.slide, scale=scale, backbone=backbone)

        self._begin(make_session)

    def correct(self) -> None:
        """Start correcting the open result's model, or add this slide if that has begun."""
        scene = self._require_scene()
        if self.job_bar.job is not None:
            return
        if self._is_correcting_model_of(scene):
            self.add()
            return

        def make_session() -> "Session":
            from wsikit.teaching.teach import correct

            assert scene.result is not None
            return correct(scene.result, scene.slide)

        self._begin(make_session)

    def add(self) -> None:
        """Add the open slide to the session, in place of itself at another resolution."""
        scene = self._require_scene()
        session = self._state.session
        assert session is not None
        assert scene.slide is not None
        for slide in session.slides:
            source = slide.plan.source
            if source.fingerprint == scene.fingerprint and source.mpp != scene.mpp:
                session.remove_slide(slide)
        patient = scene.result.header.source.patient if scene.result else None
        base_result = scene.result if self._is_correcting_model_of(scene) else None
        add_slide = partial(session.add_slide, scene.slide, patient, result=base_result)
        self.job_bar.run(
            lambda _: add_slide(), lambda _: self._state.follow_scene(), "Finding the tissue…"
        )

    def _is_correcting_model_of(self, scene: Scene) -> bool:
        session = self._state.session
        base = session.encoder.base if session else None
        return base is not None and base.card == scene.card

    def _begin(self, make_session: "Callable[[], Session]") -> None:
        def work(_: object) -> "Session":
            session = make_session()
            job = self.job_bar.job
            if job is None or job.cancelled:
                session.close()
            return session

        def begin(session: "Session") -> None:
            self._state.begin(session)
            if session.lost:
                cause = in_panel_words(session.lost[0])
                tell(self, f"Some slides of the last round are left out. {cause}")

        self.job_bar.run(work, begin, "Loading the network, finding the tissue…")

    def _require_scene(self) -> Scene:
        scene = self._state.stage.scene
        if scene is None or scene.slide is None:
            raise UsageError("Open a slide first, or locate the one that has moved.")
        return scene

    def _follow_state(self) -> None:
        result = self._state.stage.result
        is_teaching = self._state.session is not None
        is_correctable = result is not None and result.kind.gives_probabilities
        self._starting.setVisible(not is_teaching)
        self._correcting.setVisible(not is_teaching and is_correctable)
        self._adding.setVisible(is_teaching and self._state.slide is None)


def _backbone_names() -> list[str]:
    """Return the backbones that have pretrained weights, with the default first."""
    names = [DEFAULT_BACKBONE]
    for name, backbone in BACKBONES.items():
        if backbone.pretrained and name != DEFAULT_BACKBONE:
            names.append(name)
    return names
