"""The capturable Adam update equals torch's Adam."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR

from cpn.training.optimisers import ScheduledOptimiser


def run_adam_steps(optimiser_class, capturable, first_fused=True):
    """Run one step per entry of `capturable`, each from the saved state of the previous one. The third is skipped."""
    torch.manual_seed(0)
    kernel = torch.randn(4, 3, 3, 3).contiguous(memory_format=torch.channels_last)
    parameters, state = [nn.Parameter(kernel), nn.Parameter(torch.randn(5))], None
    for step, is_capturable in enumerate(capturable):
        optimiser = optimiser_class(parameters, weight_decay=0.1, fused=first_fused or step > 0)
        scheduled = ScheduledOptimiser(optimiser, lambda o, length: OneCycleLR(o, 0.1, length), True, 10)
        if state is not None:
            scheduled.load_state_dict(state)
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter) * (torch.nan if step == 2 else 1)
        scheduled.prepare_step(is_capturable)
        with torch.no_grad():
            scheduled.step(skip=torch.tensor(step == 2))
        scheduled.on_step_end()
        state = copy.deepcopy(scheduled.state_dict())
    return parameters, state["optimizer"]["state"]


@pytest.mark.parametrize("optimiser_class", [torch.optim.Adam, torch.optim.AdamW])
def test_capturable_adam_matches_torch_in_schedule_skipped_steps_and_state(optimiser_class):
    expected = run_adam_steps(optimiser_class, [False] * 6)
    torch.testing.assert_close(run_adam_steps(optimiser_class, [True] * 6), expected)
    torch.testing.assert_close(run_adam_steps(optimiser_class, [False, True, True, False, True, False]), expected)


def test_unfused_state_resumes_with_fused_kernels():
    expected = run_adam_steps(torch.optim.Adam, [False] * 6)
    torch.testing.assert_close(run_adam_steps(torch.optim.Adam, [True] + [False] * 5, first_fused=False), expected)
