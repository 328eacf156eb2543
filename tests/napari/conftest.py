"""One X server and one viewer for all tests. Each test gets a new panel and an empty project directory."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import cpn

os.environ["NAPARI_CONFIG"] = ""  # napari then neither reads nor writes the user's settings


@pytest.fixture(scope="session")
def viewer():
    if not shutil.which("Xvfb"):
        pytest.skip("needs Debian's xvfb")
    import napari
    import npe2
    from napari.qt import get_qapp

    # The server ends when its last client does, since Qt would end this process if the server went first.
    command = ["Xvfb", "-displayfd", "1", "-terminate", "-nolisten", "tcp", "-screen", "0", "1280x1024x24"]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISPLAY", f":{int(server.stdout.readline())}")
        patch.setenv("QT_QPA_PLATFORM", "xcb")
        patch.setenv("LP_NUM_THREADS", "1")
        # No test reads the canvas's pixels, and software OpenGL can crash on a frame after layers were removed.
        patch.setattr("vispy.gloo.glir.GlirProgram.draw", lambda *_: None)
        get_qapp()  # immediately, since the server would exit when another client disconnects
        plugins = npe2.PluginManager.instance()
        plugins.discover()
        if "cpn-pipeline" not in plugins:
            plugins.register(npe2.PluginManifest.from_file(Path(cpn.__file__).parent / "napari" / "napari.yaml"))
        shared_viewer = napari.Viewer()
        shared_viewer.window.resize(1000, 760)
        yield shared_viewer
        shared_viewer.close()


@pytest.fixture
def panel(viewer, tmp_path):
    from napari_helpers import open_panel, wait_for_job

    widget = open_panel(viewer, tmp_path / "project")
    yield widget
    widget.runner.cancel.click()
    wait_for_job(widget)
    viewer.layers.clear()
    if widget.parent() is not None:
        viewer.window.remove_dock_widget(widget)
