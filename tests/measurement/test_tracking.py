"""Tracking without a network, with objects specified as ellipses or as labels."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stack_helpers import build_object_table, get_true_predecessors, simulate_cycling_nuclei, simulate_dividing_cells

from cpn.io.images.raw import Calibration
from cpn.measurement.ctc_writer import split_tracks_at_gaps
from cpn.measurement.tracking import set_packing
from cpn.measurement.tracking.tracks import assign_track_ids, build_track_table, track_objects

SIZE = 400, 400
STATIONARY_CELLS = [(40, 40, 12), (300, 40, 13), (40, 300, 11), (300, 300, 12)]


def make_table(frames):
    """Create an object table from the (x, y, radius) or (x, y, half width, half height) of each frame's objects."""
    rows = [(t, *shape, shape[2])[:5] for t, frame in enumerate(frames) for shape in frame]
    t, x, y, a, b = np.array(rows, float).reshape(-1, 5).T
    table = {"t": t.astype(int), "x": x, "y": y, "area": np.pi * a * b, "orientation": np.where(a > b, np.pi / 2, 0)}
    at_edge = (x < a) | (y < b) | (x + a > SIZE[1]) | (y + b > SIZE[0])
    return table | {"major_axis": 2 * np.maximum(a, b), "minor_axis": 2 * np.minimum(a, b), "touches_edge": at_edge}


def run_tracking(*frames):
    """Return the (track, parent) of each frame's objects. `STATIONARY_CELLS` are added, and omitted from the result."""
    actual = track_objects(make_table([STATIONARY_CELLS + list(frame) for frame in frames]), SIZE)
    pairs = (np.stack([actual.tracks, actual.parents], axis=1) - len(STATIONARY_CELLS)).clip(0)
    ends = np.cumsum([len(STATIONARY_CELLS) + len(frame) for frame in frames])
    return [[tuple(pair) for pair in part[len(STATIONARY_CELLS) :].tolist()] for part in np.split(pairs, ends[:-1])]


def has_division(*frames):
    return any(parent for frame in run_tracking(*frames) for _, parent in frame)


def compute_link_recall(table, truth, size=SIZE):
    """Return the fraction of the true links that tracking recovers. `truth` is each row's predecessor."""
    actual = track_objects(table, size)
    parents = dict(zip(actual.tracks.tolist(), actual.parents.tolist(), strict=True))
    return (get_true_predecessors({"label": actual.tracks}, parents) == truth)[truth >= 0].mean()


CELL, NEIGHBOUR = (150, 150, 12), (175, 150, 12)
DAUGHTERS = [(138, 150, 6, 10), (162, 150, 6, 10)]


def test_track_continues_over_two_missed_frames_but_not_three():
    assert run_tracking([CELL], [], [], [CELL])[-1] == [(1, 0)]
    assert run_tracking([CELL], [], [], [], [CELL])[-1] == [(2, 0)]


@pytest.mark.parametrize("blank_count", [3, 5])
@pytest.mark.parametrize("false_count", [0, 3])
@pytest.mark.parametrize("drift", [0, 6])
def test_tracks_continue_over_blank_frames(blank_count, false_count, drift):
    cells, rng = make_jittered_grid(6), np.random.default_rng(0)
    frames = [cells + np.array([drift * t, 0, 0]) for t in range(blank_count + 6)]
    frames[4:-2] = rng.uniform((0, 0, 3), (400, 60, 9), (blank_count, false_count, 3))
    assert track_objects(make_table(frames), SIZE).tracks[-36:].tolist() == list(range(1, 37))


def test_tracks_end_in_a_long_run_of_blank_frames():
    cells = make_jittered_grid(6)
    assert track_objects(make_table([cells] * 2 + [[]] * 6 + [cells]), SIZE).tracks.max() == 72


@pytest.mark.parametrize("seed", range(3))
def test_false_detections_give_no_distant_daughters(seed):
    detections = np.random.default_rng(seed).uniform((0, 0, 4), (400, 400, 9), (20, 12, 3))
    table = make_table([STATIONARY_CELLS + frame.tolist() for frame in detections])
    actual = track_objects(table, SIZE)
    daughters = np.flatnonzero((actual.parents > 0) & (actual.tracks != actual.tracks[actual.predecessors]))
    mothers = actual.predecessors[daughters]
    distances = np.hypot(*(table[axis][daughters] - table[axis][mothers] for axis in "xy"))
    assert (distances < 4 * table["major_axis"][mothers]).all()


def test_a_missed_cell_is_not_continued_by_a_neighbour_that_was_missed_before():
    assert run_tracking([CELL, NEIGHBOUR], [CELL], [NEIGHBOUR], [CELL, NEIGHBOUR])[2:] == [[(2, 0)], [(1, 0), (2, 0)]]


def test_division_starts_two_tracks_with_the_same_parent():
    assert run_tracking([CELL], [CELL], *[DAUGHTERS] * 3) == [[(1, 0)]] * 2 + [[(2, 1), (3, 1)]] * 3


def test_metaphase_plate_is_the_mother_even_if_one_daughter_is_stationary():
    actual = run_tracking(*[[(164, 164, 15)]] * 3, [(153, 170, 14, 7)], *[[(158, 179, 12, 7), (164, 152, 12, 7)]] * 3)
    assert actual == [[(1, 0)]] * 4 + [[(2, 1), (3, 1)]] * 3


def test_division_is_detected_although_the_mother_is_missed():
    assert run_tracking([CELL], [CELL], [], *[DAUGHTERS] * 3)[-1] == [(2, 1), (3, 1)]


@pytest.mark.parametrize("radius", [2, 4, 6, 9, 12])
@pytest.mark.parametrize("gap", [0, 8])
def test_new_object_next_to_an_unchanged_cell_is_not_a_daughter(radius, gap):
    actual = run_tracking(*[[CELL]] * 3, *[[CELL, (162 + gap + radius, 150, radius)]] * 4)
    assert actual[-1] == [(1, 0), (2, 0)]


def test_fragment_next_to_a_shrinking_cell_is_not_a_daughter():
    assert not has_division(*[[CELL]] * 3, *[[(147, 150, 9), (162, 150, 4)]] * 4)


def test_new_neighbour_of_an_elongating_cell_is_not_a_daughter():
    assert not has_division(*[[CELL]] * 3, *[[(145, 150, 9, 15), (170, 150, 9, 15)]] * 4)


def test_metaphase_plate_with_a_new_neighbour_is_not_a_daughter():
    neighbour = 166, 150, 8
    actual = run_tracking(
        *[[CELL]] * 6, [(144, 150, 11, 6), neighbour], *[[(144, 138, 8, 6), (144, 162, 8, 6), neighbour]] * 5
    )
    assert actual[6] == [(1, 0), (2, 0)] and actual[-1] == [(3, 1), (4, 1), (2, 0)]


def test_daughters_may_start_very_small():
    initial, grown = [(137, 150, 3, 8), (163, 150, 4, 6)], [(128, 156, 9), (172, 143, 9)]
    assert run_tracking(*[[(150, 150, 13)]] * 3, initial, *[grown] * 3)[3:] == [[(2, 1), (3, 1)]] * 4


@pytest.mark.parametrize(("jump", "tracks"), [(40, 5), (150, 6)])
def test_one_cell_of_a_sparse_field_may_jump_while_others_are_stationary(jump, tracks):
    stationary = [(x, y, 5) for x in (20, 380) for y in (20, 380)]
    table = make_table([[*stationary, (120 + jump * (t > 2), 150, 5)] for t in range(6)])
    assert track_objects(table, SIZE).tracks.max() == tracks


def test_entering_cell_is_not_a_daughter():
    assert not has_division([(30, 150, 12)], *([(31, 150, 11.5), (x, 150, x + 1, 11)] for x in (4, 6, 8)))


@pytest.mark.parametrize("frames", [1, 3])
def test_oversegmented_cell_does_not_divide(frames):
    actual = run_tracking([CELL], [CELL], *[[(145, 150, 7, 11), (156, 150, 6, 11)]] * frames, *[[CELL]] * 4)
    assert actual[-1] == [(1, 0)]


@pytest.mark.parametrize("frames", [1, 5])
def test_temporarily_merged_neighbours_keep_their_tracks(frames):
    actual = run_tracking(*[[CELL, NEIGHBOUR]] * 6, *[[(162.5, 150, 26, 11.5)]] * frames, *[[NEIGHBOUR, CELL]] * 3)
    assert actual[-1] == [(2, 0), (1, 0)]


def test_size_disambiguates_cells_that_distance_would_swap():
    assert run_tracking([(150, 150, 14), (150, 175, 8)], [(165, 164, 14), (142, 160, 8)])[1] == [(1, 0), (2, 0)]


def make_jittered_grid(count, seed=0):
    """Return N x (x, y, radius) on a jittered grid, about 1.4 diameters apart."""
    rng = np.random.default_rng(seed)
    grid = np.indices((count, count)).reshape(2, -1).T * 28.0 + 100
    return np.column_stack([grid + rng.uniform(-4, 4, grid.shape), rng.uniform(8, 11, len(grid))])


def test_the_stage_may_drift_and_jump_by_several_cells():
    cells, shifts = make_jittered_grid(6), np.array([[0, 0], [4, 1], [8, 2], [75, -50], [79, -49]])
    actual = track_objects(make_table([cells + np.append(shift, 0) for shift in shifts]), SIZE)
    assert actual.tracks.tolist() == list(range(1, 37)) * 5
    assert np.allclose(actual.drift[::36, :2], shifts, atol=0.1)


def test_a_colony_may_grow_by_more_than_a_cell_at_its_rim():
    cells = make_jittered_grid(14)
    frames = [np.column_stack([(cells[:, :2] - 280) * 1.1**t + 500, cells[:, 2] * 1.05**t]) for t in range(3)]
    table = make_table(frames) | {"touches_edge": np.zeros(3 * len(cells))}
    assert track_objects(table, (1000, 1000)).tracks.tolist() == list(range(1, 197)) * 3


def test_independent_motion_of_few_cells_is_not_drift():
    actual = track_objects(make_table([[(100 + 5 * t, 100, 10), (200, 200 + 5 * t, 10)] for t in range(4)]), SIZE)
    assert actual.tracks.tolist() == [1, 2] * 4
    assert not actual.drift.any()


def test_sparse_cells_may_move_several_diameters():
    rng = np.random.default_rng(0)
    positions = np.indices((3, 3)).reshape(2, -1).T * 120 + 80 + rng.normal(0, 12, (5, 9, 2)).cumsum(0)
    actual = track_objects(make_table(np.dstack([positions, np.full((5, 9), 3)])), SIZE)
    assert actual.tracks.tolist() == list(range(1, 10)) * 5


def test_rods_that_lie_side_by_side_divide_along_their_length():
    before = [(150, y, 30, 4) for y in (141, 150, 159)]
    after = [(x, y, 16, 4) for y in (141, 150, 159) for x in (133, 167)]
    assert [parent for _, parent in run_tracking(before, before, after)[-1]] == [1, 1, 2, 2, 3, 3]


def test_stacked_objects_are_distinguished_by_z():
    table = make_table([[CELL, CELL]] * 2) | {"z": np.array([5.0, 15, 14, 6]), "extent_z": np.full(4, 8)}
    table |= {"volume": np.full(4, 2000), "touches_z_edge": np.zeros(4)}
    for step in (None, 3):
        assert track_objects(table, SIZE, step).tracks.tolist() == [1, 2, 2, 1]


def test_the_lineage_of_generated_cells_is_recovered():
    labels, parents = simulate_dividing_cells(0, frames=15, size=128, cells=8, speed=1.5)
    table = build_object_table(labels)
    truth, actual = assign_track_ids(get_true_predecessors(table, parents)), track_objects(table, labels.shape[1:])
    assert truth.parents.any()
    assert actual.tracks.tolist() == truth.tracks.tolist()
    assert actual.parents.tolist() == truth.parents.tolist()


def test_nuclei_keep_their_links():
    labels, parents = simulate_cycling_nuclei(5, frames=10, size=200, cells=35)
    table = build_object_table(labels)
    assert compute_link_recall(table, get_true_predecessors(table, parents), labels.shape[1:]) > 0.98


def test_markers_of_one_size_divide_too():
    rng, cells = np.random.default_rng(0), make_jittered_grid(6)[:, :2] * 1.4
    offset = np.array([11, 4])
    after_division = np.vstack([cells[:14], cells[15:], cells[14] - offset, cells[14] + offset])
    frames = [
        np.column_stack([values + rng.normal(0, 1.5, values.shape), np.full(len(values), 2)])
        for values in [cells] * 4 + [after_division] * 4
    ]
    actual = track_objects(make_table(frames), SIZE)
    assert actual.tracks.max() == 38 and actual.parents[-37:].tolist() == [0] * 35 + [15, 15]


shape = st.tuples(st.integers(0, 60), st.integers(0, 60), st.integers(1, 15), st.integers(1, 15))


@settings(max_examples=40)
@given(st.lists(st.lists(shape, max_size=5), max_size=7))
def test_arbitrary_objects_produce_a_valid_lineage(frames):
    table = make_table(frames)
    rows = build_track_table(table, actual := track_objects(table, SIZE), len(frames), Calibration())
    assert len(set(zip(table["t"], actual.tracks, strict=True))) == len(table["t"])
    assert assign_track_ids(actual.predecessors).parents.tolist() == actual.parents.tolist()
    assert assign_track_ids(actual.predecessors).tracks.tolist() == actual.tracks.tolist()
    daughters = rows["parent"] > 0
    assert set(np.bincount(rows["parent"][daughters])) <= {0, 2}
    assert (rows["t_last"][rows["parent"][daughters] - 1] < rows["t_first"][daughters]).all()


def test_track_table_columns():
    table = make_table([[(10, 50, 5), (100, 100, 5), (200, 200, 5)], [(4, 58, 5), (103, 104, 5)], [], [(9, 9, 3)] * 2])
    table["t_s"] = 60.0 * table["t"]
    drift = np.array([[0, 0, 0], [3, 4, 0], [3, 4, 0], [3, 4, 0]])[table["t"]]
    tracks = assign_track_ids(np.array([-1, -1, -1, 0, 1, 4, 4]), drift)
    rows = {
        name: values.tolist() for name, values in build_track_table(table, tracks, 4, Calibration((0.5, 0.5))).items()
    }
    assert rows["fate"] == ["leaves", "divides", "lost", "stays", "stays"]
    assert (rows["parent"], rows["lineage"], rows["generation"]) == ([0, 0, 0, 2, 2], [1, 2, 3, 2, 2], [0, 0, 0, 1, 1])
    assert (rows["t_first"], rows["t_last_s"]) == ([0, 0, 0, 3, 3], [60, 60, 0, 180, 180])
    assert rows["path_length"] == rows["displacement"] == [10, 5, 0, 0, 0]
    assert rows["path_length_without_drift"][1] == 0
    assert rows["speed_um_per_s"][:3] == pytest.approx([5 / 60, 2.5 / 60, np.nan], nan_ok=True)


def test_ctc_format_splits_tracks_at_gaps():
    labels, lines = split_tracks_at_gaps(np.array([0, 2, 3, 3, 4, 4]), assign_track_ids(np.array([-1, 0, 1, 1, 2, 3])))
    assert labels.tolist() == [1, 4, 2, 3, 2, 3]
    assert lines == [[1, 0, 0, 0], [2, 3, 4, 4], [3, 3, 4, 4], [4, 2, 2, 1]]


@pytest.mark.parametrize("seed", range(5))
def test_the_dense_solver_reaches_the_optimum_of_highs(seed):
    rng = np.random.default_rng(seed)
    members = np.array([rng.permutation(40)[:4] for _ in range(300)])
    members[:, 1] = np.where(rng.random(300) < 0.7, -1, members[:, 1])
    members[:, 3] = -1
    gains = rng.integers(1, 6, 300).astype(float)  # with many ties
    fractions = set_packing._solve_dense(members, gains, 40)
    assert fractions @ gains == pytest.approx(set_packing._solve_sparse(members, gains, 40) @ gains, rel=1e-5)
    selected_members = members[set_packing.solve_set_packing(members, gains, 40)]
    assert np.bincount(selected_members[selected_members >= 0]).max() == 1


@pytest.mark.parametrize("seed", range(5))
def test_selecting_dominant_events_first_keeps_the_optimum(seed):
    rng = np.random.default_rng(seed)
    members = np.full((200, 4), -1)
    members[:, 0], members[:, 2] = rng.integers(0, 60, 200), rng.integers(60, 120, 200)
    gains = rng.exponential(1, 200) ** 2  # links form a bipartite graph, whose linear programme has an integer optimum
    expected = set_packing._solve_sparse(members, gains, 120).round().astype(bool)
    assert np.array_equal(set_packing.solve_set_packing(members, gains, 120), expected)


def test_a_frame_beyond_the_limits_of_the_dense_methods_is_tracked():
    rng = np.random.default_rng(0)
    cells = np.column_stack([np.indices((22, 22)).reshape(2, -1).T * 30 + 30, rng.uniform(6, 11, 484)])
    frames = [cells + rng.normal(0, 1, cells.shape) * (2, 2, 0) for _ in range(2)]
    assert track_objects(make_table(frames), (700, 700)).tracks.tolist() == list(range(1, 485)) * 2
