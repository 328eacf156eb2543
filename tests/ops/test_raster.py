import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cpn.ops.raster import rasterize_contours
from cpn.ops.windows import Window, iter_blocks


@given(st.integers(0, 999))
def test_windowed_rasterisation_equals_full_rasterisation(seed):
    rng = np.random.default_rng(seed)
    contours = rng.uniform(0, 40, (9, 1, 2)) + rng.normal(size=(9, 7, 2)) * rng.choice([0.05, 6], (9, 1, 1))
    whole = rasterize_contours(contours, np.arange(1, 10), Window(0, 0, 40, 40))
    for window in iter_blocks((40, 40), 13):
        assert np.array_equal(rasterize_contours(contours, np.arange(1, 10), window), whole[window.slices])
