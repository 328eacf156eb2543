"""Construction of celldetection's networks, with validation of the arguments that it would silently ignore."""

import copy
import inspect
import math
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from cpn.config.settings import reject_unknown_names, to_json_value
from cpn.models.architecture import Architecture
from cpn.models.celldetection_import import cd
from cpn.models.network import SCORE_LAYER_NAME, add_pixel_head, add_size_head, get_score_layer
from cpn.utils.errors import InputError, format_suggestion, summarize_error

_INPUT_ARGUMENTS = ("normalize", "inputs_mean", "inputs_std", "assert_range")
#: The arguments that each module of celldetection accepts without declaring them in a signature.
UNDECLARED_ARGUMENTS = {
    "unet": (
        *_INPUT_ARGUMENTS, "extra_blocks", "intermediate_blocks", "cat_order", "block_cat", "block_channel_reduction",
        "block_interpolate", "bridge_block_interpolate",
    ),
    "fpn": (*_INPUT_ARGUMENTS, "resolve_model_hparam"),
    "manet": ("pwa_kwargs",),
    "resnet": ("pretrained_strict",),
}  # fmt: skip


class Standardise(nn.Module):
    """celldetection's input normalisation, without its range checks on the host. It adds nothing to the state dict."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Any, std: Any, channels: int) -> None:
        super().__init__()
        for name, statistic in (("mean", mean), ("std", std)):
            values = torch.as_tensor(statistic, dtype=torch.float32, device="cpu").flatten()
            values = values if len(values) in (1, channels) else values.mean()[None]  # for another channel count
            self.register_buffer(name, values[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def _get_argument_names(*modules: ModuleType) -> set[str]:
    """Return the argument names of all functions and classes in `modules`."""
    names: set[str] = set()
    for module in modules:
        names.update(UNDECLARED_ARGUMENTS.get(module.__name__.rpartition(".")[2], ()))
        for item in vars(module).values():
            if getattr(item, "__module__", None) == module.__name__ and callable(item):
                signature = inspect.getfullargspec(item.__init__ if inspect.isclass(item) else item)
                names.update(signature.args, signature.kwonlyargs)
    return names - {"self"}


def check_arguments(architecture: Architecture) -> None:
    """Reject unknown arguments.

    celldetection passes `**kwargs` on until they are dropped, so a misspelt one would go unnoticed.
    """
    name, models = architecture.name, cd.models
    backbone = architecture.kwargs["backbone_kwargs"]
    decoders = [models.fpn] if "FPN" in name else [models.unet]
    if "MaNet" in name:
        decoders.append(models.manet)
    encoder_arguments = set(inspect.signature(models.UNetEncoder).parameters) - {"block_cls", "nd"}
    if misplaced := backbone.keys() & encoder_arguments:
        raise InputError(
            f'"backbone_kwargs": {name} has no argument "{min(misplaced)}". It belongs in "encoder_kwargs".'
        )
    reject_unknown_names(
        backbone, _get_argument_names(*decoders) - encoder_arguments, f'"backbone_kwargs": {name}', "argument"
    )
    for family, module in (("ResNe", models.resnet), ("ConvNeXt", models.convnext)):
        if family in name:  # the other encoders reject unknown arguments themselves
            encoder = backbone.get("backbone_kwargs", {})
            reject_unknown_names(encoder, _get_argument_names(module), f'"encoder_kwargs": {name}', "argument")
    if ("Timm" in name or "Smp" in name) and "model_name" not in backbone:
        raise InputError(f'{name} needs an encoder. Set "backbone_kwargs": {{"model_name": "resnet18.a1_in1k"}}.')


def apply_tweaks(model: nn.Module, architecture: Architecture) -> Architecture:
    """Apply the tweaks and `Standardise` to `model`. Return the architecture with explicit input statistics."""
    for layer in architecture.tweaks:
        try:
            layer_class = cd.lookup_nn(layer, call=False)
            if not any(isinstance(module, layer_class) for module in model.modules()):
                raise ValueError("the network has no such layer")
            cd.conf2tweaks_({layer: architecture.tweaks[layer]}, model)
        except (ValueError, AttributeError, TypeError) as error:
            raise InputError(
                f'"tweaks": cannot apply "{layer}" ({summarize_error(error)}). Correct or remove it.'
            ) from None
    backbone: Any = model.get_submodule("core.backbone")
    if not isinstance(getattr(backbone, "normalize", None), cd.models.Normalize):
        return architecture
    original = backbone.normalize.transform.transforms[0]
    backbone.normalize = standardise = Standardise(original.mean, original.std, architecture.kwargs["in_channels"])
    statistics = {"inputs_mean": standardise.mean.flatten().tolist(), "inputs_std": standardise.std.flatten().tolist()}
    backbone_kwargs = (architecture.kwargs.get("backbone_kwargs") or {}) | statistics
    return replace(architecture, kwargs=architecture.kwargs | {"backbone_kwargs": backbone_kwargs})


def add_heads(model: nn.Module, architecture: Architecture) -> None:
    """Add the pixel head and the size head to `model`, if `architecture` has them."""
    if architecture.pixel_head:
        add_pixel_head(model, architecture.kwargs["in_channels"], architecture.subpixel)
    if architecture.size_head:
        add_size_head(model, architecture.kwargs["in_channels"])


def build_network(architecture: Architecture) -> tuple[nn.Module, Architecture]:
    """Build the network. Return it and the architecture to store with it."""
    valid_names = [name for name in dir(cd.models) if name.startswith("Cpn")]
    if architecture.name not in valid_names:
        hint = format_suggestion(architecture.name, valid_names) or " Choose one such as CpnResNet18UNet."
        raise InputError(f'"model": celldetection has no network "{architecture.name}".{hint}')
    try:
        model = getattr(cd.models, architecture.name)(**copy.deepcopy(architecture.kwargs))
    except MemoryError:
        raise
    except Exception as error:
        remedy = 'Check "encoder_kwargs", "backbone_kwargs", "pretrained" and the "decoder_*" and "*_features" keys.'
        if isinstance(error, OSError) or type(error).__module__.startswith("huggingface_hub"):
            remedy = 'Run once with --dry-run on a node with internet to cache the weights, or set "pretrained": false.'
        raise InputError(f"{architecture.name} cannot be built: {summarize_error(error)}. {remedy}") from None
    decoder = getattr(model.core.backbone, "unet", None)
    for module in decoder.modules() if decoder is not None else ():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    add_heads(model, architecture)
    return model, apply_tweaks(model, architecture).without_pretrained()


def infer_architecture(model: Any, in_channels: int) -> Architecture:
    """Return the architecture of a user-built network."""
    if (
        not isinstance(model, cd.models.CPN)
        or getattr(cd.models, type(model).__name__, None) is not type(model)
        or type(model) is cd.models.CPN
    ):
        raise InputError(
            f"The model factory returned a {type(model).__name__}. Return a celldetection.models.Cpn* network."
        )
    kwargs = to_json_value({"in_channels": in_channels, **model.hparams}, "The model factory's arguments")
    return apply_tweaks(model, Architecture(type(model).__name__, kwargs)).without_pretrained()


@torch.no_grad()
def _transfer_foreground_logit(layer: Any, weight: Tensor, bias: Tensor) -> None:
    """Initialise the score `layer` from the `weight` and `bias` of one with another number of classes.

    All object classes start equally probable. The probability of foreground is preserved: exactly if the stored layer
    has one channel, and approximately otherwise.
    """
    if len(weight) > 1:
        weight, bias = weight[1:].mean(0) - weight[0], bias[1:].mean() - bias[0] + math.log(len(bias) - 1)
    class_count = layer.out_channels - 1
    if class_count:
        layer.weight.zero_()[:1] = -weight
        layer.bias.zero_()[:1] = math.log(class_count) - bias
    else:
        layer.weight[:], layer.bias[:] = weight, bias


def load_matching_weights(model: nn.Module, weights: dict[str, Tensor]) -> list[str]:
    """Load the `weights` of each layer whose shapes match. Return the names of the other layers."""
    state = model.state_dict()
    reinitialised_layers = {
        key.rpartition(".")[0] for key in state if key not in weights or weights[key].shape != state[key].shape
    }
    # The network's state dict carries its layers' versions. Without them, torchvision renames the decoder's keys.
    state.update({key: weights[key] for key in state if key.rpartition(".")[0] not in reinitialised_layers})
    model.load_state_dict(state)
    layer, stored_weight = get_score_layer(model), weights.get(f"{SCORE_LAYER_NAME}.weight")
    if SCORE_LAYER_NAME in reinitialised_layers and stored_weight is not None:
        _transfer_foreground_logit(layer, stored_weight, weights[f"{SCORE_LAYER_NAME}.bias"])
    return sorted(reinitialised_layers)
