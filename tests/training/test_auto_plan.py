"""The settings that `auto.json` selects, and runs that resume and repeat with them."""

import json

import numpy as np
import pytest
import tifffile
import torch
from helpers import write_schedule

import cpn
from cpn.config.schedule import resolve_single_config
from cpn.config.settings import make_config
from cpn.data.records import SyntheticRecord
from cpn.training.auto_plan import Hardware, plan_settings, select_cuda_graph
from cpn.training.plan import gather_data

CORE, CLUSTER = Hardware(1, has_gpus=False), Hardware(16, has_gpus=True)
SMALL_RUN = {"extends": "auto.json", "data": [{"kind": "synthetic", "images": 10, "size": 64}], "crop_size": [32, 32]}


def make_plan(hardware=CORE, images=8, size=256, input_path=None, **settings):
    sources = {} if input_path else {"data": [{"kind": "synthetic", "images": images, "size": size}]}
    config = make_config(resolve_single_config({"extends": "auto.json", **sources, **settings}))
    return plan_settings(config, gather_data(input_path, config), hardware)


def write_images(directory, channel_count=1, scales=(1, 1)):
    for name in ("images", "labels"):
        (directory / name).mkdir()
    for index, scale in enumerate(scales):
        example = SyntheticRecord("cells", seed=index, size=96).open(cpn.Config())
        image, labels = (
            array[..., 0].repeat(scale, 0).repeat(scale, 1) for array in (example.image.read(), example.labels.read())
        )
        channels = np.stack([image / (1 + channel) for channel in range(channel_count)]).astype(np.float32)
        tifffile.imwrite(directory / f"images/{index}.tif", channels, imagej=True, metadata={"axes": "CYX"})
        tifffile.imwrite(directory / f"labels/{index}_label.tif", labels.astype(np.uint16))
    return directory


def read_weights(directory):
    return torch.cat([value.flatten() for value in torch.load(directory / "last.pt")["state_dict"].values()])


def test_small_set_on_many_gpus_gets_one_crop_per_rank_and_enough_steps():
    values = make_plan(CLUSTER, checkpoint="cells")
    assert values["global_batch_size"] == 16
    assert values["epochs"] * values["steps_per_epoch"] >= 1500


def test_large_set_gets_a_wide_network_and_a_large_batch_only_with_enough_compute(monkeypatch):
    monkeypatch.setattr("cpn.data.preflight._MAX_MEASURED_IMAGES", 2)
    values = make_plan(CLUSTER, images=20_000, rescale=1)
    assert (values["checkpoint"], values["encoder_kwargs"]["base_channels"]) == (None, 32)
    assert values["global_batch_size"] == 128 and min(values["crop_size"]) >= 256
    values = make_plan(CORE, images=20_000, checkpoint=None, max_minutes=5)
    assert (values["encoder_kwargs"]["base_channels"], values["global_batch_size"]) == (8, 4)


@pytest.mark.parametrize(
    ("settings", "omitted_key"),
    [
        ({"batch_size": 3}, "global_batch_size"),
        ({"base_lr": 0.1}, "lr"),
        ({"optimizer": {"Muon": {"lr": 0.1}}}, "lr"),
        ({"optimizer": "SGD"}, "lr"),
        ({"model": "CpnResNet18UNet"}, "encoder_kwargs"),
        ({"crop_size": [48, 48], "rescale": 2, "lr": 0.1, "epochs": 3, "steps_per_epoch": 2}, "max_steps"),
    ],
)
def test_explicit_keys_are_kept(settings, omitted_key):
    assert not make_plan(size=64, checkpoint=None, **settings).keys() & {*settings, omitted_key}


@pytest.mark.parametrize(("max_minutes", "side"), [(2, 160), (30, 256), (120, 384)])
def test_longer_runs_get_larger_crops(max_minutes, side):
    assert make_plan(images=2, size=400, checkpoint="cells", rescale=1, max_minutes=max_minutes)["crop_size"][0] == side


@pytest.mark.parametrize(
    ("settings", "is_selected"),
    [
        ({}, True),
        ({"optimizer": "AdamW"}, True),
        ({"cuda_graph": False}, False),
        ({"optimizer": "SGD"}, False),
        ({"optimizer": {"Adam": {"amsgrad": True}}}, False),
        ({"proposals_per_image": None}, False),
        ({"sync_batch_norm": False}, False),
        ({"compile": True}, False),
        ({"deterministic": True}, False),
    ],
)
def test_cuda_graph_is_selected_only_for_a_capturable_step(settings, is_selected):
    config = make_config(resolve_single_config({"extends": "auto.json", "proposals_per_image": 32} | settings))
    assert select_cuda_graph(config) == ({"cuda_graph": True} if is_selected else {})


def test_slower_checkpoint_gets_a_smaller_crop():
    assert make_plan(images=2, size=400, checkpoint="nuclei", rescale=1, max_minutes=30)["crop_size"][0] == 160


@pytest.mark.parametrize(("images", "expected"), [(2, 1.0), (2000, 0.2)])
def test_augmentation_increases_with_the_number_of_passes(monkeypatch, images, expected):
    monkeypatch.setattr("cpn.data.preflight._MAX_MEASURED_IMAGES", 2)
    assert make_plan(images=images, checkpoint=None, max_minutes=2)["aug_probability"] == expected


@pytest.mark.parametrize(
    ("initial_f1", "settings", "expected"),
    [
        (0.61, {"max_minutes": 2}, 0.0048),
        (0.61, {}, 0.0028),
        (0.61, {"max_steps": 50_000}, 0.0014),
        (0.0, {}, 0.006),
        (0.61, {"checkpoint": "cells"}, 0.0017),
        (0.61, {"checkpoint": None}, 0.01),
    ],
)
def test_long_run_gets_a_lower_rate_only_if_its_checkpoint_suits_the_images(
    monkeypatch, initial_f1, settings, expected
):
    monkeypatch.setattr("cpn.training.starting_model.score_checkpoint", lambda *_: initial_f1)
    assert make_plan(images=2, size=160, rescale=1, **settings)["lr"] == expected


def test_short_run_is_validated_only_at_its_end():
    assert make_plan(images=10, size=64, checkpoint=None, max_steps=500)["epochs"] == 1


def test_explicit_architecture_rules_out_a_built_in_model():
    assert make_plan(size=64, order=5)["checkpoint"] is None


def test_channels_that_no_built_in_model_accepts_get_a_new_network(tmp_path):
    values = make_plan(input_path=write_images(tmp_path, channel_count=5))
    assert (values["checkpoint"], values["in_channels"]) == (None, 5)


def test_mixed_magnifications_get_a_size_head(tmp_path):
    values = make_plan(input_path=write_images(tmp_path, scales=(1, 4)), checkpoint="nuclei2")
    assert values["size_head"] and values["diameter"] > 0


def test_timed_run_reports_its_choices_repeats_exactly_and_can_be_extended(cli, cli_stderr, tmp_path, capsys):
    settings = SMALL_RUN | {"max_minutes": 0.001, "deterministic": True, "classes": 3}
    directory = cpn.train(settings, output_path=tmp_path, name="timed", workers=0).folder
    config = json.loads((directory / "config.json").read_text())
    output = "".join(capsys.readouterr())
    assert f'checkpoint "{config["checkpoint"]}": before training, F1' in output
    assert '"max_minutes" is 0.001, but start-up and validation alone' in output
    assert config["max_steps"] == 3  # the first revision finds that the time is up
    repeated = cpn.train(config, output_path=tmp_path, name="repeated", workers=0).folder
    assert torch.equal(read_weights(directory), read_weights(repeated))
    assert "no effect" not in "".join(capsys.readouterr())
    command = "train", "-s", directory / "config.json", "-o", tmp_path, "-w", "0", "--name"
    assert "no effect" not in cli_stderr(*command, "command")
    assert '"score_thresh": "tune_thresholds" replaces it' in cli_stderr(*command, "set", "--set", "score_thresh=0.7")
    assert torch.equal(read_weights(directory), read_weights(tmp_path / "command"))
    assert "is finished" in str(cli(*command, "timed"))

    cpn.train(settings, output_path=tmp_path, name="timed", workers=0)
    assert "is finished" in capsys.readouterr().out
    cpn.train({"max_steps": 8}, resume=directory, workers=0)
    assert (directory / "metrics.csv").read_text().splitlines()[-1].split(",")[1] == "8"
    assert "continuing at step 8" in str(cli(*command, "timed", "--set", "max_steps=9"))


def test_submit_derives_the_time_limit_from_max_minutes(cli, tmp_path):
    schedule = write_schedule(
        tmp_path / "timed.json", {"auto_plan": True, "data": SMALL_RUN["data"], "max_minutes": 30}
    )
    output = cli("submit", "-s", schedule, "-o", tmp_path, "--gpus", "4", "--nodes", "4", "--print")
    assert "--time=01:00:00" in str(output)


def train_for_a_limited_time(output_path):
    settings = SMALL_RUN | {"checkpoint": "cells", "max_minutes": 0.001}
    return cpn.train(settings, output_path=output_path, name="run", workers=0).folder


def test_two_ranks_agree_on_the_plan_and_the_length(ranks, tmp_path):
    first, second = ranks(2).run(train_for_a_limited_time, tmp_path)
    config = json.loads((first / "config.json").read_text())
    assert first == second and (config["global_batch_size"], config["batch_size"], config["max_steps"]) == (4, 2, 3)
