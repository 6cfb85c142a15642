"""Above the tabs: opening a slide, its name and resolution, and whether it has moved."""

from pathlib import Path

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QFileDialog, QLineEdit, QWidget

from wsikit.errors import UsageError
from wsikit.results.locating import remember_slide
from wsikit.slides.suffixes import IMAGE_SUFFIXES, SLIDE_SUFFIXES
from wsikit_napari.qt.widgets import WARNING_STYLE, Name, button, guarded, row, stack, text, word
from wsikit_napari.scene.stage import Stage

_PATTERNS = " ".join(f"*{suffix}" for suffix in sorted(SLIDE_SUFFIXES | IMAGE_SUFFIXES))
_MOVED = "The slide has moved or changed, so this is its stored thumbnail."
_UNSTATED = (
    "This file does not state its resolution. Type it above: a scan at 20× has about "
    "0.5 µm/px, and one at 40× about 0.25."
)


class SlideBar(QWidget):
    asked = Signal(object)
    """The path that the user wants opened."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self._stage = stage
        self._folder = ""
        self.title, self.warning = Name(), text(style=WARNING_STYLE)
        self.mpp = QLineEdit()
        self.mpp.setFixedWidth(64)
        self.mpp.setToolTip("Type another to overrule the file's, for this slide only.")
        self.mpp.editingFinished.connect(lambda: guarded(self, self._set_resolution))
        self.locate_button = button("Locate the slide…", self._locate)
        folder = button("Open folder…", self.open_folder)
        folder.setToolTip("Results, or a slide that is a folder (OME-Zarr, DICOM).")
        self._about = row(self.title, word("Resolution"), self.mpp, word("µm/px"))
        opening = row(button("Open slide…", self.open_slide), folder)
        stack(self, opening, self._about, self.warning, self.locate_button, margin=4)
        stage.scene_changed.connect(self._follow_scene)
        self._follow_scene()

    def open_slide(self) -> None:
        kinds = f"Slides and images ({_PATTERNS});;All files (*)"
        self._ask(QFileDialog.getOpenFileName(self, "Open a slide", self._folder, kinds)[0])

    def open_folder(self) -> None:
        self._ask(QFileDialog.getExistingDirectory(self, "Open a folder", self._folder))

    def _ask(self, chosen: str) -> None:
        if chosen:
            self._folder = str(Path(chosen).parent)
            self.asked.emit(Path(chosen))

    def _follow_scene(self) -> None:
        scene = self._stage.scene
        is_moved = scene is not None and scene.slide is None
        is_unstated = scene is not None and scene.result is None and scene.mpp is None
        self._about.setVisible(scene is not None)
        self.title.setText(scene.name if scene else "")
        self.mpp.setText(f"{scene.mpp[0]:.4g}" if scene and scene.mpp else "")
        self.mpp.setEnabled(not is_moved)
        self.warning.setText(_MOVED if is_moved else _UNSTATED if is_unstated else "")
        self.locate_button.setVisible(is_moved)

    def _set_resolution(self) -> None:
        """A result was made at its own resolution, so the slide opens again without it."""
        scene, typed = self._stage.scene, self.mpp.text().strip().replace(",", ".")
        if scene is None or scene.slide is None or not self.mpp.isModified():
            return
        self._follow_scene()
        try:
            mpp = float(typed) if typed else None
        except ValueError:
            raise UsageError(f"Resolution takes a number such as 0.5, not '{typed}'.") from None
        self.mpp.clearFocus()
        self._stage.open(scene.slide.path, mpp)

    def _locate(self) -> None:
        result = self._stage.result
        assert result is not None
        source = result.header.source
        if source.path.lower().endswith(".zarr"):
            chosen = QFileDialog.getExistingDirectory(self, f"Locate {source.name}")
        else:
            chosen, _ = QFileDialog.getOpenFileName(self, f"Locate {source.name}")
        if chosen:
            remember_slide(source, Path(chosen))
            self._stage.open(result.path)
