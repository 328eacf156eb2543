"""Class colours of a Labels layer, and its features after painting."""

import numpy as np
import pandas as pd
import pytest
import tifffile
from napari_helpers import click_and_wait, enter_text, make_nuclei_image, wait_until

import cpn
from cpn.napari.measurements import MeasurementUpdater
from cpn.ops.drawing import PALETTE

RULES = "--derive 'double=2*area' --classify 'large=double>1000'"


def wait_for_features(layer):
    wait_until(lambda: not MeasurementUpdater.instances[layer].is_busy)
    return layer.features.set_index("index")


def paint_square(layer, label, side, leading_index=()):
    rows, columns = np.mgrid[2 : 2 + side, 2 : 2 + side].reshape(2, -1)
    layer.data_setitem((*(np.full_like(rows, index) for index in leading_index), rows, columns), label)


def test_classes_and_measurements_follow_painting_and_undo(viewer, panel):
    viewer.add_image(image := make_nuclei_image())
    enter_text(panel.settings.extra_options, f"--ring 2 --min-area 20 --group-by image {RULES}")
    messages = click_and_wait(panel, panel.segment_tab.segment)
    layer = viewer.layers[-1]
    original = layer.features.set_index("index")
    assert f"Class unclassified (blue): {(original['area'] <= 500).sum()} objects" in messages
    assert "fraction_large" in messages

    paint_square(layer, 900, 30)
    paint_square(layer, 901, 3)
    features = wait_for_features(layer)
    assert features.loc[[900, 901], ["double", "class_name"]].values.tolist() == [[1782, "large"], [18, "unclassified"]]
    assert np.allclose([255 * layer.get_color(label)[:3] for label in (900, 901)], PALETTE[:2])
    expected = cpn.measure(image, layer.data, ring=2, split_labels=False).table
    assert np.allclose(features["ring_mean_channel_0"], expected["ring_mean_channel_0"], equal_nan=True)
    layer.undo()
    layer.undo()
    pd.testing.assert_frame_equal(wait_for_features(layer), original, check_dtype=False)


@pytest.mark.parametrize("options", ["--region 30,20,70,80", "--t track"])
def test_painting_keeps_the_rows_of_other_objects(viewer, panel, options):
    is_movie = "track" in options
    image = make_nuclei_image()
    viewer.add_image(np.stack([image] * 2) if is_movie else image, axis_labels=tuple("TYX" if is_movie else "YX"))
    enter_text(panel.settings.extra_options, options)
    click_and_wait(panel, panel.segment_tab.segment)
    layer = viewer.layers[-1]
    original = layer.features.set_index("index")
    overpainted = np.unique(layer.data[..., 2:5, 2:5])
    paint_square(layer, 900, 3, [1] * is_movie)
    features = wait_for_features(layer)
    assert features.loc[900, ["area", "x"]].tolist() == [9, 3 if is_movie else 33]
    columns = ["x", "area", "score", *(["t", "track", "parent"] * is_movie)]
    actual, expected = (table.drop([900, *overpainted], errors="ignore")[columns] for table in (features, original))
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False)


def test_a_stored_result_keeps_its_rules(viewer, panel, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", make_nuclei_image())
    options = {"ring": "1um", "pixel_size": 0.5, "classify": "large=area_um2>200"}
    cpn.Predictor("nuclei", **options).run(tmp_path / "a.tif", tmp_path / "out")
    enter_text(panel.directory_tab.results.line, str(tmp_path / "out"))
    click_and_wait(panel, panel.directory_tab.open_results)
    layer = viewer.layers[-1]
    columns = list(layer.features)
    paint_square(layer, 900, 30)
    assert wait_for_features(layer).loc[900, ["area_um2", "class_name"]].tolist() == [225, "large"]
    assert list(layer.features) == columns
