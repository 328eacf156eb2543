import numpy as np
from scipy import ndimage

from cpn.data.simulation.shapes import merge_fragments


def test_merge_fragments_keeps_largest_and_truncated_components():
    labels = np.zeros((12, 14), np.int32)
    labels[1:8, 1:7] = 1
    labels[1:11, 8:13] = 2
    labels[9:, :3] = 1  # truncated by the border
    expected = labels.copy()
    labels[4:6, 9:12] = 1  # a fragment inside object 2
    labels[10, 5] = 3  # too small
    merge_fragments(labels, 3)
    assert np.array_equal(labels, expected)


def test_merge_fragments_leaves_connected_objects_unchanged():
    for seed in range(10):
        field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(40, 57)), 1.2)
        labels, count = ndimage.label(field > 0)
        expected = labels * (np.bincount(labels.ravel())[labels] >= 4)
        merge_fragments(labels, count)
        assert np.array_equal(labels, expected)
