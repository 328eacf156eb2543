import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import basic_indices

from cpn.io.images.arrays import LazyArray

VALUES = np.arange(2 * 3 * 7 * 5 * 2).reshape(2, 3, 7, 5, 2)


def make_lazy_array(reads):
    def read(t, z, window):
        reads.append((t, z, tuple(window)))
        return VALUES[t, z][window.slices]

    return LazyArray(read, VALUES.shape, VALUES.dtype, "TZ")


@given(basic_indices(VALUES.shape, allow_ellipsis=True))
def test_indexing_matches_numpy(index):
    assert np.array_equal(make_lazy_array([])[index], VALUES[index])


def test_only_the_window_is_read():
    reads = []
    make_lazy_array(reads)[1, 2, 3:5, 1:4]
    assert reads == [(1, 2, (3, 1, 5, 4))]
    assert np.array_equal(np.asarray(make_lazy_array([])), VALUES)
    with pytest.raises(IndexError):
        make_lazy_array([])[2]
