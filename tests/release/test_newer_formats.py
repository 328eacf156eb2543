"""A file with a newer format version is rejected and left unchanged."""

import json
from pathlib import Path

import h5py
import pytest
import torch
from released import read_json

NEWER_VERSION = 999


def set_newer_version(path):
    if path.suffix == ".json":
        path.write_text(json.dumps(read_json(path) | {"format": NEWER_VERSION}))
    elif path.suffix == ".h5":
        with h5py.File(path, "r+") as file:
            file.attrs["cpn_format"] = NEWER_VERSION
    else:
        content = torch.load(path, weights_only=True)
        content["cpn"]["format"] = NEWER_VERSION
        torch.save(content, path)


@pytest.mark.parametrize(
    ("commit", "file_name", "command"),
    [
        ("89b3b2c", "model.pt", "predict -m model.pt -i images -o new"),
        ("89b3b2c", "run/run.json", "train --resume run -w 0"),
        ("89b3b2c", "run/last.pt", "train --resume run -w 0"),
        ("89b3b2c", "prepared/im10.h5", "check prepared"),
        ("89b3b2c", "prepared/im10.h5", "prepare folder inputs/val prepared -w 0"),
        (
            "89b3b2c",
            "results/field_contours.h5",
            "train -s cpu.json --set pseudo_labels=results/field_contours.h5 --dry-run",
        ),
        ("7fa2676", "exported/.cpn/field.json", "predict -m model.onnx -i images -o exported"),
        ("7fa2676", "exported/provenance.json", "predict -m model.onnx -i images -o exported"),
    ],
)
def test_newer_version_is_rejected(cli, release_directory, file_name, command):
    path = Path(file_name)
    set_newer_version(path)
    content = path.read_bytes()
    assert "newer" in cli(*command.split(), status=2)
    assert path.read_bytes() == content
