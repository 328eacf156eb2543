"""Every schedule key has an effect, or the run warns that it has none."""

import hashlib
import json
import re
from functools import cache

import pytest
import torch
from helpers import ROOT, TINY_CONFIG

import cpn
from cpn.config.settings import get_sampler_seeds, make_config, merge_values, resolve_config
from cpn.config.unused_settings import RunConditions, find_ineffective_keys
from cpn.data.cache import ExampleCache
from cpn.data.loader import collate_samples
from cpn.data.preflight import get_auto_defaults
from cpn.data.sampling import RecordSampler, SampleGenerator
from cpn.training.network import make_network
from cpn.training.optimisers import ScheduledOptimiser, make_optimiser, make_scheduler
from cpn.training.plan import gather_data
from cpn.training.step import StepRunner

BASE = TINY_CONFIG | {
    "data": [{"kind": "synthetic", "images": 10, "size": 48}], "encoder_kwargs": {"base_channels": 4, "depth": 2},
    "head_kernel_size": 3, "global_batch_size": None, "batch_size": 2, "lr": None, "optimizer": "SGD",
}  # fmt: skip
#: A value for the key, and the other settings that it needs. These change the first two steps of a run.
FIRST_STEP_KEYS = {
    "data": ([{"kind": "synthetic", "images": 10, "size": 40}], {}),
    "val_fraction": (0.5, {}),
    "folds": (2, {}),
    "fold": (1, {"folds": 2}),
    "group_pattern": ("([0-4]?)$", {}),
    "split_seed": (3, {}),
    "data_norm_method": ("prov", {}),
    "aug_plan": (None, {}),
    "aug_probability": (0, {}),
    "rescale": (2, {}),
    "diameter": (30, {}),
    "crop_size": ([48, 48], {}),
    "crop_tries": (9, {"crop_size": [16, 16], "rescale": 4}),
    "dyn_resize_min": (40, {"dyn_resize_probability": 1}),
    "dyn_resize_max": (12, {"dyn_resize_probability": 1}),
    "dyn_resize_aspect_std": (0.3, {"dyn_resize_max": 12, "dyn_resize_probability": 1}),
    "dyn_resize_probability": (1, {"dyn_resize_max": 12}),
    "replicate_padding_probability": (1, {"encoder_kwargs": {"base_channels": 4, "depth": 4}}),
    "bg_fg_dists": ([0.1, 0.2], {}),
    "shuffle": (False, {}),
    "sampler_seed": (5, {}),
    "model": ("CpnResUNet", {}),
    "head_form": ("fine", {}),
    "in_channels": (1, {}),
    "classes": (3, {}),
    "freeze_encoder": (True, {}),
    "encoder_kwargs": ({"base_channels": 6, "depth": 2}, {}),
    "backbone_kwargs": ({"inputs_mean": 0.3}, {}),
    "image_mean": (0.3, {}),
    "image_std": (0.5, {}),
    "tweaks": ({"BatchNorm2d": {"eps": 0.1}}, {}),
    "decoder_block": ("ResBlock", {}),
    "decoder_activation": ("LeakyReLU", {}),
    "decoder_group_norm": (True, {"encoder_kwargs": {"base_channels": 32, "depth": 2}}),
    "head_kernel_size": (1, {}),
    "head_dropout": (0.5, {}),
    "order": (3, {}),
    "samples": (16, {}),
    "order_weights": (False, {}),
    "contour_features": ("0", {}),
    "contour_head_channels": (5, {}),
    "contour_head_stride": (2, {}),
    "refinement": (False, {}),
    "refinement_features": ("1", {}),
    "refinement_iterations": (1, {}),
    "refinement_margin": (1, {}),
    "refinement_buckets": (2, {}),
    "refinement_head_channels": (5, {}),
    "refinement_head_stride": (2, {}),
    "refinement_interpolation": ("bicubic", {"refinement_head_stride": 2}),
    "pixel_head": (True, {}),
    "size_head": (True, {"diameter": 16}),
    "uncertainty_head": (True, {}),
    "uncertainty_factor": (2, {"uncertainty_head": True, "lr": 0.1}),
    "score_thresh": (0.7, {}),
    "nms_thresh": (0.7, {}),
    "proposals_per_image": (4, {}),
    "contour_start": ("upright", {}),
    "box_confidence": (False, {}),
    "loss_weights": ({"location": 3}, {}),
    "loss_class_weight": (3, {"classes": 3}),
    "loss_classification": ("focal", {}),
    "loss_focal_alpha": (0.2, {"loss_classification": "focal"}),
    "loss_focal_gamma": (1, {"loss_classification": "focal"}),
    "loss_tversky_alpha": (0.2, {"loss_classification": "tversky"}),
    "loss_tversky_beta": (0.2, {"loss_classification": "tversky"}),
    "loss_tversky_gamma": (2, {"loss_classification": "focal-tversky"}),
    "loss_regression": ("mse", {}),
    "loss_regression_beta": (3, {"loss_regression": "smooth-l1"}),
    "loss_iou": (None, {}),
    "seed": (2, {}),
    "batch_size": (3, {}),
    "global_batch_size": (3, {}),
    "accumulate": (2, {}),
    "lr": (0.1, {}),
    "base_lr": (0.1, {}),
    "base_bs": (4, {}),
    "base_lr_scale": ("linear", {}),
    "optimizer": ("Adam", {}),
    "scheduler": ("CosineAnnealingLR", {}),
    "scheduler_on_step": (False, {"scheduler": "CosineAnnealingLR"}),
    "scheduler_milestones_as_fractions": ([0.25], {"scheduler": "WarmupMultiStepLR"}),
    "clip_grad_norm": (0.01, {}),
    "ema": (0.5, {}),
    "amp": ("bf16", {}),
}
#: The keys that need files, ranks, a GPU or a whole run. Another test file must set each.
TESTED_ELSEWHERE = """
    channels axes stack series level split_labels neurips_reps pseudo_labels pseudo_labels_num pseudo_fg_score
    pseudo_bg_score pseudo_min_uncertainty pseudo_uncertainty_margin skip_bad_files cache_gb sampler_seed_sync
    checkpoint pretrained uncertainty_nms certainty_thresh deterministic epochs steps_per_epoch max_steps base_lr_sync
    gradient_compression sync_batch_norm cuda_graph val_frequency val_max_images val_max_size tune_thresholds
    save_frequency save_min_epoch checkpoint_minutes max_skipped_steps stall_minutes log_frequency writer_kwargs
    clearml_project show_progress show_gpu_stats compile pin_memory prefetch_factor bucket_cap_mb
    find_unused_parameters pattern auto_plan max_minutes
""".split()  # noqa: SIM905
SINGLE_VALUE_KEYS = {"loss_fourier": "mse"}


@cache
def _run_two_steps_cached(text):
    config = resolve_config(make_config(json.loads(text)))
    data, device = gather_data(ROOT, config), torch.device("cpu")
    network = make_network(config, device)
    config, model = network.config, network.model
    sampler = RecordSampler(data.train, get_sampler_seeds(config, 1)[0], config.shuffle, config.global_batch_size, None)
    samples = SampleGenerator(config, network.grid, sampler, ExampleCache(config, data.records))
    inner = make_optimiser([weight for weight in model.parameters() if weight.requires_grad], config)
    optimiser = ScheduledOptimiser(inner, lambda o, n: make_scheduler(o, config, n), config.scheduler_on_step, 4)
    step_runner, size, losses = StepRunner(model, optimiser, config, device, 0), config.batch_size, []
    for step in range(2):
        passes = range(config.accumulate)
        batches = [
            collate_samples([samples(step, pass_index * size + i) for i in range(size)]) for pass_index in passes
        ]
        losses.append(sorted((name, float(value)) for name, value in step_runner(batches, step).items()))
    weights = b"".join(weight.detach().numpy().tobytes() for weight in step_runner.eval_model.parameters())
    return [record.name for record in data.val], network.thresholds, losses, hashlib.sha256(weights).hexdigest()


def run_two_steps(changes):
    """Return the validation images, the thresholds, and the losses and weights of two steps."""
    return _run_two_steps_cached(json.dumps(BASE | changes, sort_keys=True))


def get_warned_keys(values, ranks=1, **conditions):
    config = make_config(values)
    return set(
        find_ineffective_keys(
            config, resolve_config(config, ranks, get_auto_defaults(config)), RunConditions(**conditions)
        )
    )


def test_every_key_is_covered():
    listed = [*FIRST_STEP_KEYS, *TESTED_ELSEWHERE, *SINGLE_VALUE_KEYS]
    assert sorted(listed) == sorted(cpn.Config.model_fields), "Add the key to one of the lists of this file."
    other_test_files = [path for path in (ROOT / "tests").rglob("test_*.py") if path.name != "test_every_key.py"]
    text = "".join(path.read_text(encoding="utf-8") for path in other_test_files)
    assert [key for key in TESTED_ELSEWHERE if not re.search(rf'\b{key}(=|":)', text)] == []


@pytest.mark.parametrize("key", FIRST_STEP_KEYS)
def test_key_has_an_effect_or_is_rejected_or_causes_a_warning(key):
    value, required_settings = FIRST_STEP_KEYS[key]
    assert run_two_steps(required_settings | {key: value}) != run_two_steps(required_settings)
    assert key not in get_warned_keys(BASE | required_settings | {key: value}, held_out=True)
    if required_settings:
        try:
            has_warning = key in get_warned_keys(BASE | {key: value}, held_out=True)
            has_effect = run_two_steps({key: value}) != run_two_steps({})
        except cpn.InputError:
            return
        assert has_warning != has_effect or key == "crop_tries"  # whose effect depends on the images


@pytest.mark.parametrize(("key", "other"), SINGLE_VALUE_KEYS.items())
def test_single_value_key_rejects_other_values(key, other):
    with pytest.raises(cpn.InputError, match=key):
        make_config({key: other})


@pytest.mark.parametrize(
    ("changes", "conditions"),
    [
        ({"neurips_reps": 2}, {"neurips_data": True}),
        ({"pseudo_fg_score": 0.6, "pseudo_bg_score": 0.2}, {"pseudo_labels": True}),
        ({"val_fraction": 0.3, "split_seed": 1, "group_pattern": "a"}, {"held_out": True}),
        ({"cuda_graph": True, "pin_memory": False, "show_gpu_stats": True}, {"gpu": True}),
        ({"prefetch_factor": 4}, {"loader_workers": True}),
        ({"find_unused_parameters": True}, {"ddp": True}),
        ({"gradient_compression": "bf16", "sync_batch_norm": False, "bucket_cap_mb": 1}, {"ranks": 2}),
        ({"sampler_seed_sync": False, "base_lr_sync": False}, {"ranks": 2}),
    ],
)
def test_keys_that_depend_on_the_data_or_the_machine_warn_without_it(changes, conditions):
    assert get_warned_keys(changes) == set(changes) and get_warned_keys(changes, **conditions) == set()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"lr": 0.1, "base_lr": 0.2, "base_bs": 4}, {"base_lr", "base_bs"}),
        ({"lr": 0.1, "optimizer": {"Adam": {"lr": 0.2}}}, {"optimizer.lr"}),
        ({"base_lr": 0.1, "optimizer": {"Adam": {"lr": 0.2}}}, {"base_lr"}),
        ({"lr": 0.1, "scheduler": {"OneCycleLR": {"max_lr": 0.2}}}, {"lr"}),
        ({"batch_size": 3, "global_batch_size": 4}, {"batch_size"}),
        ({"refinement": False, "refinement_margin": 1}, {"refinement_margin"}),
        ({"loss_weights": {"uncertainty": 2, "contour": 2}}, {"loss_weights.uncertainty"}),
        ({"score_thresh": 0.7}, {"score_thresh"}),
        ({"aug_plan": None, "aug_probability": 0.5}, {"aug_probability"}),
        ({"save_min_epoch": 3}, {"save_min_epoch"}),
        ({"writer_kwargs": None, "log_frequency": 1}, {"log_frequency"}),
    ],
)
def test_overridden_key_causes_a_warning(changes, expected):
    assert get_warned_keys(changes) == expected


@pytest.mark.parametrize("path", sorted((ROOT / "schedules").glob("*.json")), ids=lambda path: path.name)
def test_shipped_schedule_warns_only_about_user_keys(path):
    values = cpn.Schedule.load(path)[0].dump_explicit()
    assert get_warned_keys(values) == set()
    assert get_warned_keys(merge_values(values, {"pseudo_fg_score": 0.77})) == {"pseudo_fg_score"}


def test_a_run_prints_the_warning(capsys):
    settings = {"checkpoint": "nuclei", "find_unused_parameters": True, "val_fraction": 0.3}
    cpn.train(TINY_CONFIG | settings, dry_run=True, workers=0)
    warned_keys = set(re.findall(r'^  "(\w+)": ', capsys.readouterr().err, re.MULTILINE))
    assert warned_keys == {"find_unused_parameters", "val_fraction", "encoder_kwargs", "order"}
