"""Frame-to-frame tracking, with a motion model that is estimated from the matches.

An object's predicted displacement combines stage drift, the flow of its neighbours, and its previous velocity. Matching
and estimation alternate, so the same code handles diffusing nuclei and bacteria that push each other.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from cpn.measurement.tracking.ellipses import Ellipses, find_nearest
from cpn.measurement.tracking.likelihoods import MotionModel, compute_differences
from cpn.measurement.tracking.linking import (
    FrameObjects,
    LinkEvents,
    compute_end_costs,
    compute_start_costs,
    match_objects,
)
from cpn.ops.jit import jit

MAX_MISSED_FRAMES = 2
#: Tracks also continue over this many frames that lose most objects, as after a failure of the lamp or the autofocus.
_MAX_BLANK_FRAMES = 5
#: The initial motion model, and the lower bounds of its estimates.
_INITIAL_MODEL = MotionModel(longitudinal=0.25, transverse=0.25, size=0.1, growth=0.0, shape=0.12)
_MIN_MODEL = MotionModel(longitudinal=0.04, transverse=0.04, size=0.03, growth=-1.0, shape=0.03)
#: Markers have a constant size and shape, which must not count as evidence against a division.
_MIN_MARKER_MODEL = _MIN_MODEL._replace(size=0.2, shape=0.2, birth=math.log(2))
#: The weight of the previous estimate, in matches.
_PRIOR_WEIGHT = 8
_MAX_ITERATIONS = 5
#: The flow at an object is fitted to this many neighbours.
_FLOW_NEIGHBOUR_COUNT = 10
#: The ridge penalties of that fit: for the displacement, and for its gradient along x, y and z.
_FLOW_PENALTIES = (0.01, 0.5, 0.5, 0.5)
#: The cost of a stage jump. About three matching objects outweigh it.
_STAGE_JUMP_COST = 25.0
_ONES = np.ones(3)


class FrameTransition(NamedTuple):
    """The events, the drift and the motion model of the transition to one frame."""

    #: Indices refer to the objects of the whole movie.
    events: LinkEvents
    #: The common (x, y, z) displacement of all objects.
    drift: np.ndarray
    motion_model: MotionModel


@dataclass(frozen=True)
class _MotionFit:
    events: LinkEvents
    #: N x (x, y, z): the predicted displacement of each active track.
    predicted: np.ndarray
    #: The models of the residuals after the prior displacement, and after also accounting for the neighbours' flow.
    prior_model: MotionModel
    motion_model: MotionModel


def _compute_median(values: np.ndarray) -> np.ndarray:
    """Return the median along the first axis. For a frame's few values, `np.median` is ten times slower."""
    ordered = values.copy()
    ordered.sort(0)
    return (ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2


def _compute_lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt((vectors * vectors) @ _ONES)  # several times faster than a sum along so short an axis


def _estimate_motion_model(
    before: Ellipses, after: Ellipses, previous: MotionModel, min_model: MotionModel
) -> MotionModel:
    """Estimate the motion model from matched objects with medians, and blend it with `previous`."""
    if not len(before):
        return previous
    differences = compute_differences(before, after)
    longitudinal, transverse, growth, shape = _compute_median(differences.T).tolist()
    size = float(_compute_median(abs(differences[2] - growth)))
    # For Student's t, the median deviation is 0.74 times the scale in 1D, and 1.29 times the scale in 2D.
    measured = longitudinal / 0.74, transverse / 0.74, size / 0.74, growth, shape / 1.29, min_model.birth
    weight = len(before) / (len(before) + _PRIOR_WEIGHT)
    blended = (weight * new + (1 - weight) * old for new, old in zip(measured, previous, strict=True))
    return MotionModel(*map(max, blended, min_model))


def _estimate_drift(displacements: np.ndarray) -> np.ndarray:
    """Return the median of N x 3 `displacements`, or 0 if it is not statistically significant."""
    if len(displacements) < 3:
        return np.zeros(3)
    median = _compute_median(displacements)
    spread = _compute_median(_compute_lengths(displacements - median))
    return median if _compute_lengths(median) > 3 * spread / np.sqrt(len(displacements) - 2) else np.zeros(3)


@jit
def _gather_flow_terms(
    centres: np.ndarray, matched: np.ndarray, displacements: np.ndarray, neighbours: np.ndarray, terms: np.ndarray
) -> None:
    """Fill the N x K x (1, three offsets, three displacements, weight) `terms` from K x N `neighbours` in `matched`."""
    for i in range(len(terms)):
        for k in range(terms.shape[1]):
            other, square = matched[neighbours[k, i]], 0.0
            for axis in range(3):
                terms[i, k, 1 + axis] = offset = centres[other, axis] - centres[i, axis]
                terms[i, k, 4 + axis] = displacements[neighbours[k, i], axis]
                square += offset**2
            terms[i, k, 0], terms[i, k, 7] = 1, (other != i) / (1 + square / 4)


@jit(error_model="numpy")
def _fit_local_flows(terms: np.ndarray, error_scale: float, errors: np.ndarray, flows: np.ndarray) -> None:
    """Solve a ridge regression on the `terms` of each object, and write the N x 3 intercepts to `flows`.

    The N x K squared residuals `errors` of the previous fit reduce the weights, and are then replaced.
    """
    system = np.empty((4, 7))
    for i in range(len(terms)):
        for row in range(4):
            for column in range(7):
                system[row, column] = _FLOW_PENALTIES[row] * (row == column)
        for k in range(terms.shape[1]):
            weight = terms[i, k, 7] / (1 + errors[i, k] / error_scale)
            for row in range(4):
                factor = weight * terms[i, k, row]
                for column in range(7):
                    system[row, column] += factor * terms[i, k, column]
        for pivot in range(4):  # Gauss-Jordan elimination; the matrix is positive definite
            for row in range(4):
                factor = (system[row, pivot] - (row == pivot)) / system[pivot, pivot]
                for column in range(7):
                    system[row, column] -= factor * system[pivot, column]
        for k in range(terms.shape[1]):
            error = 0.0
            for axis in range(3):
                flows[i, axis], residual = system[0, 4 + axis], -terms[i, k, 4 + axis]
                for row in range(4):
                    residual += terms[i, k, row] * system[row, 4 + axis]
                error += residual**2
            errors[i, k] = error


def _estimate_flow(centres: np.ndarray, matched: np.ndarray, displacements: np.ndarray) -> np.ndarray:
    """Return the N x 3 displacement at each centre, from a robust linear fit to its neighbours in `matched`."""
    neighbours = find_nearest(centres, centres.take(matched, 0), _FLOW_NEIGHBOUR_COUNT + 1)
    terms, errors, flows = np.empty((*neighbours.shape, 8)), np.zeros(neighbours.shape), np.empty(centres.shape)
    _gather_flow_terms(centres.copy(), matched, displacements, neighbours.T, terms)
    for iteration in range(3):
        _fit_local_flows(terms, 4 * _compute_median(errors.ravel()) + 1e-4 if iteration else 1.0, errors, flows)
    return flows


def _fit_predictor_weights(predictors: np.ndarray, displacements: np.ndarray) -> list[float]:
    """Fit the weights of one or two K x 3 `predictors` in the observed `displacements` by non-negative least squares.

    With few samples, the weights shrink to 0.
    """
    lengths = _compute_lengths(displacements)
    scales = np.maximum(np.maximum(lengths, _compute_lengths(predictors).max(0)), 2 * (_compute_median(lengths) + 1e-3))
    terms = (predictors / scales[:, None]).reshape(len(predictors), -1)
    gram, products = (terms @ terms.T).tolist(), (terms @ (displacements / scales[:, None]).ravel()).tolist()
    a, b, c = gram[0][0] + 0.25, gram[0][-1], gram[-1][-1] + 0.25
    first, second = products[0], products[-1]
    weights = [(c * first - b * second) / (a * c - b * b), (a * second - b * first) / (a * c - b * b)]
    if len(terms) == 1 or min(weights) < 0:  # only the predictor that explains most on its own remains
        weights = [first / a, 0.0] if first * abs(first) / a >= second * abs(second) / c else [0.0, second / c]
    return [min(max(weight, 0.0), 1.0) for weight in weights[: len(terms)]]


@jit
def _count_neighbours(points: np.ndarray, radius: float, counts: np.ndarray) -> None:
    """Add the number of other points within `radius` to `counts`. The 3 x N `points` are sorted by x."""
    stop = 0
    for i in range(len(counts)):
        x, y, z, count = points[0, i], points[1, i], points[2, i], 0
        while stop < len(counts) and points[0, stop] - x <= radius:
            stop += 1
        for j in range(np.uint64(i + 1), np.uint64(stop)):
            is_near = (points[0, j] - x) ** 2 + (points[1, j] - y) ** 2 + (points[2, j] - z) ** 2 <= radius * radius
            count += is_near
            counts[j] += is_near
        counts[i] += count


@jit
def _list_shifts(before: Any, after: Any, neighbours: np.ndarray, shifts: np.ndarray) -> int:
    """Write the 3 x S `shifts` from `before` to those of its K x N `neighbours` that have a similar size. Return S."""
    count = 0
    for i in range(len(before)):
        for k in range(len(neighbours)):
            first, second = before[i], after[neighbours[k, i]]
            shifts[0, count], shifts[1, count] = second.x - first.x, second.y - first.y
            shifts[2, count] = second.z - first.z
            count += max(first.size, second.size) < math.exp(0.4) * min(first.size, second.size)
    return count


def _estimate_stage_jump(before: Ellipses, after: Ellipses, sigma: float) -> np.ndarray:
    """Return the shift that aligns the most objects with an object of similar size."""
    sample = before if len(before) <= 40 else before[np.linspace(0, len(before) - 1, 40).astype(int)]
    neighbours = find_nearest(sample.centres, after.centres, 150)
    shifts = np.empty((3, neighbours.size))
    if not (count := _list_shifts(sample.records, after.records, neighbours.T, shifts)):
        return np.zeros(3)
    shifts, votes = shifts.take(shifts[0, :count].argsort(), 1), np.zeros(count, np.int64)
    _count_neighbours(shifts, 2 * sigma, votes)
    winners = shifts.T[votes == votes.max()]
    distances = _compute_lengths((shifts - winners[_compute_lengths(winners).argmin(), :, None]).T)
    return shifts.compress(distances <= 2 * sigma, 1).mean(1)


class _FrameTracker:
    """Maintains the active tracks and the current motion model."""

    def __init__(self, objects: Ellipses, field_size: np.ndarray, initial_sigma: float, min_model: MotionModel) -> None:
        self._objects, self._field_size, self._min_model = objects, field_size, min_model
        initial_model = _INITIAL_MODEL._replace(
            longitudinal=initial_sigma, transverse=initial_sigma, birth=min_model.birth
        )
        self._prior_model = self._motion_model = initial_model
        #: The fraction of its previous displacement that an object repeats.
        self._persistence = 0.0
        #: Per active track: its last object, the frames since then, and how many of them missed it but were not blank.
        self._active, self._frame_gaps, self._miss_counts = np.zeros((3, 0), np.int64)
        #: Per active track: its accumulated predicted offset, and its velocity.
        self._offsets, self._velocities = np.zeros((2, 0, 3))

    def _match_objects(
        self, before: Ellipses, after: FrameObjects, predicted: np.ndarray, motion_model: MotionModel
    ) -> LinkEvents:
        before = before.translate(predicted)
        track_end_costs = compute_end_costs(before.records, self._field_size, self._miss_counts)
        track_start_costs = compute_start_costs(
            after.ellipses.translate(-_compute_median(predicted)).records, self._field_size
        )
        return match_objects(before, after, self._frame_gaps, motion_model, track_end_costs, track_start_costs)

    def _get_reliable_displacements(
        self, before: Ellipses, after: Ellipses, events: LinkEvents
    ) -> tuple[np.ndarray, Ellipses, np.ndarray]:
        """Return the active tracks with a reliable displacement, their successors, and the displacements."""
        reliable = ((events.before[:, 1] < 0) & (self._miss_counts[events.before[:, 0]] == 0)).nonzero()[0]
        sources, targets = events.before[reliable, 0], after.combine_pairs(events.after.take(reliable, 0))
        untruncated = (~(before.truncated[sources] | targets.truncated)).nonzero()[0]
        if len(untruncated) >= 3:
            sources, targets = sources[untruncated], targets[untruncated]
        return sources, targets, targets.centres - before.centres[sources]

    def _fit_motion(self, before: Ellipses, after: FrameObjects, prior_displacements: np.ndarray) -> _MotionFit:
        """Alternate matching and motion estimation until the matches converge."""
        fit = _MotionFit(
            self._match_objects(before, after, prior_displacements, self._prior_model),
            prior_displacements,
            self._prior_model,
            self._motion_model,
        )
        for _ in range(_MAX_ITERATIONS):
            sources, targets, displacements = self._get_reliable_displacements(before, after.ellipses, fit.events)
            if not len(sources):
                break
            drift = _estimate_drift(displacements)
            predictors = np.array([_estimate_flow(before.centres, sources, displacements - drift), self._velocities])
            weights = _fit_predictor_weights(predictors[:, sources], displacements - drift)
            predicted = drift + weights[0] * predictors[0] + weights[1] * predictors[1]
            consecutive = np.flatnonzero(self._frame_gaps[sources] == 1)  # the models describe a step of one frame
            sources, targets = sources[consecutive], targets[consecutive]
            prior_model = _estimate_motion_model(
                before.translate(prior_displacements)[sources], targets, self._prior_model, self._min_model
            )
            motion_model = _estimate_motion_model(
                before.translate(predicted)[sources], targets, self._motion_model, self._min_model
            )
            previous = fit.events
            fit = _MotionFit(
                self._match_objects(before, after, predicted, motion_model), predicted, prior_model, motion_model
            )
            if np.array_equal(previous.before, fit.events.before) and np.array_equal(previous.after, fit.events.after):
                break
        return fit

    def _find_best_fit(self, before: Ellipses, after: FrameObjects) -> _MotionFit:
        """Fit with a stationary stage, or with a stage jump if that explains the frame much better."""
        prior_displacements = self._persistence * self._velocities
        fit = self._fit_motion(before, after, prior_displacements)
        sigma = np.sqrt(self._prior_model.longitudinal * self._prior_model.transverse)
        jump = _estimate_stage_jump(before.translate(prior_displacements), after.ellipses, sigma)
        if _compute_lengths(jump - _compute_median(fit.predicted - prior_displacements)) > 2 * sigma:
            jump_fit = self._fit_motion(before, after, prior_displacements + jump)
            if jump_fit.events.costs.sum() + _STAGE_JUMP_COST < fit.events.costs.sum():
                return jump_fit
        return fit

    def track_frame(self, indices: np.ndarray, is_blank: bool) -> FrameTransition:
        """Match the objects of the next frame. Those of a blank frame are too few to estimate the motion from."""
        before, after = self._objects[self._active].translate(self._offsets), self._objects[indices]
        events = LinkEvents(np.zeros((0, 2), np.int64), np.zeros((0, 2), np.int64), np.zeros(0))
        drift, velocities, offsets = np.zeros(3), np.zeros((len(after) + 1, 3)), self._offsets
        if is_blank:
            predicted = self._persistence * self._velocities
            offsets = offsets + predicted
            if len(before) and len(after):
                events = self._match_objects(before, FrameObjects.from_ellipses(after), predicted, self._prior_model)
        elif len(before) and len(after):
            fit = self._find_best_fit(before, FrameObjects.from_ellipses(after))
            events, offsets = fit.events, offsets + fit.predicted
            self._prior_model, self._motion_model = fit.prior_model, fit.motion_model
            sources, _, displacements = self._get_reliable_displacements(before, after, events)
            drift = _estimate_drift(displacements if len(sources) else fit.predicted)
            if len(sources) and self._frame_gaps[sources].max() == 1:
                self._persistence = _fit_predictor_weights(self._velocities[None, sources], displacements - drift)[0]
            moves = after.combine_pairs(events.after).centres - before.combine_pairs(events.before).centres
            first_sources = events.before[:, 0]
            velocities[events.after] = np.where(
                self._frame_gaps[first_sources, None] == 1, moves, fit.predicted[first_sources]
            )[:, None]
            velocities[events.after] -= drift
        sources, targets = np.append(self._active, -1)[events.before], np.append(indices, -1)[events.after]
        miss_counts = self._miss_counts + (not is_blank)
        missed = miss_counts <= MAX_MISSED_FRAMES
        missed[events.before[events.before >= 0]] = False
        self._miss_counts = np.append(miss_counts[missed], np.zeros_like(indices))
        self._active = np.append(self._active[missed], indices)
        self._frame_gaps = np.append(self._frame_gaps[missed] + 1, np.ones_like(indices))
        self._offsets = np.vstack([offsets[missed], np.zeros((len(after), 3))])
        self._velocities = np.vstack([self._persistence * self._velocities[missed], velocities[:-1]])
        return FrameTransition(LinkEvents(sources, targets, events.costs), drift, self._motion_model)


def _find_blank_frames(object_counts: np.ndarray) -> np.ndarray:
    """Return the mask of the frames in short runs that have under half the objects of the frames on both sides."""
    is_blank = np.zeros(len(object_counts), bool)
    for start in (np.flatnonzero(2 * object_counts[1:] < object_counts[:-1]) + 1).tolist():
        for stop in range(start + 1, min(start + _MAX_BLANK_FRAMES + 1, len(object_counts))):
            if 2 * object_counts[start:stop].max() < min(object_counts[start - 1], object_counts[stop]):
                is_blank[start:stop] = True
    return is_blank


def track_frames(
    objects: Ellipses, frames: np.ndarray, field_size: np.ndarray, has_markers: bool
) -> Iterator[FrameTransition]:
    """Yield a transition for each frame up to the last with objects.

    `frames` is ascending, and `field_size` is (width, height).
    """
    indices_by_frame = np.split(np.arange(len(frames)), np.searchsorted(frames, np.arange(1, frames[-1] + 1)))
    # Sparse cells may move many diameters per frame, which only the nearest-neighbour distance reveals.
    centres = objects.centres
    distances = [
        _compute_lengths(centres[after][find_nearest(centres[before], centres[after], 1)[:, 0]] - centres[before])
        for before, after in pairwise(indices_by_frame[:11])
        if len(before) and len(after)
    ]
    median_distance = float(np.median(np.concatenate(distances))) if sum(map(len, distances)) >= 5 else 0.0
    min_model = _MIN_MARKER_MODEL if has_markers else _MIN_MODEL
    tracker = _FrameTracker(objects, field_size, max(_INITIAL_MODEL.longitudinal, median_distance / 1.29), min_model)
    return map(tracker.track_frame, indices_by_frame, _find_blank_frames(np.bincount(frames)).tolist())
