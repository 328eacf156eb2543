"""Several markers that are combined into one network input."""

import json

import numpy as np
import pytest
import tifffile
from helpers import TINY_CONFIG, read_csv_rows
from panel_helpers import CELL_LABELS, MARKERS, PANEL, PANEL_NAMES, write_panel
from segmentation_helpers import compute_f1

import cpn
from cpn.config.keys import ReadOptions
from cpn.io.images.stack import open_stack, wrap_image_array
from cpn.ops.drawing import DisplayTransform
from cpn.ops.windows import Window
from cpn.transforms.normalisation import NormalisedPlane

CHANNELS = [MARKERS, "DAPI"]
INDICES = [[PANEL_NAMES.index(name) for name in MARKERS], PANEL_NAMES.index("DAPI")]


def normalise_panel(pixels, channels=INDICES, method="centred"):
    return NormalisedPlane.from_image(wrap_image_array(pixels, ReadOptions(axes="CYX")), method, channels, 2)


@pytest.mark.parametrize("method", ["centred", "oriented", "prov", "cstm"])
def test_each_marker_is_normalised_before_it_is_combined(method):
    rescaled = np.float32(PANEL)
    rescaled[INDICES[0][0]] = 1e-3 * rescaled[INDICES[0][0]] + 7
    expected, actual = (normalise_panel(pixels, method=method).read() for pixels in (PANEL, rescaled))
    assert abs(actual - expected).mean() < 0.005
    medians = [np.median(actual[..., 0][(CELL_LABELS > 0) & (kind == CELL_LABELS % 3)]) for kind in range(3)]
    assert np.ptp(medians) < 0.25 * abs(min(medians) - np.median(actual[..., 0][CELL_LABELS == 0]))


def test_empty_and_nan_markers_add_nothing():
    pixels = np.float32(PANEL)
    pixels[PANEL_NAMES.index("CD3")] = np.nan
    extended = [[*INDICES[0], PANEL_NAMES.index("blank"), PANEL_NAMES.index("CD3")], INDICES[1]]
    assert abs(normalise_panel(pixels, extended).read() - normalise_panel(PANEL).read()).max() < 0.01


def test_padding_stays_invalid():
    plane = normalise_panel(np.pad(PANEL, ((0, 0), (0, 0), (64, 0))))
    assert plane.quality.invalid_fraction == pytest.approx(64 / (64 + PANEL.shape[2]), abs=0.02)
    assert (plane.read()[:, :60] == 0.5).all()


def test_windows_of_a_slide_agree():
    plane = normalise_panel(np.tile(PANEL[[*INDICES[0], INDICES[1]]], (1, 1, 320))[:, :64], [[0, 1, 2], 3])
    assert plane.image.planes.is_large
    assert np.array_equal(plane.read(Window(0, 900, 64, 1400))[:, 100:200], plane.read(Window(0, 1000, 64, 1100)))


def test_planes_of_a_stack_share_the_weights_of_the_markers():
    stack = open_stack(np.stack([PANEL, PANEL, PANEL // 4]), ReadOptions(axes="ZCYX"))
    normalised = NormalisedPlane.from_image(stack, "centred", INDICES, 2)
    bright, dim = (
        normalised.with_plane(stack.get_plane(0, z)).read_signal(Window.from_size(stack.size)) for z in (0, 2)
    )
    assert dim[CELL_LABELS > 0].mean(0) == pytest.approx(bright[CELL_LABELS > 0].mean(0) / 4, rel=0.1)


def test_display_shows_all_markers_of_a_group():
    pixels = np.moveaxis(PANEL, 0, 2)
    shown = DisplayTransform.from_sample(pixels, channels=INDICES[:1])(pixels)
    assert min(np.median(shown[(CELL_LABELS > 0) & (kind == CELL_LABELS % 3)]) for kind in range(3)) > 100


def test_command_and_library_find_the_cells_of_all_markers(cli, tmp_path):
    path = write_panel(tmp_path / "panel.ome.tif")
    options = ["--format", "tiff,csv", "--set", f"channels={json.dumps(CHANNELS)}"]
    cli("predict", "-m", "cells", "-i", tmp_path, "-o", tmp_path / "out", *options)
    labels = tifffile.imread(tmp_path / "out/panel_label.tiff")
    assert compute_f1(CELL_LABELS, labels) > 0.95
    assert "CD45 + panCK + vimentin, DAPI" in (tmp_path / "out/images.csv").read_text()
    predictor = cpn.Predictor("cells", "cpu")
    assert np.array_equal(predictor(path, channels=CHANNELS).labels, labels)
    assert compute_f1(labels, predictor(path, channels=CHANNELS, tile=128).labels, 6) == 1
    with pytest.raises(cpn.InputError, match=r"'CD54'.*CD45"):
        predictor(path, channels=[["CD54", "panCK"], "DAPI"])
    with pytest.raises(cpn.InputError, match="inner list"):
        predictor(path, channels=[*MARKERS, "DAPI"])


def test_markers_are_selected_and_combined_in_a_volume():
    prediction = cpn.Predictor("cells", "cpu")(np.stack([PANEL] * 2), axes="ZCYX", z="stitch", z_step=1, pixel_size=1)
    assert prediction.input_channels == INDICES
    assert compute_f1(CELL_LABELS, prediction.labels[1]) > 0.95


def test_experiment_shares_markers_that_some_images_lack(cli, tmp_path):
    for name, absent in (("core1", "CD45"), ("core2", "panCK")):
        pixels = PANEL.copy()
        pixels[PANEL_NAMES.index(absent)] = PANEL[PANEL_NAMES.index("blank")]
        write_panel(tmp_path / f"{name}.ome.tif", pixels)
    cli("predict", "-m", "cells", "-i", tmp_path, "-o", tmp_path / "out", "--format", "csv")
    rows = read_csv_rows(tmp_path / "out/images.csv")
    assert [row["channels"] for row in rows] == ["CD45 + panCK + vimentin, DAPI"] * 2


def test_trained_model_finds_its_markers_by_name(tmp_path):
    for name in ("images", "labels"):
        (tmp_path / "data" / name).mkdir(parents=True)
    write_panel(tmp_path / "data/images/a.ome.tif")
    tifffile.imwrite(tmp_path / "data/labels/a.ome.tif", np.uint16(CELL_LABELS))
    config = {key: value for key, value in TINY_CONFIG.items() if key != "in_channels"}
    config |= {"data": str(tmp_path / "data"), "channels": INDICES, "max_steps": 1, "val_fraction": 0}
    run = cpn.train(config, output_path=tmp_path, name="run", workers=0)
    predictor = cpn.Predictor(run.folder, "cpu")
    reordered = predictor(PANEL[::-1], axes="CYX", channel_names=PANEL_NAMES[::-1])
    assert reordered.choices["channels"] == "CD45 + panCK + vimentin, DAPI"
    renamed = [name.replace("panCK", "CD8") for name in PANEL_NAMES]
    incomplete = predictor(PANEL, axes="CYX", channel_names=renamed)
    assert incomplete.choices["channels"] == "CD45 + vimentin, DAPI" and "lacks panCK" in str(incomplete.warnings)
