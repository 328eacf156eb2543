import itertools

import numpy as np
import pytest
import shapely
from annotation_helpers import SIZE, encode_runs, expand_mask, fill_rings
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from cpn.ops.polygons import Polygons
from cpn.ops.raster import LocalMask, ShapeLimitError, fill_runs, trace_polygons
from cpn.ops.windows import Window

masks = arrays(bool, st.tuples(st.integers(1, 12), st.integers(1, 12)))


@given(masks, st.sampled_from("CF"))
def test_run_length_encoding_round_trips(mask, order):
    assert np.array_equal(expand_mask(fill_runs(*encode_runs(mask, order), mask.shape, order == "F"), mask.shape), mask)


@given(masks)
def test_polygons_along_pixel_edges_fill_to_the_same_pixels(mask):
    rings = list(itertools.chain(*trace_polygons(LocalMask(mask))))
    assert np.array_equal(expand_mask(fill_rings(rings, mask.shape), mask.shape), mask)


@given(st.integers(0, 999))
def test_polygon_fill_matches_shapely(seed):
    polygon = shapely.MultiPoint(np.random.default_rng(seed).uniform(-5, 50, (6, 2))).convex_hull
    rows, columns = np.indices(SIZE) + 0.5
    filled = expand_mask(fill_rings([np.array(polygon.exterior.coords)], SIZE), SIZE)
    assert np.array_equal(filled, shapely.contains_xy(polygon, columns, rows))


@given(masks, st.integers(1, 4))
def test_a_mask_is_resized_to_a_pyramid_level(mask, factor):
    full = mask.repeat(factor, 0).repeat(factor, 1)
    assert np.array_equal(
        expand_mask(LocalMask(full).crop_to_content().resize(full.shape, mask.shape), mask.shape), mask
    )


def test_polygon_with_too_many_crossings_is_rejected():
    zigzag = np.column_stack([np.linspace(0, 4000, 100_000), np.tile([0, 4000], 50_000)])
    with pytest.raises(ShapeLimitError, match="limit"):
        fill_rings([zigzag], (4096, 4096))


def test_later_polygons_are_painted_on_top_within_any_window():
    square = np.array([[0, 0], [4, 0], [4, 4], [0, 4]], float)
    polygons, expected = Polygons([[square + 1], [square + 3]]), np.zeros((8, 8), np.int32)
    expected[1:5, 1:5], expected[3:7, 3:7] = 7, 9
    for window, overlaps in ((Window(0, 0, 8, 8), True), (Window(5, 2, 8, 6), False)):
        labels, has_overlap = polygons.paint_labels(np.array([7, 9], np.int32), window)
        assert np.array_equal(labels, expected[window.slices])
        assert has_overlap == overlaps
