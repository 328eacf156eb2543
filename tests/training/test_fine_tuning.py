import json
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from helpers import TINY_CONFIG, read_csv_rows, write_pairs
from training_helpers import load_run_weights

import cpn
from cpn.data.splits import find_sources
from cpn.data.synthetic import synthetic_cells
from cpn.models import model_file
from cpn.models.locate import resolve_model_path
from cpn.training.inheritance import inherit_settings


def test_fine_tuning_loads_matching_layers_and_logs_the_others(trained, tmp_path, tiny, cli):
    settings = [f"checkpoint={trained}", "in_channels=2", "classes=3", "freeze_encoder=true"]
    output = cli("train", "-s", tiny, "-o", tmp_path, "--name", "run", *(f"--set={setting}" for setting in settings))
    assert "reinitialised layers: core.backbone.body.0.0, core.score_head.block.4\n" in output
    cli("train", "-r", tmp_path / "run", "--set", "epochs=3")
    old, new = load_run_weights(trained, "best.pt"), load_run_weights(tmp_path / "run")
    frozen = [
        key for key in old if key.startswith("core.backbone.body.") and not key.startswith("core.backbone.body.0.0")
    ]
    assert frozen and all(torch.equal(old[key], new[key]) for key in frozen)
    assert not torch.equal(old["core.fourier_head.block.0.weight"], new["core.fourier_head.block.0.weight"])
    assert json.loads((tmp_path / "run/config.json").read_text())["order"] == 6


@pytest.mark.slow
def test_classes_are_learnt_from_files_and_predicted(trained, tmp_path):
    data = write_pairs(tmp_path / "data", 0)
    for i in range(12):
        image, labels, class_ids = synthetic_cells(i, 96, classes=3)
        tifffile.imwrite(data / f"images/{i}.tif", image)
        tifffile.imwrite(data / f"labels/{i}.tif", labels)
        (data / f"labels/{i}_classes.csv").write_text(
            "id;class\n" + "".join(f"{n};{k}\n" for n, k in enumerate(class_ids, 1))
        )
    config = {
        "checkpoint": str(trained),
        "classes": 3,
        "crop_size": [48, 48],
        "batch_size": 4,
        "epochs": 1,
        "steps_per_epoch": 90,
    }
    directory = cpn.train(
        config
        | {
            "lr": 0.01,
            "seed": 0,
            "scheduler": "OneCycleLR",
            "aug_plan": None,
        },
        data,
        tmp_path,
    ).folder
    image, labels, class_ids = synthetic_cells(50, 160, classes=3)
    prediction = cpn.Predictor(directory)(image)
    ids = labels[np.rint(prediction.table["y"]).astype(int), np.rint(prediction.table["x"]).astype(int)]
    assert len(ids) > 0.7 * len(class_ids) and (prediction.classes == class_ids[ids - 1]).mean() > 0.85


def test_without_validation_images_thresholds_are_tuned_on_training_images(trained, tmp_path, tiny, cli):
    data = write_pairs(tmp_path / "data", 2, size=96)
    settings = [
        f"checkpoint={trained}",
        "data=null",
        "tune_thresholds=true",
        "score_thresh=0.999",
        "lr=1e-5",
        "epochs=1",
    ]
    output = cli("train", "-s", tiny, "-i", data, "-o", tmp_path, "--name", "run", *(f"--set={s}" for s in settings))
    (row,) = read_csv_rows(tmp_path / "run/metrics.csv")
    stored = model_file.load_model_file(tmp_path / "run/best.pt").metadata.thresholds
    assert "tuned on training images" in output and row["val_f1"] == "" and float(row["train_f1"]) > 0.7
    assert stored.score == float(row["train_score_thresh"]) < 0.999
    assert "too low" not in (tmp_path / "run/logs/rank-0.log").read_text()


def get_metadata_after_one_step(directory, data, **overrides):
    settings = {"extends": "finetune.json", "steps_per_epoch": 1, "global_batch_size": 2, "crop_size": [32, 32]}
    settings |= {"tune_thresholds": False, "writer_kwargs": None}
    run = cpn.train(settings | overrides, data, directory, name="tuned", workers=0)
    return model_file.load_model_file(run.folder / "best.pt").metadata


def test_shipped_schedule_inherits_built_in_preprocessing_also_on_resume(tmp_path):
    stored = model_file.load_model_file(resolve_model_path(cpn.Schedule.load("finetune.json")[0].checkpoint)).metadata
    inherited_keys = {"data_norm_method", "rescale", "diameter", "auto_diameter", "thresholds", "credits"}
    for epochs in (1, 2):
        tuned = get_metadata_after_one_step(tmp_path, write_pairs(tmp_path / "data", 2), epochs=epochs)
        assert tuned.model_dump(include=inherited_keys) == stored.model_dump(include=inherited_keys)


@pytest.fixture(scope="module")
def two_stains(tmp_path_factory):
    """A checkpoint that learnt two named channels at half a micron per pixel."""
    settings = TINY_CONFIG | {"in_channels": 2, "max_steps": 1, "writer_kwargs": None}
    path = cpn.train(settings, output_path=tmp_path_factory.mktemp("stains"), workers=0).folder / "best.pt"
    stored = model_file.load_model_file(path)
    fields = {"channel_names": ["actin", "dna"], "trained_channels": 2, "pixel_size": 0.5, "rescale": 1.5}
    fields |= {"data_norm_method": "prov", "class_names": ["cell"], "channels": [1, 2], "diameter": 24}
    model_file.save_model_file(replace(stored, metadata=stored.metadata.replace_fields(**fields)), path)
    return str(path)


def write_stains(directory, channels, names=None, microns=None):
    write_pairs(directory, 2)
    metadata = {"axes": "CYX"} | ({"Channel": {"Name": names}} if names else {})
    metadata |= {"PhysicalSizeX": microns, "PhysicalSizeY": microns} if microns else {}
    for path in (directory / "images").iterdir():
        image = tifffile.imread(path)
        stains = np.stack([image // (1 + channel) for channel in range(channels)])
        tifffile.imwrite(path, stains, ome=True, photometric="minisblack", metadata=metadata)
    return directory


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ((3, ["DNA", "marker", "actin"], 0.5), {"channels": ["actin", "dna"], "channel_names": ["actin", "DNA"]}),
        ((2, ["actin", "dna"], 0.25), {"channels": None, "rescale": 0.75, "pixel_size": 0.25}),
        ((4,), {"channels": [1, 2], "channel_names": ["actin", "dna"], "rescale": 1.5}),
        ((2,), {"channels": None, "channel_names": ["actin", "dna"]}),
    ],
    ids=["other order", "finer pixels", "by number", "only those"],
)
def test_channels_and_scale_follow_the_checkpoint(two_stains, tmp_path, files, expected):
    tuned = get_metadata_after_one_step(tmp_path, write_stains(tmp_path / "data", *files), checkpoint=two_stains)
    expected |= {"data_norm_method": "prov", "class_names": ["cell"], "auto_diameter": False}
    assert tuned.model_dump(include=set(expected)) == expected


def test_settings_override_the_checkpoint_and_warn_if_they_differ(two_stains, tmp_path, capsys):
    data = write_stains(tmp_path / "data", 2, ["dna", "actin"])
    user_settings = {"channels": [0, 1], "data_norm_method": "cstm", "rescale": 0.5}
    tuned = get_metadata_after_one_step(tmp_path, data, checkpoint=two_stains, **user_settings)
    assert tuned.model_dump(include=set(user_settings)) == user_settings and tuned.channel_names == ["dna", "actin"]
    warnings = capsys.readouterr().err
    assert 'Set "channels" to the order' in warnings and "objects of 24 pixels" in warnings


@pytest.mark.parametrize(
    ("checkpoint", "names", "channels"),
    [
        ("cells", ["DAPI", "Actin"], ["Actin", "DAPI"]),
        ("cells", ["Actin", "DAPI"], None),
        ("cells", ["DAPI", "GFP", "Actin"], ["Actin", "DAPI"]),
        ("nuclei2", ["GFP", "DAPI"], None),
    ],
)
def test_a_built_in_model_gets_its_channels_in_the_order_of_prediction(tmp_path, checkpoint, names, channels):
    data = write_pairs(tmp_path / "train", 0)
    image, labels = synthetic_cells(0, 96)[:2]
    stains = np.stack([image.squeeze()] * len(names)) // np.arange(1, len(names) + 1, dtype=image.dtype)[:, None, None]
    tifffile.imwrite(data / "images/0.tif", stains, ome=True, metadata={"axes": "CYX", "Channel": {"Name": names}})
    tifffile.imwrite(data / "labels/0.tif", labels)
    config = cpn.Config(checkpoint=checkpoint)
    assert inherit_settings(config, find_sources(tmp_path, config)[0]).get("channels") == channels


@pytest.mark.parametrize(("settings", "expected"), [({}, "none"), ({"in_channels": 1}, "core.backbone.body.0.0")])
def test_selecting_one_channel_keeps_the_first_layer(capsys, settings, expected):
    cpn.train(TINY_CONFIG | {"checkpoint": "nuclei", "channels": [0]} | settings, dry_run=True, workers=0)
    assert f"reinitialised layers: {expected}\n" in capsys.readouterr().out


def test_run_with_derived_in_channels_resumes_by_name(tmp_path):
    """Previous releases stored `in_channels` of 1 for a single channel, as an explicit value does."""
    config = TINY_CONFIG | {"checkpoint": "nuclei", "channels": [0], "steps_per_epoch": 1}
    cpn.train(config | {"in_channels": 1, "epochs": 1}, None, tmp_path, name="run", workers=0)
    for epochs in (2, 3):
        run = cpn.train(config | {"epochs": epochs}, None, tmp_path, name="run", workers=0)
        assert len(read_csv_rows(run.folder / "metrics.csv")) == epochs
    assert json.loads((run.folder / "config.json").read_text())["in_channels"] == 1
