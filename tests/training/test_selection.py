"""The selection of the saved model, and the agreement of its reported scores with those of prediction."""

import json

import numpy as np
import pytest
import tifffile
import torch
from helpers import read_csv_rows
from training_helpers import load_run_weights

import cpn
from cpn.data.synthetic import synthetic_cells
from cpn.models.model_file import load_model_file
from cpn.training.selection import get_f1_by_class, is_better_epoch

FINE_TUNING_CONFIG = {
    "crop_size": [48, 48], "batch_size": 2, "epochs": 2, "steps_per_epoch": 6, "lr": 0.001, "seed": 0,
    "aug_plan": None, "optimizer": "Adam", "proposals_per_image": 32, "writer_kwargs": None,
}  # fmt: skip


def write_dataset(directory, validation_size=160):
    for split, seeds, size in (("train", (0, 1), 128), ("val", (2, 3), validation_size)):
        for name in ("images", "labels"):
            (directory / split / name).mkdir(parents=True)
        for seed in seeds:
            image, labels, class_ids = synthetic_cells(seed, size, classes=3)
            tifffile.imwrite(directory / f"{split}/images/{seed}.tif", image)
            tifffile.imwrite(directory / f"{split}/labels/{seed}.tif", labels)
            rows = "".join(f"{object_id},{class_id}\n" for object_id, class_id in enumerate(class_ids, 1))
            (directory / f"{split}/labels/{seed}_classes.csv").write_text("id,class\n" + rows)
    return directory


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"val_f1": 0.98, "val_mean_f1": 0.8}, True),
        ({"val_f1": 1.0, "val_mean_f1": 0.6}, False),
        ({}, False),
        ({"val_mean_f1": 0.69, "val_class_f1": 0.9}, True),
        ({"val_f1": 0.5, "val_mean_f1": 0.3, "val_objects": 49}, True),
    ],
)
def test_epochs_are_ranked_by_mean_f1_unless_objects_are_too_few(changes, expected):
    best = {"val_f1": 0.99, "val_mean_f1": 0.7, "val_class_f1": 0.5, "val_objects": 50}
    assert is_better_epoch(best | changes, best) == expected


def test_too_few_validation_objects_give_the_last_weights_and_initial_thresholds(tmp_path):
    config = FINE_TUNING_CONFIG | {"checkpoint": "nuclei2", "steps_per_epoch": 1, "score_thresh": 0.9}
    directory = cpn.train(config, write_dataset(tmp_path / "data", 64), tmp_path, workers=0).folder
    torch.testing.assert_close(load_run_weights(directory, "best.pt"), load_run_weights(directory), rtol=0, atol=0)
    assert load_model_file(directory / "best.pt").metadata.thresholds == (0.9, 0.5, True)
    assert "selected neither the epoch nor the thresholds" in (directory / "logs/rank-0.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"classes": 3},
        {"ema": 0.9, "rescale": 1.3, "diameter": None},
        {"checkpoint": "nuclei"},
        {"checkpoint": "nuclei2", "uncertainty_nms": True},
        {"checkpoint": "nuclei2", "classes": 3},
    ],
    ids=["contours", "contours, classes", "average, rescaled", "flows", "flows, size head", "flows, classes"],
)
def test_reported_scores_are_those_of_the_saved_model(trained, tmp_path, cli, overrides):
    data = write_dataset(tmp_path / "data")
    run = cpn.train(FINE_TUNING_CONFIG | {"checkpoint": str(trained)} | overrides, data, tmp_path, workers=0)
    reported = json.loads((run.folder / "run.json").read_text())["best"]
    assert reported["val_objects"] >= 50 and run.best_f1 == reported["val_f1"] > 0.5
    models = [run.folder]
    if "classes" in overrides:
        cli("export", "-m", run.folder, "-o", tmp_path / "model.onnx")
        models.append(tmp_path / "model.onnx")
    for index, model in enumerate(models):
        cli(
            "predict",
            "-m",
            model,
            "-i",
            data / "val/images",
            "-o",
            tmp_path / f"results{index}",
            "--format",
            "tiff,csv",
        )
        actual = cpn.evaluate(data / "val", tmp_path / f"results{index}")
        assert (actual["f1"], actual["mean_f1"]) == pytest.approx((run.best_f1, reported["val_mean_f1"]), abs=0.004)
        if "classes" in overrides:
            assert actual["f1_by_class"] == pytest.approx(get_f1_by_class(reported), abs=1e-6)


def test_classes_that_are_never_predicted_are_named(train, tmp_path):
    directory = train(classes=3, epochs=1, tune_thresholds=False, score_thresh=1.0)
    (row,) = read_csv_rows(directory / "metrics.csv")
    assert [float(row[f"val_f1_class_{number}"]) for number in (1, 2)] == [0, 0]
    assert 'Class "2" is never predicted' in (directory / "logs/rank-0.log").read_text()


@pytest.mark.slow
def test_short_fine_tuning_learns_a_minority_class(tmp_path):
    def make_example(seed):
        image, labels, _ = synthetic_cells(seed, 192)
        class_ids = np.where(np.arange(1, labels.max() + 1) % 8 == 0, 2, 1)
        stained = np.where((labels > 0) & (labels % 8 == 0), image, np.minimum(image, 300))
        return np.stack([stained, image, image], 2), labels, class_ids

    config = FINE_TUNING_CONFIG | {"checkpoint": "nuclei2", "classes": 3, "epochs": 1, "steps_per_epoch": 150}
    run = cpn.train(
        config | {"batch_size": 4, "lr": 0.006, "optimizer": "Muon", "scheduler": "OneCycleLR"},
        output_path=tmp_path,
        workers=0,
        train_data=lambda _: [make_example(seed) for seed in range(3)],
        val_data=lambda _: [make_example(seed) for seed in (3, 4)],
    )
    (row,) = read_csv_rows(run.folder / "metrics.csv")
    assert min(float(row[f"val_f1_class_{number}"]) for number in (1, 2)) > 0.8
