"""The effect of each setting of the training step."""

import pytest
import torch
from training_helpers import build_tiny_step, load_run_weights

from cpn.models.batchnorm import AnyBatchNorm
from cpn.training.step import StepRunner


def compute_flat_gradient(step_runner, batches):
    step_runner.accumulate_gradients(batches)
    return torch.cat([p.grad.flatten() for p in step_runner.model.parameters() if p.grad is not None])


def flatten_parameters(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


@pytest.mark.parametrize(("amp", "dtype"), [(True, torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_amp_is_the_type_of_the_convolutions_and_fp16_has_a_scaler(amp, dtype):
    step_runner, batches = build_tiny_step(amp=amp)
    dtypes = []
    first = next(module for module in step_runner.model.modules() if isinstance(module, torch.nn.Conv2d))
    first.register_forward_hook(lambda module, inputs, output: dtypes.append(output.dtype))
    assert step_runner(batches[:1], 0)["loss"].isfinite()
    assert dtypes == [dtype] and step_runner.scaler.is_enabled() == (amp == "fp16")


def test_ema_is_the_decay_of_the_moving_average():
    step_runner, batches = build_tiny_step(ema=0.75)
    before = flatten_parameters(step_runner.model)
    step_runner(batches[:1], 1000)
    torch.testing.assert_close(
        flatten_parameters(step_runner.eval_model), 0.75 * before + 0.25 * flatten_parameters(step_runner.model)
    )
    assert not torch.allclose(before, flatten_parameters(step_runner.model))


def test_clip_grad_norm_bounds_the_length_of_a_step():
    step_runner, batches = build_tiny_step(optimizer="SGD", lr=1.0, clip_grad_norm=0.5)
    before = flatten_parameters(step_runner.model)
    assert step_runner(batches[:1], 0)["grad_norm"] > 1
    assert (flatten_parameters(step_runner.model) - before).norm() == pytest.approx(0.5, rel=1e-3)


def test_accumulate_averages_the_gradients_of_that_many_batches(train, monkeypatch):
    step_runner, batches = build_tiny_step()
    separate = [compute_flat_gradient(step_runner, [batch]) for batch in batches]
    torch.testing.assert_close(
        compute_flat_gradient(step_runner, batches), (separate[0] + separate[1]) / 2, rtol=1e-3, atol=1e-5
    )
    sizes, step = [], StepRunner.__call__

    def record_batch_sizes(self, batches, step_index):
        sizes.append([len(batch["image"]) for batch in batches])
        return step(self, batches, step_index)

    monkeypatch.setattr(StepRunner, "__call__", record_batch_sizes)
    train(accumulate=2, max_steps=1, writer_kwargs=None)
    assert sizes == [[2, 2]]


@pytest.mark.parametrize("probability", [0, 0.5])
def test_head_dropout_makes_a_pass_random(probability):
    step_runner, batches = build_tiny_step(head_dropout=probability)
    assert {module.p for module in step_runner.model.modules() if isinstance(module, torch.nn.Dropout2d)} == {
        probability
    }
    assert torch.equal(
        compute_flat_gradient(step_runner, batches[:1]), compute_flat_gradient(step_runner, batches[:1])
    ) == (probability == 0)


@pytest.mark.parametrize("synchronised", [True, False])
def test_sync_batch_norm_chooses_the_layer_that_spans_ranks(synchronised):
    norms = [
        module
        for module in build_tiny_step(sync_batch_norm=synchronised)[0].model.modules()
        if isinstance(module, AnyBatchNorm)
    ]
    assert norms and all((type(norm) is not torch.nn.BatchNorm2d) == synchronised for norm in norms)


def test_the_seed_fixes_a_run_and_deterministic_holds_only_during_it(train):
    flags = []
    short = {"max_steps": 1, "writer_kwargs": None}
    options = {"on_epoch": lambda _: flags.append(torch.are_deterministic_algorithms_enabled())}
    first, second = (load_run_weights(train(name, options=options, deterministic=True, **short)) for name in "ab")
    other = load_run_weights(train("c", options=options, deterministic=False, seed=2, **short))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(first["core.score_head.block.0.weight"], other["core.score_head.block.0.weight"])
    assert flags == [True, True, False]
