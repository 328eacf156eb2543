"""The plugin's panel, which combines the settings, the tabs and the job runner, and tracks the viewer."""

from typing import Any

from napari.components import ViewerModel
from napari.layers import Image
from qtpy.QtCore import QEvent, QTimer
from qtpy.QtWidgets import (
    QApplication,
    QTabWidget,
    QVBoxLayout,
    QWidget,
)

from cpn.napari.controls import create_label
from cpn.napari.correction_tab import CorrectionTab
from cpn.napari.project import Autosave
from cpn.napari.settings import SettingsWidget
from cpn.napari.tabs import DirectoryTab, ModelCache, SegmentTab
from cpn.napari.tasks import JobRunner, stop_tasks

#: How long the view must be unchanged before the panel is refreshed.
_DEBOUNCE_MS = 100


class CpnWidget(QWidget):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__()
        # napari passes a proxy, which wraps each layer on access and must not be used on other threads.
        self._viewer = getattr(napari_viewer, "__wrapped__", napari_viewer)
        self._autosave = Autosave.get_instance(self._viewer)
        self.settings, self.tabs = SettingsWidget(self._viewer), QTabWidget()
        self.reasons, self.runner = create_label(), JobRunner()
        tab_arguments = self._viewer, self.settings, self.runner, ModelCache()
        self.segment_tab = SegmentTab(*tab_arguments)
        self.correction_tab = CorrectionTab(*tab_arguments)
        self.directory_tab = DirectoryTab(*tab_arguments)
        for tab, title in (
            (self.segment_tab, "Segment"),
            (self.correction_tab, "Correct"),
            (self.directory_tab, "Folder"),
        ):
            self.tabs.addTab(tab, title)
        layout = QVBoxLayout(self)
        for widget in (self.settings, self.tabs, self.reasons):
            layout.addWidget(widget)
        layout.addWidget(self.runner, 1)

        self._refresh_timer = QTimer(self)
        self._refresh_timer.setSingleShot(True)
        self._refresh_timer.timeout.connect(self._refresh)
        self.runner.changed.connect(self._refresh)
        self.settings.changed.connect(self._refresh)
        self.tabs.currentChanged.connect(self._refresh)
        self._viewer.layers.events.connect(self._on_layer_event)
        self._viewer.dims.events.ndisplay.connect(self._refresh)
        self._viewer.dims.events.order.connect(self._refresh)
        self._viewer.dims.events.point.connect(self._schedule_refresh)
        self._viewer.scene.camera.events.connect(self._schedule_refresh)
        QApplication.instance().aboutToQuit.connect(stop_tasks)
        self._list_layers()

    def _on_layer_event(self, event: Any) -> None:
        if event.type == "removed":
            self.runner.cancel_if_reading(event.value)
        if event.type in ("inserted", "removed", "reordered", "name", "data", "scale", "units", "axis_labels"):
            self._list_layers(event.value if event.type == "inserted" else None)

    def _list_layers(self, added_layer: Any = None) -> None:
        self.correction_tab.list_labels(added_layer)
        self.settings.list_layers(added_layer if isinstance(added_layer, Image) else None)

    def _schedule_refresh(self, *_: object) -> None:
        self._refresh_timer.start(_DEBOUNCE_MS)

    def _refresh(self, *_: object) -> None:
        """Enable the buttons that can run, show why the others cannot, and show the commands."""
        current_tab = self.tabs.currentWidget()
        reasons = [
            reason for action, reason in self.runner.update_actions().items() if current_tab.isAncestorOf(action)
        ]
        self.reasons.setText(" ".join(dict.fromkeys(reasons)))
        self.reasons.setVisible(bool(reasons))
        for tab in (self.segment_tab, self.correction_tab, self.directory_tab):
            tab.refresh()

    def _is_closed_by(self, event: QEvent) -> bool:
        """Return whether `event` removes the panel or closes the viewer, as opposed to hiding either."""
        if event.type() == QEvent.Type.ParentChange:
            return self.parentWidget() is None
        if event.type() != QEvent.Type.Hide or event.spontaneous():
            return False
        window: QWidget = self
        while window.parentWidget() is not None:
            window = window.parentWidget()
        return not window.isVisible()

    def event(self, event: QEvent) -> bool:
        if self._is_closed_by(event):
            self.runner.cancel_job()
            self._autosave.save_now()
        return super().event(event)
