"""Helpers that operate the plugin's panel as a user does."""

import shlex
import time

import numpy as np
import tifffile
from qtpy.QtCore import QEventLoop, Qt, QTimer
from qtpy.QtTest import QTest

from cpn.data.synthetic import synthetic_cells


def process_events(milliseconds=20):
    """Run the event loop. Unlike `QTest.qWait`, this lets other threads work."""
    loop = QEventLoop()
    QTimer.singleShot(milliseconds, loop.quit)
    loop.exec()


def wait_until(condition, timeout_seconds=280):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        process_events(50)


def wait_for_job(panel):
    wait_until(lambda: not panel.runner.is_busy)


def enter_text(line, text):
    line.setText(str(text))
    QTest.keyClick(line, Qt.Key.Key_Return)


def select_item(combo_box, text):
    assert combo_box.findText(text) >= 0, [combo_box.itemText(index) for index in range(combo_box.count())]
    combo_box.setCurrentIndex(combo_box.findText(text))


def open_panel(viewer, project):
    panel = viewer.window.add_plugin_dock_widget("cpn-pipeline", "Outline cells")[1]
    enter_text(panel.correction_tab.project.line, project)
    select_item(panel.settings.model, "nuclei")
    return panel


def press_button(panel, button):
    """Click a button on its tab."""
    for index in range(panel.tabs.count()):
        if panel.tabs.widget(index).isAncestorOf(button):
            panel.tabs.setCurrentIndex(index)
    if not button.isEnabled():
        process_events(300)  # buttons follow the camera and the sliders after a moment
    assert button.isEnabled(), button.toolTip()
    QTest.mouseClick(button, Qt.MouseButton.LeftButton)


def click_and_wait(panel, button, expect_error=False):
    """Click `button`, wait for its job, and return the panel's messages."""
    panel.runner.messages.clear()
    press_button(panel, button)
    wait_for_job(panel)
    messages = panel.runner.messages.toPlainText()
    assert ("Error:" in messages) == expect_error, messages
    return messages


def predict_with_command(cli, command, directory, image=None):
    """Return the labels that the panel's `command` gives in a terminal. `image` is saved first if the layer has no
    file.
    """
    arguments = shlex.split(command)[1:]
    arguments[arguments.index("-o") + 1] = directory / f"results-{len(list(directory.iterdir()))}"
    if image is not None:
        arguments[arguments.index("-i") + 1] = directory / "saved.npy"
        np.save(directory / "saved.npy", image)
    cli(*arguments)
    (file,) = arguments[arguments.index("-o") + 1].glob("*_label.tiff")
    return tifffile.imread(file)


def make_nuclei_image(seed=0, size=128):
    return synthetic_cells(seed, size)[0]
