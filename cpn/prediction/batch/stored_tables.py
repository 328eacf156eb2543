"""The per-image tables of an output directory, and the state of the rules that each file was written with."""

import csv
import io
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from cpn.io.manifest import OutputRecord
from cpn.measurement.analysis.csv_blocks import CsvBlock, iter_csv_blocks, read_header
from cpn.measurement.analysis.expressions import parse_number
from cpn.measurement.analysis.rules import ORIGINAL_CLASS_COLUMNS, TEXT_COLUMNS, Rules
from cpn.measurement.tables import Table
from cpn.measurement.writers import FORMATS, SUFFIXES
from cpn.utils.errors import InputError, summarize_error
from cpn.utils.files import format_csv_field

#: The formats that show classes on contours. They are rewritten from the cached contours and the table.
CONTOUR_FORMATS = ("rois", "geojson", "overlay")
#: The formats that store classes beside label images. Only their classes are rewritten, in a copy of the file.
LABEL_FORMATS = tuple(name for name, output_format in FORMATS.items() if output_format.write_classes)
OBJECT_FORMATS = (*CONTOUR_FORMATS, *LABEL_FORMATS)
RULE_FORMATS = ("csv", "regions", *OBJECT_FORMATS)
#: The note with the columns that the rules add to each images.csv row of an image.
IMAGE_COLUMNS_NOTE_KEY = "rule_columns"


def get_note_key(output_format: str) -> str:
    """Return the key of the note that has the `describe_rules` of an image's file in `output_format`."""
    return f"rules_{output_format}"


def describe_rules(rules: Rules, output_format: str) -> dict[str, Any] | None:
    """Return the state of `rules` that a file in `output_format` depends on, or None if they do not affect it."""
    if not (rules.classes or (rules.derived and output_format in ("csv", "geojson"))):
        return None
    return {
        "derive": [[rule.name, rule.definition] for rule in rules.derived],
        "classify": [rule.definition for rule in rules.classes],
        "thresholds": dict(rules.thresholds),
    }


def load_rules(record: OutputRecord) -> Rules:
    """Return the rules and thresholds with which the table of an image was written."""
    state = record.notes.get(get_note_key("csv")) or {"derive": [], "classify": [], "thresholds": {}}
    rules = Rules.parse([definition for _, definition in state["derive"]], state["classify"])
    return replace(rules, thresholds=state["thresholds"])


def _format_edited_field(field: str) -> str:
    try:
        float(field)
    except ValueError:
        return format_csv_field(field)
    return field.strip()


def format_header(names: Iterable[str]) -> bytes:
    return (",".join(map(format_csv_field, names)) + "\n").encode(errors="replace")


def read_table(path: Path) -> Iterator[list[str]]:
    """Yield the header and the rows of an image's table, which the user may have edited."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.reader(file, skipinitialspace=True, strict=True)
            header = next(rows, [])
            if not {"id", "count"} & set(header) or len(set(header)) < len(header):
                raise ValueError("its first line is not a comma-separated header")
            yield header
            key = "id" if "id" in header else "count"
            for row in rows:
                if not "".join(row).strip():  # a spreadsheet keeps the commas of a row that was cleared
                    continue
                if len(row) != len(header):
                    raise ValueError(f"line {rows.line_num} has {len(row)} fields instead of {len(header)}")
                if not math.isfinite(parse_number(row[header.index(key)])):
                    raise ValueError(f"line {rows.line_num} has no {key}; it may contain totals or units")
                yield row
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path}: cannot be read ({summarize_error(error)}).") from None


def get_stored_rows(record: OutputRecord, key: str) -> list[dict[str, Any]] | None:
    rows = record.notes.get(key)
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        return None
    # Previous releases stored the warning codes as one string.
    return [
        row | {"warnings": [code for code in codes.split("; ") if code]}
        if isinstance(codes := row.get("warnings"), str)
        else row
        for row in rows
    ]


def get_pattern_columns(row: dict[str, Any]) -> list[str]:
    """Return the columns of a stored images.csv `row` that come from the file name or the plate position."""
    columns = list(row)
    return columns[columns.index("scale") + 1 : columns.index("source")] if "scale" in row and "source" in row else []


@dataclass(frozen=True)
class StoredTable:
    """An image's table in an output directory."""

    directory: Path
    name: str
    record: OutputRecord
    output_format: str = "csv"

    @property
    def path(self) -> Path:
        return self.directory / (self.name + SUFFIXES[self.output_format])

    @cached_property
    def is_unmodified(self) -> bool:
        return self.record.files[self.path.name].matches_file(self.path)

    def open_file(self) -> BinaryIO:
        """Open the table in cpn's CSV dialect, to which an edited table is converted in memory."""
        if self.is_unmodified and self.record.files[self.path.name].checksum is not None:
            return self.path.open("rb")
        lines = (",".join(map(_format_edited_field, row)) + "\n" for row in read_table(self.path))
        return io.BytesIO("".join(lines).encode(errors="replace"))

    @cached_property
    def header(self) -> list[str]:
        with self.open_file() as file:
            return read_header(file)

    @cached_property
    def image_rows(self) -> list[dict[str, Any]]:
        """The images.csv rows that were stored when the image was measured."""
        return get_stored_rows(self.record, "rows") or [{}]

    @cached_property
    def text_columns(self) -> frozenset[str]:
        return TEXT_COLUMNS | set(get_pattern_columns(self.image_rows[0])) - {"t", "z"}

    @cached_property
    def measured_columns(self) -> dict[str, int | None]:
        """The index of each column that the table has without rules. None stands for a `class` of 1 in all rows."""
        state = self.record.notes.get(get_note_key("csv")) or {}
        indices: dict[str, int | None] = {name: index for index, name in enumerate(self.header)}
        for name, _ in state.get("derive", ()):
            indices.pop(name, None)
        if state.get("classify"):
            indices |= {name: indices.pop(original, None) for name, original in ORIGINAL_CLASS_COLUMNS.items()}
        return {name: index for name, index in indices.items() if index is not None or name == "class"}

    def iter_blocks(self) -> Iterator[CsvBlock]:
        with self.open_file() as file:
            yield from iter_csv_blocks(file, len(read_header(file)))

    def read_measured_block(self, block: CsvBlock, names: Collection[str]) -> Table:
        """Return `id`, `class` and the columns `names` of `block`, as they are without rules."""
        indices = {name: self.measured_columns.get(name) for name in ("id", "class", *names)}
        table = block.read_columns({name: i for name, i in indices.items() if i is not None}, self.text_columns)
        return table | {"class": np.nan_to_num(table.get("class", np.ones(len(table["id"])))).astype(np.int32)}

    def read_measured_columns(self, names: Collection[str]) -> Iterator[Table]:
        return (self.read_measured_block(block, names) for block in self.iter_blocks())

    def read_columns(self, names: Collection[str]) -> Iterator[Table]:
        """Yield `id` and the columns `names` that the file has, block by block."""
        indices = {name: index for index, name in enumerate(self.header) if name in names or name == "id"}
        return (block.read_columns(indices, self.text_columns) for block in self.iter_blocks())


def find_readable_tables(
    directory: Path, records: Mapping[str, OutputRecord], output_format: str = "csv"
) -> tuple[dict[str, StoredTable], list[InputError]]:
    """Return the current and readable tables by image name, and an error for each unreadable one."""
    tables, errors = {}, []
    for name, record in records.items():
        table = StoredTable(directory, name, record, output_format)
        if (entry := record.get_current_files().get(table.path.name)) and table.path.exists():
            try:
                # A killed job may have left the table of the image's previous version.
                if (table.is_unmodified or not entry.is_pending(table.path)) and table.header:
                    tables[name] = table
            except InputError as error:
                errors.append(error)
    return tables, errors


def write_combined_table(path: Path, tables: Collection[StoredTable], columns: list[str]) -> None:
    """Write the `columns` of all `tables` to one CSV file, after a column with the image name."""
    with path.open("wb") as output:
        output.write(format_header(["image", *columns]))
        for table in tables:
            prefix = (format_csv_field(table.name) + ",").encode(errors="replace")
            if table.header == columns:
                with table.open_file() as lines:
                    next(lines)
                    output.writelines(prefix + line for line in lines)
                continue
            indices = {name: index for index, name in enumerate(table.header)}
            for block in table.iter_blocks():
                lines_text = block.format_rows([indices.get(name, np.full(len(block), None)) for name in columns])
                output.writelines(prefix + line for line in io.BytesIO(lines_text))
