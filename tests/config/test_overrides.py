import pytest

from cpn import Schedule
from cpn.config.settings import apply_overrides, resolve_config


def test_dotted_overrides_set_nested_values():
    values = apply_overrides({}, ["optimizer.Adam.lr=1e-4", "model=CpnU22", "crop_size.1=64", "encoder_kwargs.depth=3"])
    assert values == {
        "optimizer": {"Adam": {"lr": 1e-4}},
        "model": "CpnU22",
        "crop_size": [256, 64],
        "encoder_kwargs": {"depth": 3},
    }


def test_batch_size_override_replaces_global_batch_size():
    assert resolve_config(Schedule(global_batch_size=8).config(0, ["batch_size=3"]), 2).global_batch_size == 6


@pytest.mark.parametrize(
    ("overrides", "expected_lr"),
    [
        (["base_lr=0.5", "base_bs=8"], 0.5),
        (["optimizer.Muon.lr=0.25"], 0.25),
        (['optimizer={"Adam": {"lr": 0.25}}'], 0.25),
        (["lr=0.1", "base_lr=0.5"], 0.1),
    ],
)
def test_learning_rate_override_replaces_every_form_in_the_schedule(overrides, expected_lr):
    for schedule_values in ({"lr": 0.012}, {"optimizer": {"Muon": {"lr": 0.012}}}):
        schedule = Schedule({"optimizer": "Muon", "batch_size": 8} | schedule_values)
        assert resolve_config(schedule.config(0, overrides)).lr == expected_lr
