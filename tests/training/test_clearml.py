"""ClearML reporting with the real SDK, which is given only loopback addresses."""

import json
import os
import signal
import socket
import zipfile
from functools import partial

import pytest
from clearml_server import configure_sdk, serve_clearml
from helpers import read_csv_rows
from training_helpers import inject_before_call

import cpn
from cpn.models.locate import resolve_model_path
from cpn.training import clearml_client
from cpn.training.step import StepRunner

CLEARML_SETTINGS = {"clearml_project": "cells", "writer_kwargs": None, "steps_per_epoch": 3}


@pytest.fixture
def connect(monkeypatch, tmp_path):
    return partial(configure_sdk, monkeypatch, tmp_path / "home")


@pytest.fixture
def silent_server(connect):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect(f"http://127.0.0.1:{server.getsockname()[1]}")
        yield


@pytest.mark.slow
def test_a_requeued_run_reports_to_one_task_and_its_model_can_be_fetched(train, connect, monkeypatch, tmp_path):
    monkeypatch.setattr(clearml_client, "STOP_TIMEOUT", 120)
    monkeypatch.setattr(clearml_client, "CONNECT_TIMEOUT", 120)
    with serve_clearml() as (address, store):
        connect(address)
        inject_before_call(monkeypatch, StepRunner, "__call__", 4, lambda: os.kill(os.getpid(), signal.SIGUSR1))
        with pytest.raises(cpn.Stopped):
            train(**CLEARML_SETTINGS)
        (task,) = store.items["tasks"].values()
        assert task["status"] == "stopped"
        run_directory = train(**CLEARML_SETTINGS)
        assert list(store.items["tasks"].values()) == [task] and task["status"] == "completed"
        assert task["hyperparams"]["General"]["order"]["value"] == "4"
        assert store.get_scalars("val", "f1") == {
            int(r["step"]): float(r["val_f1"]) for r in read_csv_rows(run_directory / "metrics.csv")
        }
        assert sorted(store.get_scalars("loss", "total")) == [3, 6]

        name = "clearml:" + json.loads((run_directory / "clearml.json").read_text())["model"]
        assert name in (run_directory / "logs/rank-0.log").read_text()
        train("tuned", checkpoint=name, max_steps=1, writer_kwargs=None)
        with pytest.raises(cpn.InputError, match="clearml:0000: cannot be fetched"):
            resolve_model_path("clearml:0000")
    # The server has stopped, so this is the cached copy that other ranks would read.
    assert resolve_model_path(name).read_bytes() == (run_directory / "best.pt").read_bytes()


@pytest.mark.slow
def test_offline_session_contains_the_scalars_and_the_model(train, silent_server, monkeypatch, tmp_path):
    monkeypatch.setattr(clearml_client, "CONNECT_TIMEOUT", 120)
    monkeypatch.setenv("CLEARML_OFFLINE_MODE", "1")
    log = (train(**CLEARML_SETTINGS, epochs=1) / "logs/rank-0.log").read_text()
    with zipfile.ZipFile(next(tmp_path.glob("home/**/offline-*.zip"))) as session:
        assert b'"variant": "f1"' in session.read("metrics.jsonl") and b"crop_size" in session.read("task.json")
        assert any(name.endswith("best.pt") for name in session.namelist())
    assert "ClearML: offline" in log and "ClearML failed" not in log


def test_unresponsive_server_does_not_fail_the_run(train, silent_server, monkeypatch):
    monkeypatch.setattr(clearml_client, "CONNECT_TIMEOUT", 0.1)
    monkeypatch.setattr("cpn.models.locate.CLEARML_TIMEOUT", 1)
    run_directory = train(**CLEARML_SETTINGS, epochs=1)
    assert json.loads((run_directory / "run.json").read_text())["status"] == "finished"
    assert "ClearML failed or did not answer" in (run_directory / "logs/rank-0.log").read_text()
    with pytest.raises(cpn.InputError, match="does not answer"):
        resolve_model_path("clearml:abc123")
