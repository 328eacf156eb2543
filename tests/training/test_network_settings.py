"""The effect of each network setting."""

import pytest
import torch
from torch import nn
from training_helpers import CPU, build_tiny_network

from cpn.config.model_metadata import ModelMetadata
from cpn.models.network import compute_dense_maps
from cpn.models.proposals import propose_contours
from cpn.ops.windows import Window
from cpn.prediction.detectors.interface import LoadedModel, ProposalQuery
from cpn.prediction.detectors.torch_detector import TorchDetector
from cpn.prediction.segmenter import segment_array

IMAGE = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def compute_maps(image=IMAGE, **overrides):
    with torch.no_grad():
        return compute_dense_maps(build_tiny_network(**overrides).model.eval(), image)


def compute_proposals(**overrides):
    detector = TorchDetector(build_tiny_network(**overrides).model.eval(), CPU)
    return detector(IMAGE.permute(0, 2, 3, 1).numpy(), [ProposalQuery(Window.from_size((32, 32)), 0.0)])[0].proposals


def test_image_mean_and_std_standardise_the_input():
    squeezed = compute_maps(0.4 + 0.2 * IMAGE, image_mean=0.4, image_std=0.2)
    torch.testing.assert_close(squeezed.logits, compute_maps().logits)


def test_the_decoder_keys_choose_its_layers():
    def get_layer_types(**overrides):
        return {type(module).__name__ for module in build_tiny_network(**overrides).model.core.backbone.unet.modules()}

    wide = {"encoder_kwargs": {"base_channels": 32, "depth": 2}}
    baseline = get_layer_types()
    assert "LeakyReLU" in get_layer_types(decoder_activation="LeakyReLU") - baseline
    assert "ResBlock" in get_layer_types(decoder_block="ResBlock") - baseline
    assert "GroupNorm" in get_layer_types(decoder_group_norm=True, **wide) - baseline


def test_tweaks_set_attributes_on_all_layers_of_a_class():
    model = build_tiny_network(tweaks={"BatchNorm2d": {"momentum": 0.3}}).model
    assert {module.momentum for module in model.modules() if hasattr(module, "running_mean")} == {0.3}


def test_head_settings_determine_the_layer_shapes():
    network = build_tiny_network(
        head_form="fine", head_kernel_size=3, contour_head_channels=5, contour_head_stride=2,
        refinement_head_channels=6, refinement_head_stride=4, refinement_features="2", refinement_buckets=3,
    )  # fmt: skip
    contour, refinement = network.model.core.fourier_head.block[0], network.model.core.refinement_head.block
    assert (contour.out_channels, contour.kernel_size, network.grid) == (5, (3, 3), (8, 8))
    assert (refinement[0].in_channels, refinement[0].out_channels, refinement[0].stride) == (16, 6, (4, 4))
    assert refinement[4].out_channels == 2 * 3
    assert build_tiny_network(head_form="fine", contour_features="0").grid == (32, 32)


def test_refinement_steps_are_bounded_by_the_margin():
    model = build_tiny_network(refinement_iterations=2, refinement_margin=0.25).model.eval()
    nn.init.constant_(model.core.refinement_head.block[4].bias, 100)
    maps = compute_dense_maps(model, IMAGE)
    first, second = propose_contours(model, maps, (32, 32), torch.tensor([[136]]), torch.zeros(1, 4)).refined
    assert (maps.refinement_field == 0.25).all() and (second - first.round() == 0.25).all()
    assert compute_maps(refinement=False).refinement_field is None


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_refinement_interpolation_enlarges_a_strided_field(mode):
    model = build_tiny_network(refinement_head_stride=4, refinement_interpolation=mode).model.eval()
    coarse = []
    model.core.refinement_head.block[4].register_forward_hook(lambda module, inputs, output: coarse.append(output))
    field = compute_dense_maps(model, IMAGE).refinement_field
    expected = nn.functional.interpolate(model.core.refinement_head.activation(coarse[0]), (32, 32), mode=mode)
    torch.testing.assert_close(field, expected)


def test_order_and_samples_are_the_sizes_of_a_contour():
    assert build_tiny_network(order=7).model.core.fourier_head.block[4].out_channels == 4 * 7
    assert compute_proposals(samples=20).contours.shape[1:] == (20, 2)


def test_the_uncertainty_keys_rank_and_filter_proposals():
    baseline, ranked = (
        compute_proposals(uncertainty_head=True),
        compute_proposals(uncertainty_head=True, uncertainty_nms=True),
    )
    certainty = 1 - baseline.uncertainty.mean(1)
    assert (baseline.weights == baseline.scores).all() and ranked.weights == pytest.approx(baseline.scores * certainty)
    middle = float(certainty.mean())
    filtered = compute_proposals(uncertainty_head=True, certainty_thresh=middle)
    assert 0 < len(filtered.scores) < len(baseline.scores) and (1 - filtered.uncertainty.mean(1) >= middle - 1e-6).all()


def test_the_thresholds_decide_how_many_objects_remain():
    def count_objects(**overrides):
        network = build_tiny_network(**overrides)
        nn.init.constant_(network.model.core.fourier_head.block[4].bias[:4:3], 3)  # circles, which overlap
        model = LoadedModel(TorchDetector(network.model.eval(), CPU), ModelMetadata(thresholds=network.thresholds))
        return len(segment_array(model, IMAGE[0].permute(1, 2, 0).numpy()).scores)

    assert (
        count_objects(score_thresh=0.99)
        == 0
        < count_objects(score_thresh=0, nms_thresh=0.1)
        < count_objects(score_thresh=0, nms_thresh=0.9)
    )


def test_pixel_head_adds_a_map_and_enables_flow_decoding():
    assert compute_maps().pixels is None and compute_maps(pixel_head=True).pixels.shape[1] == 4
    assert build_tiny_network(pixel_head=True).thresholds == (0.5, 0.5, True)
    assert build_tiny_network(pixel_head=True, nms_thresh=0.2).thresholds == (0.5, 0.2, True)
