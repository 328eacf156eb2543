import threading

import dask.array as da
import numpy as np
import pytest
import tifffile
from compartment_helpers import COLONY, assert_one_cell_per_nucleus, write_colony
from helpers import read_csv_rows
from napari_helpers import (
    click_and_wait,
    enter_text,
    make_nuclei_image,
    predict_with_command,
    press_button,
    process_events,
    select_item,
    wait_for_job,
    wait_until,
)
from panel_helpers import PANEL, PANEL_NAMES
from qtpy.QtCore import QPoint, Qt
from qtpy.QtTest import QTest

import cpn
from cpn.distributed.context import Context
from cpn.models.locate import BUILT_IN_MODELS
from cpn.napari import layers


def assert_labels_equal(layer, expected):
    assert expected.max() > 1
    assert np.array_equal(np.squeeze(layer.data), expected)


def assert_aligned(labels, image):
    """Assert that `labels` and `image` have the same world extent along the axes of `labels`."""
    corners = [
        np.full(layer.ndim, -0.5) + [[0], [1]] * layer.level_shapes[0][: layer.ndim] for layer in (labels, image)
    ]
    for labels_corner, image_corner in zip(*corners, strict=True):
        assert np.allclose(labels.data_to_world(labels_corner), image.data_to_world(image_corner)[-labels.ndim :])


def make_movie(frames=3):
    return np.stack([np.roll(make_nuclei_image(), 2 * frame, axis=1) for frame in range(frames)])


def test_a_file_gives_the_labels_and_table_of_the_command(viewer, panel, cli, tmp_path):
    file = tmp_path / "my nuclei.tif"
    tifffile.imwrite(file, make_nuclei_image(), imagej=True, resolution=(2, 2), metadata={"unit": "um"})
    viewer.open(file, plugin="napari")
    assert panel.settings.calibration_label.text() == "Pixels of 0.5 µm"
    enter_text(panel.settings.extra_options, "--min-area 30")
    messages = click_and_wait(panel, panel.segment_tab.segment)
    cli("predict", "-m", "nuclei", "-i", file, "-o", tmp_path / "out", "--format", "tiff,csv", "--min-area", 30)
    labels, rows = viewer.layers[-1], read_csv_rows(tmp_path / "out" / "my nuclei_cells.csv")
    assert_labels_equal(labels, tifffile.imread(tmp_path / "out" / "my nuclei_label.tiff"))
    assert_labels_equal(labels, predict_with_command(cli, panel.segment_tab.command.line.text(), tmp_path))
    assert f"{len(rows)} objects" in messages
    assert "Scale:" in messages
    assert list(labels.features.columns) == ["index", *rows[0]]
    assert np.allclose(labels.features["area_um2"], [float(row["area_um2"]) for row in rows])
    assert labels.features["index"].tolist() == np.unique(labels.data)[1:].tolist()


def test_sample_is_segmented_and_all_built_in_models_are_listed(viewer, panel):
    assert not panel.segment_tab.segment.isEnabled()
    assert "Open an image" in panel.segment_tab.segment.toolTip()
    (image,) = viewer.open_sample("cpn-pipeline", "nuclei")
    assert "Simulated" in image.name
    assert [panel.settings.model.itemText(index) for index in range(len(BUILT_IN_MODELS))] == list(BUILT_IN_MODELS)
    click_and_wait(panel, panel.segment_tab.segment)
    assert viewer.layers[-1].data.max() > 30


def test_split_channels_are_one_image_and_can_be_chosen(viewer, panel, cli, tmp_path):
    image = np.stack([make_nuclei_image(1), make_nuclei_image(2)])
    dna, _ = viewer.add_image(image, channel_axis=0, name=["DAPI", "GFP"], scale=(0.5, 0.5), translate=(10, -4))
    assert panel.settings.image_box.currentText() == "DAPI + GFP"
    assert "Channels: DAPI" in click_and_wait(panel, panel.segment_tab.segment)
    first = viewer.layers[-1]
    assert_aligned(first, dna)
    assert_labels_equal(first, predict_with_command(cli, panel.segment_tab.command.line.text(), tmp_path, image))
    assert {"mean_DAPI", "mean_GFP", "area_um2"} <= set(first.features)
    select_item(panel.settings.channel, "GFP")
    click_and_wait(panel, panel.segment_tab.segment)
    assert_labels_equal(
        viewer.layers[-1], predict_with_command(cli, panel.segment_tab.command.line.text(), tmp_path, image)
    )
    assert not np.array_equal(viewer.layers[-1].data, first.data)
    assert first in viewer.layers


def test_markers_are_combined_and_only_their_layers_stay_visible(viewer, panel):
    marker_layers = viewer.add_image(PANEL, channel_axis=0, name=PANEL_NAMES)
    panel.settings.select_model("cells")
    select_item(panel.settings.channel, "CD45")
    select_item(panel.settings.second_channel, "DAPI")
    panel.settings.channel_fields[0].menu.actions()[PANEL_NAMES.index("panCK")].trigger()
    assert "Channels: CD45 + panCK, DAPI" in click_and_wait(panel, panel.segment_tab.segment)
    assert [layer.name for layer in marker_layers if layer.visible] == ["CD45", "DAPI", "panCK"]
    assert "channels=[[1,4],3]" in panel.segment_tab.command.line.text()


def test_cells_and_their_nuclei_get_one_layer_each(viewer, panel, tmp_path):
    viewer.add_image(COLONY[:2], channel_axis=0, name=["actin", "DAPI"])
    panel.settings.select_model("cells")
    click_and_wait(panel, panel.segment_tab.segment)
    nuclei, cells = viewer.layers[-2:]
    assert nuclei.name == f"{cells.name} nuclei"
    assert_one_cell_per_nucleus(cells.data, nuclei.data)
    assert (cells.features["nucleus_count"] == 1).all()
    cpn.Predictor("cells").run(write_colony(tmp_path / "a.tif", COLONY[:2]), tmp_path / "out")
    assert np.array_equal(layers.open_result(tmp_path / "out", "a", Context()).nuclei, nuclei.data)


def test_two_images_of_equal_size_are_not_merged_as_channels(viewer, panel):
    viewer.add_image(make_nuclei_image(1), name="a")
    viewer.add_image(make_nuclei_image(2), name="b")
    combo_box = panel.settings.image_box
    assert [combo_box.itemText(index) for index in range(combo_box.count())] == ["a", "b", "a + b"]
    assert combo_box.currentText() == "b"


@pytest.mark.parametrize("channels", [3, 4])
def test_rotated_colour_image(viewer, panel, cli, tmp_path, channels):
    dark = 1 - make_nuclei_image()[..., None] / make_nuclei_image().max() * [0.6, 0.8, 0.4, 0][:channels]
    image = (255 * dark).astype(np.uint8)
    layer = viewer.add_image(image, rgb=True, rotate=30, scale=(2, 2), affine=[[1, 0.1, 5], [0, 1, 3], [0, 0, 1]])
    click_and_wait(panel, panel.segment_tab.segment)
    assert_labels_equal(
        viewer.layers[-1], predict_with_command(cli, panel.segment_tab.command.line.text(), tmp_path, image)
    )
    assert_aligned(viewer.layers[-1], layer)


def test_a_volume_with_channels_between_its_axes(viewer, panel, cli, tmp_path):
    file, volume = tmp_path / "volume.tif", np.stack([make_movie(), make_movie() // 2], axis=1)
    tifffile.imwrite(
        file, volume, imagej=True, resolution=(2, 2), metadata={"axes": "ZCYX", "unit": "um", "spacing": 2}
    )
    (image,) = viewer.open(file, plugin="napari")
    assert panel.settings.axes.text() == "ZCYX"
    select_item(panel.settings.channel, "Channel 0")
    click_and_wait(panel, panel.segment_tab.segment)
    labels, expected = viewer.layers[-1], predict_with_command(cli, panel.segment_tab.command.line.text(), tmp_path)
    assert_labels_equal(labels, expected)
    assert_aligned(labels, image)
    assert "volume_um3" in labels.features
    y, x = np.argwhere(expected[2])[0]
    for channel in (0, 1):
        viewer.dims.point = 2, channel, 0, 0
        assert labels.get_value((2, channel, y, x), world=True) == expected[2, y, x]
    select_item(panel.settings.z, "Maximum")
    click_and_wait(panel, panel.segment_tab.segment)
    assert viewer.layers[-1].ndim == 2
    assert_labels_equal(viewer.layers[-1], predict_with_command(cli, panel.segment_tab.command.line.text(), tmp_path))


def test_a_lazy_movie_gives_tracks_once_its_axis_is_named(viewer, panel, cli, tmp_path):
    movie = make_movie(5)
    viewer.add_image(da.from_array(movie, (1, 64, 64)), scale=(1, 2, 2))
    assert panel.settings.axes.text() == "ZYX"
    enter_text(panel.settings.axes, "tyx")
    click_and_wait(panel, panel.segment_tab.segment)
    tracks, labels = viewer.layers[-2:]
    assert_labels_equal(labels, predict_with_command(cli, panel.segment_tab.command.line.text(), tmp_path, movie))
    assert len(tracks.data) == len(labels.features) > len(np.unique(tracks.data[:, 0]))
    labels_at_tracks = [
        labels.data[tuple(np.rint(labels.world_to_data(tracks.data_to_world(position))).astype(int))]
        for position in tracks.data[:, 1:]
    ]
    assert np.mean(labels_at_tracks == tracks.data[:, 0]) > 0.9


def test_divisions_are_the_graph_of_the_tracks(viewer, panel):
    from cpn.napari.images import ImageExtent

    viewer.add_image(make_movie(), axis_labels=("time", "y", "x"))
    extent = ImageExtent(panel.settings.get_image(), panel.settings.build_layer_command().options)
    table = {"track": [1, 2, 3], "parent": [0, 1, 1], "t": [0, 1, 1], "y": [5, 3, 8], "x": [5, 5, 5]}
    arguments = layers.build_tracks_arguments({name: np.array(column) for name, column in table.items()}, extent)
    assert viewer.add_tracks(**arguments).graph == {2: [1], 3: [1]}


def test_each_pyramid_level_is_aligned_with_the_image(viewer, panel, cli, tmp_path):
    coarse = make_nuclei_image()
    fine = coarse.repeat(2, 0).repeat(2, 1)
    image = viewer.add_image([da.from_array(fine), da.from_array(coarse)], multiscale=True)
    for level, pixels in (("256 x 256", fine), ("128 x 128", coarse)):
        select_item(panel.settings.level, level)
        click_and_wait(panel, panel.segment_tab.segment)
        assert_labels_equal(
            viewer.layers[-1],
            predict_with_command(cli, panel.segment_tab.command.line.text().replace("--level 1", ""), tmp_path, pixels),
        )
        assert_aligned(viewer.layers[-1], image)


def test_labels_too_large_for_memory_stay_lazy(viewer, panel, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "MAX_IN_MEMORY_ELEMENTS", 64**2)
    monkeypatch.setattr(layers, "_MAX_PLANE_SIDE", 64)
    viewer.add_image(make_nuclei_image())
    assert "too large to paint" in click_and_wait(panel, panel.segment_tab.segment)
    expected = predict_with_command(cli, panel.segment_tab.command.line.text(), tmp_path, make_nuclei_image())
    fine, coarse = viewer.layers[-1].data
    assert isinstance(fine, da.Array)
    assert np.array_equal(fine.compute(), expected)
    assert np.array_equal(coarse, expected[::2, ::2])


def test_try_view_segments_only_the_visible_region(viewer, panel, cli, tmp_path):
    movie = make_movie()
    image = viewer.add_image(movie, axis_labels="tyx", scale=(1, 2, 2), translate=(0, 30, 0))
    viewer.dims.set_current_step(0, 2)
    viewer.scene.camera.center, viewer.scene.camera.zoom = (0, 30 + 2 * 70, 2 * 60), max(viewer.canvas.size) / 160
    messages = click_and_wait(panel, panel.segment_tab.try_view)
    command, labels = messages.partition("terminal: ")[2].splitlines()[0], viewer.layers[-1]
    assert "--t 2" in command
    x, y, width, height = map(int, command.rpartition("--region ")[2].split(","))
    assert abs(x + width / 2 - 60) <= 1 and abs(y + height / 2 - 70) <= 1 and abs(max(width, height) - 80) <= 2
    assert_labels_equal(labels, predict_with_command(cli, command, tmp_path, movie)[y : y + height, x : x + width])
    assert np.allclose(labels.data_to_world((0, 0, 0)), image.data_to_world((2, y, x)))
    viewer.scene.camera.center = 0, 5000, 5000
    wait_until(lambda: not panel.segment_tab.try_view.isEnabled())
    assert panel.segment_tab.try_view.toolTip() == "The image is not in view."


def test_a_drawn_line_is_the_diameter(viewer, panel):
    viewer.add_image(make_nuclei_image(), scale=(0.5, 0.5))
    QTest.mouseClick(panel.settings.draw, Qt.MouseButton.LeftButton)
    viewer.scene.camera.zoom = 8
    process_events(100)
    canvas = viewer.window._qt_viewer.canvas.native
    QTest.mousePress(canvas, Qt.MouseButton.LeftButton, pos=QPoint(100, 200))
    for x in (150, 180):
        QTest.mouseMove(canvas, QPoint(x, 200))
        process_events(60)
    QTest.mouseRelease(canvas, Qt.MouseButton.LeftButton, pos=QPoint(180, 200))
    assert panel.settings.diameter.value() == pytest.approx(80 / 8 / 0.5, abs=0.3)
    assert "--diameter 20" in panel.segment_tab.command.line.text()


@pytest.mark.parametrize(
    ("field", "text", "reason"),
    [
        ("axes", "YX", "Enter 3 letters"),
        ("axes", "YYX", "at most once"),
        ("extra_options", "--tile 3", "64 or more"),
        ("extra_options", "--mask 'a", "not closed"),
        ("extra_options", "--help", "unrecognized"),
        ("extra_options", "--level 1", "no level 1"),
    ],
)
def test_disabled_button_shows_the_reason(viewer, panel, field, text, reason):
    viewer.add_image(make_movie(5))
    assert panel.segment_tab.segment.isEnabled()
    enter_text(getattr(panel.settings, field), text)
    assert not panel.segment_tab.segment.isEnabled()
    assert reason in panel.segment_tab.segment.toolTip()
    assert reason in panel.reasons.text()


def test_errors_and_warnings_are_shown_in_the_panel(viewer, panel, tmp_path):
    viewer.add_image(make_nuclei_image(), name="plate <b>1</b>")
    enter_text(panel.settings.extra_options, "--set split_labels=true")
    assert "Warning: split_labels" in click_and_wait(panel, panel.segment_tab.segment)
    enter_text(panel.settings.extra_options, "--region 500,500,9,9")
    assert "Error: plate <b>1</b>: the region" in click_and_wait(panel, panel.segment_tab.segment, expect_error=True)
    panel.settings.extra_options.clear()
    (tmp_path / "broken.onnx").write_text("no model")
    panel.settings.select_model(str(tmp_path / "broken.onnx"))
    messages = click_and_wait(panel, panel.segment_tab.segment, expect_error=True)
    assert "broken.onnx" in messages
    assert "unexpectedly" not in messages


class BlockingStack:
    """A stack whose reads from worker threads block until `release_event` is set."""

    def __init__(self, values):
        self.values, self.shape, self.dtype, self.ndim, self.size = values, values.shape, values.dtype, 3, values.size
        self.read_started, self.release_event = threading.Event(), threading.Event()

    def __getitem__(self, index):
        if threading.current_thread() is not threading.main_thread():
            self.read_started.set()
            assert self.release_event.wait(200)
        return self.values[index]


@pytest.mark.parametrize("action", ["cancel", "remove the layer", "close the panel"])
def test_job_runs_in_the_background_and_can_be_cancelled(viewer, panel, action):
    stack = BlockingStack(make_movie(6))
    image = viewer.add_image(stack, contrast_limits=(0, 255))
    press_button(panel, panel.segment_tab.segment)
    wait_until(stack.read_started.is_set)
    assert panel.runner.progress.isVisible()
    assert panel.runner.progress.maximum() > 0, "a busy bar would redraw the window all the time"
    assert "Wait, or cancel" in panel.segment_tab.try_view.toolTip()
    if action == "cancel":
        QTest.mouseClick(panel.runner.cancel, Qt.MouseButton.LeftButton)
    elif action == "remove the layer":
        viewer.layers.remove(image)
    else:
        viewer.window.remove_dock_widget(panel)
    stack.release_event.set()
    wait_for_job(panel)
    assert panel.runner.messages.toPlainText() == "Cancelled."
    assert set(viewer.layers) <= {image}


def test_a_line_in_other_units_than_the_image_gives_the_diameter_in_pixels(viewer, panel):
    viewer.add_image(make_nuclei_image(), scale=(0.5, 0.5), units="um")
    QTest.mouseClick(panel.settings.draw, Qt.MouseButton.LeftButton)
    lines = viewer.layers["Diameter"]
    lines.units, lines.scale = "nm", (500, 500)
    lines.add_lines([[10, 10], [10, 30]])
    assert panel.settings.diameter.value() == pytest.approx(20)
