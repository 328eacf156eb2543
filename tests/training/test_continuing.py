import os
import signal

import pytest
import tifffile
import torch
from helpers import assert_same_run, read_csv_rows, write_pairs
from training_helpers import inject_before_call, load_run_weights

import cpn
from cpn.models import model_file
from cpn.models.losses import Objective
from cpn.training import validation
from cpn.training.step import StepRunner


@pytest.mark.parametrize(
    ("owner", "name", "call_number"),
    [
        (StepRunner, "__call__", 6),
        (validation, "_score_image", 2),
        (StepRunner, "__init__", 1),
        (model_file, "save_model_file", 1),
    ],
    ids=["step", "validation", "start-up", "save"],
)
@pytest.mark.slow
def test_resumed_run_is_bit_identical_with_another_worker_count(train, monkeypatch, owner, name, call_number):
    settings = {"ema": 0.9, "scheduler": "CosineAnnealingLR", "accumulate": 2, "epochs": 3, "dyn_resize_max": 40}
    uninterrupted = train("unbroken", **settings)
    inject_before_call(monkeypatch, owner, name, call_number, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(cpn.Stopped):
        train(**settings)
    assert_same_run(train(workers=2, **settings), uninterrupted)


def test_resume_rejects_changed_settings_and_data_but_accepts_more_epochs(tmp_path, cli, tiny):
    data = write_pairs(tmp_path / "data", 4)
    arguments = [
        "train",
        "-s",
        tiny,
        "-i",
        data,
        "-o",
        tmp_path,
        "--name",
        "run",
        "--set",
        "data=null",
        "--set",
        "scheduler=OneCycleLR",
    ]
    cli(*arguments)
    assert "is finished" in cli(*arguments)
    assert "order: 4 then, 5 now" in cli(*arguments, "--set", "order=5", status=2)
    assert "epochs: 2 then, 1 now" in cli(*arguments, "--set", "epochs=1", status=2)
    cli("train", "-r", tmp_path / "run", "--set", "epochs=3", "--set", "accumulate=2")
    assert [row["step"] for row in read_csv_rows(tmp_path / "run/metrics.csv")] == ["4", "8", "12"]
    tifffile.imwrite(data / "labels/im2_label.tif", tifffile.imread(data / "labels/im2_label.tif")[::-1])
    assert "im2.tif (changed)" in cli("train", "-r", tmp_path / "run", status=2)


@pytest.mark.parametrize("optimizer", ["Adam", {"SGD": {"momentum": 0.9}}, "RMSprop", {"Muon": {"weight_decay": 0.1}}])
def test_non_finite_steps_are_skipped_and_several_end_the_run(train, monkeypatch, tmp_path, optimizer):
    forward, calls = Objective.forward, iter(range(100))

    def forward_with_nan(self, images, targets):
        call = next(calls)
        return forward(self, images * torch.nan if call == 0 or call >= 4 else images, targets)

    monkeypatch.setattr(Objective, "forward", forward_with_nan)
    with pytest.raises(cpn.RunError, match="3 consecutive steps"):
        train(optimizer=optimizer, max_skipped_steps=3, checkpoint_minutes=0)
    run_directory = tmp_path / "run"
    assert [row["skipped_steps"] for row in read_csv_rows(run_directory / "metrics.csv")] == ["1"]
    torch.testing.assert_close(
        load_run_weights(run_directory), load_run_weights(run_directory, "best.pt"), rtol=0, atol=0
    )
    assert load_run_weights(run_directory)["core.score_head.block.1.num_batches_tracked"] == 3
