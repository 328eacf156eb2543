import json
import os
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import tifffile
from helpers import make_disc, write_pairs
from image_files import write_zarr
from PIL import Image

from cpn.data.synthetic import synthetic_cells


def test_check_reports_every_problem_at_once(tmp_path, cli):
    train = write_pairs(tmp_path / "train", 6)
    for system_file in ("._im0.tif", ".DS_Store", "Thumbs.db"):
        (train / "images" / system_file).write_text("junk")
    clean = json.loads(cli("check", tmp_path, "--json"))
    objects = sum(len(synthetic_cells(i, 48)[2]) for i in range(6))
    assert (clean["images"], clean["objects"], clean["problems"], clean["warnings"]) == (6, objects, [], [])
    assert "too large for crops of 16" in cli("check", tmp_path, "--set", "crop_size=[16,16]")

    write_pairs(tmp_path / "val", 1)
    assert "also in training" in json.loads(cli("check", tmp_path, "--json"))["problems"][0]
    os.truncate(train / "images/im1.tif", 999)
    (train / "labels/im2_label.tif").unlink()
    tifffile.imwrite(train / "labels/im3_label.tif", np.zeros((48, 40), np.uint8))
    tifffile.imwrite(
        train / "labels/im4_label.tif", (make_disc(48, 9, 9, 5) | make_disc(48, 30, 30, 5)) * np.uint8(255)
    )
    problems = json.loads(cli("check", tmp_path, "--json", "-w", 2, status=2))["problems"]
    assert [sum(f"im{i}" in problem for problem in problems) for i in range(6)] == [1] * 5 + [0]
    assert json.loads(cli("check", train / "images/im5.tif", "--json"))["shape"] == [48, 48, 1]


def test_every_skipped_file_is_reported(tmp_path, cli):
    write_pairs(tmp_path / "train", 2)
    unused_files = ["extra.h5", "plate2/a.tif", "train/more.h5", "train/images/im0_seg.npy", "train/images/slide.xyz"]
    for unused_file in (*unused_files, "train/images/old/b.tif", "train/labels/im1_rois.zip"):
        (tmp_path / unused_file).parent.mkdir(exist_ok=True)
        (tmp_path / unused_file).touch()
    warnings = "\n".join(json.loads(cli("check", tmp_path, "--json"))["warnings"])
    for name in ("extra.h5", "plate2", "more.h5", "im0_seg.npy", "slide.xyz", "images/old", "im1_rois.zip"):
        assert name in warnings


@pytest.mark.parametrize("suffix", [".tif", ".nii.gz"])
def test_a_stack_counts_its_objects_once(tmp_path, cli, suffix):
    labels = np.zeros((10, 40, 48), np.uint16)
    labels[2:6, 5:15, 5:17], labels[4:9, 20:30, 20:30] = 1, 2
    for name, volume in (("a", labels * 100), ("a_label", labels)):
        if suffix == ".tif":
            tifffile.imwrite(tmp_path / f"{name}.tif", volume, imagej=True, metadata={"axes": "ZYX"})
        else:
            nibabel.save(nibabel.Nifti1Image(volume.T, np.eye(4)), tmp_path / f"{name}{suffix}")
    report = json.loads(cli("check", tmp_path, "--json", "--sheet", tmp_path / "sheet.png"))
    assert [report[key] for key in ("images", "planes", "objects", "problems", "warnings")] == [1, 10, 2, [], []]
    assert (report["object_length_px"]["max"], report["split"]) == (12, {"train": 9, "val": 1, "test": 0})
    assert json.loads(cli("check", tmp_path / f"a{suffix}", "--json", status=2))["depth"] == 10


def test_single_unlabelled_image_is_not_reported_as_empty(tmp_path, cli):
    np.save(tmp_path / "a.npy", np.eye(32, dtype=np.uint16))
    text = cli("check", tmp_path / "a.npy")
    assert "[32, 32, 1]" in text and "Empty" not in text


def test_contact_sheet_shows_original_colours(tmp_path, cli):
    cell = make_disc(64, 32, 32, 10)
    Image.fromarray(np.where(cell[..., None], (80, 40, 140), (240, 200, 220)).astype(np.uint8)).save(tmp_path / "a.png")
    Image.fromarray(cell.astype(np.uint8)).save(tmp_path / "a_label.png")
    cli("check", tmp_path, "-s", "cpu.json", "--sheet", tmp_path / "sheet.png")
    sheet = Image.open(tmp_path / "sheet.png")
    assert (sheet.getpixel((20, 20)), sheet.getpixel((194, 194))) == ((240, 200, 220), (80, 40, 140))


def test_contact_sheet_overwrites_only_a_previous_sheet(tmp_path, cli):
    images = write_pairs(tmp_path, 2) / "images"
    for _ in range(2):
        assert "No problems" in cli("check", tmp_path, "--sheet", images / "sheet.png")
    for name in ("images/unpaired.png", "notes.png"):
        Image.new("L", (9, 9)).save(tmp_path / name)
    assert "this command reads" in cli("check", tmp_path, "--sheet", images / "unpaired.png", "--overwrite", status=2)
    assert "--overwrite" in cli("check", tmp_path, "--sheet", tmp_path / "notes.png", status=2)
    assert {Image.open(tmp_path / name).size for name in ("images/unpaired.png", "notes.png")} == {(9, 9)}


def test_a_field_of_a_zarr_plate_is_checked_as_an_image(tmp_path, cli):
    write_zarr(field := tmp_path / "plate.zarr/A/1/0", [np.eye(32, dtype=np.uint8)])
    assert json.loads(cli("check", field, "--json"))["shape"] == [32, 32, 1]


@pytest.mark.slow
def test_log_messages_do_not_corrupt_json_output(tmp_path):
    write_pairs(tmp_path / "data" / "train", 2)
    command = [sys.executable, "-m", "cpn", "check", tmp_path / "data", "--json", "-w", "0"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "empty_cache")}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert "Compiling" in result.stderr
    assert json.loads(result.stdout)["images"] == 2
