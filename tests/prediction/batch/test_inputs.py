"""File names, links, label ids and pattern groups of a batch job."""

import os
import threading

import numpy as np
import pytest
import tifffile
from helpers import read_csv_rows

import cpn
from cpn.measurement.tracking import motion

LABELS = np.zeros((48, 48), np.uint16)
LABELS[8:18, 8:18], LABELS[28:40, 24:36] = 1, 2
IMAGE = LABELS * 500 + 100


@pytest.fixture
def directories(tmp_path):
    for name in ("images", "labels"):
        (tmp_path / name).mkdir()
    return tmp_path / "images", tmp_path / "labels", tmp_path / "out"


@pytest.mark.parametrize("label_name", ["core.ome_cp_masks.tif", "core.ome_masks.tif", "core.ome_label.tiff"])
@pytest.mark.parametrize("is_sibling", [False, True])
def test_labels_may_keep_the_ome_extension(directories, label_name, is_sibling):
    images, labels, out = directories
    labels = images if is_sibling else labels
    tifffile.imwrite(images / "core.ome.tif", IMAGE)
    tifffile.imwrite(labels / label_name, LABELS, ome=False)
    summary = cpn.measure(images, labels, out)
    assert (summary.objects, summary.failed) == (2, {})


@pytest.mark.parametrize("stem", ["core", "core.ome"])
def test_error_names_the_seg_file_of_cellpose(directories, stem):
    images, labels, out = directories
    tifffile.imwrite(images / f"{stem}.tif", IMAGE)
    np.save(labels / f"{stem}_seg.npy", {"masks": LABELS})
    (message,) = cpn.measure(images, labels, out).failed.values()
    assert f"{stem}_seg.npy" in message and "Save masks" in message


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_linked_image_counts_once(directories, link):
    images, labels, out = directories
    tifffile.imwrite(images / "b.tif", IMAGE)
    link(images / "b.tif", images / "a.tif")
    for name in ("a.tif", "b.tif"):
        tifffile.imwrite(labels / name, LABELS)
    for inputs in (images / "a.tif", images / "b.tif", images):
        cpn.measure(inputs, labels, out)
        assert len(read_csv_rows(out / "cells.csv")) == 2
    assert [row["image"] for row in read_csv_rows(out / "images.csv")] == ["b" if link is os.symlink else "a"]


def test_joined_images_may_share_a_linked_file(directories):
    images, labels, out = directories
    tifffile.imwrite(images.parent / "empty.tif", 0 * IMAGE)
    for well in ("A01", "A02"):
        tifffile.imwrite(images / f"{well}_w1.tif", IMAGE)
        (images / f"{well}_w2.tif").symlink_to(images.parent / "empty.tif")
        tifffile.imwrite(labels / f"{well}.tif", LABELS)
    for inputs in (images, images / "A01*"):
        cpn.measure(inputs, labels, out, pattern=r"(?P<well>A\d\d)_(?P<channel>w\d)")
        assert [row["well"] for row in read_csv_rows(out / "images.csv")] == ["A01", "A02"]


@pytest.mark.parametrize(("max_id", "dtype"), [(2**32 - 1, np.uint32), (2**60 + 1, np.uint64)])
@pytest.mark.parametrize("depth", [1, 3])
def test_large_ids_survive_every_format(directories, max_id, dtype, depth):
    images, labels, out = directories
    ids, options = [max_id - 1, max_id], {"z": "stitch"} if depth > 1 else {}
    expected = np.array([0, *ids], dtype)[np.stack([LABELS] * depth)].squeeze()
    metadata = {"photometric": "minisblack", "metadata": {"axes": "ZYX"[-expected.ndim :]}}
    tifffile.imwrite(images / "a.tif", np.stack([IMAGE] * depth).squeeze(), **metadata)
    tifffile.imwrite(labels / "a.tif", expected, **metadata)
    cpn.measure(images, labels, out, "csv,tiff,h5,zarr,rois,geojson,overlay,rings", ring=2, parents=labels, **options)
    for column in ("id", "parent_id"):
        assert [int(row[column]) for row in read_csv_rows(out / "cells.csv")] == ids
    assert np.unique(tifffile.imread(out / "a_rings.tiff")).tolist() == [0, *ids]
    for suffix in ("_label.tiff", "_contours.h5", "_label.ome.zarr", "_rois.zip", ".geojson"):
        actual = cpn.measure(images / "a.tif", out / f"a{suffix}", **options)
        assert actual.labels.tolist() == expected.tolist(), suffix


def test_pattern_group_replaces_no_column_of_any_table(directories):
    images, labels, out = directories
    for directory, pixels in ((images, IMAGE), (labels, LABELS)):
        tifffile.imwrite(directory / "a.tif", np.stack([pixels] * 2), imagej=True, metadata={"axes": "TYX"})
    options = {"t": "track", "parents": labels, "pixel_size": 0.5, "ring": 2}
    cpn.measure(images, labels, out, **options)
    columns = {column for path in out.glob("*.csv") for column in read_csv_rows(path)[0]} - {"t", "z"}
    assert {"generation", "orientation", "warnings", "divisions", "parent_children"} <= columns
    for column in sorted(columns):
        try:
            errors = cpn.measure(images, labels, out / column, pattern=rf"(?P<{column}>a)\.tif", **options).failed
        except cpn.InputError as error:
            errors = {"": str(error)}
        assert f'column "{column}"' in "".join(errors.values())


def test_pattern_group_may_be_named_like_a_column_of_another_mode(directories):
    images, labels, out = directories
    tifffile.imwrite(images / "F2.tif", IMAGE)
    tifffile.imwrite(labels / "F2.tif", LABELS)
    cpn.measure(images, labels, out, pattern=r"(?P<generation>F\d)\.tif")
    assert [row["generation"] for row in read_csv_rows(out / "cells.csv")] == ["F2"] * 2


def test_cancel_stops_tracking_after_the_current_frame(monkeypatch):
    cancel, tracked_frames, track_frame = threading.Event(), [], motion._FrameTracker.track_frame

    def track_and_cancel(*arguments):
        tracked_frames.append(track_frame(*arguments))
        cancel.set()
        return tracked_frames[-1]

    monkeypatch.setattr(motion._FrameTracker, "track_frame", track_and_cancel)
    with pytest.raises(cpn.Stopped):
        cpn.measure(np.stack([IMAGE] * 5), np.stack([LABELS] * 5), axes="TYX", t="track", cancel=cancel)
    assert len(tracked_frames) == 1
