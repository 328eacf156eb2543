"""A captured step trains as the eager one does. tests/distributed/devices replays one on the fake GPU."""

import pytest
import torch
from step_helpers import ALL_STEP_OPTIONS, CPU, CUDA, force_multi_rank_path, train_on_changing_batches

from cpn.distributed import process_group
from cpn.distributed.communicator import get_communicator
from cpn.training.step import GRAPH_WARM_UP_STEPS
from cpn.training.trial import TrainingTrial
from cpn.utils.errors import InputError


def train_on_ranks(overrides):
    communicator = get_communicator()
    with process_group.open_process_group(communicator, "gloo", CPU):
        trial = TrainingTrial(ALL_STEP_OPTIONS | overrides, CPU, communicator.rank)
        for step in range(GRAPH_WARM_UP_STEPS + 2):
            trial.batch = trial.make_batch(2 * step + communicator.rank)
            trial.run_step()
    step_runner = trial.step_runner
    return [
        step_runner.model.state_dict(),
        step_runner.eval_model.state_dict(),
        step_runner.state_dict()["optimizer"]["state"],
    ]


def test_captured_step_matches_ddp_on_two_ranks(ranks):
    eager, captured = (ranks(2).run(train_on_ranks, {"bucket_cap_mb": 0.005, "cuda_graph": on}) for on in (False, True))
    torch.testing.assert_close([*eager, captured[0]], [*captured, captured[1]], rtol=0, atol=0)


@pytest.mark.parametrize(
    "overrides",
    [
        {"optimizer": "SGD"},
        {"optimizer": {"Adam": {"amsgrad": True}}},
        {"proposals_per_image": None},
        {"sync_batch_norm": False, "tweaks": {"BatchNorm2d": {"momentum": None}}},
    ],
)
def test_uncapturable_settings_are_rejected(overrides):
    with pytest.raises(InputError, match="cuda_graph"):
        TrainingTrial(overrides | {"cuda_graph": True}, CPU)


def test_captured_loss_and_gradient_match_the_eager_step():
    torch.testing.assert_close(
        *(TrainingTrial({"cuda_graph": flag}, CPU).compute_loss_and_gradient() for flag in (False, True))
    )


@pytest.mark.gpu
@pytest.mark.parametrize("overrides", [{"amp": False}, {"amp": True}, {"amp": "fp16"}, {"optimizer": "AdamW"}])
def test_a_cuda_graph_with_nccl_gives_the_eager_weights(overrides):
    """Atomic additions are nondeterministic, so a second eager run sets the tolerance."""
    weight_changes = []
    with force_multi_rank_path(CUDA):
        for flag in (False, False, True):
            run = train_on_changing_batches(ALL_STEP_OPTIONS | overrides | {"cuda_graph": flag}, CUDA)
            assert run["reports"][GRAPH_WARM_UP_STEPS + 1]["skipped_steps"] == 1
            weight_changes.append(
                torch.cat([(run["model"][name] - start).flatten() for name, start in run["start"].items()])
            )
    eager, eager_repeat, graphed = weight_changes
    assert (graphed - eager).norm() < 3 * (eager_repeat - eager).norm() + 0.05 * eager.norm()
