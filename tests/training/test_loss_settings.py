"""The effect of each loss parameter, tested through identities between the losses."""

import math

import pytest
import torch
from training_helpers import build_tiny_step


def compute_step_losses(**overrides):
    step_runner, batches = build_tiny_step(box_confidence=False, **overrides)
    with torch.no_grad():
        torch.nn.init.zeros_(step_runner.model.core.score_head.block[4].weight)  # every score is 0.5
        torch.nn.init.zeros_(step_runner.model.core.score_head.block[4].bias)
    return {
        name.removeprefix("loss_"): float(value)
        for name, value in step_runner.accumulate_gradients(batches[:1]).items()
    }


@pytest.fixture(scope="module")
def default_losses():
    return compute_step_losses()


def test_focal_alpha_weights_the_classes_and_gamma_scales_both():
    focal = compute_step_losses(loss_classification="focal", loss_focal_alpha=0.25, loss_focal_gamma=3)
    assert focal["score"] == pytest.approx(math.log(2) * 0.5**3 * (1 * 0.25 + 2 * 0.75), rel=1e-4)


def test_tversky_alpha_and_beta_weigh_the_errors_and_gamma_is_the_exponent():
    def compute_odds(alpha, beta):
        loss = compute_step_losses(loss_classification="tversky", loss_tversky_alpha=alpha, loss_tversky_beta=beta)[
            "score"
        ]
        return loss / (1 - loss)

    false_positives, false_negatives = compute_odds(1, 0), compute_odds(0, 1)
    assert false_negatives == pytest.approx(1, abs=0.1)  # every score is 0.5
    assert false_positives > 2  # most pixels are background
    both = 0.5 * false_positives + 0.5 * false_negatives
    powered = compute_step_losses(loss_classification="focal-tversky", loss_tversky_gamma=2)["score"]
    assert powered == pytest.approx((both / (1 + both)) ** 2, rel=1e-3)


def test_smooth_l1_is_squared_below_its_beta_and_linear_above(default_losses):
    squared = compute_step_losses(loss_regression="mse")["contour"]
    assert compute_step_losses(loss_regression="smooth-l1", loss_regression_beta=1e3)["contour"] == pytest.approx(
        squared / 2e3, rel=1e-3
    )
    assert compute_step_losses(loss_regression="smooth-l1", loss_regression_beta=1e-4)["contour"] == pytest.approx(
        default_losses["contour"], rel=1e-3
    )
    assert compute_step_losses(loss_regression="mse")["fourier"] == default_losses["fourier"]


def test_weights_scale_their_term_and_no_iou_drops_it(default_losses):
    changed = compute_step_losses(loss_weights={"contour": 3.0}, loss_iou=None)
    assert changed["contour"] == pytest.approx(2 * default_losses["contour"])
    assert changed["location"] == default_losses["location"]
    assert "iou" in default_losses and "iou" not in changed


def test_uncertainty_factor_is_the_deviation_in_pixels():
    def compute_loss(factor):
        step_runner, batches = build_tiny_step(uncertainty_head=True, uncertainty_factor=factor)
        # This bias predicts circles, which overlap the cells.
        torch.nn.init.constant_(step_runner.model.core.fourier_head.block[4].bias[:4:3], 3)
        return float(step_runner.accumulate_gradients(batches[:1])["loss_uncertainty"])

    # If the deviation far exceeds the errors, the loss is its logarithm, so equal ratios give equal increases.
    first, second, third = compute_loss(1e3), compute_loss(1e4), compute_loss(1e5)
    assert third - second == pytest.approx(second - first, rel=1e-2) and second > first
