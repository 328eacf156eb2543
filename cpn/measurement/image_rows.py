"""The rows of images.csv: one per stitched volume of a result, or else per plane."""

import math
from typing import Any

import numpy as np

from cpn.io.annotations.classes import complete_class_names
from cpn.io.images.stack import Image, Stack
from cpn.measurement.features import compute_quantile
from cpn.measurement.result import Result
from cpn.measurement.tables import to_row_dicts


def summarise_sizes(sizes: np.ndarray, image: Image | Stack, depth: int | None = None) -> dict[str, Any]:
    """Return the count, median size and coverage, from object areas or from volumes in `depth` planes."""
    name, unit, lengths = "median_area", "um2", list(image.pixel_size or (0.0,))
    if depth is not None:
        name, unit, lengths = "median_volume", "um3", [*lengths, image.calibration.z_step or 0.0]
    median = compute_quantile(sizes, 0.5) if len(sizes) else None
    row = {"count": len(sizes), name: median}
    if all(lengths):
        row[f"{name}_{unit}"] = None if median is None else median * math.prod(lengths)
    return row | {"coverage": float(sizes.sum()) / (math.prod(image.size) * (depth or 1))}


def build_image_rows(result: Result) -> list[dict[str, Any]]:
    """Return the position, the counts and the sizes of each row."""
    sizes, classes, depth = result.sizes, result.classes, result.stack.depth if result.is_stitched else None
    class_names = complete_class_names(classes, result.class_names)
    return [
        unit.position
        | summarise_sizes(sizes[unit.rows], result.stack, depth)
        | {f"count_{name}": int((classes[unit.rows] == class_id).sum()) for class_id, name in enumerate(class_names, 1)}
        for unit in result.units
    ]


def _build_tracking_row(result: Result, rows: np.ndarray) -> dict[str, Any]:
    """Return the number of divisions whose daughters first appear in the frame of `rows`, and the cumulative drift."""
    x, y = result.tracks.drift[rows[0], :2].round(2).tolist() if len(rows) else (None, None)
    return {"divisions": int(result.tracks.first_daughters[rows].sum()), "drift_x": x, "drift_y": y}


def build_extra_image_rows(result: Result) -> list[dict[str, Any]]:
    """Return the columns that follow those of `build_image_rows`: backgrounds, divisions, drift, blur, white level."""
    rows = to_row_dicts(result.backgrounds, np.arange(len(result.units)))
    for row, unit in zip(rows, result.units, strict=True):
        if result.options.t == "track":
            row |= _build_tracking_row(result, unit.rows)
        if result.is_stitched and result.network_input is not None:
            row |= {"blur_z": result.network_input.blur.z, "blur_xy": result.network_input.blur.xy}
        if result.white_level is not None:
            row |= result.white_level.to_columns()
    return rows
