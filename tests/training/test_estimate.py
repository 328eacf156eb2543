"""The estimate of a dry run, and the time limit that `cpn submit` derives from it."""

import itertools
import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import TINY_CONFIG, write_schedule
from training_helpers import build_tiny_network

import cpn
from cpn.training import profiling, setup
from cpn.training.estimate import RunEstimate

GPU_ESTIMATE = RunEstimate(
    device_name="A100",
    rank_count=4,
    thread_count=2,
    worker_count=6,
    step_count=7000,
    crops_per_step=24,
    batch_fraction=1,
    step_seconds=0.5,
    loader_seconds=2.4,
    warm_up_seconds=40,
    validation_seconds=60,
    peak_memory_gib=9.5,
    cache_gib=2,
)


@pytest.fixture
def counting_clock(monkeypatch):
    """Make each timed block of a dry run take one second."""
    monkeypatch.setattr(setup, "estimate_run", partial(profiling.estimate_run, clock=itertools.count().__next__))


@pytest.mark.parametrize(
    ("changes", "seconds_per_step", "device_count", "text"),
    [
        ({}, 0.5, 4, "Loader: keeps up"),
        ({"worker_count": 2}, 1.2, 4, "Use -w 5"),
        ({"worker_count": 0}, 2.9, 4, "83% of each step"),
        ({"device_name": None}, 1.7, 8, "Unknown without a GPU"),
    ],
)
def test_duration_depends_on_the_slower_of_step_and_loader(changes, seconds_per_step, device_count, text):
    estimate = replace(GPU_ESTIMATE, **changes)
    assert estimate.total_seconds == pytest.approx(100 + 7000 * seconds_per_step)
    assert estimate.device_hours == pytest.approx(estimate.total_seconds * device_count / 3600)
    assert text in estimate.describe()


def test_dry_run_counts_all_steps_and_validations(counting_clock, capsys):
    estimate = cpn.train(TINY_CONFIG | {"epochs": 5, "val_frequency": 2}, dry_run=True, workers=0).estimate
    assert (estimate.step_count, estimate.loader_seconds) == (20, 4)
    assert estimate.validation_seconds == 3 * 5  # five images after the epochs 2, 4 and 5
    assert estimate.peak_memory_gib > 0.1 and estimate.cache_gib > 0
    assert estimate.describe() in capsys.readouterr().out


def test_large_batch_is_extrapolated_on_cpus(counting_clock, monkeypatch):
    complete = cpn.train(TINY_CONFIG, dry_run=True, workers=0).estimate
    monkeypatch.setattr(profiling, "_MAX_HOST_BATCH_PIXELS", 2 * 32 * 32)
    extrapolated = cpn.train(TINY_CONFIG, dry_run=True, workers=0).estimate
    assert extrapolated.step_seconds == 2 * complete.step_seconds and "from 50% of a batch" in extrapolated.describe()


def test_dry_run_restores_the_weights_of_a_user_model():
    model = build_tiny_network().model
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    cpn.train(TINY_CONFIG, dry_run=True, workers=0, model=lambda _: model)
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_dry_run_on_two_ranks():
    estimate = cpn.train(TINY_CONFIG, dry_run=True, workers=0, nproc=2).estimate
    assert (estimate.rank_count, estimate.crops_per_step, estimate.step_count) == (2, 2, 8)


@pytest.mark.parametrize(
    ("epochs", "options", "expected"),
    [
        # On each of two ranks, an epoch has 3 steps of 1/3 s and 2 crops of 1 s, and validates 5 images of 1 s.
        ([2, 399], ["--gpus", 0, "--nodes", 2], "02:15:00"),
        (10**5, ["--gpus", 0], "12:00:00"),
        (2, ["--gpus", 0, "--time", "12:00:00"], "12:00:00"),
        (2, ["--gpus", 1], "12:00:00"),
    ],
)
def test_submit_derives_the_time_limit(tmp_path, cli, counting_clock, monkeypatch, epochs, options, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    schedule = write_schedule(tmp_path / "grid.json", TINY_CONFIG | {"steps_per_epoch": None}, epochs=epochs)
    script = cli("submit", "-s", schedule, "-o", tmp_path, "--print", "-w", 0, *options)
    assert script.startswith("#!/bin/bash") and re.search("--time=(.*)", script)[1] == expected
