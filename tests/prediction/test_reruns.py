"""Prediction into a directory that already contains files."""

import os
import shutil

import numpy as np
import pytest
import released
import tifffile
import zarr
from helpers import read_csv_rows
from hypothesis import given, settings
from hypothesis import strategies as st
from result_helpers import MODEL, read_files, write_images

from cpn import InputError
from cpn.data.synthetic import synthetic_cells
from cpn.io.output_directory import OutputDirectory

TIFF_AND_CSV = "tiff,csv"


def read_image_names(table):
    return sorted({row["image"] for row in read_csv_rows(table)})


def edit_labels(path):
    labels = tifffile.imread(path)
    tifffile.imwrite(path, np.where(labels == 1, 0, labels))


def test_results_in_the_input_directory_are_not_treated_as_inputs(images, cli):
    shutil.copy(images / "a.tif", images / "a.png")
    (images / "bad.tif").write_text("?")
    arguments = ["predict", "-m", MODEL, "-i", images, "-o", images, "--format", "tiff,overlay"]
    assert "bad.tif: cannot be read" in cli(*arguments, status=2)
    actual = sorted(path.name for path in images.glob("*_label.tiff"))
    assert actual == ["a.png_label.tiff", "a.tif_label.tiff", "b_label.tiff"]
    (images / "bad.tif").unlink()
    assert "in 0 images; 3 were already done" in cli(*arguments)
    assert "in 3 images" in cli(*arguments, "--min-area", 5)


def test_a_corrected_label_image_is_kept(predictor, images, out, caplog):
    predictor.run(images, out, TIFF_AND_CSV)
    edit_labels(out / "a_label.tiff")
    before = read_files(out)
    assert len(predictor.run(images, out, TIFF_AND_CSV).skipped) == 2 and "a_label.tiff" in caplog.text
    with pytest.raises(InputError, match=r"a_label\.tiff was changed"):
        predictor.run(images, out, TIFF_AND_CSV, min_area=5)
    assert read_files(out) == before
    assert len(predictor.run(images, out, TIFF_AND_CSV, overwrite=True).done) == 1
    assert np.array_equal(tifffile.imread(out / "a_label.tiff"), predictor(images / "a.tif").labels)


@pytest.mark.parametrize("option", ["mask", "parents"])
def test_job_inputs_are_never_overwritten(predictor, images, out, option):
    predictor.run(images / "a.tif", out)
    before = read_files(out)
    for path in (out, out / "a_label.tiff"):
        with pytest.raises(InputError, match="that this command reads"):
            predictor.run(images / "a.tif", out, overwrite=True, **{option: path})
    assert read_files(out) == before


def test_second_batch_adds_rows_and_conflicting_plate_is_rejected(predictor, images, out, tmp_path):
    predictor.run(images, out, TIFF_AND_CSV)
    predictor.run(write_images(tmp_path / "more", "c.tif"), out, TIFF_AND_CSV, ring=2)
    assert read_image_names(out / "cells.csv") == read_image_names(out / "images.csv") == ["a", "b", "c"]
    assert {row["image"] for row in read_csv_rows(out / "cells.csv") if row["ring_area"]} == {"c"}
    before, plate = read_files(out), write_images(tmp_path / "plate", "a.tif", "d.tif", seed=5)
    with pytest.raises(InputError, match="was made from"):
        predictor.run(plate, out, TIFF_AND_CSV)
    assert len(predictor.run(images, out, TIFF_AND_CSV, channels=[4]).failed) == 2
    assert read_files(out) == before
    predictor.run([images, plate], out, TIFF_AND_CSV)
    assert read_image_names(out / "cells.csv") == ["a", "a.tif", "b", "c", "d"]


def test_untracked_summary_file_is_rejected_before_processing(predictor, images, out):
    out.mkdir()
    (out / "images.csv").write_text("mine")
    with pytest.raises(InputError, match=r"images\.csv"):
        predictor.run(images, out, TIFF_AND_CSV)
    assert os.listdir(out) == ["images.csv"]


def test_concurrent_job_on_the_directory_is_rejected(predictor, images, out):
    with OutputDirectory(out, "predict").hold_lock(), pytest.raises(InputError, match="another job"):
        predictor.run(images, out)


def test_only_complete_and_current_results_are_skipped(predictor, images, out):
    array = zarr.create_array(images / "z.zarr", data=synthetic_cells(1, 96)[0], chunks=(48, 48), compressors=None)
    predictor.run(images, out)
    array[:] = synthetic_cells(2, 96)[0]
    (out / "a_label.tiff").write_bytes(b"")
    (out / ".partial-dead").write_text("?")
    assert predictor.run(images, out).done == [str(images / "a.tif"), str(images / "z.zarr")]
    assert not list(out.glob(".partial-*"))
    os.truncate(out / "b_label.tiff", (out / "b_label.tiff").stat().st_size // 2)
    with pytest.raises(InputError, match="can no longer be read"):
        predictor.run(images, out)


def test_stale_results_are_reported(predictor, images, out, caplog):
    predictor.run(images, out, TIFF_AND_CSV)
    (images / "b.tif").unlink()
    predictor.run(images, out, "tiff", min_area=200)
    stale, missing = caplog.messages
    assert "out of date" in stale and "a_cells.csv" in stale and "are gone" in missing and "b_label.tiff" in missing
    caplog.clear()
    predictor.run(write_images(images, "c.tif") / "c.tif", out, TIFF_AND_CSV)
    assert "a_cells.csv" in caplog.messages[0] and "a_label.tiff" not in caplog.text


def test_edited_table_is_used_or_rejected(predictor, images, out):
    predictor.run(images, out, TIFF_AND_CSV)
    header, first, *_ = (out / "a_cells.csv").read_text().splitlines()
    (out / "a_cells.csv").write_text(f"\ufeff{header},note\r\n{first},=1+1\r\n")
    predictor.run(images, out, TIFF_AND_CSV)
    assert [row["note"] for row in read_csv_rows(out / "cells.csv") if row["image"] == "a"] == ["'=1+1"]

    @settings(max_examples=15)
    @given(st.integers(0, len(header) + len(first)), st.sampled_from([b'"', b",", b"\xff", b"\n", b"\0", b"-x"]))
    def corrupt_table(offset, inserted_bytes):
        text = f"{header}\n{first}\n".encode()
        (out / "a_cells.csv").write_bytes(text[:offset] + inserted_bytes + text[offset:])
        try:
            predictor.run(images, out, TIFF_AND_CSV)
        except InputError as error:
            assert "a_cells.csv" in str(error)
        assert "b" in read_image_names(out / "cells.csv")

    corrupt_table()


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', '{"format": 2, "files": 3}', '{"format": "2"}'])
def test_files_of_a_damaged_record_are_protected(predictor, images, out, text):
    predictor.run(images, out)
    (out / ".cpn/a.json").write_text(text)
    with pytest.raises(InputError, match=r"a_label\.tiff has no record"):
        predictor.run(images, out)
    assert len(predictor.run(images, out, overwrite=True).done) == 1


def test_legacy_directory_is_recomputed_extended_and_protected(predictor, tmp_path, images):
    old = released.copy_fixtures(tmp_path / "old")
    count = len(read_csv_rows(old / "results/cells.csv"))
    summary = predictor.run([old / "images", images], old / "results", released.FORMATS)
    assert str(old / "images/field.tif") in summary.done
    assert read_image_names(old / "results/cells.csv") == ["a", "b", "field"]
    row = read_csv_rows(old / "results/images.csv")[-1]
    assert int(row["count"]) == count and 0 < float(row["coverage"]) < 1
    edit_labels(old / "results/field_label.tiff")
    with pytest.raises(InputError, match=r"field_label\.tiff was changed"):
        predictor.run(old / "images", old / "results", min_area=5)


def test_edited_table_of_a_legacy_directory_is_protected(predictor, tmp_path):
    table = released.copy_fixtures(tmp_path) / "results/cells.csv"
    table.write_text("".join(table.read_text().splitlines(True)[:-1]))
    with pytest.raises(InputError, match=r"cells\.csv was changed"):
        predictor.run(tmp_path / "images", tmp_path / "results", TIFF_AND_CSV)


def test_long_and_special_file_names(predictor, tmp_path, out, cli):
    names = "x" * 246 + ".tif", "x" * 245 + "y.tif", "a\r=1+1.tif", ".".join("=a1") + ".tif", os.fsdecode(b"\xff.tif")
    images = write_images(tmp_path / "in", *names)
    assert len(predictor.run(images, out, "tiff,csv,zarr").done) == 5
    assert len(predictor.run(images, out, "tiff,csv,zarr").skipped) == 5
    actual = read_image_names(out / "cells.csv")
    assert len(actual) == 5 and {"a\\r=1+1", "'=.a.1"} < set(actual)
    paired = predictor(images / names[0], parents=out)
    assert (paired.table["parent_id"] == paired.table["id"]).all()
    (tmp_path / "labels").mkdir()
    tifffile.imwrite(tmp_path / "labels" / names[0], paired.labels)
    assert "F1 1.0000" in cli("evaluate", "--truth", tmp_path / "labels", "--pred", out)


def test_stale_summary_tables_are_reported(predictor, images, out, tmp_path, caplog):
    predictor.run(images, out, TIFF_AND_CSV)
    predictor.run(write_images(tmp_path / "plate", "a.tif", seed=5), out, "tiff", overwrite=True)
    assert not (out / "a_cells.csv").exists() and f"{out}/cells.csv" in caplog.text
