import json

import pytest
from helpers import ROOT

from cpn import InputError, Schedule
from cpn.config.schedule import resolve_single_config
from cpn.config.settings import make_config, resolve_config


def write_schedule_file(path, **content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def test_explicit_keys_replace_inherited_ones_through_a_chain(tmp_path):
    write_schedule_file(
        tmp_path / "lab/base.json", extends="cpu.json", order=[5, 6], encoder_kwargs={"depth": 3}, epochs=[1, 2]
    )
    schedule = Schedule.load(write_schedule_file(tmp_path / "lab/mine.json", extends="base.json", epochs=9))
    shipped = Schedule.load("cpu.json")[0].dump_explicit() | {"epochs": 9, "encoder_kwargs": {"depth": 3}}
    assert [config.dump_explicit() for config in schedule] == [shipped | {"order": 5}, shipped | {"order": 6}]
    schedule.save(tmp_path / "saved.json")
    (tmp_path / "lab/base.json").unlink()
    assert list(Schedule.load(tmp_path / "saved.json")) == list(schedule)


def test_extends_works_from_python():
    expected = Schedule.load("cpu.json").config(0, ["crop_size=[64, 64]"])
    assert Schedule(extends="cpu.json", crop_size=(64, 64))[0] == expected
    assert make_config(resolve_single_config({"extends": "cpu.json", "crop_size": [64, 64]})) == expected
    with pytest.raises(InputError, match="several options for refinement"):
        resolve_single_config({"extends": "schedule.json", "order": 4})


def test_a_file_may_extend_the_shipped_schedule_of_the_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_schedule_file(tmp_path / "cpu.json", extends="cpu.json", epochs=7)
    assert Schedule.load("cpu.json")[0] == Schedule.load(ROOT / "schedules/cpu.json").config(0, ["epochs=7"])


@pytest.mark.parametrize("length", [1, 2, 3])
def test_extends_cycle_is_rejected(tmp_path, cli, length):
    for index in range(length):
        write_schedule_file(tmp_path / f"{index}.json", extends=f"{(index + 1) % length}.json")
    assert "cycle" in cli("schedule", tmp_path / "0.json", status=2)


def test_inherited_key_does_not_override_an_explicit_key(tmp_path):
    base = write_schedule_file(tmp_path / "base.json", lr=0.5, global_batch_size=64)
    config = resolve_config(Schedule(extends=base, batch_size=16, base_lr=0.25)[0])
    assert (config.global_batch_size, config.lr) == (16, 0.25)
    assert resolve_config(Schedule(extends=base, optimizer={"Adam": {"lr": 0.125}})[0]).lr == 0.125
