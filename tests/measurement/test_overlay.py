import numpy as np
import pytest
from result_helpers import make_result, make_store
from scipy.ndimage import binary_fill_holes

from cpn.io.annotations.supplied_labels import open_supplied_labels
from cpn.io.images.stack import open_stack, wrap_image_array
from cpn.measurement.object_store import ResultPlane
from cpn.measurement.options import Options
from cpn.measurement.overlay import render_overlay
from cpn.measurement.result import Result
from cpn.ops.drawing import PALETTE

UNIT_CIRCLE = np.stack([np.cos(angles := np.linspace(0, 2 * np.pi, 64)), np.sin(angles)], axis=1)


def make_circle_store(size, *shapes):
    """Create a store from (x, y, radius) tuples."""
    return make_store([radius * UNIT_CIRCLE + np.array([x, y]) for x, y, radius in shapes], (size, size))


@pytest.mark.parametrize("background", [(255, 255, 254), (0, 0, 1), (230, 160, 200), (70, 30, 120), *PALETTE])
def test_every_contour_is_visible_on_any_background(background):
    image = wrap_image_array(np.tile(np.uint8(background), (768, 768, 1)))
    rendered = render_overlay(
        make_result(image, make_circle_store(768, *((100 * index, 100, 20) for index in range(1, 7))))
    )
    brightness = rendered[100] @ [0.3, 0.59, 0.11]
    for x in range(120, 720, 100):
        assert np.ptp(brightness[x - 4 : x + 5]) > 70


def test_parents_are_drawn():
    parents = np.zeros((768, 768), np.uint16)
    parents[200:400, 200:400] = 7
    result = make_result(wrap_image_array(np.zeros((768, 768), np.uint8)), make_circle_store(768, (300, 300, 20)))
    assert not render_overlay(result)[300, 200].any()
    result.parents = open_supplied_labels(parents, result.stack, Options(), False, "parents")
    assert render_overlay(result)[300, 200].tolist() == [255, 255, 255]


def test_tracks_show_their_paths_and_divisions():
    frames = [[(100, 100, 30), (300, 300, 40)], [(130, 100, 30), (270, 300, 27), (330, 300, 27)]]
    planes = {
        (t, 0): ResultPlane(t, 0, make_circle_store(512, *shapes), 2 * t + np.arange(len(shapes)))
        for t, shapes in enumerate(frames)
    }
    stack = open_stack(np.zeros((2, 512, 512), np.uint8), default_axes="T")
    untracked, tracked = (
        render_overlay(Result(stack, planes, np.arange(1, 6), Options(t=mode)))[2:, 518:] for mode in ("each", "track")
    )
    assert not untracked[100, 115].any() and not untracked[300, 285].any()
    assert np.allclose(tracked[100, 115], PALETTE[0], atol=30)
    assert tracked[300, [285, 300, 315]].min() > 220


def test_a_large_overlay_has_closed_contours_in_class_colours():
    store = make_store([40 * UNIT_CIRCLE + 100, 2 * UNIT_CIRCLE + 300, 9 * UNIT_CIRCLE + 398], (400, 2100), [2, 1, 1])
    rendered = render_overlay(make_result(wrap_image_array(np.full((400, 2100), 0, np.uint8)), store))
    filled = binary_fill_holes((rendered[30:] == PALETTE[1]).all(2))
    assert filled.sum() == pytest.approx(np.pi * 40.5**2, rel=0.02)
    assert (rendered[297:304, 297:304] == PALETTE[0]).all(2).sum() >= 8
