"""A run that a release stopped in mid-epoch resumes from its stored state and completes.

These tests do not depend on the pixel values of the samples, so data augmentation may change between releases.
"""

import json
import shutil
import threading
from pathlib import Path

import pytest
import released
import torch
from helpers import read_csv_rows
from released import COMMITS, find_commits_with, get_fixture_directory, read_json

import cpn

pytestmark = pytest.mark.usefixtures("release_directory")


def load_checkpoint(path):
    return torch.load(path, weights_only=True)


def load_weight_vector(path):
    state = load_checkpoint(path)["state_dict"]
    return torch.cat([state[name].flatten() for name in sorted(state) if name.endswith(("weight", "bias"))])


def list_model_file_keys(path):
    checkpoint = load_checkpoint(path)
    return {*checkpoint, *(f"cpn.{key}" for key in checkpoint["cpn"])}


def read_explicit_settings():
    """Return the settings that were passed to the stored run."""
    record = read_json("run/run.json")
    return {key: record["requested"][key] for key in record["given"]}


@pytest.mark.parametrize("commit", COMMITS)
def test_resume_restores_step_weights_optimizer_state_and_learning_rate(commit, monkeypatch):
    """Cancel once the state is loaded. The run then saves its live state without taking a step."""
    stored = load_checkpoint("run/last.pt")
    cancel, load_state_dict = threading.Event(), torch.optim.Optimizer.load_state_dict

    def load_and_cancel(optimizer, state):
        load_state_dict(optimizer, state)
        cancel.set()

    monkeypatch.setattr(torch.optim.Optimizer, "load_state_dict", load_and_cancel)
    with pytest.raises(cpn.Stopped):
        cpn.train(resume="run", workers=0, cancel=cancel)
    assert Path("run/last.pt").stat().st_mtime != released.RECORDED_MTIME
    saved = load_checkpoint("run/last.pt")
    actual, expected = saved["cpn"]["training"], stored["cpn"]["training"]
    assert actual["history"]["step"] == expected["history"]["step"] > 200
    assert expected["optimizer"]["state"]
    torch.testing.assert_close(saved["state_dict"], stored["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(actual["model"], expected["model"], rtol=0, atol=0)  # the weights before averaging
    torch.testing.assert_close(actual["optimizer"]["state"], expected["optimizer"]["state"], rtol=0, atol=0)
    assert actual["optimizer"]["param_groups"][0]["lr"] == expected["optimizer"]["param_groups"][0]["lr"]


@pytest.mark.parametrize("commit", COMMITS)
def test_resumed_run_completes_like_the_released_run(commit):
    stored_run = get_fixture_directory(commit) / "run"
    stopped_weights, steps = load_weight_vector("run/last.pt"), []
    stopped_step = load_checkpoint("run/last.pt")["cpn"]["training"]["history"]["step"]
    run = cpn.train(resume="run", workers=0, progress=lambda step, _: steps.append(step))
    assert steps == list(range(stopped_step, 301))
    update_norm = (load_weight_vector("run/last.pt") - stopped_weights).norm()
    released_update_norm = (load_weight_vector("model.pt") - stopped_weights).norm()
    assert 0.5 < update_norm / released_update_norm < 2

    rows, expected_rows = read_csv_rows(run.folder / "metrics.csv"), read_csv_rows("continued.csv")
    for column, tolerance in (("step", 0), ("lr", 1e-6), ("loss", 0.05), ("val_mean_f1", 0.1)):
        actual, expected = ([float(row[column]) for row in table] for table in (rows, expected_rows))
        assert actual == pytest.approx(expected, rel=tolerance), column
    assert expected_rows[-1].keys() <= rows[-1].keys()

    record = read_json("run/run.json")
    stored_keys = released.list_key_paths(read_json(stored_run / "run.json"))
    assert record["status"] == "finished"
    assert {key for key in stored_keys if not key.startswith("data.sources.")} <= set(released.list_key_paths(record))
    assert list_model_file_keys("model.pt") <= list_model_file_keys("run/CpnU22_epoch_003.pt")
    assert read_json(stored_run / "config.json").items() <= read_json("run/config.json").items()


@pytest.mark.parametrize("commit", COMMITS)
def test_stopped_run_resumes_by_name_with_its_schedule(cli, commit, release_directory):
    Path("stored.json").write_text(json.dumps({key: [value] for key, value in read_explicit_settings().items()}))
    stored_rows = read_csv_rows("run/metrics.csv")
    command = ["train", "-s", "stored.json", "-i", release_directory / "inputs", "-o", ".", "--name", "run", "-w", 0]
    assert "lr" in cli(*command, "--lr", 0.5, status=2)
    cli(*command)
    kept_rows = read_csv_rows("run/metrics.csv")[:-1]
    assert [{column: row[column] for column in stored_rows[0]} for row in kept_rows] == stored_rows


@pytest.mark.slow
@pytest.mark.parametrize("commit", COMMITS)
def test_released_config_file_continues_and_repeats_its_run(cli, commit, release_directory):
    stored_config = read_json("run/config.json")
    command = ["train", "-s", "run/config.json", "-i", release_directory / "inputs", "-o", ".", "-w", 0, "--name"]
    cli(*command, "repeated", "--set", "max_steps=1")
    assert (stored_config | {"max_steps": 1}).items() <= read_json("repeated/config.json").items()
    assert "continuing at step" in cli(*command, "run")
    assert read_json("run/run.json")["status"] == "finished"


@pytest.mark.parametrize("commit", COMMITS)
def test_released_model_trains_on_released_h5_files_and_pseudo_labels(commit, release_directory):
    config = read_explicit_settings() | {
        "data": [{"path": str(release_directory / "prepared")}, {"path": "val", "role": "val"}],
        "pseudo_labels": str(release_directory / "results/field_contours.h5"),
        "checkpoint": "model.pt",
        "epochs": 1,
        "steps_per_epoch": 2,
        "lr": 1e-5,
    }
    run = cpn.train(config, "inputs", ".", name="student", workers=0)
    assert read_json(run.folder / "run.json")["data"]["train"] == 3
    assert run.best_f1 > 0.9


@pytest.mark.parametrize("commit", ["0ef0532"])
def test_modified_metrics_file_in_a_run_without_records_is_preserved(commit):
    Path("run/metrics.csv").write_text("my notes\n")
    cpn.train(resume="run", workers=0)
    assert Path("run/metrics.kept-1.csv").read_text() == "my notes\n"


@pytest.mark.slow
@pytest.mark.parametrize("commit", find_commits_with("clearml.json"))
def test_resumed_run_continues_its_clearml_task(commit, release_directory, monkeypatch):
    from clearml_server import configure_sdk, serve_clearml

    task_id = read_json(shutil.copy("clearml.json", "run"))["task"]
    with serve_clearml() as (address, store):
        configure_sdk(monkeypatch, release_directory / "home", address)
        project_id = store.handle_request("projects", "create", {"name": "cells"})["id"]
        task = {"id": task_id, "name": "run", "project": project_id, "type": "training", "status": "stopped"}
        store.items["tasks"][task_id] = task | {"execution": {}, "output": {}}
        cpn.train({"clearml_project": "cells"}, resume="run", workers=0)
    assert [(key, item["status"]) for key, item in store.items["tasks"].items()] == [(task_id, "completed")]
