"""The settings of a run as requested and as resolved, with their validation and resolution."""

import json
import math
import random
import reprlib
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, Self

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from cpn.config.keys import Data, Loss, Network, Optimisation, ReadOptions, Runtime
from cpn.config.types import (
    DataSource,
    LossWeights,
    NonNegativeInt,
    NormalDistribution,
    Normalisation,
    PositiveFloat,
    PositiveInt,
    Scale,
    Size,
    StrictModel,
)
from cpn.utils.errors import InputError, format_suggestion, summarize_error
from cpn.utils.files import MAX_DEPTH, parse_json

#: A message lists the known keys if there are no more than this.
_MAX_LISTED_KEYS = 20
_NESTED_MODELS: dict[str, type[StrictModel]] = {
    "data": DataSource,
    "loss_weights": LossWeights,
    "base_lr": NormalDistribution,
}


class Config(Runtime, Optimisation, Loss, Network, Data):
    """One config of a schedule. Seeds, the learning rate and the sizes may still be unresolved."""

    @model_validator(mode="before")
    @classmethod
    def _derive_in_channels(cls, values: Any) -> Any:
        if isinstance(values, dict) and (channels := values.get("channels")) not in (None, []):
            count = len(channels) if isinstance(channels, list) else 1
            # Any network accepts one channel, so a checkpoint keeps its inputs and the weights of its first layer.
            if count > 1 or (values.get("checkpoint") is None and not values.get("auto_plan")):
                return {"in_channels": count, **values}
        return values

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        if self.bg_fg_dists[0] > self.bg_fg_dists[1]:
            raise ValueError('"bg_fg_dists" is [b, f] with b at most f')
        if self.fold >= (self.folds or 1):
            raise ValueError('"fold" counts from 0 and must be less than "folds"')
        if self.dyn_resize_min and self.dyn_resize_max and self.dyn_resize_min > self.dyn_resize_max:
            raise ValueError('"dyn_resize_min" must not exceed "dyn_resize_max"')
        if self.channels is not None and len(self.channels) not in (1, self.in_channels):
            raise ValueError(f'"channels" must name one channel or as many as "in_channels" ({self.in_channels})')
        return self

    @model_validator(mode="after")
    def _check_optimisation(self) -> Self:
        has_milestones = {"WarmupMultiStepLR", "MultiStepLR"} & set(self.scheduler or ())
        if self.scheduler_milestones_as_fractions and not has_milestones:
            raise ValueError('"scheduler_milestones_as_fractions" needs the scheduler WarmupMultiStepLR or MultiStepLR')
        (arguments,) = self.optimizer.values()
        learning_rate = arguments.get("lr", 1.0)
        if type(learning_rate) not in (int, float) or not learning_rate > 0:
            raise ValueError('the "lr" inside "optimizer" must be a positive number')
        return self

    @model_validator(mode="after")
    def _check_network(self) -> Self:
        if self.checkpoint is not None:  # its network is not known yet
            return self
        if self.classes < 3 and "ce" in (self.loss_classification or "").split(","):
            raise ValueError('"loss_classification": "ce" needs "classes" of 3 or more; use "bce"')
        if (self.uncertainty_nms or self.certainty_thresh is not None) and not self.uncertainty_head:
            raise ValueError('"uncertainty_nms" and "certainty_thresh" need "uncertainty_head": true')
        if self.size_head and self.diameter in (None, "auto"):
            raise ValueError('"size_head" needs a "diameter" in pixels, such as 26')
        for key, values in (("image_mean", self.image_mean), ("image_std", self.image_std)):
            if values is not None and len(values) not in (1, self.in_channels):
                raise ValueError(f'"{key}" needs one value, or one for each of "in_channels" ({self.in_channels})')
        return self

    def dump_explicit(self) -> dict[str, Any]:
        """Return the keys that were set explicitly, as JSON values."""
        return self.model_dump(mode="json", exclude_unset=True)

    def dump_all(self) -> dict[str, Any]:
        """Return all keys as JSON values."""
        return dict(sorted(self.model_dump(mode="json").items()))


class ResolvedConfig(Config):
    """The settings that a run uses. Only `resolve_config` creates one."""

    seed: NonNegativeInt
    sampler_seed: NonNegativeInt
    lr: PositiveFloat
    global_batch_size: PositiveInt
    data_norm_method: Normalisation = "cstm"
    rescale: Scale = 1.0
    diameter: PositiveFloat | None = None
    crop_size: Size = Field(default=[256, 256])
    # An externally built network may have values that a schedule cannot specify.
    head_kernel_size: PositiveInt = 7  # type: ignore[assignment]
    refinement_interpolation: str = "bilinear"  # type: ignore[assignment]

    @property
    def crop_shape(self) -> tuple[int, int]:
        """The crop size as (height, width)."""
        return self.crop_size[0], self.crop_size[1]

    @property
    def rank_count(self) -> int:
        return self.global_batch_size // (self.batch_size * self.accumulate)


SECTIONS = (ReadOptions, Data, Network, Loss, Optimisation, Runtime)
#: Keys that do not affect the trained weights, and so may differ when a run is resumed.
OPERATIONAL_KEYS = {*Runtime.model_fields, "cache_gb", "cuda_graph", "skip_bad_files"} - {
    "val_max_images", "val_max_size", "tune_thresholds",
}  # fmt: skip


def to_json_value(value: Any, source: str) -> Any:
    """Convert `value` to JSON types: tuples become lists, paths strings, and NumPy values Python values."""

    def convert_item(item: Any) -> Any:
        if hasattr(item, "__fspath__"):
            return str(item)
        if hasattr(item, "tolist"):
            return item.tolist()
        raise InputError(
            f"{source}: {reprlib.repr(item)} is not a JSON value. Use numbers, text, lists and dictionaries."
        )

    try:
        text = json.dumps(value, default=convert_item)
    except (RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{source}: cannot be written as JSON ({summarize_error(error)}). Use plain values.") from None
    return parse_json(text, source)


@cache
def _get_type_adapter(key: str) -> TypeAdapter[Any]:
    field = Config.model_fields[key]
    config = None if field.annotation is LossWeights else ConfigDict(strict=True, allow_inf_nan=False)
    return TypeAdapter(field.rebuild_annotation(), config=config)


def reject_unknown_names(names: Iterable[str], valid_names: Collection[str], source: str, noun: str = "key") -> None:
    """Raise `InputError` for the first of `names` that is not in `valid_names`, suggesting the closest match."""
    unknown = [name for name in names if name not in valid_names]
    if not unknown:
        return
    name = str(unknown[0])[:100]
    remedy = format_suggestion(name, valid_names)
    if len(valid_names) <= _MAX_LISTED_KEYS:
        remedy += f" Known: {', '.join(sorted(valid_names))}."
    raise InputError(f'{source}: unknown {noun} "{name}".{remedy or " Correct or remove it."}')


def _format_validation_error(error: ValidationError, keys: Collection[str]) -> str:
    """Return the reasons in `error`, each prefixed with those of `keys` that are in its location."""
    reasons = []
    for item in error.errors():
        location = "".join(f'"{part}": ' for part in item["loc"] if part in keys)
        reasons.append(location + (str(item["ctx"]["error"]) if item["type"] == "value_error" else item["msg"]))
    return "; or ".join(dict.fromkeys(reasons))


def check_key(key: str, source: str) -> None:
    reject_unknown_names([key], Config.model_fields, source)


def check_value(key: str, value: Any, source: str) -> None:
    check_key(key, source)
    try:
        _get_type_adapter(key).validate_python(value)
    except ValidationError as error:
        nested_keys = _NESTED_MODELS[key].model_fields if key in _NESTED_MODELS else {}
        extra = [str(item["loc"][-1]) for item in error.errors() if item["type"] == "extra_forbidden"]
        reject_unknown_names(extra, nested_keys, f'{source}, in "{key}"')
        raise InputError(
            f'{source}: "{key}" is {json.dumps(value)[:200]}: {_format_validation_error(error, nested_keys)}.'
        ) from None


def validate_model[C: Config](config_class: type[C], values: Mapping[str, Any], source: str) -> C:
    try:
        return config_class.model_validate(to_json_value(dict(values), source))
    except ValidationError as error:
        raise InputError(f"{source}: {_format_validation_error(error, config_class.model_fields)}.") from None


def make_config(values: Mapping[str, Any], source: str = "config") -> Config:
    """Validate each value, then the constraints between keys. Error messages start with `source`."""
    for key, value in to_json_value(dict(values), source).items():
        check_value(key, value, source)
    return validate_model(Config, values, source)


def _parse_override_value(text: str, source: str) -> Any:
    """Parse the value of a `--set`: JSON, or else a bare string."""
    try:
        return parse_json(text, source)
    except InputError:
        if text.startswith(("{", "[")):
            raise
        return text


def _replace_nested_value(container: Any, path: Sequence[str], value: Any, source: str) -> Any:
    """Return a copy of `container` with `value` at the key path `path`."""
    if not path:
        return value
    part, *rest = path
    if container is None:
        container = {}
    if isinstance(container, dict):
        return container | {part: _replace_nested_value(container.get(part), rest, value, source)}
    if isinstance(container, list) and part in map(str, range(len(container))):
        return [
            _replace_nested_value(item, rest, value, source) if str(i) == part else item
            for i, item in enumerate(container)
        ]
    raise InputError(f'{source}: {json.dumps(container)} has no part "{part}". Set the key as a whole.')


def _get_optimiser_lr(optimizer: Any) -> Any:
    argument_sets = optimizer.values() if isinstance(optimizer, dict) else ()
    return next((arguments.get("lr") for arguments in argument_sets), None)


def _remove_optimiser_lr(optimizer: Any) -> Any:
    if _get_optimiser_lr(optimizer) is None:
        return optimizer
    return {name: {key: value for key, value in kwargs.items() if key != "lr"} for name, kwargs in optimizer.items()}


def merge_options(base: Mapping[str, list[Any]], overrides: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    """Merge two mappings from keys to options. A key of `base` that would override one of `overrides` is dropped."""
    inherited = dict(base)
    if "batch_size" in overrides:
        inherited.pop("global_batch_size", None)
    base_rates = [None, *map(_get_optimiser_lr, base.get("optimizer", ()))]
    if "base_lr" in overrides or any(
        _get_optimiser_lr(option) not in base_rates for option in overrides.get("optimizer", ())
    ):
        inherited.pop("lr", None)
    if "base_lr" in overrides and "optimizer" in inherited:
        inherited["optimizer"] = list(map(_remove_optimiser_lr, inherited["optimizer"]))
    return inherited | dict(overrides)


def merge_values(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `merge_options` to the single values of one config."""
    merged = merge_options(*({key: [value] for key, value in keys.items()} for keys in (values, changes)))
    return {key: options[0] for key, options in merged.items()}


def apply_overrides(values: Mapping[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """Return `values` with each `KEY=VALUE` applied. VALUE is JSON or a bare string; a dotted KEY is a nested path."""
    changed: dict[str, Any] = {}
    for override in overrides:
        source = f"--set {override[:200]}"
        path, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"{source}: write it as KEY=VALUE, such as --set epochs=10.")
        key, *nested_keys = path.strip().split(".")
        check_key(key, source)
        if len(nested_keys) > MAX_DEPTH:
            raise InputError(f"{source}: the key has more than {MAX_DEPTH} parts. Correct it.")
        current_value = (Config().dump_all() | dict(values) | changed)[key]
        if key in ("optimizer", "scheduler") and isinstance(current_value, str):
            current_value = {current_value: {}}
        changed[key] = _replace_nested_value(current_value, nested_keys, _parse_override_value(text, source), source)
        check_value(key, changed[key], source)
    return merge_values(values, changed)


def _resolve_batch_size(config: Config, rank_count: int) -> int:
    if config.global_batch_size is None:
        return config.batch_size
    batch_size, remainder = divmod(config.global_batch_size, rank_count * config.accumulate)
    if remainder:
        per_pass = config.global_batch_size / config.accumulate
        valid_rank_counts = [str(n) for n in range(1, min(int(per_pass), 1024) + 1) if per_pass % n == 0]
        remedy = (
            f"Use {', '.join(valid_rank_counts)} ranks." if valid_rank_counts else 'Make it a multiple of "accumulate".'
        )
        raise InputError(
            f"A global batch of {config.global_batch_size} cannot be divided evenly among {rank_count} ranks with "
            f'"accumulate": {config.accumulate}. {remedy}'
        )
    return batch_size


def _resolve_learning_rate(config: Config, global_batch_size: int, rank_count: int, rng: random.Random) -> float:
    if (fixed_rate := config.lr or next(iter(config.optimizer.values())).get("lr")) is not None:
        return float(fixed_rate)
    base_rate = config.base_lr
    if isinstance(base_rate, NormalDistribution):
        if base_rate.scale > 0 and not config.base_lr_sync and rank_count > 1:
            raise InputError(
                '"base_lr_sync": false with a random "base_lr" samples a rate per rank, so the replicas would '
                'diverge. Set "base_lr_sync": true, or a fixed "lr".'
            )
        sampled_rate = 0.0
        while sampled_rate <= 0:
            sampled_rate = rng.normalvariate(base_rate.loc, base_rate.scale)
        base_rate = sampled_rate
    batch_ratio = global_batch_size / config.base_bs
    return base_rate * (batch_ratio if config.base_lr_scale == "linear" else math.sqrt(batch_ratio))


def resolve_run_values(config: Config, rank_count: int) -> dict[str, Any]:
    """Return the seeds, batch sizes and learning rate. Values that `config` specifies are kept."""
    seed = secrets.randbits(31) if config.seed is None else config.seed
    rng = random.Random(seed)
    sampler_seed = rng.getrandbits(31)
    batch_size = _resolve_batch_size(config, rank_count)
    global_batch_size = batch_size * rank_count * config.accumulate
    return {
        "seed": seed,
        "sampler_seed": sampler_seed if config.sampler_seed is None else config.sampler_seed,
        "batch_size": batch_size,
        "global_batch_size": global_batch_size,
        "lr": _resolve_learning_rate(config, global_batch_size, rank_count, rng),
    }


def resolve_config(config: Config, rank_count: int = 1, derived: Mapping[str, Any] | None = None) -> ResolvedConfig:
    """Resolve the unspecified values of `config`, and validate the result again.

    `derived` holds the keys that the data or a network determines. They override those of `config`, and must include
    all that are "auto".
    """
    values = config.dump_explicit() | resolve_run_values(config, rank_count) | dict(derived or {})
    return validate_model(ResolvedConfig, values, "The settings, including those derived from the data and the network")


def get_sampler_seeds(config: ResolvedConfig, rank_count: int) -> list[int]:
    """Return the sampler seed of each rank."""
    if config.sampler_seed_sync:
        return [config.sampler_seed] * rank_count
    rng = random.Random(config.sampler_seed)
    return [config.sampler_seed] + [rng.getrandbits(31) for _ in range(rank_count - 1)]
