"""The tables with one row per parent or per named region of a counting unit, and the warnings about parents."""

import math
from collections.abc import Sequence

import numpy as np

from cpn.io.annotations.classes import complete_class_names
from cpn.io.images.stack import Stack
from cpn.measurement.counting_units import CountingUnit
from cpn.measurement.regions import RegionAssignment
from cpn.measurement.tables import Table
from cpn.utils.image_warnings import ImageWarning, WarningCode

#: Objects that cover more than this fraction of their parent are nuclei rather than foci.
_MAX_FOCUS_FRACTION = 0.04


def build_parent_table(measured: Table, child_indices: np.ndarray, stack: Stack, is_stitched: bool) -> Table:
    """Add counts and physical sizes to the `measured` parents. `child_indices` has the parent's row of each child."""
    parent_ids = measured["parent_id"]
    table = {"parent_id": parent_ids, "count": np.bincount(child_indices, minlength=len(parent_ids))} | measured
    if is_stitched:
        table = {"volume" if name == "area" else name: column for name, column in table.items()}
        if stack.pixel_size is not None and (z_step := stack.calibration.z_step) is not None:
            table["volume_um3"] = table["volume"] * math.prod(stack.pixel_size) * z_step
    elif stack.pixel_size is not None:
        table["area_um2"] = table["area"] * math.prod(stack.pixel_size)
    return table


def check_parents(parents: Table, parent_rows: np.ndarray, sizes: np.ndarray) -> list[ImageWarning]:
    """Warn if most objects have no parent, or if most share their parent and are too large for foci.

    `parent_rows` is the row in `parents` of each object, or -1, and `sizes` is its area or volume.
    """
    count, orphan_count, warnings = len(parent_rows), int((parent_rows < 0).sum()), []
    if 2 * orphan_count > count and 2 * len(parents["count"]) > count:
        warnings.append(WarningCode.NO_PARENTS.create_warning(orphan_count=orphan_count, count=count))
    is_shared = np.append(parents["count"], 0)[parent_rows] > 1
    if 2 * (shared_count := int(is_shared.sum())) > count:
        parent_sizes = parents["volume" if "volume" in parents else "area"][parent_rows[is_shared]]
        if np.median(sizes[is_shared] / parent_sizes) > _MAX_FOCUS_FRACTION:
            warnings.append(WarningCode.SHARED_PARENTS.create_warning(shared_count=shared_count, count=count))
    return warnings


def list_unit_members(assignment: RegionAssignment, unit: CountingUnit) -> list[np.ndarray]:
    """Return the rows of the objects of `unit` in each region."""
    row_range = (unit.rows[0], unit.rows[-1] + 1) if len(unit.rows) else (0, 0)
    return [rows[slice(*np.searchsorted(rows, row_range))] for _, rows in assignment.members.values()]


def build_region_table(
    assignment: RegionAssignment, unit: CountingUnit, stack: Stack, classes: np.ndarray, class_names: Sequence[str]
) -> Table:
    """Count the objects of `unit` in each region. `classes` has the class id of every row of the result."""
    areas = np.array([area for area, _ in assignment.members.values()], int)
    members = list_unit_members(assignment, unit)
    table = {"region_name": np.array(list(assignment.members), object)}
    table |= {"count": np.array(list(map(len, members)), int), "area": areas}
    if stack.pixel_size is not None:
        table["area_um2"] = areas * math.prod(stack.pixel_size)
        table["density_per_mm2"] = 1e6 * table["count"] / np.where(areas, table["area_um2"], np.nan)
    for class_id, name in enumerate(complete_class_names(classes, class_names), 1):
        table[f"count_{name}"] = np.array([(classes[rows] == class_id).sum() for rows in members], int)
    return table
