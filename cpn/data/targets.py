"""Training targets: the maps and contours that the loss needs, computed from the labels of a crop."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from cpn.config.settings import Config
from cpn.ops.components import Components, align_contour_phase, compute_fourier_contours, find_components
from cpn.ops.flows import compute_target_flows
from cpn.ops.jit import jit

#: Steps of the 3 x 3 chamfer distance that OpenCV, and so celldetection, uses for the Euclidean one.
_STRAIGHT, _DIAGONAL = 9550, 13693
#: Components up to this area have depth 1 everywhere.
SMALL_AREA = 36
_INFINITY = 2**30


@jit(inline="always")
def _relax_from_row(distance: np.ndarray, previous: np.ndarray) -> None:
    """Lower the padded row `distance` by the chamfer steps from the adjacent row `previous`."""
    for x in range(len(distance) - 2):
        diagonal = np.int32(min(previous[x], previous[x + 2]) + _DIAGONAL)
        distance[x + 1] = min(distance[x + 1], np.int32(previous[x + 1] + _STRAIGHT), diagonal)


@jit(inline="always")
def _relax_along_row(distance: np.ndarray) -> None:
    """Lower the padded row `distance` by the chamfer steps from lower to higher indices."""
    value = 0
    for x in range(len(distance)):
        value = min(value + _STRAIGHT, distance[x])
        distance[x] = value


@jit(error_model="numpy")
def _fill_depths(component_ids: np.ndarray, boxes: np.ndarray, buffer: np.ndarray, depth: np.ndarray) -> None:
    """Write `depth` inside each component's bounding box. `buffer` has the size of the image padded by one pixel."""
    for index in range(len(boxes)):
        left, top, right, bottom = boxes[index, 0], boxes[index, 1], boxes[index, 2] + 1, boxes[index, 3] + 1
        height, width = bottom - top, right - left
        buffer[: (height + 2) * (width + 2)] = 0
        distance = buffer[: (height + 2) * (width + 2)].reshape(height + 2, width + 2)
        area = max_distance = 0
        for y in range(height):
            row_ids, row = component_ids[top + y, left:right], distance[y + 1]
            for x in range(width):
                row[x + 1] = _INFINITY if row_ids[x] == index + 1 else 0
                area += row_ids[x] == index + 1
            _relax_from_row(row, distance[y])
            _relax_along_row(row)
        for y in range(height, 0, -1):
            row = distance[y]
            _relax_from_row(row, distance[y + 1])
            _relax_along_row(row[::-1])
            for x in range(width):
                max_distance = max(max_distance, row[x + 1])
        for y in range(height):
            depths, row = depth[top + y, left:right], distance[y + 1]
            for x in range(width):
                depths[x] += row[x + 1] / max_distance if area > SMALL_AREA else min(row[x + 1], 1)


def compute_depths(components: Components) -> tuple[np.ndarray, np.ndarray]:
    """Return the H x W maps of component IDs and of depths.

    An ID is 0 outside all components and -1 in several. A depth is the distance to the component's border, divided by
    the component's maximum.
    """
    component_ids = components.padded_ids[0, 1:-1, 1:-1].copy()
    for layer in components.padded_ids[1:, 1:-1, 1:-1]:
        np.copyto(component_ids, np.where(component_ids, np.int32(-1), layer), where=layer > 0)
    depth = np.zeros(component_ids.shape)
    _fill_depths(
        component_ids, np.ascontiguousarray(components.boxes), np.empty(components.padded_ids[0].size, np.int32), depth
    )
    return component_ids, depth


class SampleCounters(NamedTuple):
    """The counters of a sample. As an array, they are summed over the batch and the ranks."""

    skipped_files: float = 0
    pseudo_objects_kept: float = 0
    pseudo_objects: float = 0
    pseudo_pixels_kept: float = 0
    pseudo_pixels: float = 0


COUNTERS = SampleCounters._fields


class TeacherScores(NamedTuple):
    """A teacher's output for a crop: scores (N) and uncertainty (N x 4), indexed by ID - 1, and the H x W score map."""

    scores: np.ndarray
    uncertainty: np.ndarray
    score_map: np.ndarray


def max_pool_to_grid(values: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    """Return the maximum of `values` in each cell of the score map, as celldetection reduces labels."""
    stride_y, stride_x = values.shape[0] // grid[0], values.shape[1] // grid[1]
    rows, columns = values.shape[0] // stride_y, values.shape[1] // stride_x
    values = reduce(np.maximum, [values[i : rows * stride_y : stride_y] for i in range(stride_y)])
    values = reduce(np.maximum, [values[:, i : columns * stride_x : stride_x] for i in range(stride_x)])
    if values.shape == grid:
        return values
    return values[np.arange(grid[0]) * rows // grid[0]][:, np.arange(grid[1]) * columns // grid[1]]


@jit
def _compute_cover(component_ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return an H x W map: 0 in the background, 1 in one object, 2 in several, and -1 outside all objects where any
    layer of `labels` (L x H x W) is negative.
    """
    cover = np.empty(component_ids.shape, np.int8)
    for y in range(component_ids.shape[0]):
        for x in range(component_ids.shape[1]):
            cover[y, x] = 2 if component_ids[y, x] < 0 else component_ids[y, x] > 0
        for layer in range(len(labels)):
            for x in range(component_ids.shape[1]):
                cover[y, x] = -1 if (labels[layer, y, x] < 0) & (cover[y, x] == 0) else cover[y, x]
    return cover


@jit
def _fill_foreground_ranks(
    component_ids: np.ndarray,
    depth: np.ndarray,
    boxes: np.ndarray,
    background: float,
    foreground: float,
    result: np.ndarray,
) -> None:
    """Write each component's rank in its foreground to `result`, and -1 between its foreground and background.

    A row of `boxes` is a component's (left, top, right, bottom, ID), in the order of rank.
    """
    for index in range(len(boxes)):
        for y in range(np.uint64(boxes[index, 1]), np.uint64(boxes[index, 3] + 1)):
            component_id, rank = boxes[index, 4], np.int32(index + 1)
            for x in range(np.uint64(boxes[index, 0]), np.uint64(boxes[index, 2] + 1)):
                if (component_ids[y, x] == component_id) & (depth[y, x] > background):
                    result[y, x] = rank if depth[y, x] >= foreground else -1


def make_targets(
    labels: np.ndarray,
    grid: tuple[int, int],
    config: Config,
    rng: np.random.Generator,
    classes: tuple[np.ndarray, np.ndarray] | None = None,
    teacher_scores: TeacherScores | None = None,
) -> dict[str, np.ndarray]:
    """Return the fields of `cpn.models.losses.Targets` for one crop, from its H x W x L `labels`.

    Each connected component is a separate object, with the class and the teacher's scores of its ID. `classes` is
    (sorted IDs, their classes).
    """
    components = find_components(labels)
    component_ids, depth = compute_depths(components)
    background, foreground = config.bg_fg_dists
    # Pixels hold their component's rank by ID, from 1, so that a cell with two objects gets the higher ID.
    by_rank = np.argsort(components.ids, kind="stable")
    cover = _compute_cover(component_ids, np.ascontiguousarray(labels.transpose(2, 0, 1), np.int64))
    ranked = np.negative((cover < 0) | (cover > 1), dtype=np.int32)
    boxes = np.column_stack([components.boxes[by_rank], by_rank + 1])
    _fill_foreground_ranks(
        component_ids, depth, np.ascontiguousarray(boxes), float(background), float(foreground), ranked
    )
    cells = max_pool_to_grid(ranked, grid)
    ids = components.ids[by_rank]
    class_ids = np.ones(len(ids), np.int64) if classes is None else classes[1][np.searchsorted(classes[0], ids)]
    class_map = (
        np.concatenate([[0], class_ids, [-1]]).astype(np.int8 if config.classes <= 128 else np.int16).take(cells)
    )

    counters = SampleCounters()
    if teacher_scores is not None:
        confident = teacher_scores.scores[components.ids - 1] >= np.float32(config.pseudo_fg_score)
        unconfident_pixels = np.concatenate([[False], ~confident, [False]])[component_ids]
        uncertain_background_pixels = teacher_scores.score_map > np.float32(config.pseudo_bg_score)
        unconfident = max_pool_to_grid(unconfident_pixels, grid)
        uncertain_background = max_pool_to_grid(uncertain_background_pixels, grid)
        dropped = np.where(
            cells > 0,
            np.concatenate([[False], ~confident[by_rank], [False]])[cells],
            unconfident | uncertain_background,
        )
        counters = SampleCounters(
            pseudo_objects_kept=confident.sum(),
            pseudo_objects=len(confident),
            pseudo_pixels_kept=((cells >= 0) & ~dropped).sum(),
            pseudo_pixels=int((cells >= 0).sum()),
        )
        class_map[dropped] = -1

    sampling = np.sort(rng.random(config.samples, np.float32))
    pixels = np.flatnonzero(cells > 0)
    count = config.proposals_per_image or max(len(pixels), 1)
    if len(pixels) > count:
        pixels = np.sort(rng.choice(pixels, count, replace=False))
    pixel_ranks = cells.take(pixels) - 1
    ranks = np.bincount(pixel_ranks).nonzero()[0]  # `np.unique` takes several times as long
    inverse = ranks.searchsorted(pixel_ranks)
    fourier, locations = compute_fourier_contours(components, by_rank[ranks], config.order)
    if config.contour_start == "upright":
        fourier = align_contour_phase(fourier)
    uncertainty = np.zeros((len(ranks), 4)) if teacher_scores is None else teacher_scores.uncertainty[ids[ranks] - 1]
    per_pixel = {
        "pixels": pixels,
        "valid": np.ones(len(pixels), bool),
        "fourier": fourier.take(inverse, 0),
        "locations": locations.take(inverse, 0),
        "teacher_uncertainty": uncertainty.astype(np.float32).take(inverse, 0),
    }
    per_crop = {
        "classes": class_map,
        "sampling": sampling,
        "pseudo": np.array(teacher_scores is not None),
        "counters": np.array(counters, np.float32),
    }
    if config.pixel_head:
        if teacher_scores is not None:
            cover[np.where(component_ids == 0, uncertain_background_pixels, unconfident_pixels)] = -1
        per_crop |= {"cover": cover, "flows": compute_target_flows(components, component_ids, depth)}
    return per_crop | {name: pad_to_length(values, count) for name, values in per_pixel.items()}


def make_size_targets(labels: np.ndarray, grid: tuple[int, int], diameter: float) -> dict[str, np.ndarray]:
    """Return the fields of `cpn.models.losses.Targets` for a size head, from a crop's H x W x L `labels`."""
    layers = labels.transpose(2, 0, 1)
    occupied = np.where(reduce(np.maximum, layers) > 0, np.int8(1), -(reduce(np.minimum, layers) < 0).view(np.int8))
    return {"occupied": max_pool_to_grid(occupied, grid), "diameter": np.array(diameter, np.float32)}


def pad_to_length(values: np.ndarray, count: int) -> np.ndarray:
    if len(values) == count:
        return values
    return np.concatenate([values, np.zeros((count - len(values), *values.shape[1:]), values.dtype)])
