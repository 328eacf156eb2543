"""Small Qt widgets from which the panel is built."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from qtpy.QtCore import Qt
from qtpy.QtWidgets import (
    QApplication,
    QComboBox,
    QFileDialog,
    QFormLayout,
    QHBoxLayout,
    QLabel,
    QLineEdit,
    QPushButton,
    QWidget,
)

from cpn.utils.errors import InputError


def create_button(text: str, on_click: Callable[[], object]) -> QPushButton:
    push_button = QPushButton(text)
    push_button.clicked.connect(lambda *_: on_click())
    return push_button


def create_label(text: str = "") -> QLabel:
    """Create a word-wrapped label that does not interpret its text as markup."""
    label = QLabel(text)
    label.setTextFormat(Qt.TextFormat.PlainText)
    label.setWordWrap(True)
    return label


def create_row(first: QWidget, *others: QWidget, stretch_all: bool = False) -> QWidget:
    container = QWidget()
    layout = QHBoxLayout(container)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.addWidget(first, 1)
    for other in others:
        layout.addWidget(other, int(stretch_all))
    return container


def set_row_visible(form: QFormLayout, field: QWidget, is_visible: bool) -> None:
    field.setVisible(is_visible)
    if (label := form.labelForField(field)) is not None:
        label.setVisible(is_visible)


def set_combo_items(
    combo_box: QComboBox, entries: Iterable[tuple[str, Any]], selected_index: int | None = None
) -> None:
    """Replace the (text, value) items of `combo_box` without a signal. By default the selected text stays selected."""
    previous_text = combo_box.currentText()
    combo_box.blockSignals(True)
    combo_box.clear()
    for text, value in entries:
        combo_box.addItem(text, value)
    combo_box.setCurrentIndex(max(combo_box.findText(previous_text), 0) if selected_index is None else selected_index)
    combo_box.blockSignals(False)


class DirectoryField(QWidget):
    """A text field for a directory path, with a browse button."""

    def __init__(self, purpose: str, text: str = "") -> None:
        super().__init__()
        self._purpose, self.line = purpose, QLineEdit(text)
        layout = QHBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.line, 1)
        layout.addWidget(create_button("…", self._browse))

    def _browse(self) -> None:
        if directory := QFileDialog.getExistingDirectory(self, f"Choose {self._purpose}", self.line.text()):
            self.line.setText(directory)
            self.line.editingFinished.emit()

    def get_path(self) -> Path:
        if not (text := self.line.text().strip()):
            raise InputError(f"Choose {self._purpose}.")
        try:
            return Path(text).expanduser().absolute()
        except RuntimeError:  # ~ is followed by an unknown user name
            return Path(text).absolute()


class CommandField(QWidget):
    """Shows the command that `make_command` returns, if it is valid, with a button to copy it."""

    def __init__(self, make_command: Callable[[], object]) -> None:
        super().__init__()
        self._make_command, self.line = make_command, QLineEdit()
        self.line.setReadOnly(True)
        self.line.setToolTip("The command that does the same in a terminal.")
        layout = QHBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.line, 1)
        layout.addWidget(create_button("Copy", lambda: QApplication.clipboard().setText(self.line.text())))

    def refresh(self) -> None:
        try:
            text = str(self._make_command())
        except InputError:
            text = ""
        if text != self.line.text():
            self.line.setText(text)
            self.line.setCursorPosition(0)
