"""The loss of a batch, and `Objective`, the network with that loss.

Each term is a sum over masked pixels, divided by their count over all ranks.
"""

import math
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cpn.config.settings import Config, ResolvedConfig
from cpn.distributed import process_group
from cpn.models.network import DenseMaps, compute_dense_maps
from cpn.models.padding import ReplicatePadding
from cpn.models.proposals import Proposals, propose_contours, to_boxes, to_contours
from cpn.ops.diameters import SIZE_BINS, SIZE_STEP

_EPSILON = 1e-8
#: The weights of the pixel and size losses relative to the contour losses, which are in pixels and therefore larger.
_PIXEL_WEIGHT, _SIZE_WEIGHT = 150.0, 8.0
#: The weight of the flow loss relative to that of the pixel head's two logits.
_FLOW_WEIGHT = 3.0


class Targets(NamedTuple):
    """The loss targets for B crops, each with an h x w score map and P sampled foreground pixels."""

    #: B x h x w: 0 for background, a class from 1 for foreground, -1 where the score is not trained.
    classes: Tensor
    #: B x P: flat indices into that map, and which of them are not padding.
    pixels: Tensor
    valid: Tensor
    #: B x P x order x 4 and B x P x 2: the contour of each pixel's object.
    fourier: Tensor
    locations: Tensor
    #: B x S: the contour parameters, from 0 to 1, at which contours are compared.
    sampling: Tensor
    #: B x P x 4: the teacher's uncertainty; and B: which crops are pseudo-labelled.
    teacher_uncertainty: Tensor
    pseudo: Tensor
    #: B x K counts from the loader, which are summed in the all-reduce of the loss.
    counters: Tensor
    #: For a pixel head. B x H x W: 0 in the background, 1 in an object, 2 in several, -1 where nothing is trained.
    cover: Tensor | None = None
    #: B x (x, y) x H x W: unit vectors that lead to the centre of each pixel's object.
    flows: Tensor | None = None
    #: For a size head. B x h x w: 1 in objects, 0 in the background, -1 where neither is known.
    occupied: Tensor | None = None
    #: B: the typical diameter in each crop's image, in the crop's pixels.
    diameter: Tensor | None = None
    #: B: the crops to which `ReplicatePadding` applies.
    has_replicate_padding: Tensor | None = None

    @classmethod
    def from_batch(cls, batch: dict[str, Tensor]) -> Self:
        return cls(**{name: batch[name] for name in cls._fields if name in batch})


class Losses(NamedTuple):
    """The losses and counters of a batch. All values are equal on all ranks."""

    #: The weighted terms, by name.
    terms: dict[str, Tensor]
    #: The numbers of pseudo-labelled pixels that were eligible for the shape losses, and that were used.
    counts: dict[str, Tensor]
    #: K: the sums of `Targets.counters`.
    counters: Tensor


def _compute_box_area(low: Tensor, high: Tensor) -> Tensor:
    width, height = (high - low).clamp(min=0).unbind(-1)
    return width * height


def _compute_box_iou(a: Tensor, b: Tensor, offset: float = 0.0) -> tuple[Tensor, Tensor]:
    """Return the IoU and the generalised IoU of boxes. An `offset` of 1 makes the upper bounds inclusive."""
    (a0, a1), (b0, b1) = a.chunk(2, -1), b.chunk(2, -1)
    intersection = _compute_box_area(torch.maximum(a0, b0), torch.minimum(a1, b1) + offset)
    union = (_compute_box_area(a0, a1 + offset) + _compute_box_area(b0, b1 + offset) - intersection).clamp(min=1e-4)
    hull = _compute_box_area(torch.minimum(a0, b0), torch.maximum(a1, b1) + offset).clamp(min=1e-4)
    return intersection / union, intersection / union - (hull - union) / hull


def _compute_regression_loss(config: Config, predicted: Tensor, target: Tensor) -> Tensor:
    if config.loss_regression == "smooth-l1":
        errors = F.smooth_l1_loss(predicted, target, reduction="none", beta=config.loss_regression_beta)
    else:
        errors = (predicted - target).abs() if config.loss_regression == "l1" else (predicted - target).square()
    return errors.mean(tuple(range(2, errors.ndim)))


def _compute_classification_loss(
    config: Config, loss_type: str, log_p: Tensor, classes: Tensor, foreground_fraction: Tensor
) -> Tensor:
    """Return the B x N losses of the B x K x N log-probabilities `log_p`.

    The target assigns `foreground_fraction` to the B x N `classes` and the rest to the background.
    """
    foreground, background = log_p.gather(1, classes[:, None])[:, 0], log_p[:, 0]
    if loss_type == "focal":
        alpha, gamma = config.loss_focal_alpha, config.loss_focal_gamma
        foreground = alpha * (-foreground.expm1()).clamp(min=_EPSILON) ** gamma * foreground
        background = (1 - alpha) * (-background.expm1()).clamp(min=_EPSILON) ** gamma * background
    elif loss_type == "bce" and log_p.shape[1] > 2:  # each class against the rest
        log_not_p = (-log_p.expm1()).clamp(min=_EPSILON).log()
        foreground = foreground + log_not_p[:, 1:].sum(1) - log_not_p.gather(1, classes[:, None])[:, 0]
        background = log_not_p[:, 1:].sum(1)
    return -(foreground_fraction * foreground + (1 - foreground_fraction) * background)


def get_score_loss_types(config: Config) -> list[str]:
    return (config.loss_classification or "ce").split(",")  # on one score channel, ce and bce are the same


def _compute_score_terms(
    config: Config, logits: Tensor, targets: Targets, quality: Tensor
) -> dict[str, tuple[Tensor, Tensor]]:
    logits, dense_classes = logits.flatten(2), targets.classes.flatten(1).long()
    log_p = F.logsigmoid(torch.cat([-logits, logits], 1)) if logits.shape[1] == 1 else logits.log_softmax(1)
    sampled_classes = dense_classes.gather(1, targets.pixels)
    terms = {}
    for loss_type in get_score_loss_types(config):
        if "tversky" in loss_type:
            one_hot = dense_classes[:, None] == torch.arange(1, log_p.shape[1], device=dense_classes.device)[:, None]
            p, mask = log_p[:, 1:].exp(), dense_classes >= 0
            terms["tp"], terms["fp"] = ((p * one_hot).sum(1), mask), ((p * ~one_hot).sum(1), mask)
            terms["fn"] = ((1 - p) * one_hot).sum(1), mask
            continue
        losses = _compute_classification_loss(
            config, loss_type, log_p, dense_classes.clamp(min=0), (dense_classes > 0).to(log_p.dtype)
        )
        terms[f"{loss_type}/bg"], terms[f"{loss_type}/fg"] = (losses, dense_classes == 0), (losses, dense_classes > 0)
        if config.box_confidence:
            sampled_log_p = log_p.gather(2, targets.pixels[:, None].expand(-1, log_p.shape[1], -1))
            losses = _compute_classification_loss(
                config, loss_type, sampled_log_p, sampled_classes.clamp(min=0), quality
            )
            terms[f"{loss_type}/fg"] = losses, targets.valid & (sampled_classes > 0)
    return terms


def compute_class_sums(logits: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Return, per object class, the summed cross-entropy among the object classes and the pixel count.

    `logits` are B x K x h x w, with the background first, and `classes` is `Targets.classes`.
    """
    one_hot = classes[:, None] == torch.arange(1, logits.shape[1], device=classes.device)[:, None, None]
    log_p = logits[:, 1:].contiguous().log_softmax(1)
    return -(log_p * one_hot).sum((0, 2, 3)), one_hot.sum((0, 2, 3), dtype=logits.dtype)


def _compute_shape_loss_mask(config: Config, targets: Targets, uncertainty: Tensor | None) -> Tensor:
    """Return the mask of the pixels with shape losses. Pseudo-labels count only where the student is less certain."""
    if uncertainty is None:
        use_teacher = targets.classes.flatten(1).gather(1, targets.pixels) > 0
    else:
        is_less_certain = uncertainty >= targets.teacher_uncertainty + config.pseudo_uncertainty_margin
        use_teacher = (is_less_certain & (uncertainty > config.pseudo_min_uncertainty)).all(-1)
    return targets.valid & (use_teacher | ~targets.pseudo[:, None])


def compute_pixel_losses(maps: Tensor, cover: Tensor, flows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pixel head's losses and their mask, both B x H x W. `Targets` describes `cover` and `flows`."""
    maps = maps.contiguous()  # slicing so few channels is slow in channels-last layout
    foreground, overlap = cover > 0, cover > 1
    targets = torch.stack([foreground, overlap], 1).to(maps.dtype)
    foreground_loss, overlap_loss = F.binary_cross_entropy_with_logits(maps[:, :2], targets, reduction="none").unbind(1)
    flow_loss = (maps[:, 2:] - flows).square().sum(1)
    return foreground_loss + overlap_loss * foreground + _FLOW_WEIGHT * flow_loss * ~overlap, cover >= 0


def compute_size_losses(logits: Tensor, occupied: Tensor, diameters: Tensor) -> tuple[Tensor, Tensor]:
    """Return the size head's losses and their mask, both B x h x w. `Targets` describes `occupied` and `diameters`."""
    masks = torch.stack([occupied == 0, occupied > 0], 1).to(logits.dtype)
    background, foreground = F.adaptive_avg_pool2d(masks, (logits.shape[2], logits.shape[3])).unbind(1)
    # The target is split between the two bins nearest to the diameter.
    bin_position = ((diameters / SIZE_BINS[0]).log2() / SIZE_STEP).clamp(0, len(SIZE_BINS) - 1)
    bin_weights = (1 - (bin_position[:, None] - torch.arange(len(SIZE_BINS), device=bin_position.device)).abs()).relu()
    log_p = logits.log_softmax(1)
    size_log_p = (log_p[:, 1:] * bin_weights[..., None, None]).sum(1)
    return -(background * log_p[:, 0] + foreground * size_log_p), background + foreground > 0


def _compute_terms(
    config: Config, model: Any, maps: DenseMaps, proposals: Proposals, targets: Targets
) -> dict[str, tuple[Tensor, Tensor]]:
    """Return the values and the mask of each loss term."""
    contours = to_contours(targets.fourier, targets.locations, targets.sampling)
    boxes, true_boxes = to_boxes(proposals.final), to_boxes(contours)
    shape_mask = _compute_shape_loss_mask(config, targets, proposals.uncertainty)
    box_mask = shape_mask & (boxes[..., 2:] - boxes[..., :2] >= 1).all(-1)
    iou, generalised_iou = _compute_box_iou(boxes, true_boxes)
    terms = _compute_score_terms(
        config, maps.logits, targets, _compute_box_iou(boxes.detach(), true_boxes, offset=1)[0]
    )
    terms["fourier"] = ((proposals.fourier - targets.fourier).abs() * model.order_weights).mean((2, 3)), shape_mask
    terms["location"] = _compute_regression_loss(config, proposals.locations, targets.locations), shape_mask
    terms["contour"] = _compute_regression_loss(config, proposals.contours, contours), shape_mask
    terms["boxes"] = (boxes - true_boxes).abs().mean(2), shape_mask
    if proposals.refined:
        terms["refinement"] = (
            torch.stack([_compute_regression_loss(config, c, contours) for c in proposals.refined]).sum(0),
            shape_mask,
        )
    if config.loss_iou in ("iou", "giou"):
        terms["iou"] = 1 - (iou if config.loss_iou == "iou" else generalised_iou), box_mask
    elif config.loss_iou is not None:
        terms["iou"] = (
            -((iou if config.loss_iou == "log-iou" else (generalised_iou + 1) / 2) + _EPSILON).log(),
            box_mask,
        )
    if proposals.uncertainty is not None:
        variance = (proposals.uncertainty * model.objectives["uncertainty"].factor).square()
        squared_errors = (boxes.detach() - true_boxes).square()
        side_losses = squared_errors / (2 * variance + _EPSILON) + (variance + _EPSILON).log() / 2
        terms["uncertainty"] = iou.detach() * (side_losses.sum(-1) + 2 * math.log(2 * math.pi)), box_mask
    if maps.pixels is not None and targets.cover is not None and targets.flows is not None:
        terms["pixels"] = compute_pixel_losses(maps.pixels, targets.cover, targets.flows)
    if maps.sizes is not None and targets.occupied is not None and targets.diameter is not None:
        terms["size"] = compute_size_losses(maps.sizes, targets.occupied, targets.diameter)
    terms["pseudo_shapes"] = shape_mask.to(maps.logits.dtype), targets.valid & targets.pseudo[:, None]
    return terms


def _compute_tversky_loss(config: Config, loss_type: str, sums: dict[str, Tensor]) -> Tensor:
    errors = config.loss_tversky_alpha * sums["fp"] + config.loss_tversky_beta * sums["fn"]
    loss = (errors / (sums["tp"] + 1 + errors)).clamp(min=_EPSILON)
    return loss if loss_type == "tversky" else loss**config.loss_tversky_gamma


def compute_losses(config: Config, model: Any, maps: DenseMaps, proposals: Proposals, targets: Targets) -> Losses:
    """Compute the weighted loss terms. All sums and counts, and the loader's counters, share one all-reduce."""
    terms = _compute_terms(config, model, maps, proposals, targets)
    local_sums = torch.stack([(values * mask).sum() for values, mask in terms.values()])
    local_counts = torch.stack([mask.sum(dtype=local_sums.dtype) for _, mask in terms.values()])
    has_class_loss = maps.logits.shape[1] > 2 and config.loss_class_weight > 0
    class_parts = compute_class_sums(maps.logits, targets.classes) if has_class_loss else ()
    parts = [local_sums, local_counts, targets.counters.sum(0), *class_parts]
    all_sums, all_counts, counters, *class_totals = process_group.sum_loss_over_ranks(torch.cat(parts)).split(
        [len(part) for part in parts]
    )
    all_counts = all_counts.detach()
    all_means = all_sums / all_counts.clamp(min=1)
    sums, counts, means = (dict(zip(terms, row, strict=True)) for row in (all_sums, all_counts, all_means))
    if has_class_loss:  # every class in the batch has the same weight, so that a rare class is learnt too
        class_sums, class_counts = class_totals[0], class_totals[1].detach()
        means["classes"] = (class_sums / class_counts.clamp(min=1)).sum() / (class_counts > 0).sum().clamp(min=1)
    weights = config.loss_weights
    scores = [
        _compute_tversky_loss(config, loss_type, sums)
        if "tversky" in loss_type
        else weights.score_fg * means[f"{loss_type}/fg"] + weights.score_bg * means[f"{loss_type}/bg"]
        for loss_type in get_score_loss_types(config)
    ]
    weighted = {"score": torch.stack(scores).mean()}
    all_weights = *weights, ("classes", config.loss_class_weight), ("pixels", _PIXEL_WEIGHT), ("size", _SIZE_WEIGHT)
    weighted |= {name: weight * means[name] for name, weight in all_weights if name in means}
    shape_counts = {"pseudo_shapes_kept": sums["pseudo_shapes"].detach(), "pseudo_shapes": counts["pseudo_shapes"]}
    return Losses(weighted, shape_counts, counters.detach())


def _compute_crop_maps(model: Any, images: Tensor, has_replicate_padding: Tensor | None) -> DenseMaps:
    if has_replicate_padding is None:
        return compute_dense_maps(model, images)
    with ReplicatePadding(has_replicate_padding, images.shape[3]):
        return compute_dense_maps(model, images)


class Objective(nn.Module):
    """The network and its loss as one module, which DDP can wrap."""

    def __init__(self, model: nn.Module, config: ResolvedConfig, precision: torch.dtype | None = None) -> None:
        super().__init__()
        self.model: Any = model
        self.config, self.precision = config, precision
        self._compute_dense_maps = (
            torch.compile(_compute_crop_maps, dynamic=False) if config.compile else _compute_crop_maps
        )

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.config.freeze_encoder:
            self.model.core.backbone.body.eval()
        return self

    def forward(self, images: Tensor, targets: Targets) -> Losses:
        with torch.autocast(images.device.type, self.precision, enabled=self.precision is not None):
            maps = self._compute_dense_maps(
                self.model, images.contiguous(memory_format=torch.channels_last), targets.has_replicate_padding
            )
            size = images.shape[2], images.shape[3]
            proposals = propose_contours(self.model, maps, size, targets.pixels, targets.sampling, targets.valid)
        return compute_losses(self.config, self.model, maps, proposals, targets)
