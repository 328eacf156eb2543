import json
import sys
import textwrap

import numpy as np
import pytest
import tifffile
from helpers import ROOT, run_command
from napari_helpers import (
    click_and_wait,
    make_nuclei_image,
    open_panel,
    predict_with_command,
    press_button,
    select_item,
    wait_for_job,
    wait_until,
)

from cpn.models.locate import resolve_model_path
from cpn.napari import correction_tab


def paint_object(labels, *position):
    labels.brush_size = 7
    labels.paint(position, int(labels.data.max()) + 1)


def read_tiffs(directory):
    return [tifffile.imread(file) for file in sorted(directory.glob("*.tif"))]


def is_saved(tmp_path, data):
    return any(np.array_equal(saved, data) for saved in read_tiffs(tmp_path / "project" / "painted"))


def test_painted_labels_survive_a_new_run_and_layer_removal(viewer, panel, tmp_path):
    viewer.add_image(make_nuclei_image())
    click_and_wait(panel, panel.segment_tab.segment)
    labels = viewer.layers[-1]
    paint_object(labels, 9, 9)
    painted_labels = labels.data.copy()
    click_and_wait(panel, panel.segment_tab.segment)
    assert labels in viewer.layers
    assert np.array_equal(labels.data, painted_labels)
    assert not np.array_equal(viewer.layers[-1].data, painted_labels)
    wait_until(lambda: any(file.stat().st_size for file in tmp_path.glob("project/painted/[!.]*")))
    viewer.window.remove_dock_widget(panel)
    assert is_saved(tmp_path, painted_labels)
    paint_object(labels, 40, 9)
    paint_object(labels, 90, 9)
    labels.undo()
    viewer.layers.remove(labels)
    assert not np.array_equal(labels.data, painted_labels)
    assert is_saved(tmp_path, labels.data)
    assert len(read_tiffs(tmp_path / "project" / "painted")) == 1


def test_painting_is_saved_elsewhere_if_the_project_cannot_be_written(viewer, panel, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "project").write_text("a file")
    labels = viewer.add_labels(np.zeros((32, 32), np.uint8))
    paint_object(labels, 9, 9)
    viewer.window.remove_dock_widget(panel)
    paint_object(labels, 20, 20)
    viewer.layers.clear()
    (saved,) = read_tiffs(tmp_path)
    assert np.array_equal(saved, labels.data)


def test_painting_from_before_the_panel_is_saved_too(viewer, tmp_path):
    from napari.layers import Labels

    labels = Labels(np.zeros((32, 32), np.uint8))
    paint_object(labels, 9, 9)
    viewer.add_layer(labels)
    viewer.window.remove_dock_widget(open_panel(viewer, tmp_path / "project"))
    viewer.layers.clear()
    assert is_saved(tmp_path, labels.data)


def test_painted_view_is_restored_at_its_position(viewer, panel, tmp_path, monkeypatch):
    volume = np.stack([make_nuclei_image(z) for z in range(5)])
    viewer.add_image(volume, name="stack", scale=(2, 0.5, 0.5))
    viewer.dims.set_current_step(0, 3)
    viewer.scene.camera.zoom = max(viewer.canvas.size) / 40
    click_and_wait(panel, panel.segment_tab.try_view)
    labels = viewer.layers[-1]
    paint_object(labels, 0, 9, 9)
    viewer.layers.clear()
    (file,) = (tmp_path / "project" / "painted").iterdir()
    monkeypatch.setattr(correction_tab.QFileDialog, "getOpenFileName", lambda *_: (str(file), ""))
    viewer.add_image(make_nuclei_image(size=48))
    assert "Open and choose stack" in click_and_wait(panel, panel.correction_tab.restore, expect_error=True)
    viewer.add_image(volume, name="stack", scale=(2, 0.5, 0.5))
    assert not click_and_wait(panel, panel.correction_tab.restore)
    restored = viewer.layers[-1]
    assert np.array_equal(restored.data, labels.data)
    assert np.allclose(restored.data_to_world((0, 0, 0)), labels.data_to_world((0, 0, 0)))
    viewer.dims.set_current_step(0, 3)
    assert "stack-z3" in click_and_wait(panel, panel.correction_tab.keep)


def test_saving_an_example_twice_replaces_it_and_backs_up_its_labels(viewer, panel, cli, tmp_path):
    image, examples = viewer.add_image(make_nuclei_image(), name="../a/b"), tmp_path / "project" / "examples"
    click_and_wait(panel, panel.segment_tab.segment)
    first = viewer.layers[-1].data.copy()
    click_and_wait(panel, panel.correction_tab.keep)
    image.name = "renamed"
    viewer.layers[-1].fill(np.argwhere(first == 1)[0], 0)
    assert "earlier labels" in click_and_wait(panel, panel.correction_tab.keep)
    (example,), (labels,) = read_tiffs(examples / "images"), read_tiffs(examples / "labels")
    assert np.array_equal(example, make_nuclei_image())
    assert np.array_equal(labels, viewer.layers[-1].data)
    assert is_saved(tmp_path, first)
    viewer.add_image(make_nuclei_image(1), name="renamed")
    click_and_wait(panel, panel.correction_tab.keep)  # the labels still belong to the first image
    assert panel.correction_tab.examples.text() == "Examples so far: 1"
    assert json.loads(cli("check", examples, "--json"))["objects"] == first.max() - 1


def test_example_has_the_visible_plane_region_and_channel(viewer, panel, tmp_path):
    volume = np.stack([[make_nuclei_image(2 * z + channel) for channel in (0, 1)] for z in range(3)])
    image = viewer.add_image(volume, channel_axis=1, name=["actin", "DAPI"], scale=(2, 0.5, 0.5), units=("um",) * 3)[0]
    viewer.dims.set_current_step(0, 2)
    viewer.scene.camera.zoom = max(viewer.canvas.size) / 40
    click_and_wait(panel, panel.segment_tab.try_view)
    labels = viewer.layers[-1]
    click_and_wait(panel, panel.correction_tab.keep)
    _, top, left = np.rint(image.world_to_data(labels.data_to_world((0, 0, 0)))).astype(int)
    _, height, width = labels.data.shape
    (example,), (ids,) = (
        read_tiffs(tmp_path / "project" / "examples" / subdirectory) for subdirectory in ("images", "labels")
    )
    assert height * width < 128**2
    assert np.array_equal(example, volume[2, 1, top : top + height, left : left + width])
    assert np.array_equal(ids, labels.data[0])
    viewer.dims.set_current_step(0, 0)
    wait_until(lambda: "Move the sliders" in panel.correction_tab.keep.toolTip())


def test_cells_painted_with_one_label_get_separate_ids(viewer, panel, tmp_path):
    viewer.add_image(make_nuclei_image())
    viewer.add_labels(np.zeros((50, 50), np.uint8), name="other")
    assert "does not have the size" in panel.correction_tab.keep.toolTip()
    labels = viewer.add_labels(np.zeros((128, 128), np.uint8))
    for position in (20, 50, 80):
        labels.paint((position, position), 1)
    assert "2 regions share" in click_and_wait(panel, panel.correction_tab.keep)
    (ids,) = read_tiffs(tmp_path / "project" / "examples" / "labels")
    assert np.unique(ids).tolist() == [0, 1, 2, 3]
    assert np.array_equal(ids > 0, labels.data > 0)


def test_fine_tuning_reports_missing_requirements(panel, monkeypatch):
    assert "at least one example" in panel.correction_tab.fine_tune.toolTip()
    panel.settings.select_model(str(resolve_model_path("nuclei", exported=True)))
    assert ".pt file" in panel.correction_tab.fine_tune.toolTip()
    monkeypatch.setattr(correction_tab, "find_spec", lambda name: None)
    select_item(panel.settings.model, "nuclei")
    assert "needs torch" in panel.correction_tab.fine_tune.toolTip()


@pytest.mark.slow
def test_fine_tuning_can_be_cancelled_and_shows_the_new_model(viewer, panel, cli, tmp_path):
    viewer.add_image(make_nuclei_image())
    click_and_wait(panel, panel.segment_tab.segment)
    paint_object(viewer.layers[-1], 9, 9)
    click_and_wait(panel, panel.correction_tab.keep)
    press_button(panel, panel.correction_tab.fine_tune)
    wait_until(lambda: panel.runner.progress.value() > 0 or not panel.runner.is_busy)
    panel.runner.cancel.click()
    wait_for_job(panel)
    (stopped,) = (tmp_path / "project" / "models").iterdir()
    assert json.loads((stopped / "run.json").read_text())["status"] == "stopped"
    assert len(viewer.layers) == 2
    panel.correction_tab.steps.setValue(3)
    assert "in no example" not in panel.runner.messages.toPlainText()
    paint_object(viewer.layers[-1], 40, 9)
    assert "in no example" in click_and_wait(panel, panel.correction_tab.fine_tune)
    (directory,) = set((tmp_path / "project" / "models").iterdir()) - {stopped}
    assert json.loads((directory / "config.json").read_text())["checkpoint"] == "nuclei"
    assert panel.settings.model.currentText() == str(directory)
    assert directory.name in viewer.layers[-1].name
    assert viewer.layers[-1].data.any()
    assert np.array_equal(
        viewer.layers[-1].data,
        predict_with_command(cli, panel.segment_tab.command.line.text(), tmp_path, make_nuclei_image()),
    )


@pytest.mark.slow
def test_closing_the_window_in_a_run_ends_cleanly_and_keeps_the_last_stroke(viewer, tmp_path):
    program = f"""
        import sys
        sys.modules["torch"] = None
        sys.path.append({str(ROOT / "tests")!r})
        import napari, numpy as np
        from qtpy.QtCore import QTimer
        from concurrent.futures import ThreadPoolExecutor
        from cpn.napari.tasks import BackgroundTask
        from cpn.napari.widget import CpnWidget
        from napari_helpers import make_nuclei_image, press_button, enter_text, wait_until

        viewer = napari.Viewer()
        panel = CpnWidget(viewer)
        viewer.window.add_dock_widget(panel)
        enter_text(panel.correction_tab.project.line, {str(tmp_path / "project")!r})
        viewer.add_image(np.broadcast_to(make_nuclei_image(), (20_000, 128, 128)), contrast_limits=(0, 255))
        labels = viewer.add_labels(np.zeros((128, 128), np.uint8))

        def save_after_cancellation(context):
            context.cancel.wait()
            ThreadPoolExecutor(1).submit(print, "saved on another thread").result()

        def segment_and_close():
            BackgroundTask(save_after_cancellation)
            press_button(panel, panel.segment_tab.segment)
            wait_until(lambda: panel.runner.progress.value() > 0 or not panel.runner.is_busy)
            print("busy:", panel.runner.is_busy)
            labels.paint((9, 9), 5)
            panel.window().close()

        QTimer.singleShot(0, segment_and_close)
        napari.run()
    """
    output = run_command([sys.executable, "-c", textwrap.dedent(program)])
    assert "busy: True" in output
    assert "saved on another thread" in output
    assert "Traceback" not in output
    (saved,) = read_tiffs(tmp_path / "project" / "painted")
    assert saved[9, 9] == 5


def test_the_displayed_plane_and_region_are_used_when_layers_have_different_units(viewer, panel, tmp_path):
    movie = np.stack([make_nuclei_image(frame) for frame in range(3)])
    viewer.add_points(ndim=3, scale=(60, 500, 500), units=("s", "nm", "nm"))
    viewer.add_image(movie, axis_labels="tyx", scale=(1, 0.5, 0.5), units=("min", "um", "um"))
    viewer.dims.set_point(0, 120)
    viewer.scene.camera.center, viewer.scene.camera.zoom = (0, 500 * 70, 500 * 60), max(viewer.canvas.size) / (500 * 80)
    command = click_and_wait(panel, panel.segment_tab.try_view).partition("terminal: ")[2].splitlines()[0]
    x, y, width, height = map(int, command.rpartition("--region ")[2].split(","))
    assert "--t 2" in command
    assert (x + width / 2, y + height / 2, max(width, height)) == pytest.approx((60, 70, 80), abs=2)
    click_and_wait(panel, panel.correction_tab.keep)
    (example,) = read_tiffs(tmp_path / "project" / "examples" / "images")
    assert np.array_equal(example, movie[2, y : y + height, x : x + width])
