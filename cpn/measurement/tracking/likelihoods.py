"""The likelihood that an object continues as another one, or divides into two.

An object is represented by the ellipse with its centre, size and second moments, so no pixels are needed, and it can be
translated with its neighbours before comparison. Two ellipses overlap well if position, size and shape all agree. The
cost of an event is its negative log-likelihood. Lengths are in typical diameters.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from cpn.measurement.tracking.ellipses import Ellipses
from cpn.ops.jit import jit

#: Costs of a contour that splits in two, and of a mitosis.
_SPLIT_COST, _MITOSIS_COST = 4.0, 4.5
#: The cost of a link that deviates from the motion model, as when a cell rounds up or is poorly segmented.
_ABRUPT_CHANGE_COST = 3.0
#: Degrees of freedom of the Student's t distribution of frame-to-frame changes.
_DEGREES_OF_FREEDOM = 4.0
#: The maximum distance of a daughter from its mother's predicted position, in diameters of the mother.
_MAX_DAUGHTER_DISTANCE = 3.0


class MotionModel(NamedTuple):
    """The distribution of frame-to-frame changes. All fields except `growth` and `birth` are standard deviations."""

    #: Of the distance from the predicted position, along and across the major axis of an elongated object.
    longitudinal: float
    transverse: float
    #: Of the log size ratio; `growth` is its mean.
    size: float
    growth: float
    shape: float
    #: The mean log ratio of two daughters' total size to their mother's, excluding growth.
    birth: float = 0.1


@jit(error_model="numpy")
def _compare_ellipses(before: Any, after: Any) -> tuple[float, float, float, float]:
    """Return the distances along and across the major axis of `before`, the log size ratio, and the change in shape."""
    dx, dy, dz = after.x - before.x, after.y - before.y, after.z - before.z
    longitudinal = abs(dx * before.axis_x + dy * before.axis_y)
    transverse = math.sqrt(max(dx * dx + dy * dy + dz * dz - longitudinal**2, 0.0))
    size_offset, shape = 0.0, math.sqrt((after.shape_x - before.shape_x) ** 2 + (after.shape_y - before.shape_y) ** 2)
    # The visible size of a truncated object can change by a large factor, and its shape is unreliable.
    if before.truncated or after.truncated:
        size_offset, shape = 0.5, shape * min(before.size, after.size, 1.0)
    return longitudinal, transverse, math.log((after.size + size_offset) / (before.size + size_offset)), shape


@jit
def _fill_differences(before: Any, after: Any, differences: np.ndarray) -> None:
    for i in range(len(before)):
        for row, difference in enumerate(_compare_ellipses(before[i], after[i])):
            differences[row, i] = difference


def compute_differences(before: Ellipses, after: Ellipses) -> np.ndarray:
    """Return (longitudinal distance, transverse distance, log size ratio, change in shape) x N for N pairs."""
    differences = np.empty((4, len(before)))
    _fill_differences(before.records, after.records, differences)
    return differences


@jit(error_model="numpy")
def _compute_student_density(square: float, variance: float, dimensions: int) -> float:
    """Return the density of Student's t in 1 or 2 `dimensions` at a squared deviation."""
    base = 1 + square / variance / _DEGREES_OF_FREEDOM
    scale = 2 * math.pi * variance * base
    return 1 / (base ** (_DEGREES_OF_FREEDOM / 2) * (scale if dimensions == 2 else math.sqrt(scale)))


@jit(error_model="numpy")
def _compute_normal_density(square: float, determinant: float, dimensions: int) -> float:
    """Return the density at a squared Mahalanobis distance, given the `determinant` of the covariance matrix."""
    return math.exp(-square / 2) / math.sqrt((2 * math.pi) ** dimensions * determinant)


@jit
def _get_distance(first: Any, second: Any) -> float:
    return math.sqrt((first.x - second.x) ** 2 + (first.y - second.y) ** 2 + (first.z - second.z) ** 2)


@jit(error_model="numpy")
def compute_link_likelihood(before: Any, after: Any, model: MotionModel, frame_gap: float) -> float:
    truncated, distance = max(before.truncated, after.truncated), _get_distance(before, after)
    position_variance = frame_gap * math.sqrt(frame_gap) * model.longitudinal * model.transverse + truncated * 0.1**2
    abrupt_variance = max(before.radius, 0.6) ** 2 + position_variance
    if not distance**2 < 5**2 * abrupt_variance:
        return 0.0
    longitudinal, transverse, size, shape = _compare_ellipses(before, after)
    anisotropy = (model.longitudinal / model.transverse) ** (1 - 1 / before.aspect_ratio)
    size_residual = size - frame_gap * model.growth
    regular_likelihood = (
        _compute_student_density(longitudinal**2 / anisotropy + transverse**2 * anisotropy, position_variance, 2)
        * _compute_student_density(size_residual**2, frame_gap * model.size**2 + truncated * 0.15**2, 1)
        * _compute_student_density(shape**2, frame_gap * model.shape**2 + truncated * 0.15**2, 2)
    )
    # Rapid growth is more likely for a small object: a daughter's nucleus triples within one or two frames.
    expansion = max(min(size_residual, -math.log(before.size) / 2), 0.0) if before.size < 1 else 0.0
    square = distance**2 / abrupt_variance + ((size_residual - expansion) / 0.5) ** 2
    abrupt_likelihood = _compute_normal_density(square, (abrupt_variance * 0.5) ** 2, 3)
    return regular_likelihood + math.exp(0.5 - _ABRUPT_CHANGE_COST - shape / 0.3) * abrupt_likelihood


@jit
def _fill_link_costs(before: Any, after: Any, model: MotionModel, frame_gaps: np.ndarray, costs: np.ndarray) -> None:
    for i in range(len(costs)):
        costs[i] = -math.log(compute_link_likelihood(before[i], after[i], model, frame_gaps[i]))


def compute_link_costs(
    before: Ellipses, after: Ellipses, motion_model: MotionModel, frame_gaps: np.ndarray | int = 1
) -> np.ndarray:
    """Return the cost of linking each object of `before` to its counterpart in `after`, `frame_gaps` frames later."""
    costs = np.zeros(len(before))
    _fill_link_costs(before.records, after.records, motion_model, costs + frame_gaps, costs)
    return costs


def relax_shape_tolerance(motion_model: MotionModel) -> MotionModel:
    """Widen the shape tolerance for a combined pair, whose shape also changes with the relative motion of its parts."""
    return motion_model._replace(shape=math.hypot(motion_model.shape, motion_model.transverse))


@jit(error_model="numpy")
def compute_division_likelihood(
    mother: Any, first: Any, second: Any, combined: Any, model: MotionModel, frame_gap: float
) -> float:
    """Return the likelihood of `mother` dividing into `first` and `second`, which together are `combined`.

    Two cases are modelled. Either the contour splits, as in bacteria, and the combined parts still resemble the mother.
    Or, as with nuclei, two smaller objects of similar size lie on opposite sides of the mother's position.
    """
    diameter = 2 * mother.radius / math.sqrt(mother.aspect_ratio)
    if max(_get_distance(mother, first), _get_distance(mother, second)) > _MAX_DAUGHTER_DISTANCE * diameter:
        return 0.0
    split_likelihood = math.exp(-_SPLIT_COST) * compute_link_likelihood(mother, combined, model, frame_gap)
    radius = max(mother.radius, 0.5)
    position_variance = frame_gap * math.sqrt(frame_gap) * model.longitudinal * model.transverse + (0.5 * radius) ** 2
    # In anaphase the chromosomes are so condensed that both daughters may cover only a third of the mother's area.
    size_residual = _compare_ellipses(mother, combined)[2] - frame_gap * model.growth - model.birth
    shape_ratio = min(first.aspect_ratio, second.aspect_ratio) / max(first.aspect_ratio, second.aspect_ratio)
    separation_variance = (2 * radius) ** 2 + position_variance
    square = (
        _get_distance(mother, combined) ** 2 / position_variance
        + (max(size_residual, size_residual / 2) / 0.35) ** 2
        + _get_distance(first, second) ** 2 / separation_variance
    )
    mitosis_likelihood = _compute_normal_density(square, (position_variance * 0.35 * separation_variance) ** 2, 5)
    mitosis_likelihood *= math.exp(1.5 - _MITOSIS_COST) * shape_ratio**2 * math.sqrt(shape_ratio)
    symmetry = _compute_student_density(math.log(second.size / first.size) ** 2, 0.2**2, 1)
    return symmetry * (split_likelihood + mitosis_likelihood)
