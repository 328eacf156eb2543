"""Detection of settings that a run accepts but that have no effect, so that none is silently ignored."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from cpn.config.schedule import Grid, Schedule, is_run_config
from cpn.config.settings import Config, ResolvedConfig
from cpn.utils.files import get_bundled_directory


@dataclass(frozen=True)
class RunConditions:
    """The properties of a run, other than its settings, that determine whether a setting has an effect."""

    #: Whether the data contains each of these.
    pseudo_labels: bool = False
    validation_images: bool = True
    neurips_data: bool = False
    #: Whether the validation images are taken from the training images.
    held_out: bool = False
    gpu: bool = False
    loader_workers: bool = False
    #: Whether torch's DDP averages the gradients. Those that fit one bucket are averaged without it.
    ddp: bool = False
    #: The names of the factories that the user passed to `cpn.train`.
    factories: Collection[str] = ()
    #: The keys that a checkpoint or the user's network overrides.
    overridden_keys: Collection[str] = ()
    #: The keys that the user gave with `--set`.
    command_line_keys: Collection[str] = ()


_REFINEMENT_KEYS = (
    "refinement_features refinement_iterations refinement_margin refinement_buckets refinement_head_channels "
    "refinement_head_stride refinement_interpolation loss_weights.refinement"
)


def _iter_requirements(
    requested: Config, resolved: ResolvedConfig, conditions: RunConditions
) -> Iterator[tuple[str, object, str]]:
    """Yield space-separated keys, whether their requirement is met, and the reason to report if it is not."""
    yield " ".join(conditions.overridden_keys), False, "the checkpoint or the model factory determines it"
    yield "optimizer", "optimizer" not in conditions.factories, "a factory of cpn.train replaces it"
    has_custom_scheduler = "scheduler" in conditions.factories
    yield "scheduler scheduler_milestones_as_fractions", not has_custom_scheduler, "a factory of cpn.train replaces it"

    yield "neurips_reps", conditions.neurips_data, "no directory neurips_data is used"
    yield "pseudo_labels pseudo_fg_score pseudo_bg_score", conditions.pseudo_labels, "no pseudo-labels are used"
    yield "pseudo_labels_num", resolved.pseudo_labels and conditions.pseudo_labels, 'it needs "pseudo_labels"'
    uses_uncertainty = conditions.pseudo_labels and resolved.uncertainty_head
    yield (
        "pseudo_min_uncertainty pseudo_uncertainty_margin",
        uses_uncertainty,
        'it needs pseudo-labels and "uncertainty_head"',
    )
    yield "val_fraction split_seed group_pattern", conditions.held_out, "the data includes validation images"
    yield "val_fraction", resolved.folds is None, '"folds" decides the split'
    yield "aug_probability", resolved.aug_plan, '"aug_plan" is null'
    is_resized = resolved.dyn_resize_min or resolved.dyn_resize_max
    yield "dyn_resize_aspect_std dyn_resize_probability", is_resized, 'it needs "dyn_resize_min" or "dyn_resize_max"'
    yield "dyn_resize_min dyn_resize_max", resolved.dyn_resize_probability, '"dyn_resize_probability" is 0'

    yield _REFINEMENT_KEYS, resolved.refinement, 'the network has no "refinement"'
    has_full_resolution = re.search(r"U\d\d|ResUNet", resolved.model) or (
        resolved.head_form == "fine" and "FPN" not in resolved.model
    )
    is_coarse = not has_full_resolution or resolved.refinement_features != "0" or resolved.refinement_head_stride > 1
    yield "refinement_interpolation", is_coarse, "the refinement head already works at full resolution"
    yield "uncertainty_factor loss_weights.uncertainty", resolved.uncertainty_head, 'there is no "uncertainty_head"'
    yield "loss_class_weight", resolved.classes > 2, '"classes" is below 3'
    threshold_keys = {"score_thresh", "nms_thresh"}
    if is_run_config(requested.dump_explicit()):  # which holds the thresholds from which tuning started
        threshold_keys.intersection_update(conditions.command_line_keys)
    yield " ".join(threshold_keys), not resolved.tune_thresholds, '"tune_thresholds" replaces it'

    loss_names = (resolved.loss_classification or "ce").split(",")
    tversky = ["tversky" in loss_name for loss_name in loss_names]
    yield "loss_focal_alpha loss_focal_gamma", "focal" in loss_names, '"loss_classification" has no focal'
    yield "loss_tversky_alpha loss_tversky_beta", any(tversky), '"loss_classification" has no Tversky loss'
    yield "loss_tversky_gamma", "focal-tversky" in loss_names, '"loss_classification" has no focal-tversky'
    yield "box_confidence loss_weights.score_fg loss_weights.score_bg", not all(tversky), "Tversky losses do not use it"
    yield "loss_regression_beta", resolved.loss_regression == "smooth-l1", '"loss_regression" is not smooth-l1'
    yield "loss_weights.iou", resolved.loss_iou, '"loss_iou" is null'

    yield "max_minutes", requested.max_steps is None, '"max_steps" overrides it'

    base_lr_keys = "base_lr base_bs base_lr_scale base_lr_sync"
    (arguments,) = requested.optimizer.values()
    yield "batch_size", requested.batch_size == resolved.batch_size, '"global_batch_size" overrides it'
    yield f"{base_lr_keys} optimizer.lr", requested.lr is None, '"lr" overrides it'
    yield base_lr_keys, "lr" not in arguments, 'the "lr" inside "optimizer" overrides it'
    has_max_lr = "max_lr" in (resolved.scheduler or {}).get("OneCycleLR", {})
    yield f"lr {base_lr_keys} optimizer.lr", not has_max_lr, 'the "max_lr" of "scheduler" overrides it'
    yield "scheduler_on_step", resolved.scheduler or has_custom_scheduler, 'there is no "scheduler"'

    distributed_keys = "sampler_seed_sync base_lr_sync sync_batch_norm gradient_compression bucket_cap_mb"
    yield distributed_keys, resolved.rank_count > 1, "there is only one rank"
    yield "find_unused_parameters", conditions.ddp, "these gradients are averaged without DDP"
    yield "bucket_cap_mb", not resolved.cuda_graph, '"cuda_graph" averages all gradients at once'
    yield "cuda_graph pin_memory show_gpu_stats", conditions.gpu, "it needs a CUDA GPU"
    yield "show_gpu_stats", resolved.show_progress, '"show_progress" is false'
    yield "prefetch_factor", conditions.loader_workers, "there are no loader workers"
    yield "val_frequency", conditions.validation_images, "there are no validation images"
    yield "save_min_epoch", resolved.save_frequency, 'it needs "save_frequency"'
    first_saved_epoch = max(resolved.save_frequency or 0, resolved.save_min_epoch)
    yield "save_frequency save_min_epoch", first_saved_epoch <= resolved.epochs, 'it is above "epochs"'
    yield (
        "log_frequency",
        resolved.writer_kwargs is not None or resolved.clearml_project,
        "TensorBoard and ClearML are off",
    )


@cache
def _load_shipped_grids() -> list[Grid]:
    return [Schedule.load(path).options for path in sorted(get_bundled_directory("schedules").glob("*.json"))]


def _flatten_config(config: Config) -> dict[str, Any]:
    """Return all keys as JSON values, plus the nested keys that have separate requirements."""
    values = config.dump_all()
    (arguments,) = config.optimizer.values()
    weights = {f"loss_weights.{name}": weight for name, weight in config.loss_weights}
    return values | weights | {"optimizer.lr": arguments.get("lr")}


def _find_user_keys(config: Config) -> set[str]:
    """Return the keys that differ both from the default and from the shipped schedule that `config` is based on.

    A shipped schedule also sets keys that only some runs use. It is recognised by its values, since users also copy it.
    """
    specified, defaults = config.dump_explicit(), _flatten_config(Config())

    def find_matching_keys(grid: Grid) -> set[str]:
        # A schedule may write {"Muon": {}} as "Muon".
        return {
            key for key in grid.keys() & specified.keys() if specified[key] in [*grid[key], {str(grid[key][0]): {}}]
        }

    bases = [keys for grid in _load_shipped_grids() if 2 * len(keys := find_matching_keys(grid)) > len(grid)]
    inherited = max(bases, key=len, default=set())
    changed = [key for key, value in _flatten_config(config).items() if value != defaults[key]]
    return {key for key in changed if key.partition(".")[0] not in inherited}


def find_ineffective_keys(requested: Config, resolved: ResolvedConfig, conditions: RunConditions) -> dict[str, str]:
    """Return the keys that the user set and that have no effect on this run, each with the reason."""
    user_keys, reasons = _find_user_keys(requested), dict[str, str]()
    for keys, is_met, reason in _iter_requirements(requested, resolved, conditions):
        if not is_met:
            reasons = dict.fromkeys(user_keys.intersection(keys.split()), reason) | reasons
    return dict(sorted(reasons.items()))
