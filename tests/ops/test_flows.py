"""Following the flows recovers the objects from which they were computed."""

import numpy as np
from helpers import make_disc
from hypothesis import given
from hypothesis import strategies as st

from cpn.data.synthetic import synthetic_cells
from cpn.data.targets import compute_depths
from cpn.ops.components import find_components
from cpn.ops.flows import compute_target_flows, find_basins, merge_basins


def compute_flows(labels):
    components = find_components(labels[..., None])
    return compute_target_flows(components, *compute_depths(components))


def compute_basins(labels):
    logits = np.stack([np.where(labels > 0, 5, -5), np.full(labels.shape, -5)])
    return find_basins(
        np.ascontiguousarray(np.concatenate([logits, compute_flows(labels)]).transpose(1, 2, 0), np.float32)
    )[0]


def test_the_flows_of_a_disc_point_at_its_centre():
    mask = make_disc(41, 20, 20, 15)
    to_centre = 20 - np.indices(mask.shape)[::-1]
    cosines = (compute_flows(mask * 1) * to_centre).sum(0) / np.hypot(*to_centre).clip(1)
    assert np.sort(cosines[mask])[1] > 0.9 and not compute_flows(mask * 1)[:, ~mask].any()


@given(st.integers(0, 10**6))
def test_touching_cells_get_a_basin_each(seed):
    labels = synthetic_cells(seed, 64)[1]
    components, basins = find_components(labels[..., None]), compute_basins(labels)
    basin_counts = [
        np.bincount(basins[components.padded_ids[0, 1:-1, 1:-1] == i + 1])
        for i in np.flatnonzero(components.areas > 40)
    ]
    assert len({counts.argmax() for counts in basin_counts}) == len(basin_counts)
    assert all(counts.max() > 0.9 * counts.sum() for counts in basin_counts)


def test_two_adjacent_curved_objects_get_a_basin_each():
    labels = make_disc(90, 80, 45, 40) * 2 - make_disc(90, 80, 45, 34) * 1 - make_disc(90, 80, 45, 28) * 1
    basins = compute_basins(labels)
    assert len(np.unique(basins)) == 3 and len(np.unique(basins * 3 + labels)) == 3


def test_merged_basins_take_the_lowest_id_of_their_group():
    assert merge_basins(7, np.array([[4, 5], [2, 6], [5, 6], [1, 3]])).tolist() == [0, 1, 2, 1, 2, 2, 2]
