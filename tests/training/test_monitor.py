import itertools
import json
import os
import threading

import torch
from helpers import read_csv_rows, write_pairs
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cpn.data.sampling import SampleGenerator
from cpn.distributed.accelerators import Accelerator, DeviceEvent


def test_run_directory_and_tensorboard_are_complete(trained):
    assert {"config.json", "run.json", "metrics.csv", "best.pt", "last.pt"} <= set(os.listdir(trained))
    rows, record = read_csv_rows(trained / "metrics.csv"), json.loads((trained / "run.json").read_text())
    assert list(rows[0])[:7] == ["epoch", "step", "lr", "loss", "seconds", "images_per_second", "val_f1"]
    best = max(rows, key=lambda row: (float(row["val_f1"]), float(row["val_mean_f1"])))
    assert float(best["val_f1"]) > 0.9 and record["status"] == "finished" and record["data"]["train"] == 128
    stored = torch.load(trained / "best.pt", weights_only=True)
    assert (
        stored["cd.models"]["kwargs"]["score_thresh"]
        == stored["cpn"]["thresholds"]["score_thresh"]
        == float(best["val_score_thresh"])
    )
    events = EventAccumulator(str(trained / "tensorboard")).Reload()
    expected_tags = {
        "loss/total",
        "loss/contour",
        "loss/uncertainty",
        "train/lr",
        "speed/images_per_second",
        "speed/data_wait",
        "memory/host_gib",
        "val/f1",
    }
    assert expected_tags <= set(events.Tags()["scalars"])
    assert sorted(events.Tags()["images"]) == [
        f"pictures/{name}" for name in ("inputs", "predictions", "targets", "validation")
    ]
    assert b"refinement_buckets" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]


def test_periodic_files_and_the_test_set(train, tmp_path):
    for role, first in (("Train", 0), ("VAL", 10), ("test", 20)):
        write_pairs(tmp_path / "data" / role, 2, first_seed=first)
    run_directory = train(
        options={"input_path": tmp_path / "data"},
        data=None,
        epochs=4,
        steps_per_epoch=None,
        save_frequency=2,
        save_min_epoch=3,
        writer_kwargs=None,
    )
    assert [path.name for path in run_directory.glob("*_epoch_*")] == ["CpnU22_epoch_004.pt"] and not (
        run_directory / "tensorboard"
    ).exists()
    assert json.loads((run_directory / "run.json").read_text())["test"]["images"] == 2


def test_data_bound_run_warns_once(tmp_path, tiny, cli, monkeypatch):
    sample = SampleGenerator.__call__
    monkeypatch.setattr(
        SampleGenerator, "__call__", lambda *arguments: (threading.Event().wait(0.1), sample(*arguments))[1]
    )
    cli("train", "-s", tiny, "-o", tmp_path, "--name", "run", "-w", 0, "--set", "writer_kwargs=null")
    assert (tmp_path / "run/logs/rank-0.log").read_text().count("mostly waits for data") == 1


def test_a_step_is_timed_by_the_devices_clock_and_not_by_its_launch(train, monkeypatch):
    """On this clock, loading takes a second and computing three, and the host sees the end of a step late."""
    clock = itertools.accumulate(itertools.cycle([7, 1, 3]))

    class PendingEvent(DeviceEvent):
        def __init__(self):
            self._time = next(clock)

        def is_complete(self):
            return False

    monkeypatch.setattr(Accelerator, "record_event", lambda _: PendingEvent())
    (row,) = read_csv_rows(train(epochs=1, writer_kwargs=None) / "metrics.csv")
    assert [float(row[name]) for name in ("seconds", "images_per_second", "data_wait")] == [16, 1, 0.25]
