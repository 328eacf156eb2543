"""Reader of CSV files exported from spreadsheets: any common separator, title lines, blank rows and padded cells."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from cpn.utils.errors import InputError
from cpn.utils.files import read_text

MAX_BYTES = 2**30
_MAX_HEADER_LINE = 50


def _normalize_column_name(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).casefold()


def _find_header(first_lines: list[str], required: Sequence[str]) -> tuple[int, str] | None:
    """Return the zero-based line index and separator of the header. `csv.Sniffer` is misled by a comma in a name."""
    required_keys = set(map(_normalize_column_name, required))
    for index, line in enumerate(first_lines):
        for separator in ",;\t|":
            if required_keys <= set(map(_normalize_column_name, line.split(separator))):
                return index, separator
    return None


def _parse_rows(path: Path, text: str, lines_before: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Parse `text`, and yield each row with the number of its first line."""
    unpadded = re.sub(rf'" +(?={re.escape(separator)}|$)', '"', text, flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(unpadded), delimiter=separator, skipinitialspace=True, strict=True)
    line = lines_before + 1
    try:
        for row in reader:
            # Two unbalanced quotes merge all rows between them into one cell.
            quoted_separators = sum(cell.count(separator) for cell in row if "\n" in cell)
            if quoted_separators >= max(len(row) - 1, 1):
                raise csv.Error
            yield line, row
            line = lines_before + reader.line_num + 1
    except csv.Error:
        raise InputError(
            f'{path}, line {line}: a quote (") is not closed where its cell ends. Close or remove it.'
        ) from None


def read_table(
    path: Path, required: Sequence[str], optional: Sequence[str] = (), advice: str = "Add one."
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield (line number, cells by column) for each row after the header, the first line with the `required` names.

    `advice` is appended to the error message for a missing header.
    """
    text = unicodedata.normalize("NFC", read_text(path, MAX_BYTES))
    csv.field_size_limit(MAX_BYTES)
    first_lines = text.split("\n", _MAX_HEADER_LINE)[:_MAX_HEADER_LINE]
    if (header_info := _find_header(first_lines, required)) is None:
        raise InputError(
            f'{path}: no header with the columns {", ".join(required)}; it starts with "{first_lines[0][:80]}". '
            f"{advice}"
        )
    header_index, separator = header_info
    rows = _parse_rows(path, text.split("\n", header_index)[header_index], header_index, separator)
    header = [_normalize_column_name(cell) for cell in next(rows)[1]]
    for name in (*required, *optional):
        if header.count(_normalize_column_name(name)) > 1:
            raise InputError(f'{path}: the column "{name}" appears twice. Keep one.')
        if name in required and _normalize_column_name(name) not in header:
            raise InputError(f'{path}, line {header_index + 1}: quotes hide the column "{name}". Remove them.')
    column_indices = {
        name: header.index(_normalize_column_name(name))
        for name in (*required, *optional)
        if _normalize_column_name(name) in header
    }
    for line, row in rows:
        if not "".join(row).strip() or [_normalize_column_name(cell) for cell in row] == header:
            continue
        if "".join(row[len(header) :]).strip():
            raise InputError(
                f"{path}, line {line}: has more cells than the header. Quote cells that contain {separator!r}."
            )
        yield line, {name: row[index].strip() if index < len(row) else "" for name, index in column_indices.items()}


def parse_integer(text: object) -> int | None:
    """Parse `12`, or the spreadsheet forms `12.0` and `1.2E+01`. Return None for anything else."""
    text = unicodedata.normalize("NFKC", str(text))  # such as full-width digits
    if match := re.fullmatch(r"\s*([0-9]{1,18})([.,]0{0,2}|\.0{4,})?\s*", text):
        return int(match[1])
    exponent = re.fullmatch(r"\s*[0-9](\.[0-9]+)?[eE]\+?0?[0-9]\s*", text)
    return int(float(exponent[0])) if exponent and float(exponent[0]).is_integer() else None
