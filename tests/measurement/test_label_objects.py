"""`LabelPlane` and the rings of labels, compared with NumPy, OpenCV and SciPy."""

import tempfile

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.ndimage import distance_transform_edt

import cpn
from cpn.measurement.label_objects import LabelPlane
from cpn.measurement.object_store import ArraySpool
from cpn.ops.rings import compute_ring_labels
from cpn.ops.windows import Window

label_images = arrays(
    np.int64, st.tuples(st.integers(1, 14), st.integers(1, 14)), elements=st.sampled_from([0, 0, 0, 3, 7, 2**40])
)
without_deadline = settings(deadline=None)  # the first example compiles


@without_deadline
@given(label_images, st.integers(0, 13), st.integers(0, 13))
def test_any_window_is_rendered_from_runs_in_a_temporary_file(labels, top, left):
    window = Window(top % labels.shape[0], left % labels.shape[1], *labels.shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cpn.measurement.label_objects.BLOCK_SIZE", 5)
        patch.setattr("cpn.measurement.object_store.MAX_MEMORY_BYTES", 20)
        plane = LabelPlane.from_blocks(lambda block: labels[block.slices], labels.shape, ArraySpool())
        assert np.array_equal(np.append(0, plane.ids)[plane.read_labels(window)], labels[window.slices])
        merged = plane.with_ids(np.where(plane.ids > 3, 9, 0))
        assert np.array_equal(merged.read_labels(window), labels[window.slices] > 3)
        assert merged.areas.sum() == (labels > 3).sum()


def test_closing_a_result_closes_the_temporary_files_of_its_labels_and_parents(monkeypatch):
    files, create_file = [], tempfile.SpooledTemporaryFile

    def record_file(*arguments, **options):
        files.append(create_file(*arguments, **options))
        return files[-1]

    monkeypatch.setattr(tempfile, "SpooledTemporaryFile", record_file)
    labels = np.pad(np.ones((4, 4), np.uint16), 8)
    prediction = cpn.measure(labels * 50, labels, parents=labels)
    assert not all(file.closed for file in files)
    prediction._require_origin().result.close()
    assert all(file.closed for file in files)


@without_deadline
@given(label_images)
def test_contours_follow_the_longest_border_that_opencv_finds(labels):
    plane = LabelPlane.from_blocks(lambda block: labels[block.slices], labels.shape)
    for object_id, contour in zip(plane.ids, plane.read_contours(np.arange(len(plane))), strict=True):
        borders = cv2.findContours((labels == object_id).astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
        points = max(borders, key=len)[:, 0]
        assert np.array_equal(contour, points[np.arange(plane.samples) * len(points) // plane.samples])


@without_deadline
@given(label_images, st.integers(1, 20))
def test_rings_equal_those_of_scipys_distance_transform(labels, width):
    distances, nearest = distance_transform_edt(labels == 0, return_indices=True)
    expected = np.where((distances > 0) & (distances <= width), labels[tuple(nearest)], 0)
    assert np.array_equal(compute_ring_labels(labels, width), expected)
