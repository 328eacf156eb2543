"""From a file's values to the network's input."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_files import GREY

from cpn.io.images.stack import open_stack, wrap_image_array
from cpn.transforms.normalisation import NormalisedPlane


@pytest.mark.parametrize("method", ["prov", "cstm", "rand-mix", "oriented"])
def test_degenerate_images_normalise_to_the_unit_range(method):
    hot_pixel_image, nonfinite_image = np.zeros((64, 64), np.uint16), (GREY / 9).astype(np.float32)
    hot_pixel_image[3, 3], nonfinite_image[:5], nonfinite_image[9, 9] = 900, np.nan, np.inf
    for array in (
        hot_pixel_image * 0,
        hot_pixel_image + 7,
        hot_pixel_image,
        nonfinite_image,
        nonfinite_image * np.nan,
        hot_pixel_image > 0,
        GREY.astype(np.int8),
    ):
        pixels = NormalisedPlane.from_image(wrap_image_array(array), method, None, 3).read()
        assert pixels.dtype == np.float32 and 0 <= pixels.min() <= pixels.max() <= 1
    assert NormalisedPlane.from_image(wrap_image_array(hot_pixel_image), method, None, 3).read()[3, 3, 0] == 1


def test_normalisation_follows_the_recipe():
    def normalise_array(array, method):
        return NormalisedPlane.from_image(wrap_image_array(array), method, None, 3).read()[..., 0]

    ramp = np.arange(10000, dtype=np.uint16).reshape(100, 100)
    sparse = np.pad(ramp + 1, 50)
    np.testing.assert_allclose(normalise_array(sparse, "prov"), ((sparse - 101.0) / 9799).clip(0, 1), atol=1e-3)
    np.testing.assert_allclose(normalise_array(ramp, "cstm"), ((ramp - 12.0) / 9975).clip(0, 1), atol=1e-3)
    np.testing.assert_allclose(normalise_array(GREY, "cstm"), GREY / 255, atol=1e-6)
    np.testing.assert_allclose(normalise_array(np.eye(200, dtype=np.uint8) * 51, "cstm").max(), 0.2**0.6, atol=1e-3)
    np.testing.assert_allclose(
        normalise_array(GREY, "rand-mix"), (normalise_array(GREY, "prov") + GREY / 255) / 2, atol=1e-6
    )


ROWS, COLUMNS = np.ogrid[:512, :512]
CELL = np.hypot(ROWS - 200, COLUMNS - 300) < 7
NOISE = np.random.default_rng(1).normal(0, 5, CELL.shape)
VIGNETTE = -40 * (np.hypot(ROWS - 256, COLUMNS - 256) / 362) ** 2


@pytest.mark.parametrize(
    "field",
    [166 + NOISE + 634 * CELL, 166 + NOISE + 30 * CELL, 166 + NOISE + VIGNETTE + 634 * CELL, 3000 + NOISE - 900 * CELL],
    ids=["bright", "dim", "vignetted", "transmitted"],
)
def test_single_cell_is_brighter_than_the_background(field):
    pixels = NormalisedPlane.from_image(wrap_image_array(field.astype(np.uint16)), "oriented", None, 1).read()[..., 0]
    assert np.median(pixels) < 0.1 and np.median(pixels[CELL]) > 2 * np.median(pixels) + 0.05


def test_a_hot_pixel_does_not_keep_transmitted_light_from_being_inverted():
    field = (3000 + NOISE - 900 * CELL).astype(np.uint16)
    field[9, 9] = 65535
    assert NormalisedPlane.from_image(wrap_image_array(field), "oriented", None, 1).read()[200, 300, 0] == 1


@pytest.mark.parametrize("method", ["prov", "cstm", "oriented"])
def test_an_empty_plane_of_a_stack_stays_dark(method):
    cells = np.hypot(ROWS % 64 - 32, COLUMNS % 64 - 32) < 14
    stack = open_stack(np.uint16([166 + NOISE + 2000 * cells * (1 < z < 4) for z in range(6)]), default_axes="Z")
    statistics = NormalisedPlane.from_image(stack, method, None, 1)
    assert (
        statistics.with_plane(stack.get_plane(z=0)).read().max()
        < 0.2
        < 0.9
        < statistics.with_plane(stack.get_plane(z=2)).read().max()
    )


@given(st.lists(st.integers(1, 65535), min_size=4, max_size=60).filter(lambda values: len(set(values)) > 2))
def test_histogram_percentiles_match_numpy(values):
    image = np.uint16([values, values])
    counted, sorted_ = (
        NormalisedPlane.from_image(wrap_image_array(a), "prov", None, 1).read() for a in (image, image.astype(float))
    )
    np.testing.assert_allclose(counted, sorted_, atol=1e-5)
