"""Construction of a run's initial network: new, from a checkpoint, resumed, or user-supplied."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cpn.config.keys import Network
from cpn.config.model_metadata import PREPROCESSING_KEYS, ModelMetadata, Thresholds
from cpn.config.settings import ResolvedConfig, resolve_config
from cpn.distributed.accelerators import get_accelerator
from cpn.models import batchnorm, model_file
from cpn.models.architecture import (
    ADDED_HEADS,
    INHERITED_KEYS,
    Architecture,
    adapt_architecture,
    get_architecture_settings,
    make_architecture,
)
from cpn.models.build import add_heads, build_network, check_arguments, infer_architecture, load_matching_weights
from cpn.models.locate import resolve_model_path
from cpn.models.network import compute_dense_maps
from cpn.models.proposals import propose_contours
from cpn.utils.errors import InputError, summarize_error

log = logging.getLogger(__name__)
_THRESHOLD_KEYS = {"score": "score_thresh", "nms": "nms_thresh"}
#: The untuned thresholds of a new pixel head.
_FLOW_DECODING_THRESHOLDS = Thresholds(score=0.5, nms=0.5, finish=True)
#: The keys of the network that also apply to one that the user built.
_USER_NETWORK_KEYS = {"freeze_encoder", "head_dropout", *ADDED_HEADS, *_THRESHOLD_KEYS.values()}


class NetworkProbe(NamedTuple):
    """The result of a forward pass over an empty crop."""

    #: The size of the score map.
    grid: tuple[int, int]
    #: The ids of the parameters that some head depends on.
    used_parameter_ids: set[int]


def set_head_dropout(model: Any, probability: float) -> None:
    for name, head in model.core.named_children():
        if name.endswith("_head"):
            for layer in head.modules():
                if isinstance(layer, nn.Dropout2d):
                    layer.p = probability


def _find_used_parameters(outputs: list[Tensor]) -> set[int]:
    pending: list[Any] = [output.grad_fn for output in outputs]
    visited = set()
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            pending += [next_node for next_node, _ in node.next_functions]
    return {id(node.variable) for node in visited if hasattr(node, "variable")}


def probe_network(model: Any, config: ResolvedConfig) -> NetworkProbe:
    """Run the network on an empty crop. This leaves it in evaluation mode."""
    device = next(model.parameters()).device
    pixel = torch.zeros(1, 1, dtype=torch.long, device=device)
    height, width = config.crop_shape
    try:
        maps = compute_dense_maps(model.eval(), torch.zeros(1, config.in_channels, height, width, device=device))
        proposals = propose_contours(model, maps, (height, width), pixel, torch.zeros(1, 4, device=device))
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except (RuntimeError, KeyError, AssertionError, IndexError) as error:
        raise InputError(
            f'{config.model} cannot run on crops of {height} x {width} ({summarize_error(error)}). Check "crop_size", '
            '"in_channels" and the "*_features" keys.'
        ) from None
    outputs = maps.logits, maps.pixels, maps.sizes, proposals.contours, proposals.final, proposals.uncertainty
    used_parameter_ids = _find_used_parameters([output for output in outputs if output is not None])
    return NetworkProbe((maps.logits.shape[2], maps.logits.shape[3]), used_parameter_ids)


def set_trainable_parameters(
    model: nn.Module, used_parameter_ids: set[int], freeze_encoder: bool, reinitialised_layers: Collection[str]
) -> None:
    """Set `requires_grad` of each parameter.

    Unused parameters are frozen, so DDP need not search for them. `reinitialised_layers` are trained even in a frozen
    encoder.
    """
    for name, parameter in model.named_parameters():
        frozen = (
            freeze_encoder
            and name.startswith("core.backbone.body.")
            and name.rpartition(".")[0] not in reinitialised_layers
        )
        parameter.requires_grad_(id(parameter) in used_parameter_ids and not frozen)


@dataclass(frozen=True)
class PreparedNetwork:
    model: Any
    architecture: Architecture
    #: Includes the values that the network determines, such as a checkpoint's order.
    config: ResolvedConfig
    #: The size of the score map of a crop.
    grid: tuple[int, int]
    #: The initial thresholds, before any tuning.
    thresholds: Thresholds
    #: The layers for which a checkpoint has no matching weights.
    reinitialised_layers: list[str]
    #: The metadata of the checkpoint or of the resumed run.
    previous_metadata: ModelMetadata | None
    #: The config keys that a checkpoint or the user's network overrides.
    overridden_keys: list[str]

    @property
    def keeps_classes(self) -> bool:
        """Whether the score head has previously trained weights."""
        return self.previous_metadata is not None and not any(
            "score_head" in name for name in self.reinitialised_layers
        )

    @property
    def class_names(self) -> list[str]:
        """The names of the classes that the weights already distinguish."""
        if self.previous_metadata is None or self.config.classes < 3 or not self.keeps_classes:
            return []
        return self.previous_metadata.class_names or []

    def state_dict(self) -> dict[str, Any]:
        """Return the state that `_build_resumed_network` needs in addition to the model file's entries."""
        initial = self.thresholds
        thresholds = {"score_thresh": initial.score, "nms_thresh": initial.nms}
        return {"fresh": self.reinitialised_layers, "thresholds": thresholds, "finish": initial.finish}


@dataclass(frozen=True)
class _InitialNetwork:
    model: Any
    architecture: Architecture
    #: The thresholds that suit these weights; None for new ones.
    thresholds: Thresholds | None = None
    reinitialised_layers: list[str] = field(default_factory=list)
    previous_metadata: ModelMetadata | None = None
    #: Values that override the config.
    settings: dict[str, Any] = field(default_factory=dict)


def _build_new_network(config: ResolvedConfig) -> _InitialNetwork:
    architecture = make_architecture(config)
    check_arguments(architecture)
    return _InitialNetwork(*build_network(architecture))


def _adapt_user_network(model: Any, config: ResolvedConfig) -> _InitialNetwork:
    architecture = infer_architecture(model, config.in_channels)
    architecture = replace(architecture, pixel_head=config.pixel_head, size_head=config.size_head)
    add_heads(model, architecture)
    thresholds = None if config.pixel_head else Thresholds(model.score_thresh, model.nms_thresh)
    return _InitialNetwork(model, architecture, thresholds)


def _build_from_checkpoint(config: ResolvedConfig, name: str) -> _InitialNetwork:
    stored = model_file.load_model_file(resolve_model_path(name))
    model, architecture = build_network(adapt_architecture(stored.architecture, config))
    reinitialised_layers = load_matching_weights(model, stored.weights)
    log.info("Starting from %s; reinitialised layers: %s", name, ", ".join(reinitialised_layers) or "none")
    same_heads = architecture.pixel_head == stored.architecture.pixel_head
    is_tuned = same_heads and not any(layer.startswith("pixel_head") for layer in reinitialised_layers)
    return _InitialNetwork(
        model, architecture, stored.metadata.thresholds if is_tuned else None, reinitialised_layers, stored.metadata
    )


def _build_resumed_network(state: model_file.ModelFile) -> _InitialNetwork:
    training, stored = state.training, state.metadata
    assert training is not None
    model, architecture = build_network(state.architecture)
    initial_values = [training["thresholds"][key] for key in _THRESHOLD_KEYS.values()]
    thresholds = Thresholds(initial_values[0], initial_values[1], training.get("finish", architecture.pixel_head))
    # The run.json of cpn 0.1 does not hold what a run inherited.
    settings = {key: getattr(stored, key) for key in PREPROCESSING_KEYS}
    settings["diameter"] = stored.diameter if stored.auto_diameter else None
    return _InitialNetwork(model, architecture, thresholds, training["fresh"], stored, settings)


def _get_initial_thresholds(initial: _InitialNetwork, config: ResolvedConfig) -> Thresholds:
    """Return the thresholds that `config` sets, else those stored with the weights, else the defaults."""
    defaults = (
        _FLOW_DECODING_THRESHOLDS
        if initial.architecture.pixel_head
        else Thresholds(config.score_thresh, config.nms_thresh)
    )
    user_specified = {
        name: getattr(config, key) for name, key in _THRESHOLD_KEYS.items() if key in config.model_fields_set
    }
    return (initial.thresholds or defaults)._replace(**user_specified)


def _get_network_settings(initial: _InitialNetwork, config: ResolvedConfig, thresholds: Thresholds) -> dict[str, Any]:
    """Return the config values that the network determines."""
    model = initial.model
    values = get_architecture_settings(initial.architecture) | initial.settings
    values |= {key: getattr(model, key) for key in ("order", "samples", "refinement")}
    values |= {key: getattr(thresholds, name) for name, key in _THRESHOLD_KEYS.items()}
    values["uncertainty_head"] = model.core.uncertainty_head is not None
    values["classes"] = model.score_channels if model.score_channels > 1 else min(config.classes, 2)
    if (model.uncertainty_nms or model.certainty_thresh is not None) and not values["uncertainty_head"]:
        raise InputError('"uncertainty_nms" and "certainty_thresh" need an uncertainty head, which this network lacks.')
    return values


def _find_overridden_keys(config: ResolvedConfig, network_settings: dict[str, Any], is_user_network: bool) -> list[str]:
    if not is_user_network and config.checkpoint is None:
        return []
    fixed_keys = Network.model_fields.keys() - _USER_NETWORK_KEYS if is_user_network else INHERITED_KEYS
    return sorted(
        key for key in fixed_keys if key not in network_settings or network_settings[key] != getattr(config, key)
    )


def make_network(
    config: ResolvedConfig,
    device: torch.device,
    factory: Callable[[ResolvedConfig], nn.Module] | None = None,
    resumed_state: model_file.ModelFile | None = None,
) -> PreparedNetwork:
    """Build the network on `device`, ready to train. Its config includes the values that the network determines."""
    get_accelerator(device).set_seed(config.seed)
    if factory is not None:
        initial = _adapt_user_network(factory(config), config)
    elif resumed_state is not None:
        initial = _build_resumed_network(resumed_state)
    elif config.checkpoint is not None:
        initial = _build_from_checkpoint(config, config.checkpoint)
    else:
        initial = _build_new_network(config)
    thresholds = _get_initial_thresholds(initial, config)
    network_settings = _get_network_settings(initial, config, thresholds)
    overridden_keys = _find_overridden_keys(config, network_settings, factory is not None)
    model, config = initial.model, resolve_config(config, config.rank_count, network_settings)
    if config.sync_batch_norm:
        batchnorm.convert_batch_norms(model, device)
    get_accelerator(device).move_network(model)
    set_head_dropout(model, config.head_dropout)
    grid, used_parameter_ids = probe_network(model, config)
    set_trainable_parameters(model, used_parameter_ids, config.freeze_encoder, initial.reinitialised_layers)
    return PreparedNetwork(
        model,
        initial.architecture,
        config,
        grid,
        thresholds,
        initial.reinitialised_layers,
        initial.previous_metadata,
        overridden_keys,
    )


def format_network_summary(network: PreparedNetwork) -> str:
    modules = dict(network.model.core.named_children())
    modules |= {name: head for name, head in network.model.named_children() if name in ADDED_HEADS}
    parameter_counts = {name: sum(p.numel() for p in module.parameters()) for name, module in modules.items()}
    trainable_count = sum(p.numel() for p in network.model.parameters() if p.requires_grad)
    return (
        f"Model: {network.architecture.name}, {sum(parameter_counts.values()):,} parameters, {trainable_count:,} of "
        f"them trained; score map {network.grid[0]} x {network.grid[1]}\n  "
        + ", ".join(f"{name} {count:,}" for name, count in parameter_counts.items())
    )
