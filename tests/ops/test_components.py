"""Connected components."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from skimage import measure

from cpn.ops.components import find_components


@given(st.integers(0, 10**6), st.integers(1, 30), st.integers(1, 30), st.integers(2, 4))
def test_components_match_scikit_image(seed, height, width, values):
    labels = np.random.default_rng(seed).integers(0, values, (height, width))
    components, expected = find_components(labels[..., None]), measure.label(labels, connectivity=2)
    assert (components.padded_ids[0, 1:-1, 1:-1] == expected).all()
    regions = measure.regionprops(expected)
    assert components.areas.tolist() == [region.area for region in regions]
    assert (components.boxes[:, [1, 0, 3, 2]] + [0, 0, 1, 1]).tolist() == [list(region.bbox) for region in regions]
