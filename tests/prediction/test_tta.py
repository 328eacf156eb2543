import numpy as np
import pytest
from segmentation_helpers import make_objects, make_pixel_map

from cpn.ops.windows import Window
from cpn.prediction.inference import ALL_VIEWS, merge_by_vote

MASK = np.pad(np.tri(5, 9, dtype=bool), ((2, 9), (4, 20)))


@pytest.mark.parametrize("view", ALL_VIEWS)
def test_undo_restores_contours_and_flows(view):
    transformed = view.apply(MASK)
    assert np.array_equal(
        view.undo_objects(make_objects([transformed]), MASK.shape).render_labels(Window.from_size(MASK.shape)), MASK
    )
    np.testing.assert_allclose(view.undo_pixels(make_pixel_map(transformed)), make_pixel_map(MASK), atol=1e-6)


@pytest.mark.parametrize("view", ALL_VIEWS)
def test_uncertainty_follows_the_sides_of_the_box(view):
    objects = make_objects([view.apply(MASK)])
    height, width = view.apply(MASK).shape
    objects.uncertainty[:] = abs(objects.boxes - [0, 0, width - 1, height - 1])  # each side's distance from the edge
    assert view.undo_objects(objects, MASK.shape).uncertainty.tolist() == [[4, 2, 24, 9]]


def test_half_of_the_views_must_agree():
    common, rare = MASK, np.roll(MASK, 15, 1)
    views = [make_objects(masks) for masks in ([common, rare], [common], [], [common])]
    assert np.array_equal(merge_by_vote(views, 0.5).render_labels(Window.from_size(MASK.shape)), common)
