"""Conversion of settings to the arguments of a celldetection class."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

from cpn.config.keys import Network
from cpn.config.settings import Config
from cpn.transforms.normalisation import BACKGROUND_VALUE
from cpn.utils.errors import InputError

#: Arguments that no weight depends on, so a fine-tuning run may change them.
_WEIGHT_INDEPENDENT_KEYS = (
    "samples", "score_thresh", "nms_thresh", "certainty_thresh", "uncertainty_nms", "uncertainty_factor",
    "refinement_iterations",
)  # fmt: skip
_FORWARDED_KEYS = (
    *_WEIGHT_INDEPENDENT_KEYS,
    "in_channels",
    "classes",
    "order",
    "order_weights",
    "contour_features",
    "contour_head_channels",
    "contour_head_stride",
    "refinement",
    "refinement_features",
    "refinement_margin",
    "refinement_buckets",
    "refinement_head_channels",
    "refinement_head_stride",
    "refinement_interpolation",
    "uncertainty_head",
)
_CENTRED_STD = 0.125
_HEADS = ("score", "location", "fourier", "uncertainty", "refinement")
ADDED_HEADS = ("pixel_head", "size_head")
_ADAPTABLE_KEYS = (*_WEIGHT_INDEPENDENT_KEYS, "in_channels", "classes")
#: The network keys that a checkpoint determines.
INHERITED_KEYS = frozenset(Network.model_fields) - {
    *_ADAPTABLE_KEYS, "checkpoint", "freeze_encoder", "tweaks", "head_dropout", "image_mean", "image_std", *ADDED_HEADS,
}  # fmt: skip


def _is_pretrained_by_default(name: str) -> bool:
    return any(family in name for family in ("Timm", "Smp", "MiT"))


@dataclass(frozen=True)
class Architecture:
    """Plain values from which celldetection builds a network."""

    name: str
    kwargs: dict[str, Any]
    tweaks: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: Which of cpn's heads are added to celldetection's network.
    pixel_head: bool = False
    size_head: bool = False
    #: False for a pixel head of format 2, which has one value for each cell of a coarse level.
    subpixel: bool = True

    def without_pretrained(self) -> "Architecture":
        """Return the architecture without pretrained weights, which building it would download and unpickle."""

        def disable_pretrained(value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            return {key: False if key == "pretrained" else disable_pretrained(item) for key, item in value.items()}

        kwargs = disable_pretrained(self.kwargs)
        if _is_pretrained_by_default(self.name):
            kwargs["backbone_kwargs"] = (kwargs.get("backbone_kwargs") or {}) | {"pretrained": False}
        return replace(self, kwargs=kwargs)


def _get_pyramid_pooling_kwargs(settings: Any) -> dict[str, Any]:
    try:
        extra_kwargs = dict(settings)
        scales, method = list(extra_kwargs.pop("scales", [1, 2, 3, 6])), extra_kwargs.pop("method", "ppm")
        channels, remainder = divmod(extra_kwargs.pop("out_channels"), len(scales) if method == "ppm" else 1)
    except (TypeError, ValueError, KeyError, ZeroDivisionError):
        remainder = 1
    if remainder or channels % len(scales):
        raise InputError(
            f'"backbone_kwargs.pyr_pool" is {settings}, but needs "out_channels" divisible among its "scales", such as '
            '{"out_channels": 256, "scales": [1, 2, 3, 6]}.'
        )
    arguments = (
        {"scales": scales, "method": method} | ({"concatenate": False} if method == "ppm" else {}) | extra_kwargs
    )
    return {"pyramid_pooling": True, "pyramid_pooling_channels": channels, "pyramid_pooling_kwargs": arguments}


def _get_input_statistics(config: Config) -> dict[str, Any]:
    statistics = {"inputs_mean": config.image_mean, "inputs_std": config.image_std}
    return {key: value for key, value in statistics.items() if value is not None}


def _get_backbone_kwargs(config: Config) -> dict[str, Any]:
    backbone = copy.deepcopy(config.backbone_kwargs or {}) | _get_input_statistics(config)
    if config.data_norm_method == "centred" and not config.pretrained:
        # The zeros with which convolutions pad their input then look like the background.
        backbone = {"inputs_mean": [BACKGROUND_VALUE], "inputs_std": [_CENTRED_STD]} | backbone
    if config.pretrained or _is_pretrained_by_default(config.model):
        backbone["pretrained"] = config.pretrained or backbone.get("pretrained", False)
    encoder = (backbone.pop("backbone_kwargs", None) or {}) | (config.encoder_kwargs or {})
    if (pooling := backbone.pop("pyr_pool", None)) is not None:
        encoder |= _get_pyramid_pooling_kwargs(pooling)
    block: dict[str, Any] = {"activation": config.decoder_activation} if config.decoder_activation else {}
    if config.decoder_group_norm:
        block["norm_layer"] = {"NormProxy": {"norm": "GroupNorm", "num_groups": 32}}
    if (block or config.decoder_block) and ("FPN" in config.model or "MaNet" in config.model):
        raise InputError(f'{config.model} has no U-Net decoder. Remove the "decoder_*" keys, or choose a U-Net.')
    extras = {
        "backbone_kwargs": encoder,
        "block_cls": config.decoder_block,
        "block_kwargs": (backbone.get("block_kwargs") or {}) | block,
    }
    return backbone | {key: value for key, value in extras.items() if value}


def make_architecture(config: Config) -> Architecture:
    kwargs = {key: getattr(config, key) for key in _FORWARDED_KEYS}
    kwargs |= dict.fromkeys(("location_features", "uncertainty_features", "score_features"), config.contour_features)
    kwargs |= {f"kernel_size_{head}": config.head_kernel_size for head in _HEADS}
    kwargs["backbone_kwargs"] = _get_backbone_kwargs(config)
    if config.head_form == "published":
        kwargs["refinement_full_res"] = False
    if config.head_form == "published" and "FPN" not in config.model:
        kwargs["backbone_kwargs"].setdefault("bridge_strides", False)
        kwargs["fuse_kwargs"] = {"norm_layer": None, "activation": None, "bias": False}
        for key in ("score_features", "refinement_features"):
            if isinstance(level := kwargs[key], str) and level.isdecimal():
                kwargs[key] = [level, f"encoder.{level}"]
    return Architecture(config.model, kwargs, config.tweaks or {}, config.pixel_head, config.size_head)


def adapt_architecture(stored: Architecture, config: Config) -> Architecture:
    """Return `stored` with the channels, classes, added heads and weight-independent arguments that `config` sets."""
    kwargs = copy.deepcopy(stored.kwargs) | {
        k: getattr(config, k) for k in _ADAPTABLE_KEYS if k in config.model_fields_set
    }
    kwargs["backbone_kwargs"] = (kwargs.get("backbone_kwargs") or {}) | _get_input_statistics(config)
    heads = {key: getattr(config, key) for key in ADDED_HEADS if key in config.model_fields_set}
    return replace(stored, kwargs=kwargs, tweaks=stored.tweaks | (config.tweaks or {}), **heads)


def get_architecture_settings(architecture: Architecture) -> dict[str, Any]:
    """Return the config values that describe `architecture`."""
    settings = {key: value for key, value in architecture.kwargs.items() if key in _FORWARDED_KEYS}
    settings |= {key: getattr(architecture, key) for key in ADDED_HEADS}
    return settings | {"model": architecture.name, "head_kernel_size": architecture.kwargs.get("kernel_size_score", 7)}
