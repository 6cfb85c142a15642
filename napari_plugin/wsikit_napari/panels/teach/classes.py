"""The user's classes. Choosing one sets the brush, and never labels anything."""

from collections.abc import Callable

from qtpy.QtCore import Signal
from qtpy.QtGui import QColor
from qtpy.QtWidgets import (
    QColorDialog,
    QInputDialog,
    QLineEdit,
    QMessageBox,
    QTreeWidgetItem,
    QWidget,
)

from wsikit_napari.panels.teach.state import TeachState
from wsikit_napari.qt.widgets import (
    button,
    fill_table,
    guarded,
    menu_button,
    row,
    stack,
    table,
    table_row,
)

KEYS = "1234567890"


class Classes(QWidget):
    picked = Signal(str)

    def __init__(self, state: TeachState) -> None:
        super().__init__()
        self._state = state
        self.table = table("Class", "Key", "Examples", "Share")
        self.table.setToolTip("Share is of this slide's tissue, once all of it is mapped.")
        self.table.itemClicked.connect(self._pick)
        self.name = QLineEdit()
        self.name.setPlaceholderText("A new class, such as tumour")
        self.name.returnPressed.connect(lambda: guarded(self, self.add))
        self.change = menu_button("Change", self._changes)
        self.change.setMinimumWidth(80)
        add = button("Add class", self.add)
        stack(self, self.table, row(self.name, add, self.change), margin=0)
        state.changed.connect(self.refresh)
        state.mapped.connect(self.refresh)

    def add(self) -> None:
        session, _ = self._state.require()
        name = session.add_class(self.name.text())
        self.name.clear()
        self._state.edited()
        self.picked.emit(name)

    def refresh(self) -> None:
        state, session = self._state, self._state.session
        if session is None:
            return
        counts, names = session.counts(), session.classes
        rows = [
            table_row(
                session.colours[name],
                name,
                KEYS[at : at + 1],
                f"{counts.get(name, 0):,}",
                state.shares.get(name, ""),
            )
            for at, name in enumerate(names)
        ]
        fill_table(self.table, rows, names.index(state.label) if state.label else None)
        self.table.setVisible(bool(rows))
        self.change.setEnabled(state.label is not None)

    def _pick(self, item: QTreeWidgetItem) -> None:
        self.picked.emit(item.text(0))

    def _changes(self) -> dict[str, Callable[[], object]]:
        name = self._state.label
        return {
            f"Colour of {name}…": self._recolour,
            f"Rename {name}…": self._rename,
            f"Remove {name}…": self._remove,
        }

    def _recolour(self) -> None:
        session, name = self._state.require()[0], str(self._state.label)
        colour = QColorDialog.getColor(QColor(*session.colours[name]), self)
        if colour.isValid():
            session.set_colour(name, colour.getRgb()[:3])
            self._state.edited()
            self.picked.emit(name)

    def _rename(self) -> None:
        session, name = self._state.require()[0], str(self._state.label)
        typed, is_given = QInputDialog.getText(self, "Rename a class", "Its name:", text=name)
        if is_given:
            session.rename_class(name, typed)
            self._state.edited()

    def _remove(self) -> None:
        session, name = self._state.require()[0], str(self._state.label)
        question = f"Remove {name}, and its {session.counts().get(name, 0):,} example tiles?"
        if QMessageBox.question(self, "Remove a class", question) == QMessageBox.StandardButton.Yes:
            session.remove_class(name)
            self._state.edited()
