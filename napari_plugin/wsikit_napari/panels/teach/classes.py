"""The user's classes. Choosing one sets the brush, and never labels anything."""

from functools import partial

from qtpy.QtCore import Signal
from qtpy.QtGui import QColor
from qtpy.QtWidgets import (
    QColorDialog,
    QInputDialog,
    QLineEdit,
    QTreeWidgetItem,
    QWidget,
)

from wsikit_napari.panels.teach.state import TeachState
from wsikit_napari.qt.widgets import (
    MenuEntries,
    button,
    fill_table,
    guarded,
    menu_button,
    row,
    stack,
    table,
    table_row,
)

CLASS_KEYS = "1234567890"


class ClassTable(QWidget):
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
        add_button = button("Add class", self.add)
        stack(self, self.table, row(self.name, add_button, self.change), margin=0)
        state.changed.connect(self.refresh)
        state.mapped.connect(self.refresh)

    def add(self) -> None:
        name = self._state.require_session().add_class(self.name.text())
        self.name.clear()
        self._state.edited()
        self.picked.emit(name)

    def refresh(self) -> None:
        state = self._state
        if state.session is None:
            return
        counts = state.session.counts()
        colours = state.session.colours
        rows = []
        for index, (name, colour) in enumerate(colours.items()):
            key = CLASS_KEYS[index] if index < len(CLASS_KEYS) else ""
            examples = f"{counts.get(name, 0):,}"
            rows.append(table_row(colour, name, key, examples, state.shares.get(name, "")))
        current = list(colours).index(state.label) if state.label else None
        fill_table(self.table, rows, current)
        self.table.setVisible(bool(rows))
        self.change.setEnabled(state.label is not None)

    def _pick(self, item: QTreeWidgetItem) -> None:
        self.picked.emit(item.text(0))

    def _changes(self) -> MenuEntries:
        name = str(self._state.label)
        return {
            f"Colour of {name}…": partial(self._recolour, name),
            f"Rename {name}…": partial(self._rename, name),
            f"Remove {name}": partial(self._remove, name),
        }

    def _recolour(self, name: str) -> None:
        session = self._state.require_session()
        colour = QColorDialog.getColor(QColor(*session.colours[name]), self)
        if colour.isValid():
            session.set_colour(name, colour.getRgb()[:3])
            self._state.edited()
            self.picked.emit(name)

    def _rename(self, name: str) -> None:
        session = self._state.require_session()
        typed, is_given = QInputDialog.getText(self, "Rename a class", "Its name:", text=name)
        if is_given:
            session.rename_class(name, typed)
            self._state.edited()

    def _remove(self, name: str) -> None:
        self._state.require_session().remove_class(name)
        self._state.edited()
