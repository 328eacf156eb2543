"""The keys that are "auto"."""

import json

import pytest
from helpers import TINY_CONFIG, make_disc

import cpn
from cpn.data.preflight import resolve_auto_sizes, resolve_auto_values
from cpn.data.records import ObjectSizes, UserRecord
from cpn.data.splits import DataSplit, Source
from cpn.training.plan import gather_data


def make_round_cell_sizes(*diameters):
    return [ObjectSizes(d, 1.15 * d, 0.68 * d) for d in diameters]


@pytest.mark.parametrize(
    ("images", "crop", "rescale", "diameter"),
    [
        (make_round_cell_sizes(27, 29, 33), [96, 96], 1.0, None),
        (make_round_cell_sizes(10, 11, 12), [96, 96], 2.0, None),
        (make_round_cell_sizes(120, 130), [96, 96], 0.25, None),
        ([ObjectSizes(44, 68, 22)], [96, 96], 0.63, None),  # long cells must fit a crop
        ([ObjectSizes(35, 102, 10)], [96, 96], 0.7937, None),  # unless they are thin
        (make_round_cell_sizes(12, 25, 60, 64, 140), [96, 96], 0.5, 32.0),
        ([], [96, 96], 1.0, None),
    ],
)
def test_the_scale_follows_diameter_length_and_thickness(images, crop, rescale, diameter):
    config = cpn.Config(rescale="auto", diameter="auto", crop_size=crop)
    assert resolve_auto_sizes(config, images) == {"rescale": rescale, "diameter": diameter}


def test_the_crop_grows_for_long_objects_and_an_explicit_diameter_sets_the_scale():
    config = cpn.Config(rescale="auto", crop_size="auto")
    assert resolve_auto_sizes(config, make_round_cell_sizes(28))["crop_size"] == [256, 256]
    assert resolve_auto_sizes(config, [ObjectSizes(30, 120, 8)]) == {"rescale": 1.0, "crop_size": [352, 352]}
    assert resolve_auto_sizes(cpn.Config(rescale="auto", diameter=15), make_round_cell_sizes(30)) == {"rescale": 0.5}


def test_auto_normalisation_is_centred():
    config = cpn.Config(data="synthetic", data_norm_method="auto")
    assert resolve_auto_values(config, gather_data(None, config)) == {"data_norm_method": "centred"}


@pytest.mark.parametrize(
    ("radii", "settings", "expected"),
    [
        ((8, 40), {}, True),
        ((8, 9), {}, None),
        ((8, 40), {"size_head": False}, None),
        ((8, 40), {"checkpoint": "nuclei"}, None),
    ],
)
def test_new_network_for_mixed_magnifications_gets_a_size_head(radii, settings, expected):
    items = [(make_disc(96, 48, 48, radius) * 1,) * 2 for radius in radii]
    records = [UserRecord(str(index), items=items, index=index) for index in range(len(items))]
    data = DataSplit([Source("discs", "train", records)], [], [])
    assert resolve_auto_values(cpn.Config(diameter="auto", **settings), data).get("size_head") == expected


@pytest.mark.slow
def test_automatic_sizes_are_stored_resumed_and_inherited(tmp_path):
    def make_mixed_size_data(_):
        return [(labels, labels) for radius in (12, 32, 32, 60) for labels in [make_disc(160, 80, 80, radius) * 1]]

    config = TINY_CONFIG | dict.fromkeys(("rescale", "crop_size", "diameter"), "auto")
    config |= {"data": None, "epochs": 1, "steps_per_epoch": 1, "val_max_images": 1}
    run_directory = cpn.train(
        config, output_path=tmp_path, train_data=make_mixed_size_data, val_data=make_mixed_size_data
    ).folder
    cpn.train({"epochs": 2}, resume=run_directory, train_data=make_mixed_size_data, val_data=make_mixed_size_data)
    tuned = cpn.train(TINY_CONFIG | {"checkpoint": str(run_directory), "epochs": 1}, output_path=tmp_path).folder
    assert json.loads((run_directory / "config.json").read_text())["crop_size"] == [256, 256]
    for run in (run_directory, tuned):
        metadata = cpn.Predictor(run).segmenter.metadata
        assert (metadata.rescale, metadata.diameter, metadata.auto_diameter) == (0.5, 32, True)
