"""From a config to one of celldetection's networks."""

import re

import pytest
import torch
from loss_helpers import build_test_network

import cpn
from cpn.config.model_metadata import ModelMetadata, Thresholds
from cpn.models import model_file
from cpn.models.architecture import make_architecture
from cpn.models.build import build_network, check_arguments
from cpn.models.celldetection_import import cd


def count_parameters(config):
    with torch.device("meta"):
        architecture = make_architecture(config)
        check_arguments(architecture)
        return sum(parameter.numel() for parameter in build_network(architecture)[0].parameters())


def test_neurips22_schedule_builds_the_published_network():
    assert count_parameters(cpn.Schedule.load("neurips22.json")[0]) == 228_242_999


def test_the_published_schedules_build_the_published_network(samples):
    sizes = [count_parameters(cpn.Schedule.load(path)[0]) for path in (samples / "schedules").glob("*.json")]
    assert sizes == [228_242_999] * 4


def test_pretrained_timm_weights_load_and_the_file_opens_without_them(tmp_path):
    import timm

    try:
        expected = timm.create_model("resnet18.a1_in1k", pretrained=True).layer1[0].conv1.weight
    except OSError:
        pytest.skip("needs huggingface.co")
    network = build_test_network(
        model="CpnTimmUNet",
        encoder_kwargs=None,
        backbone_kwargs={"model_name": "resnet18.a1_in1k"},
        pretrained=True,
        in_channels=1,
    )
    assert torch.equal(network.model.core.backbone.body.module.layer1[0].conv1.weight, expected)
    description = ModelMetadata(thresholds=Thresholds(0.5, 0.3))
    model_file.save_model_file(
        model_file.ModelFile(network.architecture, network.model.state_dict(), description), tmp_path / "m.pt"
    )
    assert torch.load(tmp_path / "m.pt")["cd.models"]["kwargs"]["backbone_kwargs"]["pretrained"] is False
    assert "contours" in cd.load_model(str(tmp_path / "m.pt")).eval()(torch.zeros(1, 1, 64, 64))


# ConvNeXt and MiT cannot be built without memory, and celldetection 0.4.9 cannot build its MobileNets at all.
@pytest.mark.parametrize("name", [name for name in dir(cd.models) if re.match("Cpn(?!ConvNeXt|MiT|Mobile)", name)])
def test_networks_are_built_from_a_config_and_again_from_its_file(name):
    backbone = {"model_name": "resnet18"} if "Timm" in name or "Smp" in name else None
    architecture = make_architecture(cpn.Config(model=name, backbone_kwargs=backbone))
    check_arguments(architecture)
    with torch.device("meta"):
        first, stored = build_network(architecture)
        assert build_network(stored)[0].state_dict().keys() == first.state_dict().keys()
