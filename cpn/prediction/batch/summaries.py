"""The summary files of an output directory, across all its jobs: the combined tables, the report and the provenance."""

import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cpn.io.annotations.classes import get_class_name
from cpn.io.images.stack import open_image
from cpn.io.manifest import OutputPlan, OutputRecord, OutputSpec
from cpn.io.migrations.results import migrate_job_table_record
from cpn.io.output_directory import OutputDirectory
from cpn.io.signatures import MISSING_SIGNATURE, get_file_signature, hash_value
from cpn.measurement import provenance
from cpn.measurement.analysis.expressions import parse_number
from cpn.measurement.analysis.groups import REGION_COLUMN, ImageData, summarise_groups
from cpn.measurement.analysis.rules import Rules
from cpn.measurement.image_rows import summarise_sizes
from cpn.measurement.tables import Table, write_tables
from cpn.measurement.writers import SUFFIXES
from cpn.prediction.batch import charts, consistency, report
from cpn.prediction.batch.inputs import get_series_index
from cpn.prediction.batch.stored_tables import (
    IMAGE_COLUMNS_NOTE_KEY,
    StoredTable,
    describe_rules,
    find_readable_tables,
    get_pattern_columns,
    get_stored_rows,
    read_table,
    write_combined_table,
)
from cpn.utils.errors import InputError, format_list
from cpn.utils.files import sanitize_text, write_csv

log = logging.getLogger(__name__)
CELLS_FILENAME, IMAGES_FILENAME, GROUPS_FILENAME = "cells.csv", "images.csv", "summary.csv"
#: The tables that only some jobs write, each with the per-image format that it concatenates.
_OPTIONAL_TABLES = {"parents.csv": "parents", "regions.csv": "regions"}
SUMMARY_FILES = (
    CELLS_FILENAME,
    IMAGES_FILENAME,
    GROUPS_FILENAME,
    provenance.PROVENANCE_FILENAME,
    report.REPORT_FILENAME,
    *_OPTIONAL_TABLES,
)
#: User scripts rely on these columns coming first, even if only some images have them.
_FIRST_COLUMNS = re.compile(
    r"id|class|(x|y|area|perimeter|major_axis|minor_axis)(_um2?)?|touches_edge|score|uncertainty|mean_.*", re.DOTALL
)
_COUNT_COLUMNS = re.compile(r"image|t|z|count(_.*)?|median_(area|volume)(_um\d)?|coverage", re.DOTALL)


def _format_source(record: OutputRecord) -> str:
    """Return the image's current location, as written to the `source` column."""
    series = get_series_index(record)
    return "".join(record.sources[:1]) + ("" if series is None else f"#{series}")


def _get_cell_class(cell: Mapping[str, str]) -> str:
    return cell.get("class_name", f"Class {cell.get('class')}")


def _fill_class_counts(rows: Sequence[dict[str, Any]]) -> None:
    """Give the measured `rows` of images.csv a count for each class that only other images have."""
    columns = dict.fromkeys(column for row in rows for column in row if column.startswith("count_"))
    default_column = f"count_{get_class_name(1, ())}"
    for row in (row for row in rows if row.get("count") is not None):
        if default_column in columns and not any(column in row for column in columns):
            row[default_column] = row["count"]
        if not row["count"] or any(column in row for column in columns):
            row |= {column: 0 for column in columns if column not in row}


def _recount_rows(rows: list[dict[str, Any]], path: Path) -> list[dict[str, Any]]:
    """Recompute the counts and medians in `rows` from the edited table at `path`. The coverage becomes unknown."""
    header, *lines = read_table(path)
    axes = [axis for axis in "tz" if len({row.get(axis) for row in rows}) > 1]
    cells_by_plane = defaultdict(list)
    for cell in (dict(zip(header, line, strict=True)) for line in lines):
        cells_by_plane[tuple(parse_number(cell.get(axis)) for axis in axes)].append(cell)
    recounted = []
    for row in rows:
        cells = cells_by_plane[tuple(row[axis] for axis in axes)]
        updates: dict[str, Any] = {"count": len(cells), "coverage": None}
        for column in row:
            statistic, _, name = column.partition("_")
            if statistic == "count" and name and row[column] is not None:
                updates[column] = sum(_get_cell_class(cell) == sanitize_text(name) for cell in cells)
            elif statistic == "median":
                values = [value for cell in cells if math.isfinite(value := parse_number(cell.get(name)))]
                updates[column] = float(np.median(values)) if values else None
        recounted.append(row | updates)
    return recounted


def _list_columns(tables: Mapping[str, StoredTable]) -> list[str]:
    return list(dict.fromkeys(column for table in tables.values() for column in table.header))


def _add_rule_columns(rows: list[dict[str, Any]], record: OutputRecord) -> list[dict[str, Any]]:
    """Add the thresholds to an image's `rows`, and replace the counts of learnt classes by those of classes by rule."""
    rule_rows = get_stored_rows(record, IMAGE_COLUMNS_NOTE_KEY)
    if rule_rows is None or len(rule_rows) != len(rows):
        return rows
    is_classified = any(column.startswith("count_") for column in rule_rows[0])
    return [
        {column: value for column, value in row.items() if not (is_classified and column.startswith("count_"))} | added
        for row, added in zip(rows, rule_rows, strict=True)
    ]


class SummaryWriter:
    """Writes the summary files. Their records are separate from those of the images, but share the same lock."""

    def __init__(
        self,
        result_directory: OutputDirectory,
        with_tables: bool,
        rules: Rules | None = None,
        group_by: Sequence[str] = (),
    ) -> None:
        self.rules, self.group_by = rules or Rules(), list(dict.fromkeys(group_by))
        #: The analysis options and their thresholds; empty if there are none.
        self._analysis_state = list(filter(None, [describe_rules(self.rules, "csv"), self.group_by]))
        self._group_summary: Table | None = None
        self.result_directory, self.summary_directory = result_directory, replace(result_directory, command="summaries")
        self.files = (
            (CELLS_FILENAME, IMAGES_FILENAME, provenance.PROVENANCE_FILENAME)
            if with_tables
            else (provenance.PROVENANCE_FILENAME,)
        )

    def _get_table_path(self, name: str, output_format: str = "csv") -> Path:
        return self.result_directory.path / (name + SUFFIXES[output_format])

    def _compute_tables_digest(self, records: dict[str, OutputRecord]) -> str:
        names = (name for name, record in records.items() if name + SUFFIXES["csv"] in record.get_current_files())
        signatures = (
            (name, get_file_signature(f"{self.result_directory.path}/{name}{SUFFIXES['csv']}")) for name in names
        )
        return hash_value(
            [(name, tuple(signature)) for name, signature in signatures if signature != MISSING_SIGNATURE]
        )

    def _find_stale_tables(self, records: dict[str, OutputRecord]) -> list[Path]:
        """Return the combined tables of a previous job that this job invalidates without rewriting them."""
        previous_record = None if CELLS_FILENAME in self.files else self.summary_directory.load_record(CELLS_FILENAME)
        if (
            previous_record is None
            or CELLS_FILENAME not in previous_record.files
            or previous_record.files[CELLS_FILENAME].settings == self._compute_tables_digest(records)
        ):
            return []
        return [
            path for file in (CELLS_FILENAME, IMAGES_FILENAME) if (path := self.summary_directory.path / file).exists()
        ]

    def _build_output_specs(self, records: dict[str, OutputRecord] | None) -> list[OutputSpec]:
        """Return the output specs of the summary files. `records` is None while results are still pending."""
        if records is None:
            return [OutputSpec(file, (file,), settings="unknown") for file in self.files]
        tables_digest = self._compute_tables_digest(records) if CELLS_FILENAME in self.files else ""
        settings_digest = hash_value(
            [(name, sorted({e.settings for e in record.files.values()})) for name, record in records.items()]
        )
        moved = [
            (name, _format_source(r))
            for name, r in records.items()
            if _format_source(r) != r.notes.get("key", _format_source(r))
        ]
        settings = {
            provenance.PROVENANCE_FILENAME: hash_value((settings_digest, self._analysis_state))
            if self._analysis_state
            else settings_digest,
            CELLS_FILENAME: tables_digest,
            IMAGES_FILENAME: hash_value((tables_digest, moved)) if moved else tables_digest,
        }
        return [OutputSpec(file, (file,), settings=settings[file]) for file in self.files]

    def _plan_outputs(self, records: dict[str, OutputRecord] | None) -> OutputPlan:
        updated = (
            migrate_job_table_record(self.summary_directory, CELLS_FILENAME) if CELLS_FILENAME in self.files else {}
        )
        return self.summary_directory.create_plan(self._build_output_specs(records), updated=updated)

    def check_writable(self, records: dict[str, OutputRecord], has_pending_results: bool) -> None:
        """Raise `InputError` now if the summary files could not be written at the end of the job.

        Otherwise save migrated records, which are derived from per-image tables that the job may replace.
        """
        provenance.read_provenance(self.summary_directory.path)
        plan = self._plan_outputs(None if has_pending_results else records)
        if plan.updated:
            self.summary_directory.begin_job(OutputPlan(updated=plan.updated))

    def _find_tables(self, records: dict[str, OutputRecord], output_format: str = "csv") -> dict[str, StoredTable]:
        tables, errors = find_readable_tables(self.result_directory.path, records, output_format)
        if errors:
            combined_name = SUFFIXES[output_format].removeprefix("_")
            log.warning(
                "These tables are excluded from %s. Delete them, and predict again:%s",
                combined_name,
                format_list(errors),
            )
        return tables

    def _write_cells_table(self, path: Path, _: dict[str, OutputRecord], tables: Mapping[str, StoredTable]) -> None:
        columns = sorted(_list_columns(tables), key=lambda column: not _FIRST_COLUMNS.fullmatch(column))
        write_combined_table(path, tables.values(), columns)

    def _get_image_rows(self, name: str, record: OutputRecord) -> list[dict[str, Any]]:
        """Return the images.csv rows of an image that has a table."""
        if (rows := get_stored_rows(record, "rows")) is not None:
            rows = _add_rule_columns(rows, record)
            unchanged = self.result_directory.is_unmodified(record, self._get_table_path(name).name)
            return rows if unchanged else _recount_rows(rows, self._get_table_path(name))
        header, *cells = read_table(self._get_table_path(name))  # records of format 1 have no rows
        try:
            areas = np.array([float(cell[header.index("area")]) for cell in cells])
            rows = [summarise_sizes(areas, open_image(Path(record.sources[0])))]
        except (InputError, ValueError, IndexError):
            rows = [{"count": len(cells)}]
        return _add_rule_columns(rows, record)

    def _collect_rows(
        self, records: dict[str, OutputRecord], tables: Mapping[str, StoredTable], for_report: bool
    ) -> dict[str, list[dict[str, Any]]]:
        """Return the rows of images.csv by image name. With `for_report`, also include images without tables."""
        rows = {}
        for name, record in records.items():
            counts = (
                get_stored_rows(record, "counts")
                if for_report and not record.notes.get(IMAGE_COLUMNS_NOTE_KEY)
                else None
            )
            if counts is None and name in tables:
                rows[name] = self._get_image_rows(name, record)
            elif for_report and any(
                os.path.exists(f"{self.summary_directory.path}/{file}") for file in record.get_current_files()
            ):
                rows[name] = counts or get_stored_rows(record, "rows") or []
        rows = {name: list(map(dict, image_rows)) for name, image_rows in rows.items()}
        _fill_class_counts([row for image_rows in rows.values() for row in image_rows])
        for name, codes in consistency.find_outliers(records).items():
            if name in rows:
                rows[name] = [
                    row | {"warnings": list(dict.fromkeys([*(row.get("warnings") or ()), *codes]))}
                    for row in rows[name]
                ]
        return rows

    def _collect_table_rows(
        self, records: dict[str, OutputRecord], tables: Mapping[str, StoredTable]
    ) -> dict[str, list[dict[str, Any]]]:
        return {
            name: [{"image": name} | row | {"source": _format_source(records[name])} for row in rows]
            for name, rows in self._collect_rows(records, tables, for_report=False).items()
        }

    def _summarise_groups(self, records: dict[str, OutputRecord], tables: Mapping[str, StoredTable]) -> Table:
        """Return the table of summary.csv, which the report shares."""
        if self._group_summary is None:
            regions, images = {}, []
            if REGION_COLUMN in self.group_by:
                regions = find_readable_tables(self.result_directory.path, records, "regions")[0]
            for name, rows in self._collect_table_rows(records, tables).items():
                table, region_parts = (
                    tables[name],
                    regions[name].read_columns([REGION_COLUMN]) if name in regions else (),
                )
                region_names = [region for part in region_parts for region in part.get(REGION_COLUMN, ())]
                columns = [column for column in table.header if column not in table.text_columns]
                images.append(ImageData(rows, list(dict.fromkeys(region_names)), columns, table.read_columns))
            self._group_summary = summarise_groups(images, self.group_by, self.rules)
        return self._group_summary

    def _write_group_summary(
        self, path: Path, records: dict[str, OutputRecord], tables: Mapping[str, StoredTable]
    ) -> None:
        """Write summary.csv. Without `group_by` nothing is written, which removes the file of a previous job."""
        if self.group_by:
            write_tables(path, [self._summarise_groups(records, tables)])

    def _plan_group_summary(self, records: dict[str, OutputRecord]) -> list[OutputSpec]:
        has_summary = self.group_by or self.summary_directory.load_record(GROUPS_FILENAME)
        if CELLS_FILENAME not in self.files or not has_summary:
            return []
        sources = list(map(_format_source, records.values()))
        settings = hash_value((self._compute_tables_digest(records), sources, self._analysis_state))
        return self._plan_optional_output(OutputSpec(GROUPS_FILENAME, (GROUPS_FILENAME,), settings=settings))

    def _write_images_table(
        self, path: Path, records: dict[str, OutputRecord], tables: Mapping[str, StoredTable]
    ) -> None:
        rows = [row for image_rows in self._collect_table_rows(records, tables).values() for row in image_rows]
        columns = list(dict.fromkeys(["image", *(column for row in rows for column in row)]))
        # User scripts rely on the positions of the older columns: the counts, the scale, the pattern's groups and the
        # source.
        groups = {column for row in rows for column in get_pattern_columns(row)} | {"scale"}
        columns.sort(key=lambda name: (not (name in groups or _COUNT_COLUMNS.fullmatch(name)), name != "source"))
        cells = (
            ["; ".join(row.get(column) or ()) if column == "warnings" else row.get(column) for column in columns]
            for row in rows
        )
        write_csv(path, [columns, *([float(f"{v:.7}") if isinstance(v, float) else v for v in row] for row in cells)])

    def _write_provenance(self, path: Path, records: dict[str, OutputRecord], job: dict[str, Any]) -> dict[str, Any]:
        """Write the provenance file, and return the jobs that still have results in the directory."""
        images = defaultdict(list)
        for name, record in records.items():
            present = (
                entry
                for file, entry in record.get_current_files().items()
                if os.path.exists(f"{self.summary_directory.path}/{file}")
            )
            for settings in {entry.settings for entry in present}:
                images[settings].append(name)
        previous_record = self.summary_directory.load_record(provenance.PROVENANCE_FILENAME)
        previous_jobs = previous_record.notes.get("jobs") if previous_record else None
        jobs = (previous_jobs if isinstance(previous_jobs, dict) else {}) | job
        jobs = {key: value for key, value in jobs.items() if key in images and isinstance(value, dict)}
        path.write_text(provenance.format_provenance(jobs, images), encoding="utf-8", errors="replace")
        return jobs

    def _plan_optional_output(self, spec: OutputSpec) -> list[OutputSpec]:
        """Return `[spec]` if its file must be written. A file of that name that cpn did not write is kept, with a
        warning.
        """
        try:
            return self.summary_directory.create_plan([spec]).pending
        except InputError:
            log.warning(
                "%s: is not the %s that cpn wrote, so it is kept. For a new one, move it away or add --overwrite.",
                self.summary_directory.path / spec.name,
                "report" if spec.name == report.REPORT_FILENAME else "table",
            )
            return []

    def _write_optional_table(self, file: str, records: dict[str, OutputRecord]) -> None:
        """Concatenate the parent or region tables that were written together with their image's object table."""
        output_format, current = _OPTIONAL_TABLES[file], {}
        for name, record in records.items():
            table_entry, cells_entry = (
                record.files.get(name + SUFFIXES[table_format]) for table_format in (output_format, "csv")
            )
            if (
                table_entry
                and table_entry.stamp
                and (
                    cells_entry is None
                    or (table_entry.settings, table_entry.state) == (cells_entry.settings, cells_entry.state)
                )
            ):
                current[name] = record
        if current or self.summary_directory.load_record(file):
            settings = hash_value(
                [(name, tuple(get_file_signature(self._get_table_path(name, output_format)))) for name in current]
            )
            for spec in self._plan_optional_output(OutputSpec(file, (file,), settings=settings)):
                with self.summary_directory.stage_files(spec) as staging:
                    if tables := self._find_tables(current, output_format):
                        write_combined_table(staging / file, tables.values(), _list_columns(tables))

    def _plan_report(self, records: dict[str, OutputRecord]) -> list[OutputSpec]:
        """Return the output spec of the report, if it must be written."""
        report_state = [
            (name, _format_source(r), [(f, w.checksum) for f, w in r.get_current_files().items()])
            for name, r in records.items()
        ]
        spec = OutputSpec(
            report.REPORT_FILENAME,
            (report.REPORT_FILENAME,),
            settings=hash_value((report_state, self._compute_tables_digest(records), *self._analysis_state)),
        )
        return self._plan_optional_output(spec)

    def _write_report(self, path: Path, records: dict[str, OutputRecord], tables: Mapping[str, StoredTable]) -> None:
        rows = self._collect_rows(records, tables, for_report=True)
        images = [
            report.ReportEntry(n, _format_source(records[n]), rows[n], records[n].notes.get("preview")) for n in rows
        ]
        jobs = (provenance.read_provenance(self.summary_directory.path) or {}).get("jobs", ())
        models = list(dict.fromkeys(model["name"] for job in jobs for model in job["models"]))
        group_charts = None
        if self.group_by and tables:
            group_charts = charts.build_group_charts(self._summarise_groups(records, tables), self.group_by, self.rules)
        histograms = charts.build_histograms(self.rules, [table.read_measured_columns for table in tables.values()])
        report.write_report(path, self.summary_directory.path, images, models, group_charts, histograms)

    def write(self, records: dict[str, OutputRecord], job: dict[str, Any]) -> None:
        """Write the summary files that are out of date. `job` maps the digest of the settings to the
        job's provenance.
        """
        plan = self._plan_outputs(records)
        self.summary_directory.begin_job(replace(plan, stale=self._find_stale_tables(records)))
        pending = plan.pending + self._plan_group_summary(records) + self._plan_report(records)
        tables = (
            self._find_tables(records) if any(spec.name != provenance.PROVENANCE_FILENAME for spec in pending) else {}
        )
        writers: dict[str, Callable[[Path, dict[str, OutputRecord], Mapping[str, StoredTable]], None]] = {
            CELLS_FILENAME: self._write_cells_table,
            GROUPS_FILENAME: self._write_group_summary,
            IMAGES_FILENAME: self._write_images_table,
            report.REPORT_FILENAME: self._write_report,
        }
        for spec in pending:
            notes: dict[str, Any] = {}
            with self.summary_directory.stage_files(spec, notes) as staging:
                if spec.name == provenance.PROVENANCE_FILENAME:
                    notes["jobs"] = self._write_provenance(staging / spec.name, records, job)
                else:
                    writers[spec.name](staging / spec.name, records, tables)
        for file in _OPTIONAL_TABLES if CELLS_FILENAME in self.files else ():
            self._write_optional_table(file, records)
