import json
import os

import pytest
import tifffile
from helpers import TINY_CONFIG, read_csv_rows, write_pairs, write_schedule
from training_helpers import write_volume

import cpn
from cpn.models import model_file


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model=CpnU2", 'Did you mean "CpnU22"'),
        ("backbone_kwargs.base_channels=4", 'belongs in "encoder_kwargs"'),
        ("encoder_kwargs.base_chanels=4", "base_chanels"),
        ("optimizer.Adam.weight_decai=1", 'Did you mean "weight_decay"'),
        ("scheduler=StepLR", "step_size"),
        ("encoder_kwargs.depth=8", "cannot run on crops of 32 x 32"),
        ("tweaks.BatchNorm2d.momentun=1", "momentun"),
        ("checkpoint=missing.pt", "missing.pt: model not found"),
        ("writer_kwargs.flush_sec=1", "flush_secs"),
        ("writer_kwargs.flush_secs=soon", "Expected a number"),
        ("writer_kwargs.comment=a/b", "part of a file name"),
    ],
)
def test_invalid_model_and_optimiser_arguments_write_nothing(tmp_path, tiny, cli, setting, message):
    assert message in cli("train", "-s", tiny, "-o", tmp_path / "out", "--set", setting, status=2)
    assert not os.listdir(tmp_path / "out")


def test_a_dry_run_writes_nothing(tmp_path, tiny, cli):
    output = cli("train", "-s", tiny, "-o", tmp_path / "out", "--dry-run", "--lr", "0.25")
    assert "parameters" in output and "lr 0.25" in output and not (tmp_path / "out").exists()


def test_bad_files_are_skipped_and_counted_on_request(train, tmp_path):
    data = write_pairs(tmp_path / "data", 4)
    (data / "images/im1.tif").write_bytes(b"")
    settings = {"options": {"input_path": data}, "data": None, "steps_per_epoch": None}
    with pytest.raises(cpn.InputError, match=r"im1\.tif"):
        train(**settings)
    assert all(
        int(row["skipped_files"]) >= 1 for row in read_csv_rows(train(**settings, skip_bad_files=True) / "metrics.csv")
    )


def test_python_config_extends_a_schedule(tmp_path, capsys):
    base = write_schedule(tmp_path / "base.json", TINY_CONFIG)
    cpn.train({"extends": base, "epochs": 5}, output_path=tmp_path, dry_run=True)
    output = capsys.readouterr().out
    assert "Plan: 20 steps" in output and "extend no schedule" not in output


def test_model_file_records_training_channels_and_pixel_size(train, tmp_path):
    data = write_pairs(tmp_path / "data", 2)
    for path in (data / "images").iterdir():
        metadata = {
            "axes": "CYX",
            "PhysicalSizeX": 0.5,
            "PhysicalSizeY": 0.5,
            "Channel": {"Name": ["GFP", "DAPI", "RFP"]},
        }
        tifffile.imwrite(path, [tifffile.imread(path)] * 3, ome=True, photometric="minisblack", metadata=metadata)
    settings = {"data": None, "channels": ["DAPI", "RFP"], "max_steps": 1, "writer_kwargs": None}
    stored = model_file.load_model_file(train(options={"input_path": data}, **settings) / "best.pt").metadata
    assert (stored.trained_channels, stored.channel_names, stored.pixel_size) == (2, ["DAPI", "RFP"], 0.5)


def test_a_single_volume_trains_and_validates(train, tmp_path):
    data = write_volume(tmp_path / "data")
    run_directory = train(options={"input_path": data}, data=None, val_fraction=0.2, epochs=1)
    counts = json.loads((run_directory / "run.json").read_text())["data"]
    assert (counts["train"], counts["val"]) == (8, 2) and read_csv_rows(run_directory / "metrics.csv")[0]["val_f1"]
    assert "only one stack" in (run_directory / "logs/rank-0.log").read_text()
