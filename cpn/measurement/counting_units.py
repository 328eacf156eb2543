"""The planes or volumes of a result in which objects are counted, and their positions in the image file."""

from typing import NamedTuple

import numpy as np

from cpn.io.images.planes import PlaneSelection
from cpn.io.images.stack import Stack
from cpn.measurement.tables import Table


class CountingUnit(NamedTuple):
    """A plane or a stitched volume, which corresponds to one row of images.csv."""

    t: int
    z_indices: range
    rows: np.ndarray
    #: `t` and `z` as indexed in the file; None for a projected or stitched axis. Empty for a single plane.
    position: dict[str, int | None]

    def build_position_columns(self, row_count: int) -> Table:
        return {axis: np.full(row_count, np.nan if index is None else index) for axis, index in self.position.items()}


def to_file_indices(planes: np.ndarray, selector: PlaneSelection | None) -> np.ndarray:
    """Convert plane indices along an axis to indices in the file, or NaN if the axis was projected."""
    if isinstance(selector, str):
        return np.full(len(planes), np.nan)
    return planes + (selector or 0)


def split_into_units(table: Table, stack: Stack, is_stitched: bool) -> list[CountingUnit]:
    """Group the rows of `table`, which is in (t, z) order, by volume if `is_stitched`, and otherwise by plane."""
    depth = 1 if is_stitched else stack.depth
    unit_indices = table["t"] if is_stitched else table["t"] * depth + table["z"]
    frames, z_indices = np.divmod(np.arange(stack.frames * depth), depth)
    file_positions = zip(
        to_file_indices(frames, stack.planes.t),
        to_file_indices(z_indices, "max" if is_stitched else stack.planes.z),
        strict=True,
    )
    rows_by_unit = np.split(np.arange(len(unit_indices)), np.searchsorted(unit_indices, np.arange(1, len(frames))))
    return [
        CountingUnit(
            t,
            range(stack.depth) if is_stitched else range(z, z + 1),
            rows,
            {axis: int(index) if np.isfinite(index) else None for axis, index in zip("tz", position, strict=True)},
        )
        for t, z, rows, position in zip(frames.tolist(), z_indices.tolist(), rows_by_unit, file_positions, strict=True)
    ]
