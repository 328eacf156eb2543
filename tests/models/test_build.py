"""Arguments that celldetection would ignore are rejected, and those that it reads are accepted."""

import pytest
import torch

import cpn
from cpn.models.architecture import make_architecture
from cpn.models.build import build_network, check_arguments, load_matching_weights
from cpn.utils.errors import InputError


@pytest.mark.parametrize(
    ("model", "key", "argument", "hint"),
    [
        ("CpnU22", "backbone_kwargs", "cat_ordr", '"cat_order"'),
        ("CpnU22", "backbone_kwargs", "depth", 'belongs in "encoder_kwargs"'),
        ("CpnResNet18FPN", "backbone_kwargs", "fpn_chanels", '"fpn_channels"'),
        ("CpnResNet18FPN", "backbone_kwargs", "cat_order", "cat_order"),
        ("CpnResNet18UNet", "encoder_kwargs", "base_channels", '"base_channel"'),
        ("CpnConvNeXtTinyUNet", "encoder_kwargs", "layer_scal", '"layer_scale"'),
    ],
)
def test_ignored_argument_is_rejected(model, key, argument, hint):
    with pytest.raises(InputError, match=f'"{key}".*{hint}'):
        check_arguments(make_architecture(cpn.Config(model=model, **{key: {argument: 1}})))


def test_arguments_outside_the_signatures_reach_the_network():
    backbone = {"cat_order": 1, "normalize": False}
    architecture = make_architecture(
        cpn.Config(model="CpnU22", encoder_kwargs={"base_channels": 2}, backbone_kwargs=backbone)
    )
    check_arguments(architecture)
    built = build_network(architecture)[0].core.backbone
    assert built.unet.cat_order == 1 and built.normalize is None


def test_every_matching_layer_is_loaded():
    """This includes the decoder's 1 x 1 convolutions, whose keys torchvision renames in an unversioned state dict."""
    old, new = (
        build_network(
            make_architecture(cpn.Config(model="CpnU22", encoder_kwargs={"base_channels": 2}, classes=classes))
        )[0]
        for classes in (2, 3)
    )
    reinitialised_layers = load_matching_weights(new, dict(old.state_dict()))
    assert reinitialised_layers == ["core.score_head.block.4"]
    loaded_weights = [
        {k: v for k, v in model.state_dict().items() if not k.startswith(reinitialised_layers[0])}
        for model in (old, new)
    ]
    torch.testing.assert_close(*loaded_weights, rtol=0, atol=0)
