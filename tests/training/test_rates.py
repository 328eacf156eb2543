import numpy as np
import pytest
import torch
from helpers import read_scalars

from cpn import Config, InputError
from cpn.config.settings import resolve_config
from cpn.training.optimisers import ScheduledOptimiser, make_optimiser, make_scheduler


@pytest.mark.parametrize("on_step", [True, False])
def test_the_rate_warms_up_and_drops_at_the_milestones(train, on_step):
    scheduler = {"WarmupMultiStepLR": {"warmup_steps": 2, "warmup_factor": 0.2, "gamma": 0.5}}
    run_directory = train(
        scheduler=scheduler,
        scheduler_milestones_as_fractions=[0.5, 0.75],
        scheduler_on_step=on_step,
        lr=0.01,
        log_frequency=1,
        epochs=2 if on_step else 8,
        steps_per_epoch=4 if on_step else 2,
        val_frequency=9,
    )
    expected = np.repeat([0.002, 0.006, 0.01, 0.01, 0.005, 0.005, 0.0025, 0.0025], 1 if on_step else 2)
    assert [value for _, value in read_scalars(run_directory, "train/lr")] == pytest.approx(expected)


def collect_learning_rates(scheduler, length):
    config = resolve_config(Config(scheduler=scheduler, lr=0.01))
    base_optimiser = make_optimiser([torch.nn.Parameter(torch.zeros(1))], config)
    optimiser = ScheduledOptimiser(
        base_optimiser, lambda *_: make_scheduler(base_optimiser, config, length), True, length
    )
    rates = []
    for _ in range(length):
        rates.append(optimiser.lr)
        optimiser.on_step_end()
    return rates


@pytest.mark.parametrize(("fraction", "length", "peak"), [(0.1, 10, 0), (0.5, 2, 0), (0.1, 20, 1)])
def test_one_cycle_peaks_at_the_expected_step_with_an_empty_phase(fraction, length, peak):
    rates = collect_learning_rates({"OneCycleLR": {"pct_start": fraction}}, length)
    assert (np.argmax(rates), max(rates)) == (peak, pytest.approx(0.01))


def test_one_cycle_may_rise_for_the_whole_run():
    assert (np.diff(collect_learning_rates({"OneCycleLR": {"pct_start": 1.0}}, 5)[:4]) > 0).all()


def test_scheduler_error_names_the_scheduler():
    with pytest.raises(InputError, match="StepLR fails when it is stepped"):
        collect_learning_rates({"StepLR": {"step_size": 1, "gamma": "half"}}, 3)
