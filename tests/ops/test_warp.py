"""Resampling labels."""

import numpy as np
import pytest
from helpers import make_disc
from scipy import ndimage

from cpn.data.synthetic import synthetic_cells
from cpn.ops.warp import warp_labels


def test_enlarged_labels_are_smoother_than_by_nearest_neighbours():
    small, true = make_disc(24, 11.5, 11.5, 8), make_disc(96, 47.5, 47.5, 32)
    matrix = np.array([[0.25, 0, -0.375], [0, 0.25, -0.375]])
    smooth = warp_labels(small[..., None] * 2**40, matrix, (96, 96))[0][..., 0] == 2**40
    assert (smooth != true).sum() < 0.8 * (small.repeat(4, 0).repeat(4, 1) != true).sum()


def vote_by_interpolation(labels, matrix, size):
    """Return the bilinear weight of each id at each result pixel, and which pixels are outside `labels`."""
    x, y = np.tensordot(matrix, [*np.indices(size)[::-1], np.ones(size)], 1)
    masks = [(labels == value) * 1.0 for value in range(labels.max() + 1)]
    weights = np.array([ndimage.map_coordinates(mask, [y, x], order=1, mode="nearest") for mask in masks])
    return weights, (x < -0.5) | (y < -0.5) | (x >= labels.shape[1] - 0.5) | (y >= labels.shape[0] - 0.5)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
@pytest.mark.parametrize(
    "matrix",
    [
        [[1, 0, 3], [0, -1, 50]],
        [[0, -1, 50], [1, 0, 2]],
        [[0, 1, 30], [-1, 0, 20]],
        [[1, 0, -4], [0, 1, 0]],
        [[0.61, -0.43, 17.3], [0.37, 0.71, -3.2]],
        [[1.7, 0, -2.3], [0, 1.9, 0.4]],
    ],
)
def test_each_pixel_gets_the_label_with_most_bilinear_weight(matrix, dtype):
    labels, matrix, size = synthetic_cells(0, 64)[1].astype(dtype), np.array(matrix, float), (37, 43)
    warped, beyond = warp_labels(labels[..., None], matrix, size)
    weights, outside = vote_by_interpolation(labels, matrix, size)
    np.testing.assert_array_equal(beyond, outside)
    assert (warped[outside] == -1).all()
    chosen = np.take_along_axis(weights, warped.transpose(2, 0, 1), 0)[0]
    np.testing.assert_allclose(chosen[~outside], weights.max(0)[~outside])
