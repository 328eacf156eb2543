"""Column-wise reading and rewriting of cpn's own CSV tables, in blocks of rows.

These files have one row per line and no padding. The `csv` module would need minutes for a million objects.
"""

import csv
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import BinaryIO

import numpy as np

from cpn.measurement.analysis.expressions import parse_number
from cpn.measurement.tables import Table, format_column
from cpn.ops.jit import jit

_BLOCK_BYTES = 2**23
_COMMA, _NEWLINE, _QUOTE, _MINUS, _POINT, _ZERO = b',\n"-.0'
#: A mantissa of up to 15 digits and these powers of ten are exact in float64, so their quotient is correctly rounded.
_MAX_DIGITS = 15
_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(_MAX_DIGITS + 1)])


@jit
def _find_field_starts(data: np.ndarray, starts: np.ndarray) -> int:
    """Store the offset after each unquoted delimiter in `starts[1:]`, and return the number of fields."""
    field_count, is_quoted = 0, False
    for offset in range(len(data)):
        byte = data[offset]
        is_quoted ^= byte == _QUOTE
        starts[field_count + 1] = offset + 1
        field_count += ((byte == _COMMA) | (byte == _NEWLINE)) & (not is_quoted)
    return field_count


@jit
def _parse_decimals(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, values: np.ndarray) -> None:
    """Parse plain decimals into `values`. An empty field is NaN, and any other field is infinite."""
    for index in range(len(starts)):
        start, end = starts[index], ends[index]
        is_negative = data[start] == _MINUS
        mantissa, digit_count, point_offset, is_plain = 0, 0, end - 1, True
        for offset in range(start + is_negative, end):
            if _ZERO <= data[offset] <= _ZERO + 9:
                mantissa, digit_count = 10 * mantissa + (data[offset] - _ZERO), digit_count + 1
            elif data[offset] == _POINT and point_offset == end - 1:
                point_offset = offset
            else:
                is_plain = False
        if is_plain and 0 < digit_count <= _MAX_DIGITS:
            values[index] = (-mantissa if is_negative else mantissa) / _POWERS_OF_TEN[end - 1 - point_offset]
        else:
            values[index] = np.nan if start == end else np.inf


@jit
def _join_fields(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, output: np.ndarray) -> None:
    """Copy the rows x columns fields of `data` to `output`, with delimiters."""
    position = 0
    for row in range(starts.shape[0]):
        for column in range(starts.shape[1]):
            for offset in range(starts[row, column], ends[row, column]):
                output[position] = data[offset]
                position += 1
            output[position] = _COMMA
            position += 1
        output[position - 1] = _NEWLINE


@lru_cache(4096)
def _decode_field(field: bytes) -> str | None:
    text = field.decode(errors="replace")
    return text[1:-1].replace('""', '"') if text.startswith('"') else text or None


class CsvBlock:
    """Complete lines of a CSV file, and the offsets of their fields."""

    def __init__(self, column_count: int, content: bytes) -> None:
        self._content, self._data = content, np.frombuffer(content, np.uint8)
        offsets = np.zeros(len(content) + 2, np.int32)
        offsets = offsets[: _find_field_starts(self._data, offsets) + 1]
        #: rows x columns
        self._starts, self._ends = offsets[:-1].reshape(-1, column_count), (offsets[1:] - 1).reshape(-1, column_count)

    def __len__(self) -> int:
        return len(self._starts)

    def read_numbers(self, index: int) -> np.ndarray:
        starts, ends, values = self._starts[:, index].copy(), self._ends[:, index].copy(), np.empty(len(self._starts))
        _parse_decimals(self._data, starts, ends, values)
        for row in np.flatnonzero(np.isinf(values)).tolist():
            values[row] = parse_number(_decode_field(self._content[starts[row] : ends[row]]))
        return values

    def read_text(self, index: int) -> np.ndarray:
        bounds = zip(self._starts[:, index].tolist(), self._ends[:, index].tolist(), strict=True)
        return np.array([_decode_field(self._content[start:end]) for start, end in bounds], object)

    def read_columns(self, indices: dict[str, int], text_columns: Collection[str]) -> Table:
        """Return the columns at `indices`, by name: `text_columns` as objects, and the others as float64."""
        return {
            name: self.read_text(index) if name in text_columns else self.read_numbers(index)
            for name, index in indices.items()
        }

    def format_rows(self, columns: Sequence[int | np.ndarray]) -> bytes:
        """Return CSV lines with `columns`, each the index of a column to copy, or new values."""
        content, all_starts, all_ends = self._content, [], []
        for column in columns:
            if isinstance(column, int):
                starts, ends = self._starts[:, column], self._ends[:, column]
            else:
                template, values = format_column(column)
                lines = "".join(map((template + "\n").format, values)).encode(errors="replace")
                block = CsvBlock(1, lines)
                starts, ends = block._starts[:, 0] + len(content), block._ends[:, 0] + len(content)
                content += lines
            all_starts.append(starts)
            all_ends.append(ends)
        starts, ends = np.stack(all_starts, 1), np.stack(all_ends, 1)
        output = np.empty(int((ends - starts).sum()) + starts.size, np.uint8)
        _join_fields(np.frombuffer(content, np.uint8), starts, ends, output)
        return output.tobytes()


def read_header(file: BinaryIO) -> list[str]:
    return next(csv.reader([file.readline().decode(errors="replace")]))


def iter_csv_blocks(file: BinaryIO, column_count: int) -> Iterator[CsvBlock]:
    """Yield the remaining rows of `file` in at least one block."""
    yield CsvBlock(column_count, file.read(_BLOCK_BYTES) + file.readline())
    while content := file.read(_BLOCK_BYTES):
        yield CsvBlock(column_count, content + file.readline())
