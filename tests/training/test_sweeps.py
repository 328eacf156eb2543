import os
import signal
import weakref

import pytest
import torch
from helpers import TINY_CONFIG, write_schedule
from training_helpers import inject_before_call

from cpn.training.run_comparison import compare_runs
from cpn.training.step import StepRunner


@pytest.mark.slow
def test_configs_run_sequentially_and_resume_with_the_same_command(tmp_path, cli, monkeypatch):
    short_config = TINY_CONFIG | {"epochs": 1, "steps_per_epoch": 2, "writer_kwargs": None}
    schedule = write_schedule(tmp_path / "grid.json", short_config, order=[3, 4, 5, 6])
    command = ["train", "-s", schedule, "-o", tmp_path / "out", "-c", "0,2-3", "-w", 0]
    inject_before_call(monkeypatch, StepRunner, "__call__", 3, lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert "in config 2" in cli(*command, status=75)
    output = cli(*command)
    assert output.count("is finished") == output.count("continuing at step 1") == 1
    runs = sorted(compare_runs(tmp_path / "out"), key=lambda row: row["run"])
    assert [(row["run"][-2:], row["order"], row["status"]) for row in runs] == [
        (f"-{i}", 3 + i, "finished") for i in (0, 2, 3)
    ]


def test_failed_config_is_reported_and_does_not_stop_the_others(tmp_path, cli):
    short_config = TINY_CONFIG | {"max_steps": 1, "writer_kwargs": None}
    schedule = write_schedule(tmp_path / "grid.json", short_config, model=["CpnU2", "CpnU22"])
    error = cli("train", "-s", schedule, "-o", tmp_path / "out", "-c", "0-1", "--name", "try", "-w", 0, status=2)
    assert "1 of 2 configs failed" in error and "config 0:" in error and os.listdir(tmp_path / "out") == ["try-1"]


def test_out_of_memory_config_frees_its_network_and_does_not_stop_the_others(tmp_path, cli, monkeypatch):
    short_config = TINY_CONFIG | {"max_steps": 1, "writer_kwargs": None, "cuda_graph": True}
    schedule = write_schedule(tmp_path / "grid.json", short_config, order=[3, 4])
    step, failed, alive = StepRunner.__call__, [], []

    def raise_oom_at_order_3(step_runner, *arguments):
        if step_runner.config.order == 3:
            failed.append(weakref.ref(step_runner.model))
            raise torch.OutOfMemoryError
        alive.append(failed[0]() is not None)
        return step(step_runner, *arguments)

    monkeypatch.setattr(StepRunner, "__call__", raise_oom_at_order_3)
    error = cli("train", "-s", schedule, "-o", tmp_path / "out", "-c", "0-1", "-w", 0, status=1)
    assert "config 0: The GPU is out of memory" in error and alive == [False]
    assert sorted(row["status"] for row in compare_runs(tmp_path / "out")) == ["failed", "finished"]


@pytest.mark.parametrize("ids", ["0-9", "2-1", "a", "", "-1"])
def test_invalid_ids_are_rejected_before_training(tmp_path, tiny, cli, ids):
    cli("train", "-s", tiny, "-o", tmp_path / "out", f"-c={ids}", status=2)
    assert not (tmp_path / "out").exists()
