"""`--backend horovod` on two real ranks. `make horovod` builds the library and runs these tests."""

import signal
import sys
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
from helpers import TINY_CONFIG, read_csv_rows
from step_helpers import compute_gradients

import cpn
from cpn.distributed.communicator import get_communicator
from cpn.models.celldetection_import import cd

needs_horovod = pytest.mark.skipif(find_spec("horovod") is None, reason="`make horovod` builds Horovod")
CONFIG = TINY_CONFIG | {"ema": 0.9, "steps_per_epoch": 3, "head_dropout": 0, "bucket_cap_mb": 0.01}


def test_missing_horovod_gives_installation_instructions(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "horovod.torch", None)
    assert "make horovod" in cli("train", "-s", tiny, "-o", tmp_path / "out", "--backend", "horovod", status=2)
    assert not list(tmp_path.rglob("run.json"))


def compute_horovod_gradients(**overrides):
    with patch.object(torch.distributed, "init_process_group", None):
        return compute_gradients(backend="horovod", **overrides)


@needs_horovod
@pytest.mark.parametrize("overrides", [{}, {"bucket_cap_mb": 0.01}, {"bucket_cap_mb": 0.01, "accumulate": 3}])
def test_losses_gradients_and_statistics_match_the_default_backend(ranks, overrides):
    expected = ranks(2).run(compute_gradients, **overrides)[0]
    for actual in ranks(2).run(compute_horovod_gradients, **overrides):
        torch.testing.assert_close(actual, expected, rtol=1e-7, atol=1e-9)


def train_with_factories(output):
    """Train with factories that give each rank different weights and optimiser state. Return both after training."""
    rank, created = get_communicator().rank, {}

    def make_model(_):
        torch.manual_seed(rank)
        return cd.models.CpnU22(
            3, order=4, samples=32, backbone_kwargs={"backbone_kwargs": TINY_CONFIG["encoder_kwargs"]}
        )

    def make_optimiser(parameters, _):
        created["optimiser"] = optimiser = torch.optim.SGD(parameters, lr=0.001 * (1 + rank), momentum=0.9)
        for parameter in parameters:
            optimiser.state[parameter]["momentum_buffer"] = torch.full_like(parameter, float(rank))
        return optimiser

    cpn.train(CONFIG | {"epochs": 1}, output_path=output, backend="horovod", model=make_model, optimizer=make_optimiser)
    return created["optimiser"].param_groups[0]["params"], created["optimiser"].state_dict()["state"]


@needs_horovod
def test_all_ranks_start_from_the_weights_and_optimiser_state_of_rank_zero(ranks, tmp_path):
    torch.testing.assert_close(*ranks(2).run(train_with_factories, tmp_path), rtol=0, atol=0)


def run_train(config, output, backend, stop_after=None):
    def on_epoch(row):
        if row["epoch"] == stop_after:
            signal.raise_signal(signal.SIGUSR1)

    try:
        return cpn.train(config, output_path=output, name="run", backend=backend, on_epoch=on_epoch).folder
    except cpn.RunError as error:
        return type(error).__name__, str(error)


@needs_horovod
def test_run_stops_validates_and_resumes_on_either_backend(ranks, tmp_path):
    config, pool = CONFIG | {"epochs": 5}, ranks(2)
    for backend, epoch in (("horovod", 1), ("gloo", 3)):
        assert [error_name for error_name, _ in pool.run(run_train, config, tmp_path / "mixed", backend, epoch)] == [
            "Stopped"
        ] * 2
    mixed = pool.run(run_train, config, tmp_path / "mixed", "horovod")[0]
    uninterrupted = pool.run(run_train, config, tmp_path / "uninterrupted", "gloo")[0]
    actual, expected = (
        [float(row[key]) for row in read_csv_rows(run_directory / "metrics.csv") for key in ("step", "loss", "val_f1")]
        for run_directory in (mixed, uninterrupted)
    )
    assert actual == pytest.approx(expected, rel=1e-3)
    assert (mixed / "logs/rank-0.log").read_text().count("(horovod, ") == 2


@needs_horovod
@pytest.mark.parametrize(("key", "value"), [("cuda_graph", True), ("gradient_compression", "bf16")])
def test_unsupported_settings_are_rejected_before_training(ranks, tmp_path, key, value):
    for error_name, message in ranks(2).run(run_train, CONFIG | {key: value}, tmp_path, "horovod"):
        assert error_name == "InputError" and key in message
    assert not list(tmp_path.rglob("run.json"))


def fail_on_the_first_rank(output):
    cpn.train(CONFIG, output_path=output, backend="horovod", on_epoch=lambda _: 1 / 0)


@needs_horovod
def test_one_failure_ends_the_job(ranks, tmp_path):
    status, output = ranks(2).run_until_exit(fail_on_the_first_rank, tmp_path)
    assert status == 1 and "error on rank 0" in output and "ZeroDivisionError" in output
