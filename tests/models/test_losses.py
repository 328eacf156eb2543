"""The losses, against celldetection's, and the teacher rules."""

import copy

import numpy as np
import pytest
import torch
from helpers import make_disc
from loss_helpers import (
    STOCK_SETTINGS,
    build_test_network,
    compute_batch_losses,
    make_stock_target_generator,
    make_test_sample,
)
from torch import nn

from cpn.data.loader import collate_samples
from cpn.data.synthetic import synthetic_cells
from cpn.data.targets import TeacherScores
from cpn.models.celldetection_import import cd


@pytest.mark.parametrize(
    "overrides",
    [
        {"uncertainty_head": True, "refinement_buckets": 6},
        {"head_form": "fine", "contour_head_stride": 2, "order_weights": False, "loss_iou": "log-giou"},
        {"head_form": "fine", "head_kernel_size": 3},
        {"refinement": False, "classes": 4, "loss_iou": "iou", "loss_regression": "smooth-l1"},
        {"model": "CpnResNet18FPN", "encoder_kwargs": {"base_channel": 8}, "backbone_kwargs": {"fpn_channels": 8}},
        {"model": "CpnResNet18UNet", "encoder_kwargs": {"base_channel": 8}, "head_form": "fine", "image_mean": 0.4},
        {"model": "CpnTimmUNet", "encoder_kwargs": None, "backbone_kwargs": {"model_name": "test_resnet"}},
        {"contour_features": ["1", "encoder.1"], "loss_regression": "mse", "loss_classification": "focal"},
    ],
    ids=lambda overrides: "-".join(overrides),
)
def test_each_loss_and_gradient_matches_celldetection(overrides):
    network = build_test_network(**STOCK_SETTINGS | overrides)
    config, model = network.config, network.model
    with torch.no_grad():  # proposals of a plausible size, so that the box losses apply
        model.core.fourier_head.block[4].bias[[0, 3]] = 2.0
    stock = getattr(cd.models, config.model)(**copy.deepcopy(network.architecture.kwargs))
    stock.load_state_dict(model.state_dict())
    stock.eval().training = True
    regression = {"l1": nn.L1Loss, "mse": nn.MSELoss, "smooth-l1": nn.SmoothL1Loss}[config.loss_regression]
    stock.objectives.update({name: regression() for name in ("location", "contour", "refinement")}, boxes=nn.L1Loss())
    stock.objectives["iou"] = cd.models.IoULoss(
        "giou" in config.loss_iou, "log" if "log" in config.loss_iou else "linear", 1.0
    )
    if config.loss_classification == "focal":
        stock.objectives["score"] = cd.models.SigmoidFocalLoss()

    samples, references = [], []
    for seed in range(2):
        _, labels, class_ids = synthetic_cells(seed, 64, config.classes)
        samples.append(
            make_test_sample(network, labels[..., None], seed, classes=(np.arange(1, len(class_ids) + 1), class_ids))
        )
        generator = make_stock_target_generator(labels, config)
        generator._sampling = samples[-1]["sampling"]
        per_object = {
            "fourier": generator.fourier,
            "locations": generator.locations,
            "sampled_contours": generator.sampled_contours,
            "classes": class_ids,
        }
        padded = {name: np.pad(v, [(0, 20 - len(v))] + [(0, 0)] * (v.ndim - 1)) for name, v in per_object.items()}
        references.append(padded | {"labels": generator.reduced_labels, "sampling": generator.sampling})
    targets = {name: torch.tensor(np.stack([r[name] for r in references])).float() for name in references[0]}
    expected = stock(collate_samples(samples)["image"].contiguous(), targets)
    actual_losses = compute_batch_losses(network, samples)

    expected_losses = {name: value for name, value in expected["losses"].items() if value is not None}
    assert all(value > 0 for value in expected_losses.values())
    torch.testing.assert_close(actual_losses, expected_losses, rtol=1e-3, atol=1e-5)
    sum(actual_losses.values()).backward()
    expected["loss"].backward()
    for (name, parameter), reference in zip(model.named_parameters(), stock.parameters(), strict=True):
        if parameter.requires_grad:
            assert (parameter.grad - reference.grad).norm() <= 0.02 * reference.grad.norm() + 1e-5, name
        else:
            assert reference.grad is None


@pytest.mark.parametrize("loss_types", ["bce", "focal,tversky", "focal-tversky"])
def test_empty_crops_single_pixels_and_fragments_give_finite_gradients(loss_types):
    network = build_test_network(uncertainty_head=True, loss_classification=loss_types, loss_iou="log-iou")
    labels = np.zeros((32, 32, 1), np.int64)
    empty = make_test_sample(network, labels)
    labels[3, 3], labels[10:14, 2:6], labels[10:14, 20:24], labels[20, 4:30], labels[28:] = 5, 2**40, 2**40, 9, -1
    irregular = make_test_sample(network, labels)
    assert (
        len(np.unique(irregular["locations"][irregular["valid"]], axis=0)) == 4
        and (irregular["classes"][14:] == -1).all()
    )
    for samples in ([empty], [irregular, empty]):
        network.model.zero_grad()
        sum(compute_batch_losses(network, samples, training=True).values()).backward()
        assert all(parameter.grad.isfinite().all() for parameter in network.model.parameters())


def test_padding_changes_neither_losses_nor_batch_statistics():
    labels = synthetic_cells(1, 32)[1][..., None]
    results = []
    for count in (None, 300):
        network = build_test_network(proposals_per_image=count, head_dropout=0)
        results.append(
            (
                compute_batch_losses(network, [make_test_sample(network, labels)], training=True),
                dict(network.model.named_buffers()),
            )
        )
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("loss_type", ["tversky", "focal-tversky", "bce", "focal"])
def test_score_losses_are_low_only_for_correct_logits(loss_type):
    network = build_test_network(loss_classification=loss_type, box_confidence=False)
    sample = make_test_sample(network, synthetic_cells(1, 32)[1][..., None])
    scores = []
    for sign in (1, -1):
        logits = sign * torch.tensor(np.where(sample["classes"] > 0, 9.0, -9.0)).float()[None, None]
        with network.model.core.score_head.register_forward_hook(lambda *_, logits=logits: logits):
            scores.append(compute_batch_losses(network, [sample])["score"])
    assert scores[0] < 0.02 and scores[1] > 0.8


def test_class_loss_weights_classes_equally_and_ignores_the_background_logit():
    network = build_test_network(classes=4)
    labels = (make_disc(32, 12, 12, 10) + 2 * make_disc(32, 27, 27, 3))[..., None]
    sample = make_test_sample(network, labels, classes=(np.array([1, 2]), np.array([1, 3])))
    for background_logit in (-5.0, 5.0):
        logits = torch.tensor([background_logit, *np.log([0.7, 0.2, 0.1])]).float().view(1, 4, 1, 1)
        logits = logits.expand(1, 4, *network.grid)
        with network.model.core.score_head.register_forward_hook(lambda *_, logits=logits: logits):
            loss = compute_batch_losses(network, [sample])["classes"]
        assert loss.item() == pytest.approx(-30 * np.log([0.7, 0.1]).mean(), rel=1e-4)


def test_box_confidence_uses_the_box_iou_as_score_target():
    gradients = []
    for confidence in (False, True):
        network = build_test_network(box_confidence=confidence, loss_weights={"score_bg": 0})
        compute_batch_losses(network, [make_test_sample(network, make_disc(32, 16, 16, 12)[..., None] * 1)])[
            "score"
        ].backward()
        gradients.append(network.model.core.score_head.block[4].bias.grad)
    assert gradients[0] < 0 < gradients[1]  # an untrained box is far too small


class TestTeacherRules:
    labels = (make_disc(32, 16, 16, 8) * 2)[..., None]

    def compute_losses(self, score=1.0, background=0.0, teacher=0.0, student=0.8, human=False, **settings):
        network = build_test_network(uncertainty_head=True, **settings)
        output_layer = network.model.core.uncertainty_head.block[4]
        output_layer.weight.data.zero_()
        output_layer.bias.data = torch.logit(torch.tensor(student).expand(4))
        teacher_scores = TeacherScores(
            np.float32([0, score]), np.float32([[1] * 4, [teacher] * 4]), np.full((32, 32), background, np.float32)
        )
        return compute_batch_losses(
            network, [make_test_sample(network, self.labels, teacher_scores=None if human else teacher_scores)]
        )

    def test_confident_pseudo_labels_equal_manual_labels(self):
        torch.testing.assert_close(self.compute_losses(), self.compute_losses(human=True))

    def test_objects_train_the_score_from_a_score_of_0_9(self):
        overrides = {"loss_weights": {"score_bg": 0}}
        assert (
            self.compute_losses(score=0.89, **overrides)["score"]
            == 0
            < self.compute_losses(score=0.9, **overrides)["score"]
        )
        assert self.compute_losses(score=0.6, pseudo_fg_score=0.5, **overrides)["score"] > 0
        assert self.compute_losses(score=0.89)["contour"] > 0

    def test_background_trains_the_score_up_to_a_map_of_0_1(self):
        overrides = {"loss_weights": {"score_fg": 0}}
        assert (
            self.compute_losses(background=0.11, **overrides)["score"]
            == 0
            < self.compute_losses(background=0.1, **overrides)["score"]
        )
        assert self.compute_losses(background=0.2, pseudo_bg_score=0.3, **overrides)["score"] > 0

    @pytest.mark.parametrize(
        ("case", "counts"),
        [
            ({"student": [0.8, 0.8, 0.45, 0.8]}, False),
            ({"student": 0.45, "pseudo_min_uncertainty": 0.4}, True),
            ({"teacher": 0.75}, False),
            ({"teacher": 0.65}, True),
            ({"teacher": 0.75, "pseudo_uncertainty_margin": 0.01}, True),
            ({"student": 0.1, "human": True}, True),
        ],
    )
    def test_shapes_train_only_where_the_student_is_less_certain(self, case, counts):
        losses = self.compute_losses(**{"pseudo_min_uncertainty": 0.5, "pseudo_uncertainty_margin": 0.1} | case)
        assert [bool(losses[name] > 0) for name in ("fourier", "location", "contour", "refinement", "boxes")] == [
            counts
        ] * 5
