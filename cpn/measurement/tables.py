"""Column tables and their CSV serialisation. Floats have seven significant digits, and missing values are empty."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from cpn.utils.errors import InputError
from cpn.utils.files import format_csv_field, write_rows

Table = dict[str, np.ndarray]


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """Concatenate the rows of tables that have the same columns."""
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def check_column_conflicts(added_columns: Iterable[str], result_columns: Collection[str]) -> None:
    """Raise `InputError` if a `--pattern` group in `added_columns` would replace one of `result_columns`."""
    for name in added_columns:
        if name in result_columns:
            raise InputError(f'--pattern: the column "{name}" is part of the results. Rename the group.')


def iter_index_chunks(count: int, length: int = 4096) -> Iterator[np.ndarray]:
    """Yield the indices below `count` in chunks of `length`."""
    for start in range(0, count, length):
        yield np.arange(start, min(start + length, count))


def select_numeric_columns(table: Table) -> Table:
    """Return `table` without its text columns."""
    return {name: column for name, column in table.items() if column.dtype.kind in "biuf"}


def round_significant(values: np.ndarray) -> np.ndarray:
    """Round `values` to seven significant digits."""
    values = values.astype(np.float64)
    with np.errstate(all="ignore"):
        digits = (6 - np.floor(np.log10(np.abs(values)))).clip(-300, 300)
        factor = 10.0 ** np.abs(digits)
        return np.where(digits >= 0, np.rint(values * factor) / factor, np.rint(values / factor) * factor)


def to_row_dicts(table: Table, indices: np.ndarray) -> list[dict[str, Any]]:
    """Return the rows at `indices` as dicts of Python values, with None for non-finite numbers."""
    if not table:
        return [{} for _ in indices]
    columns = []
    for column in table.values():
        values = column[indices]
        if values.dtype.kind == "f":
            values = np.where(np.isfinite(values), round_significant(values).astype(object), np.array(None))
        columns.append(values.tolist())
    return [dict(zip(table, row, strict=True)) for row in zip(*columns, strict=True)]


def format_column(values: np.ndarray) -> tuple[str, list[Any]]:
    """Return the format string for a column's CSV field, and the value to format in each row."""
    if values.dtype.kind in "iu":
        return "{}", values.tolist()
    if values.dtype.kind != "f":
        quote = lru_cache(None)(format_csv_field)
        return "{}", ["" if value is None else quote(str(value)) for value in values.tolist()]
    finite = np.isfinite(values)
    if finite.all():
        return "{:.7}", values.tolist()
    return "{}", [
        f"{value:.7}" if is_finite else "" for value, is_finite in zip(values.tolist(), finite.tolist(), strict=True)
    ]


def write_tables(path: Path, parts: Iterable[Table]) -> None:
    """Write tables with the same columns to one CSV file. Each row is one line, regardless of its text."""
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        for index, table in enumerate(parts):
            if index == 0:
                write_rows(file, [list(table)])
            for indices in iter_index_chunks(len(next(iter(table.values())))):
                formats, columns = zip(*(format_column(column[indices]) for column in table.values()), strict=True)
                file.writelines(map((",".join(formats) + "\n").format, *columns))
