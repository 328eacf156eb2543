"""Stitching without a network, with circles as contours."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cpn.io.images.raw import Calibration
from cpn.io.images.stack import open_stack
from cpn.measurement.object_store import PlaneObjects, PlaneSpool, create_object_store
from cpn.measurement.objects import Objects
from cpn.measurement.stitching import stitch_frame
from cpn.ops.boxes import compute_bounding_boxes
from cpn.ops.windows import Window

SIZE = 64, 96


def make_circles(plane):
    """Create objects from (y, x, radius) tuples."""
    y, x, radii = np.array(plane, np.float32).reshape(-1, 3).T
    scores = np.ones(len(y), np.float32)
    unit_circle = np.exp(2j * np.pi * np.arange(32) / 32)
    points = (x + 1j * y)[:, None] + radii[:, None] * unit_circle
    contours = np.stack([points.real, points.imag], axis=2).astype(np.float32)
    classes, uncertainty = np.ones(len(y), np.int32), np.zeros((len(y), 4), np.float32)
    return Objects(contours, compute_bounding_boxes(contours), scores, classes, uncertainty, scores).clip(SIZE)


def stitch_circles(planes, step=None):
    """Stitch `planes` into Z x H x W labels. `step` is the plane spacing in pixels."""
    stack, spool = open_stack(np.zeros((len(planes), *SIZE), np.uint8), default_axes="Z"), PlaneSpool(None)
    stack.calibration = replace(Calibration(), pixel_size=(1, 1), z_step=step)
    for z, plane in enumerate(planes):
        spool[0, z] = PlaneObjects(make_circles(plane), np.arange(len(plane)))
    count, labels = stitch_frame(spool, stack, 0, 0), []
    for z in range(len(planes)):
        objects, rows = spool[0, z]
        labels.append(np.append(0, rows + 1)[create_object_store(objects, SIZE).read_labels(Window.from_size(SIZE))])
        assert np.unique(labels[-1][labels[-1] > 0]).tolist() == (rows + 1).tolist()
    assert np.unique(np.append(labels, 0)).tolist() == list(range(count + 1))
    return np.array(labels)


def make_sphere_sections(radius, step, y=30, x=30):
    heights = np.arange(step / 2 - radius, radius, step)
    return [[(y, x, np.sqrt(radius**2 - height**2))] for height in heights]


A, B = (30, 30, 10), (30, 51, 10)


def test_missed_plane_is_filled_with_an_interpolated_contour():
    labels = stitch_circles([[(30, 28, 8)], [(30, 28, 8)], [], [(30, 32, 12)], [(30, 32, 12)]])
    assert labels.max() == 1
    assert (labels[2] != stitch_circles([[A], [A]])[0]).sum() < 10


@pytest.mark.parametrize(
    ("missed", "step", "objects"), [(2, None, 2), (2, 1, 1), (3, 1, 1), (2, 5, 2), (1, 5, 1), (1, 30, 2)]
)
def test_spacing_determines_which_gaps_are_bridged(missed, step, objects):
    labels = stitch_circles([[A]] * 3 + [[]] * missed + [[A]] * 3, step)
    assert labels.max() == objects
    assert labels[:, 30, 30].all() == (objects == 1)


@pytest.mark.parametrize("step", [1.5, 3, 5])
def test_stacked_spheres_are_split_and_a_single_sphere_is_not(step):
    sphere = make_sphere_sections(13, step)
    assert stitch_circles(sphere, step).max() == 1
    column = stitch_circles(sphere + sphere, step)[:, 30, 30]
    assert abs((column == 1).sum() - len(sphere)) <= 1
    assert column.max() == 2


def test_single_small_section_does_not_split_an_object():
    assert stitch_circles([[A]] * 4 + [[(30, 30, 5)]] + [[A]] * 4).max() == 1


@pytest.mark.parametrize("planes", [1, 3])
def test_oversegmented_object_is_merged(planes):
    whole, halves = [(30, 30, 14)], [(30, 22, 9.5), (30, 38, 9.5)]
    labels = stitch_circles([whole] * 4 + [halves] * planes + [whole] * 4)
    assert labels.max() == 1
    assert labels[:, 30, [23, 37]].all()


@pytest.mark.parametrize("planes", [1, 2])
def test_undersegmented_neighbours_stay_separate(planes):
    labels = stitch_circles([[A, B]] * 4 + [[(30, 40, 17)]] * planes + [[B, A]] * 4)
    assert (labels[:, 30, 30] == 1).all()
    assert (labels[:, 30, 51] == 2).all()


def test_thin_object_is_removed_unless_truncated_by_the_stack():
    labels = stitch_circles([[A, (50, 80, 9)]] * 2 + [[A]] * 4 + [[A, B]] * 2 + [[A]] * 4 + [[A, (10, 80, 9)]])
    assert labels.max() == 2
    assert labels[0, 50, 80] and not labels[6, 30, 51] and not labels[-1, 10, 80]


def test_single_plane_objects_are_kept_at_large_spacing():
    assert stitch_circles([[], [A], [B], [(10, 80, 9)], []]).max() == 3


circle = st.tuples(st.integers(0, 40), st.integers(0, 40), st.integers(1, 15))


@settings(max_examples=30)
@given(st.lists(st.lists(circle, max_size=4), min_size=2, max_size=9), st.sampled_from([None, 1, 4]))
def test_every_id_has_pixels_for_arbitrary_contours(planes, step):
    visible_ids = [
        np.unique(create_object_store(make_circles(plane), SIZE).read_labels(Window.from_size(SIZE)))
        for plane in planes
    ]
    planes = [[plane[i - 1] for i in ids if i] for plane, ids in zip(planes, visible_ids, strict=True)]
    assert stitch_circles(planes, step).max() <= sum(map(len, planes))
