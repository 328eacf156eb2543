from dataclasses import replace

import numpy as np
from segmentation_helpers import make_objects

from cpn.measurement.object_store import ObjectStore
from cpn.ops.raster import rasterize_contours
from cpn.ops.windows import Window


def make_square(top, left, side):
    mask = np.zeros((40, 40), bool)
    mask[top : top + side, left : left + side] = True
    return mask


def test_store_accepts_contours_of_different_lengths():
    long, short = make_objects([make_square(0, 0, 9)]), make_objects([make_square(20, 20, 9)])
    store = ObjectStore((40, 40), 4)
    store.add(replace(short, contours=short.contours[:, ::64]))
    store.add(long)
    store.suppress_duplicates(0.5)
    contours = store.read_contours(np.arange(2))
    assert contours.shape == (2, 256, 2)
    assert np.array_equal(
        rasterize_contours(contours, [1, 2], Window(0, 0, 40, 40)), make_square(20, 20, 9) + 2 * make_square(0, 0, 9)
    )


def test_removing_an_object_restores_occluded_pixels():
    store = ObjectStore((40, 40), 256)
    store.add(
        make_objects([make_square(0, 0, 20), make_square(30, 30, 2), make_square(16, 16, 8), make_square(2, 2, 5)])
    )
    store.suppress_duplicates(1.0)
    store.filter_by_area(0, None)
    assert store.areas.tolist() == [400, 4, 48]
    store.filter_by_area(5, 100)
    assert store.areas.tolist() == [64]
    assert np.array_equal(store.read_labels(Window(0, 0, 40, 40)), make_square(16, 16, 8))
