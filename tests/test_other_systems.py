"""Prediction under the restrictions of Windows and macOS, as far as Linux can emulate them."""

import errno
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import SCRIPTS, run_command

import cpn
from cpn.data.synthetic import synthetic_cells
from cpn.utils import files


@pytest.mark.slow
def test_prediction_needs_nothing_that_only_linux_has(tmp_path):
    image = synthetic_cells(1, 160)[0]
    (tmp_path / "in").mkdir()
    tifffile.imwrite(tmp_path / "in/plain µm.tif", image)
    tifffile.imwrite(tmp_path / "in/tiled.tif", image, tile=(64, 64), compression="zlib")
    tifffile.imwrite(tmp_path / "in/stack.tif", np.stack([image] * 2), imagej=True, metadata={"axes": "ZYX"})
    predict = [
        "predict",
        "-m",
        "nuclei",
        "-i",
        "in",
        "-o",
        "out",
        "--z",
        "stitch",
        "--format",
        "tiff,csv,h5,rois,geojson,zarr,overlay",
    ]
    rerun = [*predict, "--min-area", "2", "--overwrite"]
    script = [sys.executable, "-X", "warn_default_encoding", SCRIPTS / "without_linux.py"]
    run_command([*script, *predict, "--then", *rerun], cwd=tmp_path)
    expected = cpn.Predictor("nuclei", "cpu", min_area=2)(image).labels
    assert expected.max() > 10
    for name in ("plain µm", "tiled"):
        np.testing.assert_array_equal(tifffile.imread(tmp_path / f"out/{name}_label.tiff"), expected)


@pytest.fixture
def block_renames(monkeypatch):
    """A function that makes the next `count` renames to a path fail, as on Windows while another program has
    it open.
    """
    monkeypatch.setattr(files.time, "sleep", lambda _: None)
    replace = Path.replace

    def block_path(locked_path, count):
        failures = iter(range(count))

        def replace_or_fail(path, target):
            if target == locked_path and next(failures, None) is not None:
                error = PermissionError(errno.EACCES, "Access is denied")
                error.winerror = 5
                raise error
            return replace(path, target)

        monkeypatch.setattr(Path, "replace", replace_or_fail)

    return block_path


def test_temporarily_open_file_is_replaced(tmp_path, block_renames):
    block_renames(tmp_path / "cells.csv", 2)
    files.write_text(tmp_path / "cells.csv", "new")
    assert (tmp_path / "cells.csv").read_text() == "new"


def test_permanently_open_file_is_kept_and_reported(tmp_path, block_renames):
    (path := tmp_path / "cells.csv").write_text("old")
    block_renames(path, 100)
    with pytest.raises(cpn.InputError, match=r"cells\.csv: is open in another program"):
        files.write_text(path, "new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_directory_is_restored_if_its_replacement_cannot_be_moved(tmp_path, block_renames):
    (path := tmp_path / "labels.zarr").mkdir()
    (path / "old").touch()
    block_renames(path, 5)
    with pytest.raises(cpn.InputError), files.write_atomically(path) as temporary_path:
        temporary_path.mkdir()
    assert list(tmp_path.rglob("*")) == [path, path / "old"]
