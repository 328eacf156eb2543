"""The layout of the report's charts: plate heat maps, plots by group and histograms. `charts.html` renders them."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from cpn.measurement.analysis import expressions
from cpn.measurement.analysis.rules import UNCLASSIFIED, Rules, TableReader
from cpn.measurement.tables import Table

_WELL_PATTERN = re.compile(r"([A-Z]{1,2})[-_]?([0-9]{1,2})", re.IGNORECASE)
#: The edges of a plot area in SVG units.
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 590, 24, 220
#: Limits of a page: charts of one type, and groups in all charts together.
_MAX_CHART_COUNT, _MAX_GROUP_COUNT = 8, 8000
_MAX_LABEL_COUNT, _MAX_LABEL_LENGTH, _MAX_HORIZONTAL_LABEL_CHARACTERS = 24, 16, 70
_BIN_COUNT = 60
#: A histogram omits this fraction of the values at each end. It is logarithmic if they span more than this ratio.
_OUTLIER_FRACTION, _MAX_LINEAR_RATIO = 0.002, 100


class _Statistic(NamedTuple):
    """A column of summary.csv that gets a chart."""

    title: str
    values: np.ndarray
    #: The first and third quartiles, if `values` are medians.
    quartiles: tuple[np.ndarray, np.ndarray] | None = None
    is_fraction: bool = False

    def format_value(self, value: float) -> str:
        if not math.isfinite(value):
            return "none"
        return f"{100 * value:.3g}%" if self.is_fraction else _format_number(value)


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def build_well_grid[Well](wells: Mapping[str, Well]) -> tuple[list[int], list[tuple[str, list[Well | None]]]]:
    """Return the column headings, and the rows with their headings. Wells not named like B03 form rows of 12."""
    matches = {name: _WELL_PATTERN.fullmatch(name) for name in wells}
    wells_by_position = {(match[1].upper(), int(match[2])): wells[name] for name, match in matches.items() if match}
    if len(wells_by_position) < len(wells):
        sorted_wells: list[Well | None] = [wells[name] for name in sorted(wells)]
        return [], [("", sorted_wells[start : start + 12]) for start in range(0, len(sorted_wells), 12)]
    rows = sorted({row for row, _ in wells_by_position}, key=lambda row: (len(row), row))
    columns = sorted({column for _, column in wells_by_position})
    return columns, [(row, [wells_by_position.get((row, column)) for column in columns]) for row in rows]


def _select_statistics(summary: Table, rules: Rules) -> list[_Statistic]:
    """Return the statistics that the user's options ask for, or else the object count and size."""

    def create_median(name: str) -> _Statistic:
        return _Statistic(f"Median {name}", summary[f"median_{name}"], (summary[f"q1_{name}"], summary[f"q3_{name}"]))

    class_names = [name.removeprefix("fraction_") for name in summary if name.startswith("fraction_")]
    statistics = [
        _Statistic(f"Fraction of class {name}", summary[f"fraction_{name}"], is_fraction=True)
        for name in class_names
        if name != UNCLASSIFIED and len(class_names) > 1
    ]
    for rule in rules.derived:
        is_score = any(node.is_condition for node in rule.expression.iter_nodes())  # its quartiles say little
        mean = _Statistic(f"Mean {rule.name}", summary[f"mean_{rule.name}"])
        statistics.append(mean if is_score else create_median(rule.name))
    if "divisions" in summary:
        statistics += [_Statistic(name.capitalize(), summary[name]) for name in ("divisions", "objects")]
    sizes = [name for name in ("volume_um3", "volume", "area_um2", "area") if f"median_{name}" in summary]
    statistics = statistics or [_Statistic("Objects", summary["objects"]), *map(create_median, sizes[:1])]
    return [statistic for statistic in statistics if np.isfinite(statistic.values).any()]


def _compute_ticks(low: float, high: float) -> np.ndarray:
    """Return about five round values that span `low` to `high`."""
    span = high - low or abs(high) or 1
    magnitude = 10.0 ** math.floor(math.log10(span / 5))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= span / 5)
    return np.arange(math.floor(low / step), max(math.ceil(high / step), math.floor(low / step) + 1) + 1) * step


def _scale_values(values: Any, low: float, high: float, start: float, end: float) -> Any:
    return np.round(start + (np.asarray(values, float) - low) / (high - low) * (end - start), 1)


def _build_group_plot(statistic: _Statistic, labels: Sequence[str]) -> dict[str, Any]:
    """Lay out a bar for each group, or a box from the first to the third quartile with a line at the median."""
    lows, highs = statistic.quartiles or (np.minimum(statistic.values, 0), np.maximum(statistic.values, 0))
    ticks = _compute_ticks(min(np.nanmin(lows), 0), np.nanmax(highs))
    if statistic.values.dtype.kind == "i":
        ticks = ticks[ticks.round(9) % 1 == 0] if ticks[-1] > 5 else np.arange(max(math.ceil(ticks[-1]), 1) + 1)
    bottoms, tops, medians, tick_positions = (
        _scale_values(values, ticks[0], ticks[-1], _BOTTOM, _TOP) for values in (lows, highs, statistic.values, ticks)
    )
    pitch = (_RIGHT - _LEFT) / len(labels)
    centres, width = _LEFT + pitch * (np.arange(len(labels)) + 0.5), min(0.8 * pitch, 60)
    bars = [
        {
            "x": round(centres[index] - width / 2, 2),
            "width": round(width, 2),
            "y": tops[index],
            "height": round(bottoms[index] - tops[index], 1),
            "median": medians[index] if statistic.quartiles else None,
            "title": f"{labels[index]}: {statistic.format_value(statistic.values[index])}",
        }
        for index in np.flatnonzero(np.isfinite(statistic.values)).tolist()
    ]
    shown = range(0, len(labels), math.ceil(len(labels) / _MAX_LABEL_COUNT))
    is_slanted = len(shown) * (max(len(labels[index]) for index in shown) + 1) > _MAX_HORIZONTAL_LABEL_CHARACTERS
    max_length = _MAX_LABEL_LENGTH if is_slanted else _MAX_HORIZONTAL_LABEL_CHARACTERS
    shortened = [label if len(label) <= max_length else "…" + label[1 - max_length :] for label in labels]
    return {
        "title": statistic.title + (", with quartiles" if statistic.quartiles else ""),
        "bars": bars,
        "x_ticks": [(round(centres[index], 1), shortened[index]) for index in shown],
        "is_slanted": is_slanted,
        "y_ticks": list(zip(tick_positions, map(statistic.format_value, ticks), strict=True)),
    }


def _get_colour(fraction: float) -> str:
    """Return the viridis colour of a value from 0 to 1."""
    colour = cv2.applyColorMap(np.full((1, 1), round(255 * fraction), np.uint8), cv2.COLORMAP_VIRIDIS)[0, 0]
    return "#" + colour[::-1].tobytes().hex()


def _build_heat_map(statistic: _Statistic, wells: Sequence[str], plates: Sequence[str]) -> dict[str, Any]:
    """Lay out the wells of all plates, on one colour scale."""
    low, high = np.nanmin(statistic.values), np.nanmax(statistic.values)
    cells: dict[str, dict[str, Any]] = defaultdict(dict)
    for plate, well, value in zip(plates, wells, statistic.values, strict=True):
        fraction = (value - low) / (high - low or 1)
        cells[plate][well] = {"name": well, "text": statistic.format_value(value)}
        if math.isfinite(value):
            cells[plate][well] |= {"colour": _get_colour(fraction), "is_dark": fraction < 0.5}
    return {
        "title": statistic.title,
        "plates": [(plate, *build_well_grid(plate_cells)) for plate, plate_cells in cells.items()],
        "limits": [statistic.format_value(value) for value in (low, high)],
        "gradient": ", ".join(map(_get_colour, np.linspace(0, 1, 9))),
    }


def build_group_charts(summary: Table, group_by: Sequence[str], rules: Rules) -> dict[str, Any]:
    """Return heat maps if the groups are wells, and plots unless there are too many wells to label."""
    row_count, all_statistics = len(summary["objects"]), _select_statistics(summary, rules)
    statistics = all_statistics[: min(_MAX_CHART_COUNT, _MAX_GROUP_COUNT // max(row_count, 1))]

    def build_labels(columns: Sequence[str]) -> list[str]:
        rows = ([summary[column][row] for column in columns] for row in range(row_count))
        return [", ".join("(none)" if value is None else str(value) for value in row) for row in rows]

    plate_columns = [column for column in group_by if column != "well"]
    is_plate = "well" in group_by and row_count > 1 and set(plate_columns) <= {"plate", "acquisition"}
    wells, plates = (build_labels(["well"]), build_labels(plate_columns)) if is_plate else ([], [])
    has_plots = not is_plate or row_count <= _MAX_LABEL_COUNT
    return {
        "group_by": group_by,
        "heat_maps": [_build_heat_map(statistic, wells, plates) for statistic in statistics if is_plate],
        "plots": [_build_group_plot(statistic, build_labels(group_by)) for statistic in statistics if has_plots],
        "omitted_count": len(all_statistics) - len(statistics),
    }


def _build_histogram(column: str, values: np.ndarray, thresholds: Sequence[float]) -> dict[str, Any]:
    limits = [*np.quantile(values, [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION], method="nearest"), *thresholds]
    is_logarithmic = 0 < _MAX_LINEAR_RATIO * min(limits) < max(limits)
    transform = np.log10 if is_logarithmic else np.asarray
    low, high = transform([min(limits), max(limits)])
    ticks = np.arange(math.floor(low), math.ceil(high) + 1) if is_logarithmic else _compute_ticks(low, high)
    low, high = ticks[0], ticks[-1]
    counts, edges = np.histogram(transform(values[values > 0] if is_logarithmic else values), _BIN_COUNT, (low, high))
    y_ticks = _compute_ticks(0, max(int(counts.max()), 5))
    lefts, tops = _scale_values(edges, low, high, _LEFT, _RIGHT), _scale_values(counts, 0, y_ticks[-1], _BOTTOM, _TOP)
    tick_labels = [f"{value + 0:.6g}" for value in (10.0**ticks if is_logarithmic else ticks)]
    positions = _scale_values(transform(thresholds), low, high, _LEFT, _RIGHT)
    return {
        "title": f"{column} of {len(values):,} objects" + (", on a logarithmic axis" if is_logarithmic else ""),
        "bars": [
            {"x": x, "width": round(lefts[1] - lefts[0], 1), "y": y, "height": round(_BOTTOM - y, 1), "title": count}
            for x, y, count in zip(lefts[:-1], tops, counts, strict=True)
            if count
        ],
        "x_ticks": list(zip(_scale_values(ticks, low, high, _LEFT, _RIGHT), tick_labels, strict=True)),
        "y_ticks": [(_scale_values(y, 0, y_ticks[-1], _BOTTOM, _TOP), _format_number(y)) for y in y_ticks],
        "thresholds": [(x, f"{value:.7g}") for x, value in zip(positions, thresholds, strict=True)],
        "outside_count": len(values) - int(counts.sum()),
    }


def build_histograms(rules: Rules, readers: Sequence[TableReader]) -> list[dict[str, Any]]:
    """Return the histogram of each column that a rule compares with a threshold, over the tables of `readers`."""
    thresholds: dict[str, set[float]] = {column: set() for column in rules.thresholds}
    for rule in rules:
        for column, node in expressions.iter_threshold_comparisons(rule.expression):
            value = expressions.evaluate_expression(node, {"id": np.zeros(1)}, rules.thresholds)
            thresholds.setdefault(column, set()).update(value[np.isfinite(value)].tolist())
    histograms = []
    for column in list(thresholds)[:_MAX_CHART_COUNT]:
        values = rules.read_values(column, readers)
        if len(values := values[np.abs(values) < 1e100]):
            histogram = _build_histogram(column, values, sorted(thresholds[column]))
            automatic = rules.thresholds.get(column)
            histograms.append(histogram | {"is_automatic": column in rules.thresholds, "automatic": automatic})
    return histograms
