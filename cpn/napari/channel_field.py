"""The widget that selects the channels of one network input."""

from collections.abc import Sequence

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QComboBox, QHBoxLayout, QMenu, QToolButton, QWidget

from cpn.napari.controls import set_combo_items


class ChannelField(QWidget):
    """A combo box for one channel, and a menu of further channels that are combined with it."""

    changed = Signal()

    def __init__(self, default_text: str) -> None:
        super().__init__()
        self._default_text = default_text
        #: The name and item index of the user's last selection. It persists across images that lack that channel.
        self._preferred_item = default_text, 0
        self.combo_box, self.menu, self._button = QComboBox(), QMenu(self), QToolButton()
        self._button.setToolTip("Combine further channels, such as markers of other cell types, with this one.")
        self._button.setPopupMode(QToolButton.ToolButtonPopupMode.InstantPopup)
        self._button.setMenu(self.menu)
        layout = QHBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.combo_box, 1)
        layout.addWidget(self._button)
        self.combo_box.currentIndexChanged.connect(self._on_item_changed)
        self.menu.triggered.connect(self._on_selection_changed)

    def _on_item_changed(self, index: int) -> None:
        self._preferred_item = self.combo_box.itemText(index), index
        self._on_selection_changed()

    def _on_selection_changed(self, *_: object) -> None:
        added_count = len(self.get_channels()) - 1
        self._button.setText(f"+{added_count}" if added_count > 0 else "+")
        self._button.setEnabled(added_count >= 0)
        self.changed.emit()

    def set_channel_names(self, names: Sequence[str]) -> None:
        """List the channels `names`, and keep those selected that were selected before."""
        name, item_index = self._preferred_item
        item_index = list(names).index(name) + 1 if name in names else item_index
        items = [(self._default_text, None), *((name, index) for index, name in enumerate(names))]
        set_combo_items(self.combo_box, items, item_index if item_index < len(items) else 0)
        checked_names = {action.data() for action in self.menu.actions() if action.isChecked()}
        self.menu.clear()
        for name in names:
            action = self.menu.addAction(name)
            action.setData(name)
            action.setCheckable(True)
            action.setChecked(name in checked_names)
        self._on_selection_changed()

    def get_channels(self) -> list[int]:
        """Return the indices of the selected channels, or an empty list for the default item."""
        if (first := self.combo_box.currentData()) is None:
            return []
        return [first, *(i for i, action in enumerate(self.menu.actions()) if action.isChecked() and i != first)]
