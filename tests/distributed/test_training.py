"""Complete training runs on several ranks."""

import json
import os
import shutil
import socket
import sys
from unittest.mock import patch

import numpy as np
import pytest
import tifffile
import torch
from helpers import MPICH, TINY_CONFIG, TRAIN_COMMAND, read_csv_rows, run_command, write_pairs, write_schedule

import cpn
from cpn.cli.main import main
from cpn.data.synthetic import synthetic_cells
from cpn.distributed import signals
from cpn.training.optimisers import make_optimiser
from cpn.training.run_comparison import compare_runs


def run_train(config, output, name="run"):
    return cpn.train(config, output_path=output, name=name).folder


def run_cli_and_exit(*arguments):
    sys.exit(main([str(argument) for argument in arguments]))


def train_with_random_settings(output):
    """Rank 1 gets only images without cells."""
    captured_parameters = []

    def capture_parameters(parameters, config):
        captured_parameters.extend(parameters)
        return make_optimiser(parameters, config)

    def make_half_empty_data(_):
        items = [synthetic_cells(i, 48)[:2] for i in range(8)]
        return [(image, labels if i % 4 < 2 else np.zeros_like(labels)) for i, (image, labels) in enumerate(items)]

    random_settings = {
        "seed": None,
        "lr": None,
        "base_lr": {"loc": 0.005, "scale": 0.001},
        "data": None,
        "shuffle": False,
    }
    cpn.train(
        TINY_CONFIG | random_settings | {"proposals_per_image": None},
        output_path=output,
        train_data=make_half_empty_data,
        optimizer=capture_parameters,
    )
    return [parameter.detach() for parameter in captured_parameters]


def test_ranks_share_random_settings_although_one_has_only_empty_crops(ranks, tmp_path):
    first, second = ranks(2).run(train_with_random_settings, tmp_path)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    (run_directory,) = tmp_path.iterdir()
    config = json.loads((run_directory / "config.json").read_text())
    for rank in range(2):
        log = (run_directory / f"logs/rank-{rank}.log").read_text()
        assert f"lr {config['lr']!r}, sampler seed {config['sampler_seed']}" in log


@pytest.mark.slow
def test_validation_does_not_depend_on_ranks(ranks, trained, tmp_path):
    data = [
        {"kind": "synthetic", "images": 6, "size": 64},
        {"kind": "synthetic", "images": 5, "size": 64, "role": "val"},
    ]
    config = {"checkpoint": str(trained / "best.pt"), "data": data, "crop_size": [64, 64], "global_batch_size": 6}
    config |= {"max_steps": 1, "lr": 1e-12, "seed": 0, "head_dropout": 0}
    run_directories = [
        run_train(config, tmp_path),
        *(ranks(size).run(run_train, config, tmp_path, f"on-{size}")[0] for size in (2, 3)),
    ]
    keys = ("val_f1", "val_mean_f1", "val_score_thresh", "val_nms_thresh")
    one, two, three = (
        [float(read_csv_rows(run_directory / "metrics.csv")[0][key]) for key in keys]
        for run_directory in run_directories
    )
    assert one[0] > 0.8 and two == pytest.approx(one, abs=1e-6) and three == pytest.approx(one, abs=1e-6)


def test_run_resumes_on_another_rank_count_or_reports_why_not(ranks, tmp_path, cli):
    first = ranks(2).run(run_train, TINY_CONFIG | {"epochs": 1}, tmp_path / "first")[0]
    run_directory = shutil.copytree(first, tmp_path / "copy")
    assert "4 crops (4 per rank" in cli("train", "-r", run_directory, "--set", "epochs=2")
    assert [row["step"] for row in read_csv_rows(run_directory / "metrics.csv")] == ["4", "8"]
    assert "Use 1, 2, 4 ranks" in run_command([*MPICH, "-n", 3, *TRAIN_COMMAND, "-r", run_directory], status=2)


def test_per_rank_seeds_require_the_same_rank_count_to_resume(ranks, tmp_path, cli):
    run_directory = ranks(2).run(run_train, TINY_CONFIG | {"epochs": 1, "sampler_seed_sync": False}, tmp_path)[0]
    assert len(set(json.loads((run_directory / "run.json").read_text())["sampler_seeds"])) == 2
    assert "only continue on 2 ranks" in cli("train", "-r", run_directory, status=2)


def train_configs_sequentially(schedule, output, port):
    with patch.dict(os.environ, MASTER_PORT=str(port)), signals.defer_signals():
        return main(["train", "-s", str(schedule), "-o", str(output), "-c", "0-2", "--name", "try", "-w", "0"])


def test_sequential_configs_reuse_one_port_and_continue_after_a_failure(ranks, tmp_path):
    short_config = TINY_CONFIG | {"max_steps": 2, "writer_kwargs": None, "bucket_cap_mb": 0.01}
    schedule = write_schedule(tmp_path / "grid.json", short_config, optimizer=["Adam", "Adan", "Muon"])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    assert ranks(2).run(train_configs_sequentially, schedule, tmp_path / "out", port) == [2, 2]
    assert {row["run"]: row["status"] for row in compare_runs(tmp_path / "out")} == dict.fromkeys(
        ("try-0", "try-2"), "finished"
    )


def test_read_error_on_one_rank_terminates_all_ranks(ranks, tmp_path):
    data = write_pairs(tmp_path / "data", 40)
    damaged = data / "images" / "im11.tif"  # its header is valid, so the initial checks pass
    tifffile.imwrite(damaged, tifffile.imread(damaged), compression="zlib")
    damaged.write_bytes(damaged.read_bytes()[:-900] + bytes(900))
    config = TINY_CONFIG | {"data": None, "val_fraction": 0, "shuffle": False, "global_batch_size": 6}
    schedule = write_schedule(tmp_path / "s.json", config)
    status, output = ranks(3).run_until_exit(
        run_cli_and_exit, "train", "-s", schedule, "-i", data, "-o", tmp_path, "-w", 1
    )
    assert status == 2 and f"error on rank 1: {damaged}" in output and "Traceback" not in output
