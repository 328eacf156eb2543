"""Fine-tuning a whole-cell model on images with a nuclear channel."""

import numpy as np
import pytest
import tifffile
from compartment_helpers import CENTRES, COLONY, SIZE, assert_one_cell_per_nucleus, draw_discs
from helpers import read_csv_rows

import cpn
from cpn.config.settings import make_config
from cpn.data.splits import find_sources
from cpn.prediction.detectors.loading import load_model
from cpn.training.nuclei import has_one_cell_per_nucleus

_NEAREST_IDS = 1 + np.linalg.norm(np.indices(SIZE)[::-1, ..., None] - CENTRES.T[:, None, None], axis=0).argmin(2)
CELLS = _NEAREST_IDS * (draw_discs(CENTRES[:-1], 19) + draw_discs(CENTRES[-1:], 9) > 0)


def write_labelled_colony(directory, labels):
    for name in ("images", "labels"):
        (directory / name).mkdir(parents=True)
    tifffile.imwrite(directory / "images/a.tif", COLONY[:2], photometric="minisblack", metadata={"axes": "CYX"})
    tifffile.imwrite(directory / "labels/a.tif", labels.astype(np.int16))
    return directory


def test_fine_tuned_model_segments_nuclei_and_has_the_reported_score(tmp_path):
    for split in ("train", "val"):
        write_labelled_colony(tmp_path / "data" / split, CELLS)
    config = {"checkpoint": "cells", "crop_size": [64, 64], "batch_size": 2, "epochs": 1, "steps_per_epoch": 1}
    run = cpn.train(config | {"lr": 1e-6}, tmp_path / "data", tmp_path / "runs")
    prediction = cpn.Predictor(run.folder)(tmp_path / "data/val/images/a.tif")
    assert_one_cell_per_nucleus(prediction.labels, prediction.nuclei)
    prediction.save(tmp_path / "a_label.tiff")
    evaluation = cpn.evaluate(tmp_path / "data/val/labels/a.tif", tmp_path / "a_label.tiff")
    (row,) = read_csv_rows(run.folder / "metrics.csv")
    assert (run.best_f1, float(row["val_mean_f1"])) == pytest.approx((evaluation["f1"], evaluation["mean_f1"]))
    assert run.best_f1 > 0.9


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        pytest.param(np.where(CELLS > 6, -1, CELLS), True, id="ignored cells"),
        pytest.param(CELLS * (CELLS <= 6), False, id="some cells"),
        pytest.param((CELLS + 3) // 4, False, id="several nuclei per cell"),
        pytest.param(draw_discs(CENTRES, 7), False, id="nuclei"),
    ],
)
def test_labels_decide_whether_each_nucleus_gets_a_cell(labels, expected, tmp_path):
    config = make_config({"in_channels": 2, "data_norm_method": "centred"})
    (source,), _ = find_sources(write_labelled_colony(tmp_path, labels), config)
    assert has_one_cell_per_nucleus(load_model("cells"), config, source.records) == expected
