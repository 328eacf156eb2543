"""One-time migration of the first release's cells.csv, which has no output record."""

import csv
import itertools
from dataclasses import replace
from pathlib import Path

from cpn.io.manifest import OutputRecord, OutputSpec
from cpn.io.migrations.records import adopt_legacy_files
from cpn.io.output_directory import MANIFEST_DIRECTORY, OutputDirectory
from cpn.io.signatures import MISSING_SIGNATURE


def _get_nonempty_values(row: dict[str, str]) -> dict[str, str]:
    return {column: value for column, value in row.items() if value and column != "image"}


def _matches_image_tables(path: Path) -> bool:
    """Return whether cells.csv equals the concatenated per-image tables, which means that it was not edited."""
    try:
        with path.open(encoding="utf-8", newline="") as file:
            for image, rows in itertools.groupby(csv.DictReader(file), lambda row: row["image"]):
                table_path = path.with_name(image + "_cells.csv")
                if not table_path.exists():
                    table_path = table_path.with_name(table_path.name.removeprefix("'"))
                with table_path.open(encoding="utf-8", newline="") as table_file:
                    pairs = zip(rows, csv.DictReader(table_file), strict=True)
                    if any(_get_nonempty_values(row) != _get_nonempty_values(other) for row, other in pairs):
                        return False
    except (OSError, ValueError, KeyError, csv.Error):
        return False
    return True


def migrate_job_table_record(directory: OutputDirectory, name: str) -> dict[str, OutputRecord]:
    """Create a record for the first release's cells.csv, which only an empty marker file identified as cpn output."""
    if (
        not (directory.path / MANIFEST_DIRECTORY / name).is_file()
        or not (directory.path / name).is_file()
        or directory.load_record(name)
    ):
        return {}
    record = adopt_legacy_files(directory, OutputSpec(name, (name,)), {name: False})
    if not _matches_image_tables(directory.path / name):
        record = replace(record, files={name: replace(record.files[name], stamp=MISSING_SIGNATURE)})
    return {name: record}
