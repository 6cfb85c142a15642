"""Accept or relabel tiles with one key, or name a drawn region. Each step is saved at once."""

from functools import partial
from pathlib import Path

import numpy as np
from qtpy.QtWidgets import QComboBox, QFileDialog, QGridLayout, QWidget

from wsikit.errors import UsageError
from wsikit.results.corrections import file as corrections
from wsikit.results.pictures.colours import class_colours
from wsikit.results.ranking import highest_tiles, leading_channel, least_certain_tiles
from wsikit.results.store import Result
from wsikit.slides.geometry import Box
from wsikit_napari.qt.jobs import plain_errors
from wsikit_napari.qt.widgets import button, choice, heading, row, shortcut, stack, swatch, text
from wsikit_napari.scene.frames import frame_tiles
from wsikit_napari.scene.regions import drawn_outlines, finish_drawing, start_drawing
from wsikit_napari.scene.session import Session

_KEYS = "1234567890"
_NEW_CLASS = (255, 255, 255)


class ReviewPanel(QWidget):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._corrected: dict[Box, corrections.Correction] = {}
        self._skipped: set[int] = set()
        self._clicked = False  # whether the chosen tile came from outside this panel's queue

        self.order = choice("Least certain first", "Highest in the heatmap first")
        self._classes = QWidget()
        self._class_grid = QGridLayout(self._classes)
        self._class_grid.setContentsMargins(0, 0, 0, 0)
        self.region_class = choice()
        self.region_class.setEditable(True)
        self.region_class.setInsertPolicy(QComboBox.InsertPolicy.NoInsert)
        self.region_class.setToolTip("Choose a class, or type a new one.")
        self.status = text()
        self.saved = text()
        stack(
            self,
            heading("Tiles"),
            text(
                "Press N or click a tile. Then accept its class, or press another's number. "
                "H hides the colours."
            ),
            self.order,
            row(
                button("Next (N)", self.next_tile),
                button("Accept (A)", self.label_tile),
                button("Undo (U)", self.undo),
            ),
            self._classes,
            heading("Regions"),
            row(
                button("Draw", partial(start_drawing, session)),
                self.region_class,
                button("Save region", self.label_regions),
            ),
            heading("Saved"),
            self.status,
            self.saved,
            button("Export this folder's corrections…", self._export),
        ).addStretch(1)

        for key, action in (("N", self.next_tile), ("A", self.label_tile), ("U", self.undo)):
            shortcut(self, key, action)
        for index, key in enumerate(_KEYS):
            shortcut(self, key, partial(self._label_by_number, index))
        session.scene_changed.connect(self._show_scene)
        session.tile_changed.connect(self._note_click)
        self._show_scene()

    @property
    def _result(self) -> Result:
        if self._session.result is None:
            raise UsageError("Open a result first.")
        return self._session.result

    def next_tile(self) -> None:
        """Jump to the next tile in the chosen order that is neither corrected nor skipped."""
        result = self._result
        if self._session.tile is not None:
            self._skipped.add(self._session.tile)
        if self.order.currentIndex() == 0 and result.header.kind == "probabilities":
            ranked = least_certain_tiles(result)
        else:
            ranked = highest_tiles(result, self._session.channel or leading_channel(result))
        boxes = result.grid.boxes_level0
        waiting = (
            t for t in ranked if t not in self._skipped and Box(*boxes[t]) not in self._corrected
        )
        tile = next(map(int, waiting), None)
        self._session.choose_tile(tile, jump=True)
        self._clicked = False
        if tile is None:
            self._skipped.clear()
            self.status.setText("Every tile has been seen.")

    def label_tile(self, label: str | None = None) -> None:
        """Give the chosen tile a class, or with none accept the model's."""
        if self._session.tile is None:
            raise UsageError("Choose a tile first: press N, or click one.")
        corrections.correct_tile(self._result, self._session.tile, label)
        self._refresh(f"Tile saved as {label}." if label else "Tile accepted.")
        # Someone who clicks tiles is working on one place, and a jump would lose it.
        if not self._clicked:
            self.next_tile()

    def label_regions(self) -> None:
        label, outlines = self.region_class.currentText(), drawn_outlines(self._session)
        tiles = corrections.correct_regions(self._result, outlines, label)
        finish_drawing(self._session)
        self._refresh(f"Region of {tiles:,} tiles saved as {label}.")

    def undo(self) -> None:
        undone = corrections.undo_correction(self._result)
        self._refresh(f"Took back {undone.label}." if undone else "There is nothing to take back.")
        if undone is not None and undone.outline is None:
            (same,) = np.nonzero((self._result.grid.boxes_level0 == undone.tiles[0]).all(axis=1))
            clicked = self._clicked
            self._session.choose_tile(next(map(int, same), None), jump=not clicked)
            self._clicked = clicked

    def _label_by_number(self, index: int) -> None:
        if index < len(self._result.classes):
            self.label_tile(self._result.classes[index])

    def _note_click(self) -> None:
        self._clicked = True

    def _show_scene(self) -> None:
        result = self._session.result
        self.setEnabled(result is not None)
        self._skipped.clear()
        self._corrected = {}
        self.region_class.clear()
        self.status.setText("")
        self.saved.setText("Open or classify a slide first.")
        while item := self._class_grid.takeAt(0):
            item.widget().deleteLater()
        if result is None:
            return
        for index, (name, colour) in enumerate(class_colours(result.card).items()):
            key = button(f"{_KEYS[index : index + 1]}  {name}", partial(self.label_tile, name))
            key.setIcon(swatch(colour))
            key.setMinimumWidth(1)
            key.setStyleSheet("text-align: left; padding-left: 6px")
            self._class_grid.addWidget(key, *divmod(index, 2))
            self.region_class.addItem(swatch(colour), name)
        self.region_class.setCurrentIndex(-1)
        self.region_class.lineEdit().setPlaceholderText("its class")
        with plain_errors():
            self._refresh("")

    def _refresh(self, status: str) -> None:
        result = self._result
        self._corrected = corrections.settled_tiles(corrections.read_corrections(result))
        colours = class_colours(result.card)
        assert self._session.scene is not None
        frame_tiles(
            self._session.viewer,
            self._session.scene,
            "corrections",
            np.reshape(list(self._corrected), (-1, 4)),
            np.array([colours.get(each.label, _NEW_CLASS) for each in self._corrected.values()]),
            width=0.07,
        )
        file = corrections.corrections_path(result.path)
        self.status.setText(status)
        self.status.setVisible(bool(status))
        self.saved.setText(f"Tiles reviewed: {len(self._corrected):,}, kept in {file.name}")

    def _export(self) -> None:
        from wsikit.results.exports.formats import export

        folder = self._result.path.parent
        suggested = str(folder / "corrections.csv")
        chosen, _ = QFileDialog.getSaveFileName(self, "Export corrections", suggested, "*.csv")
        if chosen:  # The dialog has asked before replacing a file.
            export(folder, Path(chosen), "corrections", overwrite=True)
            self.status.setText(f"Exported to {Path(chosen).name}, which wsikit train takes.")
            self.status.show()
