"""Before the first stroke: start from nothing, from the open result, or add this slide."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from qtpy.QtWidgets import QWidget

from wsikit.errors import UsageError
from wsikit.models.registry import BACKBONES
from wsikit.teaching.encoders import DEFAULT_BACKBONE, SCALES
from wsikit_napari.panels.teach.state import TeachState
from wsikit_napari.qt.job_bar import JobBar
from wsikit_napari.qt.notice import in_panel_words, tell
from wsikit_napari.qt.widgets import button, choice, form, heading, main_button, stack, text
from wsikit_napari.scene.scene import Scene

if TYPE_CHECKING:
    from wsikit.teaching.session import Session

_ABOUT = (
    "Name your own classes, and paint a few examples of each. The map follows every stroke. "
    "Your examples are kept with the slide, so you can stop at any time."
)
_CORRECT = "Keep this model's classes, and paint only where its map is wrong."
_ADD = "This slide is not one of those that you are teaching with."


class Setup(QWidget):
    def __init__(self, state: TeachState) -> None:
        super().__init__()
        self._state = state
        self.scale = choice()
        for name, microns in SCALES.items():
            self.scale.addItem(f"{name} (tiles of {microns:g} µm)", name)
        self.scale.setCurrentIndex(self.scale.findData("glands"))
        names = [DEFAULT_BACKBONE, *(name for name, it in BACKBONES.items() if it.pretrained)]
        self.backbone = choice(*dict.fromkeys(names))
        self.backbone.setEditable(True)
        self.backbone.setToolTip("The network that describes tiles. Type any name or model folder.")
        self.job = JobBar()
        self._anew, self._correcting, self._adding, self._parts = (QWidget() for _ in range(4))
        fields = form(("Classes differ in their", self.scale), ("Backbone", self.backbone))
        start = main_button("Start teaching", self.start)
        stack(self._anew, heading("Make a model"), text(_ABOUT), fields, start, margin=0)
        correct = button("Correct this map", self.correct)
        stack(self._correcting, heading("Or mend this one"), text(_CORRECT), correct, margin=0)
        add = main_button("Teach with this slide too", self.add)
        finish = button("Finish, and start anew", partial(state.begin, None))
        stack(self._adding, text(_ADD), add, finish, margin=0)
        stack(self._parts, self._anew, self._correcting, self._adding, margin=0)
        stack(self, self._parts, self.job, margin=0)
        self.job.busy.connect(self._parts.setDisabled)
        state.changed.connect(self._follow)
        self._follow()

    def start(self) -> None:
        scene, scale = self._scene(), self.scale.currentData()
        backbone = self.backbone.currentText().strip()

        def make() -> "Session":
            from wsikit.teaching.teach import teach

            return teach(scene.slide or (), scale=scale, backbone=backbone or None)

        self._begin(make)

    def correct(self) -> None:
        scene = self._scene()
        if self.job.job is not None:
            return
        base = self._state.session.encoder.base if self._state.session else None
        if base is not None and base.card == scene.card:
            self.add()  # One model is being corrected on several slides.
            return

        def make() -> "Session":
            from wsikit.teaching.teach import correct

            assert scene.result is not None
            return correct(scene.result, scene.slide)

        self._begin(make)

    def add(self) -> None:
        scene, session = self._scene(), self._state.session
        assert session is not None
        assert scene.slide is not None
        result, base = scene.result, session.encoder.base
        patient = result.header.source.patient if result else None
        own = result if base and base.card == scene.card else None
        for old in session.slides:
            source = old.plan.source
            if source.fingerprint == scene.fingerprint and source.mpp != scene.mpp:
                session.remove_slide(old)
        work = partial(session.add_slide, scene.slide, patient, result=own)
        self.job.run(lambda _: work(), lambda _: self._state.follow_scene(), "Finding the tissue…")

    def _begin(self, make: "Callable[[], Session]") -> None:
        def work(progress: object) -> "Session":
            session = make()
            if self.job.job is None or self.job.job.cancelled:
                session.close()
            return session

        def begin(session: "Session") -> None:
            self._state.begin(session)
            if session.lost:
                cause = in_panel_words(session.lost[0])
                tell(self, f"Some slides of the last round are left out. {cause}")

        self.job.run(work, begin, "Loading the network, finding the tissue…")

    def _scene(self) -> Scene:
        scene = self._state.stage.scene
        if scene is None or scene.slide is None:
            raise UsageError("Open a slide first, or locate the one that has moved.")
        return scene

    def _follow(self) -> None:
        state, result = self._state, self._state.stage.result
        is_correctable = result is not None and result.header.kind == "probabilities"
        self._anew.setVisible(state.session is None)
        self._correcting.setVisible(state.session is None and is_correctable)
        self._adding.setVisible(state.session is not None and state.slide is None)
