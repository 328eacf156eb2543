"""Selection of the settings that a config with `auto_plan` omits, from the data, the devices and `max_minutes`.

The selection uses nominal speeds instead of timings, so that it is repeatable. `time_budget` then fits the length of
the run to the measured speed.
"""

import json
import logging
import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cpn.config.schedule import Schedule
from cpn.config.settings import Config, make_config
from cpn.data.preflight import MeasuredImage, measure_training_images, resolve_auto_sizes
from cpn.data.splits import DataSplit, select_evenly_spaced
from cpn.models.architecture import INHERITED_KEYS
from cpn.models.locate import is_built_in
from cpn.ops.diameters import compute_scale
from cpn.training.inheritance import inherit_settings, is_open_key
from cpn.transforms.channels import is_grey_as_rgb
from cpn.utils.errors import InputError
from cpn.utils.files import get_bundled_directory

log = logging.getLogger(__name__)
#: The candidate starting models, which train equally fast. The earlier one is selected if their scores are equal.
_STARTING_MODELS = ("cells", "nuclei2")
#: The numbers of training images on which they are scored, and whose channels are counted.
_SCORED_IMAGE_COUNT, _OPENED_IMAGE_COUNT = 6, 16
#: The widths of a new network, as `base_channels`, and their step costs as in `estimate_step_cost`.
_WIDTH_COSTS = {8: 1.0, 16: 2.8, 32: 8.0}
_MIN_WIDTH, _MAX_WIDTH = min(_WIDTH_COSTS), max(_WIDTH_COSTS)
#: Nominal training speeds in crop pixels per second: of one core at a step cost of 1, and of a GPU at any cost, where
#: the loader is the limit. Several threads are faster than one by their count to the power of `_THREAD_EXPONENT`.
_CORE_SPEED, _GPU_SPEED, _THREAD_EXPONENT = 6e5, 3e7, 0.7
#: The nominal speed of validation on one rank, in image pixels per second, and its maximum fraction of the run.
_VALIDATION_SPEED, _VALIDATION_FRACTION = 8e5, 0.06
_MIN_VALIDATION_IMAGES, _MAX_VALIDATION_IMAGES, _MAX_VALIDATION_SIDE = 4, 200, 1536
#: A run takes the largest of these crop sides that it has time for. In a long run on small crops, a network learns to
#: rely on the padding at their edges, and then misses objects in wide, empty fields.
_CROP_SIDES, _OBJECTS_PER_CROP_SIDE = (160, 256, 384), 1.3
#: A global batch has at least this many crops, and otherwise at most this fraction of the training pixels.
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE, _MAX_BATCH_FRACTION = 4, 128, 1 / 16
#: The batch size and the width are increased only if the run can still take this many steps.
_MIN_UNLIMITED_STEPS, _MIN_AFFORDABLE_STEPS = 1500, 3000
#: With `max_minutes`, a run takes at most this multiple of the steps that it would take without.
_MAX_LENGTH_FACTOR = 20
#: Among many short epochs, an early one would often become the best model by chance.
_MAX_EPOCH_COUNT, _MIN_EPOCH_STEPS = 10, 400
#: `aug_probability` reaches 1 at this many passes over the training pixels, and is never below the second value.
_FULL_AUGMENTATION_PASSES, _MIN_AUG_PROBABILITY = 50, 0.2
#: Step counts, and the factors on the learning rate of fine-tuning at them. The weights drift by the rate times the
#: square root of the steps, so at a fixed rate a long run forgets what the checkpoint knew of rare image types.
_FINE_TUNING_LR_FACTORS = (800, 1500, 6000), (1.0, 0.58, 0.3)
#: With more training pixels, at the network's scale, the widest new network is preferred to a built-in model.
_LARGE_DATA_PIXELS = 2e8
_BATCH_KEYS = {"batch_size", "global_batch_size"}


class _DeviceRules(NamedTuple):
    max_batch_size_per_rank: int
    #: Without `max_minutes`: the number of passes over the training pixels, and the maximum nominal duration.
    pass_count: int
    max_minutes: float


_CPU_RULES, _GPU_RULES = _DeviceRules(8, 15, 10), _DeviceRules(12, 200, 120)


@dataclass(frozen=True)
class Hardware:
    rank_count: int
    has_gpus: bool
    #: Per rank.
    thread_count: int = 1

    def estimate_speed(self, step_cost: float) -> float:
        """Return the nominal crop pixels per second of all ranks, for a network with `step_cost`."""
        if self.has_gpus:
            return self.rank_count * _GPU_SPEED
        return self.rank_count * _CORE_SPEED * self.thread_count**_THREAD_EXPONENT / step_cost

    def describe(self) -> str:
        count, noun = (self.rank_count, "GPU") if self.has_gpus else (self.rank_count * self.thread_count, "core")
        return f"{count} {noun}{'s' if count > 1 else ''}"


def _estimate_step_cost(checkpoint: str) -> float:
    from cpn.training.starting_model import estimate_step_cost  # imports torch

    return estimate_step_cost(checkpoint)


def _round_up(length: float) -> int:
    """Round `length` up to a multiple of the networks' coarsest stride."""
    return 32 * math.ceil(length / 32)


@dataclass
class _Planner:
    """Each `select_*` method adds keys to `values`, and may read those that earlier ones added through `config`."""

    requested: Config
    data: DataSplit
    images: Sequence[MeasuredImage]
    hardware: Hardware
    values: dict[str, Any] = field(default_factory=dict)
    report_lines: list[str] = field(default_factory=list)
    #: The width of a new network, and the step cost of the selected network.
    width: int = _MIN_WIDTH
    step_cost: float = 1.0
    #: The F1 of the selected built-in model before training.
    initial_f1: float | None = None

    @property
    def config(self) -> Config:
        return make_config(self.requested.dump_explicit() | self.values)

    @property
    def rules(self) -> _DeviceRules:
        return _GPU_RULES if self.hardware.has_gpus else _CPU_RULES

    @property
    def budget_seconds(self) -> float:
        return 60 * (self.requested.max_minutes or self.rules.max_minutes)

    @property
    def crop_pixels(self) -> int:
        return math.prod(map(int, self.config.crop_size))

    def add_choice(self, values: dict[str, Any], reason: str, shown_keys: Sequence[str] | None = None) -> None:
        """Adopt those of `values` that the config leaves open, and report them with `reason`."""
        values = {key: value for key, value in values.items() if is_open_key(self.config, key)}
        self.values |= values
        if keys := [key for key in values if shown_keys is None or key in shown_keys]:
            self.report_lines.append(", ".join(f"{key} {json.dumps(values[key])}" for key in keys) + f": {reason}")

    def list_scales(self) -> list[float]:
        """Return the factor by which each of `images` is rescaled for the network."""
        config = self.config
        assert config.rescale != "auto" and config.diameter != "auto"
        return [
            compute_scale(image.sizes.diameter, config.diameter, config.rescale)
            if config.diameter and image.sizes
            else config.rescale
            for image in self.images
        ]

    def count_training_pixels(self) -> float:
        areas = [
            math.prod(image.shape) * scale**2 for image, scale in zip(self.images, self.list_scales(), strict=True)
        ]
        return statistics.mean(areas) * sum(len(source.records) for source in self.data.train)

    def count_affordable_crops(self, step_cost: float) -> float:
        return self.budget_seconds * self.hardware.estimate_speed(step_cost) / self.crop_pixels

    def select_scale(self) -> None:
        sizes = [image.sizes for image in self.images if image.sizes]
        open_keys = [key for key in ("rescale", "diameter", "crop_size") if is_open_key(self.config, key)]
        values = resolve_auto_sizes(self.config.model_copy(update=dict.fromkeys(open_keys, "auto")), sizes)
        values.pop("crop_size", None)
        diameters = np.percentile([size.diameter for size in sizes] or [0], (10, 50, 90))
        if values.get("diameter"):
            reason = f"objects are {diameters[0]:.0f} to {diameters[2]:.0f} px wide, so each image gets its own scale"
        else:
            reason = f"objects are about {diameters[1]:.0f} px wide" if sizes else "the labels contain no objects"
        self.add_choice(values, reason)

    def select_crop(self) -> None:
        pairs = list(zip(self.images, self.list_scales(), strict=True))
        length = np.percentile([image.sizes.length * scale for image, scale in pairs if image.sizes] or [0], 90)
        step_pixels = self.budget_seconds * self.hardware.estimate_speed(self.step_cost) / _MIN_AFFORDABLE_STEPS
        side = max((s for s in _CROP_SIDES if _MIN_BATCH_SIZE * s**2 <= step_pixels), default=_CROP_SIDES[0])
        reason = "as much context as the time allows"
        if (object_side := min(_round_up(_OBJECTS_PER_CROP_SIDE * length), _CROP_SIDES[-1])) > side:
            side, reason = object_side, f"objects are up to {length:.0f} px long"
        if (image_side := _round_up(max(max(image.shape) * scale for image, scale in pairs))) < side:
            side, reason = image_side, "the images are no larger"
        self.add_choice({"crop_size": [side, side]}, reason)
        self.add_choice({"proposals_per_image": min(max(self.crop_pixels // 256, 32), 512)}, "", shown_keys=())

    def score_starting_models(self) -> dict[str, float]:
        """Return the F1 of each built-in model that accepts the channels of the training images."""
        from cpn.training.starting_model import score_checkpoint  # imports torch

        records = select_evenly_spaced([image.record for image in self.images if image.sizes], _SCORED_IMAGE_COUNT)
        scores = {}
        for name in _STARTING_MODELS if records else ():
            with suppress(InputError):
                values = self.config.dump_explicit() | {"checkpoint": name, "classes": 2}
                config = make_config(values | inherit_settings(make_config(values), self.data.train))
                if config.channels == self.config.channels or len(config.channels or ()) == self.count_channels():
                    scores[name] = score_checkpoint(config, records)
        return scores

    def count_channels(self) -> int:
        config = self.config
        if config.channels is not None:
            return len(config.channels)
        opened = [image.record.open(config).image for image in select_evenly_spaced(self.images, _OPENED_IMAGE_COUNT)]
        return max(1 if is_grey_as_rgb(image) else image.channel_count for image in opened)

    def select_starting_model(self) -> None:
        if not is_open_key(self.requested, "checkpoint"):
            return
        if network_keys := sorted(INHERITED_KEYS & self.requested.model_fields_set):
            return self.add_choice({"checkpoint": None}, f'"{network_keys[0]}" specifies a new network')
        if self.find_max_width() == _MAX_WIDTH and self.count_training_pixels() > _LARGE_DATA_PIXELS:
            return self.add_choice({"checkpoint": None}, "there are enough images and time for a wider network")
        if not (scores := self.score_starting_models()):
            return self.add_choice({"checkpoint": None}, "no built-in model can be scored on these channels and labels")
        name = max(scores, key=scores.__getitem__)
        self.initial_f1, self.step_cost = scores[name], _estimate_step_cost(name)
        listed_scores = " and ".join(f"{f1:.2f} for {candidate}" for candidate, f1 in scores.items())
        return self.add_choice({"checkpoint": name}, f"before training, F1 on training images is {listed_scores}")

    def find_max_width(self) -> int:
        min_crop_count = _MIN_AFFORDABLE_STEPS * 2 * _MIN_BATCH_SIZE
        widths = [width for width, cost in _WIDTH_COSTS.items() if self.count_affordable_crops(cost) >= min_crop_count]
        return max(widths, default=_MIN_WIDTH)

    def select_network(self) -> None:
        """Select the size head, and the architecture of a new network: that of default.json, at any width."""
        config = self.config
        if config.checkpoint is None:
            base = Schedule.load(get_bundled_directory("schedules") / "default.json").values(0)
            values = {key: base[key] for key in base.keys() & {*INHERITED_KEYS, "samples"}}
            if values["model"] != config.model and "model" in config.model_fields_set:
                del values["encoder_kwargs"], values["backbone_kwargs"]
            elif is_open_key(config, "encoder_kwargs"):
                self.width = self.find_max_width()
                self.step_cost = _WIDTH_COSTS[self.width]
                values["encoder_kwargs"] = values["encoder_kwargs"] | {"base_channels": self.width}
                values["backbone_kwargs"] = {"block_kwargs": {"mid_channels": 2 * self.width}}
            reason = f"the widest network that converges on {self.hardware.describe()} in the time available"
            self.add_choice(values, reason, ["model", "encoder_kwargs"])
            if (channel_count := self.count_channels()) > config.in_channels:
                self.add_choice({"in_channels": channel_count}, "the images have this many channels")
        if config.checkpoint is None or is_built_in(config.checkpoint):
            has_size_head = config.diameter is not None
            reason = "it estimates the scale of each image" if has_size_head else "all images have the same scale"
            self.add_choice({"size_head": has_size_head}, reason)

    def select_batch_size(self) -> None:
        if _BATCH_KEYS & self.requested.model_fields_set:
            return
        multiple = self.hardware.rank_count * self.requested.accumulate
        limits = {
            "a larger batch would be too much of the training data": (
                _MAX_BATCH_FRACTION * self.count_training_pixels() / self.crop_pixels
            ),
            "a larger batch would leave too few steps": self.count_affordable_crops(self.step_cost)
            / _MIN_AFFORDABLE_STEPS,
            "a larger batch would not learn faster": min(
                self.rules.max_batch_size_per_rank * multiple, _MAX_BATCH_SIZE
            ),
        }
        reason = min(limits, key=limits.__getitem__)
        batch_size = max(int(limits[reason]), _MIN_BATCH_SIZE)
        if batch_size < multiple:
            reason = f"each rank needs one crop per pass, although {batch_size} crops would suffice for this run"
        self.add_choice({"global_batch_size": max(batch_size // multiple, 1) * multiple}, reason)

    @property
    def global_batch_size(self) -> int:
        config = self.config
        return config.global_batch_size or config.batch_size * config.accumulate * self.hardware.rank_count

    def compute_length_factor(self, step_count: float) -> float:
        """Return the factor on the rate of fine-tuning. It is 1 for a checkpoint that fails on the training images."""
        exponent = 1.0 if self.initial_f1 is None else np.interp(self.initial_f1, (0.2, 0.6), (0, 1))
        return float(np.interp(step_count, *_FINE_TUNING_LR_FACTORS) ** exponent)

    def select_learning_rate(self, step_count: float) -> None:
        """Select the rate for Muon. Other optimisers keep the scaled `base_lr`."""
        ((optimiser, arguments),) = self.requested.optimizer.items()
        if optimiser != "Muon" or "base_lr" in self.requested.model_fields_set or "lr" in arguments:
            return
        if self.config.checkpoint is None:
            rate, reason = 0.01 * (_MIN_WIDTH / self.width), "for a new network of this width"
        elif self.initial_f1 is None:
            rate, reason = 0.003, "for fine-tuning"
        else:
            rate = float(np.interp(self.initial_f1, (0.2, 0.9), (0.006, 0.004)))
            reason = f"for fine-tuning a model with an F1 of {self.initial_f1:.2f}"
        if self.config.checkpoint is not None and (factor := self.compute_length_factor(step_count)) < 1:
            rate, reason = rate * factor, f"{reason}, lowered for {step_count:.0f} steps"
        rate *= min(self.global_batch_size / _MIN_BATCH_SIZE, 16) ** 0.25
        self.add_choice({"lr": float(f"{rate:.2g}")}, f"{reason}, at a batch of {self.global_batch_size}")

    def select_augmentation(self, step_count: float) -> None:
        """Select how often crops are augmented. Augmentation slows learning, and pays off once images repeat."""
        if self.config.aug_plan is not None:
            pass_count = step_count * self.global_batch_size * self.crop_pixels / self.count_training_pixels()
            probability = round(min(max(pass_count / _FULL_AUGMENTATION_PASSES, _MIN_AUG_PROBABILITY), 1.0), 1)
            self.add_choice(
                {"aug_probability": probability}, f"the run sees each pixel about {math.ceil(pass_count)} times"
            )

    def select_length(self) -> float:
        """Select the steps and the validation, and return the expected step count.

        With `max_minutes`, the epochs are only an upper limit.
        """
        config, step_pixels = self.config, self.global_batch_size * self.crop_pixels
        step_seconds = step_pixels / self.hardware.estimate_speed(self.step_cost)
        affordable_steps = self.budget_seconds / step_seconds
        min_steps = _MIN_UNLIMITED_STEPS * (2 if config.checkpoint is None else 1)
        steps = max(
            min(self.rules.pass_count * self.count_training_pixels() / step_pixels, affordable_steps), min_steps
        )
        max_steps = steps * (_MAX_LENGTH_FACTOR if config.max_minutes else 1)
        expected_steps = config.max_steps or (min(max_steps, affordable_steps) if config.max_minutes else steps)

        image_pixels = statistics.mean(math.prod(min(s, _MAX_VALIDATION_SIDE) for s in i.shape) for i in self.images)
        image_steps = image_pixels / _VALIDATION_SPEED / self.hardware.rank_count / step_seconds
        validation_steps = _VALIDATION_FRACTION * expected_steps
        image_count = int(np.clip(validation_steps / image_steps, _MIN_VALIDATION_IMAGES, _MAX_VALIDATION_IMAGES))
        if not config.max_minutes:
            image_count = _MAX_VALIDATION_IMAGES
        values = {"val_max_images": image_count, "val_max_size": _MAX_VALIDATION_SIDE}
        is_limited = image_count < max(len(self.data.val), len(self.data.test))
        self.add_choice(values, "scoring more images would take too long", ["val_max_images"] if is_limited else [])

        scored_count = max(min(len(self.data.val), image_count), 1)
        min_epoch_steps = max(scored_count * image_steps / _VALIDATION_FRACTION, _MIN_EPOCH_STEPS)
        epoch_count = int(np.clip(expected_steps / min_epoch_steps, 1, _MAX_EPOCH_COUNT))
        if "epochs" in config.model_fields_set:
            epoch_count = config.epochs
        steps_per_epoch = math.ceil(expected_steps / epoch_count)
        if config.max_minutes and epoch_count == 1 and "epochs" not in config.model_fields_set:
            steps_per_epoch *= 2  # a faster run must not be validated twice
        self.add_choice({"steps_per_epoch": steps_per_epoch}, "validation then takes a small part of the time")
        epochs = math.ceil((config.max_steps or max_steps) / (self.config.steps_per_epoch or steps_per_epoch))
        if config.max_steps:
            reason = f'enough for the {config.max_steps} steps of "max_steps"'
        elif config.max_minutes:
            reason = f"the upper limit; the run takes as many steps as fit in {config.max_minutes:g} minutes"
        else:
            pass_count = steps * step_pixels / self.count_training_pixels()
            reason = f"{steps:.0f} steps are {pass_count:.0f} passes over the training pixels"
        self.add_choice({"epochs": epochs}, reason)
        return config.max_steps or min(
            expected_steps if config.max_minutes else math.inf,
            self.config.epochs * (self.config.steps_per_epoch or steps_per_epoch),
        )


def plan_settings(
    config: Config, data: DataSplit, hardware: Hardware, has_user_network: bool = False
) -> dict[str, Any]:
    """Return values for the keys that `config` leaves open, and log each with its reason."""
    planner = _Planner(config, data, measure_training_images(config, data), hardware)
    if config.checkpoint is not None and not has_user_network:
        planner.step_cost = _estimate_step_cost(config.checkpoint)
        if not is_built_in(config.checkpoint):
            planner.add_choice(inherit_settings(config, data.train), "as in the checkpoint")
    planner.select_scale()
    planner.select_crop()
    if not has_user_network:
        planner.select_starting_model()
        planner.select_network()
    planner.select_batch_size()
    step_count = planner.select_length()
    planner.select_learning_rate(step_count)
    planner.select_augmentation(step_count)
    if planner.report_lines:
        log.info("Selected for %s:\n  %s", hardware.describe(), "\n  ".join(planner.report_lines))
    return planner.values


def select_cuda_graph(config: Config) -> dict[str, Any]:
    """Return `cuda_graph` for a single CUDA rank, unless `config` sets it or its step may not be capturable."""
    from cpn.training.optimisers import CAPTURABLE_OPTIMISERS, has_capturable_arguments  # imports torch

    ((optimiser, arguments),) = config.optimizer.items()
    is_capturable = (
        optimiser in CAPTURABLE_OPTIMISERS
        and has_capturable_arguments(arguments)
        and config.proposals_per_image is not None
        and config.sync_batch_norm  # see `check_capturable`
        and not (config.compile or config.deterministic)  # their steps may synchronise with the host
    )
    if not is_capturable or not is_open_key(config, "cuda_graph"):
        return {}
    log.info("Selected for this job:\n  cuda_graph true: on one GPU, a replayed step has less launch overhead")
    return {"cuda_graph": True}
