"""The commands and Python examples in the manual of the latest release still work."""

import argparse
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import released
import tifffile
from helpers import run_command
from released import COMMITS

import cpn

MANUAL = (released.RELEASE_DIRECTORY / COMMITS[-1] / "manual.md").read_text()
PAGES = dict(re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", MANUAL, re.DOTALL | re.MULTILINE))
#: The commands of the other pages need Slurm, mpirun or hours of training, and are only parsed.
EXECUTABLE_PAGES = (
    *("correcting", "data", "evaluation", "experiments", "export", "formats", "measuring", "prediction"),
    *("training", "tutorial"),
)
#: The paths that the manual uses as placeholders, and the fixtures that replace them.
PLACEHOLDERS = {
    "DATA": "inputs",
    "DATA/test": "inputs/val",
    "FILE": "images/field.tif",
    "images/A02_s1.tif": "plate/A01_dna.tif",
    "movie.tif": "stacks/movie.tif",
    "outputs/my-run": "run",
    "plate/A01_s1_w1.tif": "plate/A01_dna.tif",
    "plate/A01_s1_w2.tif": "plate/A01_marker.tif",
    "stack.tif": "stacks/volume.tif",
    "typical.tif": "images/field.tif",
}
SHORT_TRAINING = ("--set", "steps_per_epoch=1", "--set", "val_frequency=99", "--set", "batch_size=2", "-w", 0)


class ArgumentsParsed(BaseException):
    """Ends a command after argument parsing. It is no `Exception`, so the command does not report it."""


def extract_blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def extract_commands(text):
    """Return the argument list of each `cpn` and `train.py` command in the shell blocks of `text`."""
    script = "".join(extract_blocks(text, "sh")).replace("\\\n", " ").replace("train.py ", "cpn train ")
    return [shlex.split(line, comments=True) for line in re.findall(r"(?:^| )cpn (.*)", script, re.MULTILINE)]


@pytest.mark.parametrize("arguments", extract_commands(MANUAL), ids=" ".join)
def test_command_is_parsed(arguments, monkeypatch):
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(*args, **kwargs):
        parse_args(*args, **kwargs)
        raise ArgumentsParsed

    if "-s" in arguments:
        assert cpn.Schedule.load(arguments[arguments.index("-s") + 1])[0].model
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    with pytest.raises(ArgumentsParsed):
        released.run_command(*arguments)


@pytest.mark.parametrize("text", extract_blocks(MANUAL, "json"), ids=lambda text: text[:40])
def test_schedule_example_loads(text, tmp_path):
    (tmp_path / "example.json").write_text(text)
    assert cpn.Schedule.load(tmp_path / "example.json")[0].model == "CpnU22"


@pytest.mark.slow
@pytest.mark.parametrize("commit", COMMITS[-1:])
@pytest.mark.parametrize("page", EXECUTABLE_PAGES)
def test_commands_succeed_in_order(cli, release_directory, page):
    for target, source in PLACEHOLDERS.items():
        (shutil.copytree if Path(source).is_dir() else shutil.copy)(source, target)
    for path in (*Path("plate").glob("*_dna.tif"), *Path("plate").glob("*_marker.tif")):
        path.unlink()
    for name in ("results", "measured"):
        shutil.rmtree(name)
    if page == "correcting":  # two rounds of suggestions need more than five images
        shutil.copytree("inputs/train/images", "images", dirs_exist_ok=True)
    elif page == "export":
        Path("model.onnx").unlink()
    elif page == "evaluation":
        shutil.copytree("inputs/val/labels", "results")
    elif page == "measuring":
        cli("predict", "-m", "model.onnx", "-i", "images", "-o", "corrected")
    elif page == "prediction":
        write_two_channel_image()
    commands = extract_commands(PAGES[page])
    assert commands
    for arguments in commands:
        cli(*arguments, *(SHORT_TRAINING if arguments[0] == "train" else ()))


def write_two_channel_image():
    """Replace `images` with an image whose channels are named Actin and DAPI."""
    pixels = tifffile.imread("images/field.tif")
    shutil.rmtree("images")
    Path("images").mkdir()
    metadata = {"axes": "CYX", "Channel": {"Name": ["Actin", "DAPI"]}}
    tifffile.imwrite("images/field.ome.tif", np.stack([pixels, pixels]), metadata=metadata)


@pytest.mark.slow
def test_python_examples_run(tmp_path):
    (tmp_path / "example.py").write_text("\n".join(extract_blocks(MANUAL, "python")))
    output = run_command([sys.executable, "example.py"], cwd=tmp_path)
    assert "cells found" in output and "epoch 2 has F1" in output
