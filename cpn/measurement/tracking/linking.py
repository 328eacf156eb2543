"""Matching of the objects of one frame to those of the next: the events with the minimum total cost are selected."""

import math
from typing import Any, NamedTuple

import numpy as np

from cpn.measurement.tracking.ellipses import Ellipses, find_nearest
from cpn.measurement.tracking.likelihoods import (
    MotionModel,
    compute_division_likelihood,
    compute_link_likelihood,
    relax_shape_tolerance,
)
from cpn.measurement.tracking.set_packing import solve_set_packing
from cpn.ops.jit import jit

#: Costs of a track's start and end within the field, and at its edge.
_START_COST, _EDGE_START_COST = 8.0, 3.5
_END_COST, _EDGE_END_COST = 5.0, 2.0
#: The cost of two contours that merge.
_MERGE_COST = 6.5
#: An object is a fragment if its size is below this fraction of both its sister's and a typical object's.
MIN_RELATIVE_SIZE = 0.4
#: Number of nearest neighbours that are considered as matches.
_CANDIDATE_COUNT = 8


class LinkEvents(NamedTuple):
    """K events, each with K x 2 indices of the objects before and after it. The second index may be -1."""

    before: np.ndarray
    after: np.ndarray
    costs: np.ndarray


@jit
def _encode_pairs(neighbours: np.ndarray, object_count: int, keys: np.ndarray) -> None:
    """Fill `keys` with one sortable integer for each point's object and that of each of its K x N `neighbours`."""
    for rank in range(len(neighbours)):
        for point in range(neighbours.shape[1]):
            first, second = point, neighbours[rank, point]
            first, second = (
                first - object_count * (first >= object_count),
                second - object_count * (second >= object_count),
            )
            keys[rank * neighbours.shape[1] + point] = min(first, second) << 32 | max(first, second)


@jit
def _decode_pairs(objects: Any, keys: np.ndarray, pairs: np.ndarray) -> int:
    """Write the distinct pairs of the ascending `keys` that contain no fragment to `pairs`, and return their count."""
    count = 0
    for i, key in enumerate(keys):
        first, second = key >> 32, key & (2**32 - 1)
        if first == second or (i and key == keys[i - 1]):
            continue
        smaller, larger = min(objects[first].size, objects[second].size), max(objects[first].size, objects[second].size)
        is_truncated = objects[first].truncated + objects[second].truncated > 0
        if smaller >= MIN_RELATIVE_SIZE * min(larger, 1.0) and not (larger < MIN_RELATIVE_SIZE and is_truncated):
            pairs[count, 0], pairs[count, 1] = first, second
            count += 1
    return count


class FrameObjects(NamedTuple):
    """The objects on one side of a match."""

    ellipses: Ellipses
    #: K x 2 indices of objects whose centres or tips are close to each other, and of which neither is a fragment.
    pairs: np.ndarray
    #: One ellipse for each of `pairs`.
    combined: Ellipses

    @classmethod
    def from_ellipses(cls, objects: Ellipses) -> "FrameObjects":
        centres, tips = objects.centres, objects.tips
        by_centre, by_tip = find_nearest(centres, centres, _CANDIDATE_COUNT).T, find_nearest(tips, tips, 4).T
        keys = np.empty(by_centre.size + by_tip.size, np.int64)
        _encode_pairs(by_centre, len(objects), keys)
        _encode_pairs(by_tip, len(objects), keys[by_centre.size :])
        keys.sort()
        pairs = np.empty((len(keys), 2), np.int64)
        pairs = pairs[: _decode_pairs(objects.records, keys, pairs)]
        return cls(objects, pairs, objects.combine_pairs(pairs))


# The following kernels write candidate events to K x (source, second source, target, second target) `members`, which
# are filled with -1, and to K `likelihoods`, which are filled with 0.


@jit(error_model="numpy")
def _propose_links(
    before: Any,
    after: Any,
    keys: np.ndarray,
    model: MotionModel,
    frame_gaps: np.ndarray,
    members: np.ndarray,
    likelihoods: np.ndarray,
) -> None:
    """Propose a link for each distinct one of the ascending `keys`, which are `source << 32 | target`."""
    for i, key in enumerate(keys):
        if not i or key != keys[i - 1]:
            source, target = members[i, 0], members[i, 2] = key >> 32, key & (2**32 - 1)
            likelihoods[i] = compute_link_likelihood(before[source], after[target], model, float(frame_gaps[source]))


@jit(error_model="numpy")
def _propose_splits(
    before: Any,
    after: Any,
    pairs: np.ndarray,
    combined: Any,
    mothers: np.ndarray,
    model: MotionModel,
    frame_gaps: np.ndarray,
    members: np.ndarray,
    likelihoods: np.ndarray,
) -> None:
    """Propose each of the P x 2 `pairs` of `after` as the daughters of each of its M x P `mothers` in `before`."""
    for pair in range(len(pairs)):
        first, second = after[pairs[pair, 0]], after[pairs[pair, 1]]
        for rank in range(len(mothers)):
            i, mother = pair * len(mothers) + rank, mothers[rank, pair]
            members[i, 0], members[i, 2], members[i, 3] = mother, pairs[pair, 0], pairs[pair, 1]
            frame_gap = float(frame_gaps[mother])
            likelihoods[i] = compute_division_likelihood(
                before[mother], first, second, combined[pair], model, frame_gap
            )


@jit(error_model="numpy")
def _propose_merges(
    after: Any,
    pairs: np.ndarray,
    combined: Any,
    targets: np.ndarray,
    model: MotionModel,
    frame_gaps: np.ndarray,
    members: np.ndarray,
    likelihoods: np.ndarray,
) -> None:
    """Propose that each of P x 2 `pairs` merges into each of its M x P `targets`, unless both were missed before."""
    for pair in range(len(pairs)):
        for rank in range(len(targets) if min(frame_gaps[pairs[pair, 0]], frame_gaps[pairs[pair, 1]]) == 1 else 0):
            i, target = pair * len(targets) + rank, targets[rank, pair]
            members[i, 0], members[i, 1], members[i, 2] = pairs[pair, 0], pairs[pair, 1], target
            likelihoods[i] = math.exp(-_MERGE_COST) * compute_link_likelihood(combined[pair], after[target], model, 1.0)


def _propose_events(
    before: Ellipses, after: FrameObjects, frame_gaps: np.ndarray, motion_model: MotionModel
) -> tuple[np.ndarray, np.ndarray]:
    """Return the members and likelihoods of the links, sorted by source, followed by those of splits and merges."""
    sources, targets, pair_model = before.records, after.ellipses.records, relax_shape_tolerance(motion_model)
    _, pairs, combined = FrameObjects.from_ellipses(before)
    forward = find_nearest(before.centres, after.ellipses.centres, _CANDIDATE_COUNT).T
    backward = find_nearest(after.ellipses.centres, before.centres, _CANDIDATE_COUNT).T
    keys = np.concatenate([np.arange(len(sources)) << 32 | forward, backward << 32 | np.arange(len(targets))], None)
    keys.sort()
    mothers = find_nearest(after.combined.centres, before.centres, 4).T
    merge_targets = find_nearest(combined.centres, after.ellipses.centres, 2).T
    splits, merges = slice(len(keys), None), slice(len(keys) + mothers.size, None)
    likelihoods = np.zeros(merges.start + merge_targets.size)
    members = np.full((len(likelihoods), 4), -1)
    _propose_links(sources, targets, keys, motion_model, frame_gaps, members, likelihoods)
    _propose_splits(
        sources,
        targets,
        after.pairs,
        after.combined.records,
        mothers,
        pair_model,
        frame_gaps,
        members[splits],
        likelihoods[splits],
    )
    _propose_merges(
        targets, pairs, combined.records, merge_targets, pair_model, frame_gaps, members[merges], likelihoods[merges]
    )
    return members, likelihoods


@jit
def _may_leave_field(ellipse: Any, field_size: np.ndarray) -> bool:
    """Return whether an object is a fragment, which appears spuriously, or at the edge of the field (width, height)."""
    margin = min(ellipse.x, ellipse.y, field_size[0] - ellipse.x, field_size[1] - ellipse.y)
    return ellipse.truncated > 0 or margin < ellipse.radius / 2 or ellipse.size < MIN_RELATIVE_SIZE / 2


@jit
def compute_start_costs(objects: Any, field_size: np.ndarray) -> np.ndarray:
    """Return the cost of starting a track at each of the records `objects`, at their positions in the previous frame.

    A cell that enters the field is usually only partly visible, so a small object costs less there.
    """
    costs = np.empty(len(objects))
    for i in range(len(objects)):
        entry_cost = _EDGE_START_COST + (_START_COST - 1.5 - _EDGE_START_COST) * min(objects[i].size, 1.0)
        costs[i] = entry_cost if _may_leave_field(objects[i], field_size) else _START_COST
    return costs


@jit
def compute_end_costs(objects: Any, field_size: np.ndarray, miss_counts: np.ndarray) -> np.ndarray:
    """Return the cost of ending a track at each of the records `objects`, at their predicted positions.

    It is 0 if it was already charged in a previous frame.
    """
    costs = np.empty(len(objects))
    for i in range(len(objects)):
        costs[i] = 0.0 if miss_counts[i] else _EDGE_END_COST if _may_leave_field(objects[i], field_size) else _END_COST
    return costs


@jit(error_model="numpy")
def _prune_events(members: np.ndarray, values: np.ndarray, end_costs: np.ndarray, start_costs: np.ndarray) -> int:
    """Move the events with a gain to the front, replace their likelihoods in `values` by it, and return their count.

    The gain is relative to the ends and starts that an event replaces. That of a split or a merge must also exceed the
    gains of its single links. The targets are renumbered to follow the sources.
    """
    link_ranges, count = np.zeros((len(end_costs), 2), np.int64), 0
    for i in range(len(values)):
        if not values[i]:
            continue
        source, second_source, target, second_target = members[i, 0], members[i, 1], members[i, 2], members[i, 3]
        gain = math.log(values[i]) + (end_costs[source] + start_costs[target])
        gain += (end_costs[second_source] if second_source >= 0 else 0) + (
            start_costs[second_target] if second_target >= 0 else 0
        )
        if not gain > 0:
            continue
        target, second_target = target + len(end_costs), second_target + len(end_costs) * (second_target >= 0)
        min_gain = 0.0
        if second_source < 0 and second_target < 0:
            link_ranges[source, 0], link_ranges[source, 1] = (
                link_ranges[source, 0] if link_ranges[source, 1] else count,
                count + 1,
            )
        else:
            for link_source, link_target in (
                (source, target),
                (max(source, second_source), max(target, second_target)),
            ):
                for link in range(link_ranges[link_source, 0], link_ranges[link_source, 1]):
                    min_gain = max(min_gain, values[link] * (members[link, 2] == link_target))
        if gain > min_gain:
            for slot, member in enumerate((source, second_source, target, second_target)):
                members[count, slot] = member
            values[count] = gain
            count += 1
    return count


def match_objects(
    before: Ellipses,
    after: FrameObjects,
    frame_gaps: np.ndarray,
    motion_model: MotionModel,
    track_end_costs: np.ndarray,
    track_start_costs: np.ndarray,
) -> LinkEvents:
    """Return the most likely links, splits and merges, with costs relative to the ends and starts that they replace.

    `before` is at the predicted positions, and `frame_gaps` is the number of frames since each of its objects was
    detected. `track_end_costs` and `track_start_costs` are the costs of leaving an object unmatched.
    """
    members, gains = _propose_events(before, after, frame_gaps, motion_model)
    count = _prune_events(members, gains, track_end_costs, track_start_costs)
    selected = solve_set_packing(members[:count], gains[:count], len(before) + len(after.ellipses)).nonzero()[0]
    members = members.take(selected, 0)
    return LinkEvents(members[:, :2], np.maximum(members[:, 2:] - len(before), -1), -gains[selected])
