"""Aggregation of per-plane tables into the table of 3D objects."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from cpn.io.images.stack import Image, Stack
from cpn.measurement.compartments import CellCompartments
from cpn.measurement.features import (
    compute_finite_medians,
    expand_boxes,
    get_bounding_window,
    get_channel_labels,
    group_by_block,
    measure_tight_boxes,
)
from cpn.measurement.object_store import ResultPlane
from cpn.measurement.tables import Table, concatenate_tables
from cpn.ops.rings import compute_ring_labels


class VoxelStatistics:
    """Statistics that per-plane tables cannot provide. Voxels are buffered until an object's last plane."""

    def __init__(self, rows_by_plane: Sequence[np.ndarray], channel_count: int) -> None:
        """Prepare the accumulators. `rows_by_plane[z][i]` is the row of the 3D object that has section i of plane z."""
        row_count = np.concatenate(rows_by_plane).max(initial=-1) + 1
        self._rows_by_plane, self._last_planes = rows_by_plane, np.zeros(row_count, np.int64)
        for z, rows in enumerate(rows_by_plane):
            self._last_planes[rows] = z
        self._pending_voxels = defaultdict[int, list[np.ndarray]](list)
        self.means, self.medians, self.deviations = np.full((3, row_count, channel_count), np.nan)

    def add_block(self, z: int, indices: np.ndarray, boxes: np.ndarray, labels: np.ndarray, pixels: np.ndarray) -> None:
        """Add the sections `indices` of plane `z`. Section i has the id i + 1 in `labels` (H x W).

        `boxes` is N x (left, top, right, bottom) within `labels`, and `pixels` is H x W x C.
        """
        for index, (left, top, right, bottom) in zip(indices.tolist(), boxes.tolist(), strict=True):
            row, slices = int(self._rows_by_plane[z][index]), np.s_[top:bottom, left:right]
            self._pending_voxels[row].append(pixels[slices][labels[slices] == index + 1])
            if self._last_planes[row] == z:
                values = np.concatenate(self._pending_voxels.pop(row), dtype=np.float64)
                is_finite = np.isfinite(values)
                with np.errstate(invalid="ignore"):
                    self.means[row] = np.where(is_finite, values, 0).sum(0) / is_finite.sum(0)
                    squares = np.where(is_finite, values - self.means[row], 0) ** 2
                    self.medians[row] = compute_finite_medians(values)
                    self.deviations[row] = np.sqrt(squares.sum(0) / is_finite.sum(0))


class SectionReducer:
    """Reduces columns with one value per contour to one value per 3D object."""

    def __init__(self, table: Table, rows: np.ndarray) -> None:
        order = np.lexsort((-table["area"], rows))
        self.table, self.rows = {name: column[order] for name, column in table.items()}, rows[order]
        self.areas = self.table["area"]
        #: The index of each object's first contour, which is its largest.
        self.starts = np.flatnonzero(np.diff(self.rows, prepend=-1))

    def reduce_column(self, ufunc: np.ufunc, name: str) -> np.ndarray:
        return ufunc.reduceat(self.table[name], self.starts)

    def sum_column(self, name: str) -> np.ndarray:
        """Sum the column `name` per object, ignoring NaN. Return NaN for an object without values."""
        totals = np.add.reduceat(np.nan_to_num(self.table[name]), self.starts)
        return (
            totals
            if totals.dtype.kind != "f"
            else np.where(np.isnan(self.reduce_column(np.fmax, name)), np.nan, totals)
        )

    def average_column(self, name: str, weights: np.ndarray | None = None) -> np.ndarray:
        """Average the finite values of the column `name` per object. `weights` defaults to the areas."""
        is_finite = np.isfinite(self.table[name])
        weights = np.where(is_finite, self.areas if weights is None else weights, 0)
        totals = np.add.reduceat(np.where(is_finite, self.table[name], 0).astype(np.float64) * weights, self.starts)
        with np.errstate(invalid="ignore"):
            return totals / np.add.reduceat(weights, self.starts)

    def find_mode_indices(self, name: str) -> np.ndarray:
        """Return, for each object, the index of a contour with the value that covers most of its voxels."""
        group = np.unique(np.stack([self.rows, self.table[name]], axis=1), axis=0, return_inverse=True)[1].ravel()
        return np.lexsort((-np.bincount(group, self.areas)[group], self.rows))[self.starts]


def _build_object_table(
    reducer: SectionReducer,
    voxels: VoxelStatistics,
    compartments: Mapping[str, VoxelStatistics],
    extents: np.ndarray,
    stack: Stack,
) -> Table:
    """Build the table of 3D objects. Shapes come from the largest contour; centres and intensities from all voxels.

    `compartments` has those of "ring", "nucleus" and "cytoplasm" that are measured. `extents` is N x (width, height).
    """
    table = {name: column[reducer.starts] for name, column in reducer.table.items()}
    volumes = reducer.reduce_column(np.add, "area")
    for name in table.keys() & {"x", "y", "z", "x_um", "y_um", "score", "uncertainty"}:
        table[name] = reducer.average_column(name)
    for prefix in ("", *(f"{compartment}_" for compartment in compartments)):
        for name in table:
            if name.startswith(f"{prefix}od_"):
                table[name] = reducer.average_column(name, reducer.table[f"{prefix}area"])
    if "nucleus_count" in table:
        table["nucleus_count"] = reducer.reduce_column(np.maximum, "nucleus_count")
    for name, key_column in (("class", "class"), ("class_name", "class"), ("parent_id", "parent_id")):
        if name in table:
            table[name] = reducer.table[name][reducer.find_mode_indices(key_column)]
    table["touches_edge"] = reducer.reduce_column(np.maximum, "touches_edge")
    for channel, label in enumerate(get_channel_labels(stack.get_plane())):
        table[f"sum_{label}"] = reducer.sum_column(f"sum_{label}")
        table[f"mean_{label}"] = voxels.means[:, channel]
        table[f"median_{label}"], table[f"std_{label}"] = voxels.medians[:, channel], voxels.deviations[:, channel]
        table[f"max_{label}"] = reducer.reduce_column(np.fmax, f"max_{label}")
        table[f"background_{label}"] = reducer.average_column(f"background_{label}")
        for name, statistics in compartments.items():
            table[f"{name}_area"] = reducer.reduce_column(np.add, f"{name}_area")
            table[f"{name}_sum_{label}"] = reducer.sum_column(f"{name}_sum_{label}")
            table[f"{name}_mean_{label}"] = statistics.means[:, channel]
            table[f"{name}_median_{label}"] = statistics.medians[:, channel]
    z_min, z_max = reducer.reduce_column(np.minimum, "z"), reducer.reduce_column(np.maximum, "z")
    width, height = extents.T
    table |= {"volume": volumes, "z_min": z_min, "z_max": z_max}
    table |= {"extent_x": width, "extent_y": height, "extent_z": z_max - z_min + 1}
    table["touches_z_edge"] = ((z_min == 0) | (z_max == stack.depth - 1)).astype(np.int8)
    if (z_step := stack.calibration.z_step) is not None:
        table["extent_z_um"] = table["extent_z"] * z_step
    if stack.pixel_size is not None:
        size_y, size_x = stack.pixel_size
        table |= {"extent_x_um": width * size_x, "extent_y_um": height * size_y}
        if z_step is not None:
            table["volume_um3"] = volumes * size_y * size_x * z_step
    return table


class VolumeTableBuilder:
    """Measures the 3D objects of one frame. Call `add_plane` for each plane in ascending order, then `build_table`."""

    def __init__(self, stack: Stack, rows: Sequence[np.ndarray], ring_width: int | None, has_nuclei: bool) -> None:
        """Prepare the accumulators. `rows` contains the `rows` attribute of each plane of the frame."""
        first_row = min((plane_rows.min() for plane_rows in rows if len(plane_rows)), default=0)
        self._stack, self._rows = stack, [plane_rows - first_row for plane_rows in rows]
        self._ring_width = ring_width or 0
        self._voxels = VoxelStatistics(self._rows, stack.channel_count)
        is_measured = {"ring": bool(ring_width), "nucleus": has_nuclei, "cytoplasm": has_nuclei}
        self._compartments = {
            name: VoxelStatistics(self._rows, stack.channel_count) for name in is_measured if is_measured[name]
        }
        #: N x (x, y)
        self._min_xy, self._max_xy = (np.full((len(self._voxels.means), 2), value) for value in (2**62, 0))
        self._tables: list[Table] = []

    def add_plane(self, plane: ResultPlane, image: Image, table: Table, compartments: CellCompartments | None) -> None:
        """Accumulate one plane. `table` has one row per contour of `plane`."""
        self._tables.append(table)
        for indices, boxes in group_by_block(plane.plane_labels):
            window = get_bounding_window(boxes).expand(2 * self._ring_width).clip(image.size)
            labels, pixels = plane.plane_labels.read_labels(window), image.read(window)
            corner, rows = np.array([window.left, window.top] * 2), self._rows[plane.z][indices]
            tight_boxes = measure_tight_boxes(labels, indices + 1, boxes - corner)
            self._min_xy[rows] = np.minimum(self._min_xy[rows], (tight_boxes + corner)[:, :2])
            self._max_xy[rows] = np.maximum(self._max_xy[rows], (tight_boxes + corner)[:, 2:])
            self._voxels.add_block(plane.z, indices, tight_boxes, labels, pixels)
            compartment_labels = compartments.read_labels(window) if compartments else {}
            if self._ring_width:
                compartment_labels["ring"] = compute_ring_labels(labels, self._ring_width)
            outer_boxes = expand_boxes(tight_boxes, self._ring_width, window.size)
            for name, statistics in self._compartments.items():
                statistics.add_block(plane.z, indices, outer_boxes, compartment_labels[name], pixels)

    def build_table(self) -> Table:
        reducer = SectionReducer(concatenate_tables(self._tables), np.concatenate(self._rows))
        return _build_object_table(reducer, self._voxels, self._compartments, self._max_xy - self._min_xy, self._stack)
