"""Summaries of the objects by group: counts, class fractions and quartiles."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cpn.io.annotations.classes import get_class_name
from cpn.measurement.analysis.expressions import get_numbers, parse_number
from cpn.measurement.analysis.rules import Rules, TableReader, format_nearest_names
from cpn.measurement.tables import Table
from cpn.utils.errors import InputError
from cpn.utils.files import sanitize_text

REGION_COLUMN = "region_name"
#: Ids, flags and positions, whose quartiles would mean nothing.
_UNSUMMARISED_COLUMNS = re.compile(
    r"(parent_)?id|(original_)?class|[xyz](_um)?|t|z_(min|max)|track|parent|label|touches_(z_)?edge"
)
_SIZE_COLUMNS = re.compile(
    r"((ring|cytoplasm|nucleus)_)?(area|perimeter|major_axis|minor_axis|volume|extent_[xyz])(_um\d?)?"
)
_EDGE_COLUMNS = ("touches_edge", "touches_z_edge")
_QUANTILES = {"median": 0.5, "q1": 0.25, "q3": 0.75}
#: The maximum number of values in memory. More are summarised in several passes, each over some of the columns.
_MAX_VALUE_COUNT = 24_000_000


class ImageData(NamedTuple):
    """The tables of one image."""

    #: Its rows of images.csv, one per plane or volume.
    rows: Sequence[Mapping[str, Any]]
    #: The names of its regions, including those without objects.
    region_names: Sequence[str | None]
    numeric_columns: Sequence[str]
    read_table: TableReader


def check_group_columns(group_by: Sequence[str], columns: Collection[str]) -> None:
    """Raise `InputError` for a name in `group_by` that is not among the `columns` by which objects can be grouped."""
    for name in group_by:
        if name not in columns:
            hint = (
                "Pass named regions as --mask or --parents."
                if name == REGION_COLUMN
                else f"{format_nearest_names(name, columns)} A named group of --pattern adds a column."
            )
            raise InputError(f'--group-by: the images have no column "{name}". {hint}')


def _find_row_indices(table: Table, image_rows: Sequence[Mapping[str, Any]]) -> np.ndarray:
    """Return, for each object of `table`, the index of its plane or volume in `image_rows`, or -1."""
    axes = [axis for axis in "tz" if len({row.get(axis) for row in image_rows}) > 1]
    if not axes:
        return np.zeros(len(table["id"]), np.int64)
    index_by_position = {tuple(row[axis] for axis in axes): index for index, row in enumerate(image_rows)}
    positions = zip(*(get_numbers(table, axis).tolist() for axis in axes), strict=True)
    return np.array([index_by_position.get(position, -1) for position in positions], np.int64)


def build_class_counts(table: Table, image_rows: Sequence[Mapping[str, Any]], rules: Rules) -> list[dict[str, Any]]:
    """Return the `count_` columns of each of `image_rows`, from a `table` that `rules` have classified."""
    indices = _find_row_indices(table, image_rows)
    order = np.argsort(indices, kind="stable")
    parts = np.split(table["class"][order], np.searchsorted(indices[order], np.arange(len(image_rows))))[1:]
    counts = map(rules.count_classes, parts)
    return [
        dict.fromkeys(columns) if row.get("count", 0) is None else columns  # a plane that was not acquired
        for row, columns in zip(image_rows, counts, strict=True)
    ]


def _format_key_value(value: Any) -> Any:
    value = "; ".join(value) if isinstance(value, list) else value
    return sanitize_text(value) if isinstance(value, str) else value


def _get_sort_key(key: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """Order numbers by value, then text with its digits by value (A2 before A10), then missing values."""
    sort_key: list[tuple[Any, ...]] = []
    for value in key:
        parts = re.split("([0-9]+)", str(value))
        text = [(len(part.lstrip("0")), part.lstrip("0")) if index % 2 else part for index, part in enumerate(parts)]
        number = parse_number(value)
        sort_key.append((0, number) if math.isfinite(number) else (1 + (value is None), text, str(value)))
    return sort_key


class _Groups:
    """Assigns objects to groups, which are numbered in the order of their first use."""

    def __init__(self, group_by: Sequence[str]) -> None:
        self._group_by = group_by
        self.indices: dict[tuple[Any, ...], int] = {}
        #: By group index: the rows of images.csv that contribute to it, as (image index, row index).
        self.members: dict[int, set[tuple[int, int]]] = defaultdict(set)

    def add_member(self, image: ImageData, image_index: int, row_index: int, region_name: str | None) -> int:
        """Return the index of the group of one region in one row, or -1 for a plane that was not acquired."""
        if row_index < 0 or image.rows[row_index].get("count") is None:
            return -1
        row = {**image.rows[row_index], REGION_COLUMN: region_name}
        key = tuple(_format_key_value(row.get(name)) for name in self._group_by)
        index = self.indices.setdefault(key, len(self.indices))
        self.members[index].add((image_index, row_index))
        return index

    def assign_objects(self, image: ImageData, image_index: int, table: Table) -> np.ndarray:
        """Return the group index of each object of `table`, or -1."""
        regions = table.get(REGION_COLUMN, np.full(len(table["id"]), None))
        pairs = list(zip(_find_row_indices(table, image.rows).tolist(), regions.tolist(), strict=True))
        index_by_pair = {pair: self.add_member(image, image_index, *pair) for pair in dict.fromkeys(pairs)}
        return np.array([index_by_pair[pair] for pair in pairs], np.int64)


def _find_class_indices(table: Table, class_names: Sequence[str]) -> np.ndarray:
    """Return the index of each object's class in `class_names`, or -1."""
    index_by_name = {spelling: i for i, name in enumerate(class_names) for spelling in (name, sanitize_text(name))}
    if "class_name" in table:
        return np.array([index_by_name.get(name, -1) for name in table["class_name"]], np.int64)
    ids, inverse = np.unique(np.nan_to_num(get_numbers(table, "class")), return_inverse=True)
    return np.array([index_by_name.get(get_class_name(int(i), ()), -1) for i in ids], np.int64)[inverse]


def _compute_statistics(values: np.ndarray) -> np.ndarray:
    """Return (median, q1, q3, mean) x C of the C x N `values`, without NaN. Quantiles interpolate linearly."""
    counts = np.isfinite(values).sum(1)
    if not counts.any():
        return np.full((len(_QUANTILES) + 1, len(values)), np.nan)
    values.sort(axis=1)
    positions = np.outer((counts - 1).clip(0), list(_QUANTILES.values()))
    low, high = (np.take_along_axis(values, round_to(positions).astype(int), 1) for round_to in (np.floor, np.ceil))
    means = np.sum(values, 1, where=np.isfinite(values)) / np.where(counts, counts, np.nan)
    return np.vstack([(low + (high - low) * (positions % 1)).T, means])


def _summarise_measurements(
    images: Sequence[ImageData], rules: Rules, group_indices: np.ndarray, is_cut: np.ndarray, group_count: int
) -> Table:
    """Return the quartiles of each measurement by group, and the means of the derived columns."""
    derived = [rule.name for rule in rules.derived]
    measured = (name for image in images for name in image.numeric_columns if not _UNSUMMARISED_COLUMNS.fullmatch(name))
    names = list(dict.fromkeys([*derived, *measured]))
    sizes = rules.find_dependent_columns(filter(_SIZE_COLUMNS.fullmatch, names))
    order = np.argsort(group_indices, kind="stable")
    bounds, positions = np.searchsorted(group_indices[order], np.arange(group_count + 1)), np.argsort(order)
    batch_size = max(_MAX_VALUE_COUNT // max(len(order), 1), 1)
    summary: Table = {}
    for batch in (names[start : start + batch_size] for start in range(0, len(names), batch_size)):
        values, start = np.empty((len(batch), len(order))), 0
        for table in (table for image in images for table in image.read_table(batch)):
            rows = slice(start, start := start + len(table["id"]))
            for index, name in enumerate(batch):
                values[index, positions[rows]] = np.where(
                    is_cut[rows] & (name in sizes), np.nan, get_numbers(table, name)
                )
        statistics = np.zeros((len(_QUANTILES) + 1, len(batch), group_count))
        for group in range(group_count):
            statistics[..., group] = _compute_statistics(values[:, bounds[group] : bounds[group + 1]])
        del values  # before the next batch is allocated
        for index, name in enumerate(batch):
            prefixes = [*_QUANTILES, "mean"] if name in derived else _QUANTILES
            summary |= {f"{prefix}_{name}": statistics[row, index] for row, prefix in enumerate(prefixes)}
    return summary


def summarise_groups(images: Sequence[ImageData], group_by: Sequence[str], rules: Rules) -> Table:
    """Return the columns of summary.csv, with one row for each combination of the `group_by` columns."""
    count_columns = (name for image in images for name in image.rows[0] if name.startswith("count_"))
    class_names = rules.class_names or list(dict.fromkeys(name.removeprefix("count_") for name in count_columns))
    groups, parts = _Groups(group_by), [np.zeros((3, 0), np.int64)]
    columns = {"t", "z", *_EDGE_COLUMNS, *(("class", "class_name") if class_names else ())}
    columns |= {REGION_COLUMN} & set(group_by)
    for image_index, image in enumerate(images):
        for row_index in range(len(image.rows)):
            for region_name in image.region_names or [None]:
                groups.add_member(image, image_index, row_index, region_name)
        for table in image.read_table(columns):
            is_cut = np.any([get_numbers(table, name) > 0 for name in _EDGE_COLUMNS], 0)
            indices = groups.assign_objects(image, image_index, table)
            parts.append(np.stack([indices, _find_class_indices(table, class_names), is_cut]))
    group_indices, class_indices, is_cut = np.concatenate(parts, 1)
    keys = list(groups.indices)

    def count_objects(is_counted: np.ndarray | bool) -> np.ndarray:
        return np.bincount(group_indices[is_counted & (group_indices >= 0)], minlength=len(keys))

    members = [groups.members[index] for index in range(len(keys))]
    summary = {"images": np.array([len({image for image, _ in group}) for group in members], np.int64)}
    summary |= {"objects": count_objects(True), "objects_touching_edge": count_objects(is_cut > 0)}
    if REGION_COLUMN not in group_by and any("divisions" in image.rows[0] for image in images):
        summary["divisions"] = np.array(
            [sum(images[image].rows[row].get("divisions", 0) for image, row in group) for group in members], np.int64
        )
    for index, name in enumerate(class_names):
        is_undetermined = name in rules.undetermined_classes
        counts = np.full(len(keys), np.nan) if is_undetermined else count_objects(class_indices == index)
        summary[f"count_{name}"] = counts
        summary[f"fraction_{name}"] = counts / np.where(summary["objects"], summary["objects"], np.nan)
    summary |= {name: np.full(len(keys), value, np.float64) for name, value in rules.threshold_columns.items()}
    summary |= _summarise_measurements(images, rules, group_indices, is_cut > 0, len(keys))
    # A statistic that is named like a group column gets a suffix.
    summary = {f"{name}_in_group" if name in group_by else name: column for name, column in summary.items()}
    key_columns = {name: np.array([key[index] for key in keys], object) for index, name in enumerate(group_by)}
    order = sorted(range(len(keys)), key=lambda index: _get_sort_key(keys[index]))
    return {name: column[order] for name, column in (key_columns | summary).items()}
