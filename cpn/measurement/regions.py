"""Measurement of the objects' context: the image background, their parents with the cytoplasm, and named regions."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from cpn.distributed.context import Context
from cpn.io.annotations.supplied_labels import IdReader, NamedRegions
from cpn.io.images.stack import Image, Stack
from cpn.measurement import features
from cpn.measurement.features import build_channel_columns, compute_quantile, get_bounding_window, group_by_block
from cpn.measurement.label_objects import LabelPlane
from cpn.measurement.object_store import BLOCK_SIZE, PlaneLabels
from cpn.measurement.objects import SearchRegion
from cpn.measurement.tables import Table, concatenate_tables
from cpn.measurement.volume_features import SectionReducer, VoxelStatistics
from cpn.measurement.white_level import Colour
from cpn.ops.raster import LocalMask
from cpn.ops.windows import Window, get_sample_windows, iter_blocks

#: Background pixels lie this many typical diameters from all objects, capped at `_MAX_BACKGROUND_DISTANCE` pixels.
_BACKGROUND_DIAMETERS, _MAX_BACKGROUND_DISTANCE = 2.0, 128
#: If a smaller percentage of the unlabelled pixels is that distant, this most distant percentage is used instead.
_MIN_BACKGROUND_PERCENT = 10
#: Distances and values are sampled on a grid with this many points per typical diameter.
_SAMPLES_PER_DIAMETER = 4


def measure_image_background(
    plane_labels: PlaneLabels, image: Image, search_region: SearchRegion, read_cells: IdReader | None = None
) -> np.ndarray:
    """Return the per-channel median of the pixels far from all objects and cells, followed by their minimum distance.

    `read_cells` returns the cell labels of a window. All values are NaN if no pixel lies beyond the local background
    margin. A large image is sampled.
    """
    diameter = 2 * math.sqrt(compute_quantile(plane_labels.areas, 0.5) / math.pi) if len(plane_labels) else 16
    target_distance = min(
        max(_BACKGROUND_DIAMETERS * diameter, 2 * features.BACKGROUND_MARGIN), _MAX_BACKGROUND_DISTANCE
    )
    step, distances, values = min(max(int(diameter / _SAMPLES_PER_DIAMETER), 1), 8), [], []
    for sample_window in get_sample_windows(search_region.window.size):
        sample_window = Window(*np.add(sample_window, search_region.window[:2] * 2).tolist())
        window = sample_window.expand(int(target_distance)).clip(plane_labels.size)
        is_background = search_region.render_mask(window)[::step, ::step] & (
            plane_labels.read_labels(window)[::step, ::step] == 0
        )
        if read_cells is not None:
            is_background &= read_cells(window)[::step, ::step] == 0
        inner = Window(*(-(-edge // step) for edge in sample_window.relative_to(window))).slices
        distances.append(
            cv2.distanceTransform(is_background.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)[inner].ravel()
        )
        values.append(image.read(window)[::step, ::step][inner].reshape(-1, image.channel_count))
    distance = np.minimum(np.concatenate(distances), target_distance) * step
    sampled_values = np.concatenate(values)
    backgrounds, min_distances = np.full(image.channel_count, np.nan), []
    for channel, channel_values in enumerate(sampled_values.T):
        valid_distance = distance * np.isfinite(channel_values)
        if not valid_distance.any():
            continue
        min_distance = min(
            target_distance, compute_quantile(valid_distance[valid_distance > 0], 1 - _MIN_BACKGROUND_PERCENT / 100)
        )
        if min_distance > features.BACKGROUND_MARGIN:
            backgrounds[channel] = compute_quantile(channel_values[valid_distance >= min_distance], 0.5)
            min_distances.append(min_distance)
    return np.append(backgrounds, min(min_distances, default=np.nan))


def get_in_region_mask(plane_labels: PlaneLabels, search_region: SearchRegion) -> np.ndarray:
    """Return which objects have their centre in `search_region`."""
    if search_region.mask is None:
        return search_region.contains_centres(plane_labels.objects.boxes)
    is_inside = np.zeros(len(plane_labels), bool)
    for indices, _ in group_by_block(plane_labels):
        is_inside[indices] = search_region.contains_centres(plane_labels.objects.boxes[indices])
    return is_inside


def _measure_parent_block(
    parents: LabelPlane,
    plane_labels: PlaneLabels,
    image: Image,
    white_level: Colour | None,
    group: tuple[np.ndarray, np.ndarray],
) -> Table:
    indices, boxes = group
    window = get_bounding_window(boxes)
    cells = parents.read_labels(window)
    pixels = image.read(window)
    boxes = boxes - (window.left, window.top) * 2
    cytoplasm = np.where(plane_labels.read_labels(window) > 0, 0, cells)
    cell_statistics = features.compute_intensity_statistics(cells, indices + 1, boxes, pixels)[1]
    return (
        {"indices": indices}
        | build_channel_columns("mean", image, cell_statistics[..., 4])
        | build_channel_columns("sum", image, cell_statistics[..., 0])
        | features.measure_compartment("cytoplasm", cytoplasm, indices + 1, boxes, pixels, image, white_level)
    )


def measure_parents(
    parents: LabelPlane, plane_labels: PlaneLabels, image: Image, white_level: Colour | None, context: Context
) -> Table:
    """Return one row per parent in a plane. A parent's cytoplasm is the part that no object covers.

    A parent longer than a block gets no intensities: it is not a cell, and measuring it would need too much memory.
    """
    small_indices, boxes = np.flatnonzero(parents.objects.lengths < BLOCK_SIZE), parents.objects.boxes
    measured = features.map_blocks(
        partial(_measure_parent_block, parents, plane_labels, image, white_level), parents, small_indices, context
    )
    on_edge = (boxes == np.array([0, 0, plane_labels.size[1] - 1, plane_labels.size[0] - 1])).any(1)
    table = {"parent_id": parents.ids, "area": parents.areas, "touches_edge": on_edge.astype(np.int8)}
    row_indices = np.full(len(parents), -1)
    row_indices[measured.pop("indices")] = np.arange(len(small_indices))
    return table | take_rows_or_nan(measured, row_indices)


def take_rows_or_nan(table: Table, rows: np.ndarray) -> Table:
    """Return `rows` of a numeric table, with NaN for the index -1."""
    if (rows >= 0).all():
        return {name: column[rows] for name, column in table.items()}
    return {name: np.append(column, np.nan)[rows] for name, column in table.items()}


def merge_parent_tables(
    tables: Sequence[Table], planes: Iterable[tuple[LabelPlane, PlaneLabels, Image]], stack: Stack
) -> Table:
    """Merge the per-plane `tables` of `measure_parents` into one row per parent. Areas sum to voxel counts.

    `planes` yields the parents, the objects and the image of each table.
    """
    table = concatenate_tables(tables)
    parent_ids, rows = np.unique(table["parent_id"], return_inverse=True)
    reducer, merged = SectionReducer(table, rows), {}
    for name in table:
        if name.startswith("cytoplasm_od_"):
            merged[name] = reducer.average_column(name, reducer.table["cytoplasm_area"])
        elif name.startswith(("sum_", "cytoplasm_sum_")) or name.endswith("area"):
            merged[name] = reducer.sum_column(name)
        else:
            merged[name] = reducer.reduce_column(np.fmax, name)
    rows_by_plane = [np.searchsorted(parent_ids, plane_table["parent_id"]) for plane_table in tables]
    cells, cytoplasm = (VoxelStatistics(rows_by_plane, stack.channel_count) for _ in range(2))
    for z, (parents, plane_labels, image) in enumerate(planes):
        for indices, boxes in group_by_block(parents, np.flatnonzero(parents.objects.lengths < BLOCK_SIZE)):
            window = get_bounding_window(boxes)
            labels, pixels = parents.read_labels(window), image.read(window)
            boxes = boxes - (window.left, window.top) * 2
            cells.add_block(z, indices, boxes, labels, pixels)
            cytoplasm.add_block(z, indices, boxes, labels * (plane_labels.read_labels(window) == 0), pixels)
    columns = {"mean": cells.means, "cytoplasm_mean": cytoplasm.means, "cytoplasm_median": cytoplasm.medians}
    for prefix, values in columns.items():
        merged |= build_channel_columns(prefix, stack.get_plane(), values)
    return merged


class RegionAssignment(NamedTuple):
    """The objects of each named region."""

    #: By ascending region name: the area within the search region, and the ascending indices of the objects.
    members: dict[str, tuple[int, np.ndarray]]
    #: For each object, the name of the smallest shape that contains it, or None.
    innermost_names: np.ndarray


def _count_union_pixels(masks: Sequence[LocalMask], is_included: np.ndarray) -> int:
    """Return the number of pixels of `is_included` (H x W) that any of `masks` covers."""
    boxes = np.array([(mask.left, mask.top, mask.slices[1].stop, mask.slices[0].stop) for mask in masks])
    window = get_bounding_window(boxes)
    union = np.zeros(window.size, bool)
    for pixels, top, left in masks:
        union[LocalMask(pixels, top - window.top, left - window.left).slices] |= pixels
    return int(np.count_nonzero(union & is_included[window.slices]))


def _find_covered_points(mask: LocalMask, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the indices of the points (`x`, `y`) that `mask` covers. `y` must be ascending."""
    rows, columns = mask.slices
    indices = np.arange(*np.searchsorted(y, (rows.start, rows.stop)))
    indices = indices[(x[indices] >= columns.start) & (x[indices] < columns.stop)]
    return np.asarray(indices[mask.pixels[y[indices] - mask.top, x[indices] - mask.left]])


def assign_to_regions(
    regions: NamedRegions, centres: np.ndarray, search_region: SearchRegion, context: Context
) -> RegionAssignment:
    """Assign the objects with the N x (x, y) `centres` to `regions`. Each shape is rasterised within its own box."""
    areas, shape_areas = Counter[str](), Counter[int]()
    name_members, shape_members = defaultdict(list), defaultdict(list)
    block_ids = centres[:, 1] // BLOCK_SIZE * -(-search_region.size[1] // BLOCK_SIZE) + centres[:, 0] // BLOCK_SIZE
    order = np.lexsort((centres[:, 1], block_ids))
    windows = list(iter_blocks(search_region.size, BLOCK_SIZE))
    by_block = np.split(order, np.searchsorted(block_ids[order], np.arange(1, len(windows))))
    for window, indices in zip(windows, by_block, strict=True):
        context.raise_if_stopped()
        if not (shapes := list(regions.contour_labels.iter_shapes(window))):
            continue
        is_included, masks_by_name = np.ones(window.size, bool), defaultdict(list)
        for _, (mask, _, role) in shapes:
            if role == "ignore":
                is_included[mask.slices] &= ~mask.pixels
        x, y = (centres[indices] - (window.left, window.top)).T
        for shape_id, (mask, _, role) in shapes:
            if role != "ignore":
                covered = _find_covered_points(mask, x, y)
                members = indices[covered[is_included[y[covered], x[covered]]]]
                shape_areas[shape_id] += int(np.count_nonzero(mask.pixels))
                shape_members[shape_id].append(members)
                name_members[regions.names[shape_id]].append(members)
                masks_by_name[regions.names[shape_id]].append(mask)
        is_included &= search_region.render_mask(window)
        for name, masks in masks_by_name.items():
            areas[name] += _count_union_pixels(masks, is_included)
    innermost_names = np.full(len(centres), None, object)
    for shape_id, _ in shape_areas.most_common():
        innermost_names[np.concatenate(shape_members[shape_id])] = regions.names[shape_id]
    return RegionAssignment(
        {name: (areas[name], np.unique(np.concatenate(name_members[name]))) for name in sorted(areas)}, innermost_names
    )
