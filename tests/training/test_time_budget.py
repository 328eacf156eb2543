"""Fitting the length of a run to `max_minutes`, with a simulated clock."""

import json

import pytest
import torch

from cpn.distributed.communicator import Communicator
from cpn.training.schedulers import WarmupDecayLR
from cpn.training.time_budget import LengthController


def make_scheduler(total_steps, **arguments):
    return WarmupDecayLR(torch.optim.SGD([torch.zeros(1)], lr=1.0), total_steps, **arguments)


def take_step(scheduler):
    (rate,) = scheduler.get_last_lr()
    scheduler.optimizer.step()
    scheduler.step()
    return rate


@pytest.mark.parametrize("later_step_seconds", [0.1, 0.4, 0.03])
def test_run_ends_at_the_deadline_although_its_speed_changes_and_its_rates_can_be_repeated(later_step_seconds):
    scheduler, seconds, rates = make_scheduler(100_000), 0.0, []
    controller = LengthController(Communicator(), 100, 100_000, 2, scheduler.set_total_steps, lambda: seconds)
    while len(rates) < scheduler.total_steps:
        rates.append(take_step(scheduler))
        seconds += 0.1 if seconds < 60 else later_step_seconds
        controller.revise_length(len(rates), scheduler.total_steps)
    assert seconds == pytest.approx(100, rel=0.1)
    assert rates[20] == 1 and rates[-1] < 0.02 and rates[20:] == sorted(rates[20:], reverse=True)
    repeated = make_scheduler(len(rates), earlier_lengths=scheduler.earlier_lengths)
    assert [take_step(repeated) for _ in rates] == rates


def test_scheduler_of_fixed_length_gets_its_steps_from_an_estimate(train, capsys):
    directory = train(max_minutes=0.001, scheduler="CosineAnnealingLR")
    assert "start-up and validation alone" in "".join(capsys.readouterr())
    assert json.loads((directory / "config.json").read_text())["max_steps"] == 1
    assert len((directory / "metrics.csv").read_text().splitlines()) == 2
