import json

import pytest
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from cpn import Config, InputError, Schedule
from cpn.config.settings import make_config
from cpn.utils.files import read_text

option_lists = st.lists(st.integers(1, 4), min_size=1, max_size=4)


@given(st.dictionaries(st.sampled_from(["order", "epochs", "base_bs", "batch_size", "seed"]), option_lists, min_size=1))
def test_config_ids_match_celldetection(options):
    from cpn.models.celldetection_import import cd

    schedule = Schedule(options)
    assert [schedule.values(i) for i in range(len(schedule))] == cd.Schedule(**options).to_dict_list()


def test_a_huge_grid_is_indexed_without_being_built(tmp_path, cli):
    keys = ["accumulate", "base_bs", "batch_size", "epochs", "max_steps", "seed", "split_seed"]
    Schedule({key: list(range(1, 1001)) for key in keys}).save(path := tmp_path / "huge.json")
    assert int(cli("schedule", path, "--count")) == 10**21
    config = Schedule.load(path)[10**21 - 2]
    assert (config.accumulate, config.split_seed) == (1000, 999)
    assert "Choose fewer" in cli("schedule", path, "--json", status=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"batchsize": 2}', 'Did you mean "batch_size"'),
        ('{"epochs": [1, "2"]}', 'option 2: "epochs" is "2"'),
        ('{"epochs": true}', "valid integer"),
        ('{"lr": NaN}', "finite"),
        ('{"epochs": []}', "no options"),
        ('{"image_mean": [0.485, 0.456, 0.406]}', "[[0.485, 0.456, 0.406]]"),
        ('{"crop_size": [64, 64]}', "[[64, 64]]"),
        ('{"loss_weights": {"contours": 1}}', 'Did you mean "contour"'),
        ('{"data": [[{"path": "a", "repeat": 2}]]}', 'Did you mean "repeats"'),
        ('{"epochs": 1,\n}', "trailing comma"),
        ('{\n// short\n"epochs": 1}', "line 2, column 1"),
        ('{"amp": True}', "true, false and null"),
        ('{"epochs": 1, "epochs": 2}', "twice"),
        ('{"epochs": [1', "at the end"),
        ('{"extend": "cpu.json"}', 'Did you mean "extends"'),
        ('{"extends": "cpu.jsn"}', 'Did you mean "cpu.json"'),
        ('{"extends": ["cpu.json", "default.json"]}', "must name one schedule"),
        ("[]", "one JSON object"),
        ("", "is empty"),
        ('{"folds": 3, "fold": 3}', '"fold" counts from 0'),
    ],
)
def test_errors_name_their_location(tmp_path, cli, text, message):
    (path := tmp_path / "s.json").write_text(text)
    error = cli("train", "-s", path, status=2)
    assert message in error and str(path) in error


@given(st.sets(st.integers(0, 29), min_size=1))
def test_selected_ids_round_trip_through_slurm_ranges(ids):
    from cpn.distributed.slurm import _format_ranges

    assert Schedule(seed=list(range(30))).select(_format_ranges(sorted(ids))) == sorted(ids)


def test_shipped_schedules_are_valid_and_only_one_is_synthetic():
    configs = {path.name: list(Schedule.load(path)) for path in (ROOT / "schedules").glob("*.json")}
    assert len(configs["schedule.json"]) >= 4
    kinds = {
        name: {source.kind for source in schedule_configs[0].data or ()} for name, schedule_configs in configs.items()
    }
    assert [name for name in kinds if kinds[name] == {"synthetic"}] == ["schedule.json"]


@pytest.mark.parametrize("depth", [70, 900, 100_000])
def test_deep_nesting_is_rejected_in_files_flags_and_python(tmp_path, cli, depth):
    nested = '{"a":' * depth + "1" + "}" * depth
    (path := tmp_path / "s.json").write_text(f'{{"encoder_kwargs": {nested}}}')
    assert "nested more than 64" in cli("schedule", path, status=2)
    assert "nested more than 64" in cli("train", "--set", f"encoder_kwargs={nested}", status=2)
    assert "more than 64 parts" in cli("train", "--set", "encoder_kwargs" + ".a" * depth + "=1", status=2)
    value = 1
    for _ in range(depth):
        value = {"a": value}
    with pytest.raises(InputError):
        Schedule(encoder_kwargs=value)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["Adam", "lr", "path", "loc"]), inner),
    max_leaves=5,
)


@settings(max_examples=20)
@given(value=json_values)
def test_any_value_of_any_key_is_valid_or_raises_input_error(value):
    for key in [*Config.model_fields, "extends"]:
        try:
            config = Schedule({key: [value]})[0]
        except InputError as error:
            assert key in str(error)
        else:
            assert make_config(config.dump_explicit()) == config


@given(offset=st.integers(0, 400), deleted_count=st.integers(0, 3), inserted_bytes=st.binary(max_size=3))
def test_corrupt_schedule_parses_as_written_or_raises_input_error(
    tmp_path_factory, offset, deleted_count, inserted_bytes
):
    raw, path = (ROOT / "schedules/schedule.json").read_bytes(), tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_bytes(raw[:offset] + inserted_bytes + raw[offset + deleted_count :])
    try:
        schedule = Schedule.load(path)
        schedule[0]
    except InputError as error:
        assert str(path) in str(error)
    else:
        assert list(schedule) == list(Schedule(json.loads(read_text(path, 10**6))))
