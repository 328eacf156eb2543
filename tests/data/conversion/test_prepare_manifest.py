"""`cpn prepare` overwrites only its own outputs, and reports only complete, current files as up to date."""

import json
import os
import shutil
import signal
import sys

import h5py
import numpy as np
import psutil
import pytest
import tifffile
from annotation_helpers import read_prepared, snapshot_files
from helpers import run_command, start_process, wait_until, write_pairs

from cpn.utils.files import write_atomically


@pytest.fixture
def plate(tmp_path):
    return write_pairs(tmp_path / "plate", 4)


@pytest.fixture(params=["with records", "without records"])
def drop_records(request):
    """A function that optionally deletes the records, to simulate the outputs of the first release."""
    return lambda directory: shutil.rmtree(directory / ".cpn") if request.param == "without records" else None


def list_h5_names(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*.h5"))


def test_conversion_resumes_and_a_new_split_leaves_no_duplicates(tmp_path, cli, drop_records):
    source, output_directory = write_pairs(tmp_path / "source", 8), tmp_path / "out"
    original = (source / "images/im3.tif").read_bytes()
    (source / "images/im3.tif").write_bytes(b"")
    assert "im3.tif" in cli("prepare", "folder", source, output_directory, "--val-fraction", 0.25, "-w", 2, status=2)
    (source / "images/im3.tif").write_bytes(original)
    drop_records(output_directory)
    assert "Wrote 1 files" in cli("prepare", "folder", source, output_directory, "--val-fraction", 0.5, "--seed", 3)
    report = json.loads(cli("check", output_directory, "--json"))
    assert (report["split"], report["problems"]) == ({"train": 4, "val": 4, "test": 0}, [])
    assert "Wrote 0 files" in cli("prepare", "folder", source, output_directory, "--val-fraction", 0.5, "--seed", 3)


def test_image_moved_between_source_splits_moves_in_the_output(tmp_path, cli, drop_records):
    source, output_directory = write_pairs(tmp_path / "source/train", 2).parent, tmp_path / "out"
    write_pairs(source / "val", 1, first_seed=2)
    cli("prepare", "folder", source, output_directory)
    drop_records(output_directory)
    for path in list(source.glob("train/*/im1*")):
        path.rename(source / "val" / path.parent.name / path.name)
    cli("prepare", "folder", source, output_directory)
    assert list_h5_names(output_directory) == ["train/im0.h5", "val/im1.h5", "val/im2.h5"]


def test_sources_inside_the_output_directory_are_never_modified(tmp_path, cli):
    cli("prepare", "synthetic", tmp_path / "train", "--count", 4, "--size", 32)
    before = snapshot_files(tmp_path / "train")
    cli("prepare", "folder", tmp_path / "train", tmp_path, "--overwrite")
    arguments = "prepare", "folder", tmp_path / "train", tmp_path, "--val-fraction", 0.5, "--overwrite"
    assert "that this command reads" in cli(*arguments, status=2)
    assert snapshot_files(tmp_path / "train") == before


def test_second_plate_with_the_same_names_is_rejected(plate, tmp_path, cli, drop_records):
    other, output_directory = write_pairs(tmp_path / "other", 4, size=40), tmp_path / "out"
    cli("prepare", "folder", plate, output_directory)
    drop_records(output_directory)
    before = snapshot_files(output_directory)
    assert (
        "--overwrite" in cli("prepare", "folder", other, output_directory, status=2)
        and snapshot_files(output_directory) == before
    )
    cli("prepare", "folder", other, output_directory, "--overwrite")
    assert read_prepared(output_directory / "im0.h5")["image"].shape[0] == 40


def test_files_with_the_same_names_in_a_subdirectory_are_kept(plate, tmp_path, cli, drop_records):
    cli("prepare", "folder", plate, tmp_path / "out/val")
    drop_records(tmp_path / "out/val")
    before = snapshot_files(tmp_path / "out/val")
    cli("prepare", "folder", write_pairs(tmp_path / "other", 4, size=40), tmp_path / "out")
    assert snapshot_files(tmp_path / "out/val") == before


@pytest.mark.parametrize("content", ["not H5", "somebody's H5"])
def test_foreign_file_aborts_before_any_write(plate, tmp_path, cli, content):
    (output_directory := tmp_path / "out").mkdir()
    (output_directory / "im2.h5").write_text(content)
    if content == "somebody's H5":
        h5py.File(output_directory / "im2.h5", "w").close()
    before = snapshot_files(output_directory)
    assert (
        "im2.h5" in cli("prepare", "folder", plate, output_directory, status=2)
        and snapshot_files(output_directory) == before
    )


def test_changed_labels_are_converted_again_unless_the_result_was_edited(plate, tmp_path, cli, drop_records):
    def relabel(name):
        tifffile.imwrite(plate / f"labels/{name}_label.tif", np.pad(np.full((8, 8), 7, np.uint16), 20))

    cli("prepare", "folder", plate, output_directory := tmp_path / "out")
    drop_records(output_directory)
    relabel("im1")
    assert (
        "Wrote 1 files" in cli("prepare", "folder", plate, output_directory)
        and read_prepared(output_directory / "im1.h5")["labels"].sum() == 64
    )
    with h5py.File(output_directory / "im1.h5", "r+") as file:
        file["labels"][0, 0] = 2
    relabel("im1")
    assert "was changed" in cli("prepare", "folder", plate, output_directory, status=2)
    assert read_prepared(output_directory / "im1.h5")["labels"][0, 0] == 2


def test_moved_source_is_not_converted_again(plate, tmp_path, cli, drop_records):
    cli("prepare", "folder", plate, tmp_path / "out")
    drop_records(tmp_path / "out")
    assert "Wrote 0 files" in cli("prepare", "folder", plate.rename(tmp_path / "moved"), tmp_path / "out")


def test_orphans_are_reported_and_partial_files_are_removed(plate, tmp_path, cli, cli_stderr, drop_records):
    cli("prepare", "folder", plate, output_directory := tmp_path / "out")
    drop_records(output_directory)
    for path in plate.glob("*/im3*"):
        path.unlink()
    (output_directory / "im0.h5").write_bytes(b"")
    (output_directory / ".partial-0123456789ab.h5").touch()
    assert "im3.h5" in cli_stderr("prepare", "folder", plate, output_directory)
    assert read_prepared(output_directory / "im0.h5")["labels"].any() and not list(output_directory.glob(".partial*"))


def test_maximum_file_name_length(tmp_path, cli):
    source = write_pairs(tmp_path / "source", 1)
    for path in list(source.glob("*/*")):
        path.rename(path.with_name("x" * 251 + ".tif"))
    cli("prepare", "folder", source, tmp_path / "out")
    cli("prepare", "patches", source / "images", tmp_path / "patches", "--size", 32)
    assert len(list_h5_names(tmp_path / "out")) == 1 and len(list_h5_names(tmp_path / "patches")) == 4


def test_patches_skip_blank_areas_and_replace_a_previous_size(tmp_path, cli, drop_records):
    pixels = np.random.default_rng(0).integers(1, 999, (64, 150)).astype(np.uint16)
    pixels[:, :64] = 0
    tifffile.imwrite(source := tmp_path / "big.tif", pixels)
    cli("prepare", "patches", source, output_directory := tmp_path / "out", "--size", 32)
    drop_records(output_directory)
    assert "Removed" in cli("prepare", "patches", source, output_directory, "--size", 64)
    assert list_h5_names(output_directory) == ["big_y0_x64.h5", "big_y0_x86.h5"]
    with h5py.File(output_directory / "big_y0_x86.h5") as file:
        assert np.array_equal(file["image"], pixels[:, 86:])
    drop_records(output_directory)
    assert (
        "Wrote 0 files" in cli("prepare", "patches", source, output_directory, "--size", 64)
        and len(list_h5_names(output_directory)) == 2
    )


def test_full_disk_leaves_no_incomplete_output(tmp_path, cli):
    arguments = "prepare", "synthetic", tmp_path / "out", "--count", 2, "-w", 2
    output = run_command(
        ["bash", "-c", 'ulimit -f 20; exec "$@"', "-", sys.executable, "-m", "cpn", *arguments], status=1
    )
    assert "Traceback" not in output and "cells_0000.h5" in output and not list(tmp_path.rglob("*.h5"))
    assert "Wrote 2 files" in cli(*arguments)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_workers_exit_with_the_command(tmp_path, signal_number):
    with start_process(
        [sys.executable, "-m", "cpn", "prepare", "synthetic", tmp_path, "--count", 999, "-w", 2]
    ) as process:
        wait_until(lambda: list(tmp_path.glob("*.h5")), process)
        workers = psutil.Process(process.pid).children()
        os.kill(process.pid, signal_number)
        output = process.communicate()[0]  # returns once no worker holds the pipe
    assert len(workers) == 2 and len(list(tmp_path.glob("*.h5"))) < 999
    if signal_number == signal.SIGTERM:
        assert process.returncode == 75 and "Traceback" not in output and not list(tmp_path.rglob(".partial*"))


@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers inherit the patch")
def test_worker_killed_while_writing_a_record_leaves_no_partial_file(tmp_path, cli, monkeypatch):
    parent_pid = os.getpid()

    def write_record_and_exit(path, record):
        assert os.getpid() != parent_pid
        with write_atomically(path) as partial:
            partial.touch()
            os._exit(1)

    monkeypatch.setattr("cpn.io.output_directory.write_record", write_record_and_exit)
    assert "A worker was killed" in cli("prepare", "synthetic", tmp_path, "--count", 4, "-w", 2, status=1)
    assert (tmp_path / ".cpn/prepare").is_dir() and not list(tmp_path.rglob(".partial*"))


def test_different_annotation_file_counts_as_a_different_source(tmp_path, cli):
    (source := tmp_path / "all/source").mkdir(parents=True)
    tifffile.imwrite(source / "a.tif", np.eye(32, dtype=np.uint8))
    for name, runs in (("nuclei", "1 5"), ("cells", "1 9")):
        (source / f"{name}.csv").write_text(f"ImageId,EncodedPixels\na,{runs}\n")
    cli("prepare", "kaggle", source / "nuclei.csv", tmp_path / "all/out")
    copy = shutil.copytree(tmp_path / "all", tmp_path / "copy")
    assert "nuclei.csv" in cli("prepare", "kaggle", copy / "source/cells.csv", copy / "out", status=2)
    assert "1 were up to date" in cli("prepare", "kaggle", copy / "source/nuclei.csv", copy / "out")
    (copy / "source/nuclei.csv").unlink()
    assert "Wrote 1" in cli("prepare", "kaggle", copy / "source/cells.csv", copy / "out")


def test_corrupt_output_is_not_up_to_date(plate, tmp_path, cli):
    cli("prepare", "folder", plate, output_directory := tmp_path / "out")
    os.truncate(output_directory / "im1.h5", 3000)
    assert "im1.h5" in cli("prepare", "folder", plate, output_directory, status=2)
    assert "Wrote 1 files" in cli("prepare", "folder", plate, output_directory, "--overwrite")


def test_source_directory_is_rejected_as_output(plate, cli):
    before = snapshot_files(plate)
    for directory in ("images", "labels"):
        assert "is a source directory" in cli("prepare", "folder", plate, plate / directory, status=2)
    assert snapshot_files(plate) == before


def test_synthetic_images_of_a_previous_run_are_reported(tmp_path, cli_stderr):
    cli_stderr("prepare", "synthetic", tmp_path, "--count", 2, "--size", 32)
    text = cli_stderr("prepare", "synthetic", tmp_path, "--count", 1, "--size", 48)
    assert "cells_0001.h5" in text and "cells_0000.h5" not in text


@pytest.mark.parametrize("layout", ["folder", "patches"])
def test_a_change_in_a_linked_file_is_converted(tmp_path, cli, layout):
    (source := tmp_path / "source").mkdir()
    with h5py.File(source / "a.h5", "w") as file:
        file["image"], file["labels"] = h5py.ExternalLink("../pixels.h5", "data"), np.zeros((32, 32), np.uint8)
    for value in (1, 2):
        with h5py.File(tmp_path / "pixels.h5", "w") as file:
            file["data"] = value * np.eye(32, dtype=np.uint8)
        cli("prepare", layout, source, tmp_path / "out")
        with h5py.File(next((tmp_path / "out").glob("*.h5"))) as file:
            assert file["image"][0, 0] == value
