"""The second stage of a batch job, which applies `derive` and `classify` to the stored tables without the network.

It follows the segmentation of all images, since an automatic threshold depends on all of them. With rules, the first
stage therefore leaves the files that show classes on contours to this stage, which reads the cached contours.
"""

import logging
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from cpn.distributed.context import Context, map_in_threads
from cpn.io.manifest import OutputRecord, OutputSpec, WrittenFile
from cpn.io.output_directory import OutputDirectory
from cpn.io.signatures import get_file_signature
from cpn.measurement.analysis.groups import build_class_counts
from cpn.measurement.analysis.rules import Rules, has_original_classes
from cpn.measurement.result import AnalysedTable, Result
from cpn.measurement.tables import Table, concatenate_tables
from cpn.measurement.writers import FORMATS, SUFFIXES
from cpn.prediction.batch import object_cache
from cpn.prediction.batch.stored_tables import (
    IMAGE_COLUMNS_NOTE_KEY,
    OBJECT_FORMATS,
    RULE_FORMATS,
    StoredTable,
    describe_rules,
    format_header,
    get_note_key,
)
from cpn.utils.errors import InputError, format_list

log = logging.getLogger(__name__)
#: The columns of a region table that precede its class counts.
_REGION_COLUMNS = ("region_name", "count", "area", "area_um2", "density_per_mm2")
#: Images are processed concurrently unless a table is larger than this.
_MAX_CONCURRENT_TABLE_BYTES = 2**23


def _get_version(entry: WrittenFile) -> tuple[str, str | None]:
    return entry.settings, entry.state


def can_rewrite(directory: Path, name: str, record: OutputRecord, output_format: str, uses_model: bool) -> bool:
    """Return whether an image's file can be written with other rules from its table and its cached data."""
    table = record.get_current_files().get(name + SUFFIXES["csv"])
    if table is None or not table.matches_file(directory / (name + SUFFIXES["csv"])):
        return False
    if output_format == "regions":
        return object_cache.is_cached(directory, name, "regions", record, *_get_version(table))
    needs_contours = uses_model and output_format != "csv"
    return not needs_contours or object_cache.is_cached(directory, name, "contours", record, *_get_version(table))


def has_other_definitions(record: OutputRecord, rules: Rules, output_format: str) -> bool:
    """Return whether a file was written with other rules than `rules`, whose thresholds are not estimated yet."""
    stored_state = record.notes.get(get_note_key(output_format))
    return (stored_state and stored_state | {"thresholds": {}}) != describe_rules(rules, output_format)


def invalidate_files(
    directory: Path, spec: OutputSpec, record: OutputRecord, rules: Rules, uses_model: bool
) -> OutputRecord:
    """Return `record`, in which the files of `spec` that this stage cannot bring up to date are marked as outdated.

    The planner then has the first stage write them, or refuses to replace them if they were edited.
    """
    files, table_file = dict(record.files), spec.name + SUFFIXES["csv"]
    for output_format in RULE_FORMATS:
        file, state = spec.name + SUFFIXES[output_format], describe_rules(rules, output_format)
        stored_state, entry = record.notes.get(get_note_key(output_format)), files.get(file)
        if file not in spec.files or not (state or stored_state) or (entry and entry.stamp is None):
            continue
        is_missing = entry is None or not (directory / file).exists()
        is_edited = entry is not None and not is_missing and not entry.matches_file(directory / file)
        is_table_edited = table_file in files and not files[table_file].matches_file(directory / table_file)
        is_current = not is_missing and not has_other_definitions(record, rules, output_format)
        # An automatic threshold may still change. Edited files are then kept, with a warning.
        if is_current and (is_edited or is_table_edited or not any(rule.auto_columns for rule in rules)):
            continue
        can_update = table_file in spec.files and can_rewrite(directory, spec.name, record, output_format, uses_model)
        if entry is not None and (is_edited or not can_update):
            files[file] = replace(entry, state="")
        if state and is_table_edited:  # its rows no longer match the contours
            files[table_file] = replace(files[table_file], state="")
    return replace(record, files=files)


@dataclass(frozen=True)
class ContourSource:
    """What this stage needs to write the contour formats of one image of the job."""

    #: Returns the image's objects, without the network.
    load_result: Callable[[], Result]
    #: The requested contour formats.
    formats: Collection[str]
    #: The files that the first stage left to this one.
    deferred: OutputSpec


@dataclass
class _ImageUpdate:
    """Rewrites the files of one image."""

    output_directory: OutputDirectory
    table: StoredTable
    rules: Rules
    contour_source: ContourSource | None
    #: The files that do not match the rules, and cannot be rewritten.
    stale_files: list[Path] = field(default_factory=list)

    def _get_path(self, output_format: str) -> Path:
        return self.output_directory.path / (self.table.name + SUFFIXES[output_format])

    def _select_formats(self) -> list[str]:
        """Return the formats to write, and collect the stale files."""
        record, source, formats = self.table.record, self.contour_source, []
        table_version = _get_version(record.files[self.table.path.name])
        for output_format in RULE_FORMATS:
            path = self._get_path(output_format)
            entry = record.files.get(path.name)
            if source and path.name in source.deferred.files:
                formats.append(output_format)
            elif entry is None or _get_version(entry) != table_version or not path.exists():
                continue
            elif record.notes.get(get_note_key(output_format)) != describe_rules(self.rules, output_format):
                is_requested = output_format not in OBJECT_FORMATS or (source and output_format in source.formats)
                if (
                    is_requested
                    and entry.matches_file(path, verify_content=output_format != "csv")
                    and can_rewrite(self.table.directory, self.table.name, record, output_format, uses_model=False)
                ):
                    formats.append(output_format)
                else:
                    self.stale_files.append(path)
        return formats

    @cached_property
    def _has_original_classes(self) -> bool:
        if self.table.measured_columns["class"] is None:
            return False
        return any(map(has_original_classes, self.table.read_measured_columns(["class_name"])))

    def _write_object_table(self, path: Path) -> Table:
        """Write the table with the current rules, and return its `id`, `class`, `t` and `z`."""
        table, rules = self.table, self.rules
        parts: list[Table] = []
        indices = table.measured_columns
        rules.warn_about_missing_columns(
            {name: np.zeros(0, object if name in table.text_columns else float) for name in indices}, table.name
        )
        with path.open("wb") as file:
            for block in table.iter_blocks():
                inputs = table.read_measured_block(block, {"t", "z", *rules.input_columns})
                computed = rules.compute_columns(inputs, self._has_original_classes)
                columns = {name: inputs[name] if i is None else i for name, i in indices.items()} | computed
                if not parts:
                    file.write(format_header(columns))
                file.write(block.format_rows(list(columns.values())))
                inputs |= computed
                parts.append({name: inputs[name] for name in ("id", "class", "t", "z") if name in inputs})
        return concatenate_tables(parts)

    def _read_object_table(self, names: Collection[str]) -> Table:
        """Return the measured columns `names`, and those that the rules compute."""
        parts = [
            {name: inputs[name] for name in names} | self.rules.compute_columns(inputs, self._has_original_classes)
            for inputs in self.table.read_measured_columns({*names, *self.rules.input_columns})
        ]
        return {name: _restore_integers(np.concatenate([part.pop(name) for part in parts])) for name in list(parts[0])}

    def _write_region_table(self, path: Path, classes: np.ndarray) -> None:
        regions = replace(self.table, output_format="regions")
        members = object_cache.load_region_members(regions.directory, regions.name)
        learnt_counts = (name for name in self.table.image_rows[0] if name.startswith("count_"))
        names = [f"count_{name}" for name in self.rules.class_names] or list(learnt_counts)
        counts = np.array(
            [np.bincount(classes[rows], minlength=len(names) + 1)[1 : len(names) + 1] for rows in members]
        )
        counts = counts.reshape(len(members), len(names)).astype(object)
        counts[:, [name.removeprefix("count_") in self.rules.undetermined_classes for name in names]] = None
        indices = {name: index for index, name in enumerate(regions.header) if not name.startswith("count_")}
        leading, start = {name: indices[name] for name in indices if name in _REGION_COLUMNS}, 0
        with path.open("wb") as file:
            file.write(format_header(leading | dict.fromkeys(names) | indices))
            for block in regions.iter_blocks():
                block_counts = dict(zip(names, counts[start : (start := start + len(block))].T, strict=True))
                file.write(block.format_rows(list((leading | block_counts | indices).values())))

    def _write_contour_files(self, staging: Path, formats: Sequence[str]) -> None:
        assert self.contour_source is not None
        table = self._read_object_table(self.table.measured_columns if "geojson" in formats else ["class"])
        with self.contour_source.load_result() as result:
            if len(result) != len(table["class"]):
                raise InputError(f"{self.table.path}: no longer matches the objects. Delete it, and run this again.")
            result.analysed_table = AnalysedTable(table, self.rules.class_names)
            for output_format in formats:
                path, write_classes = self._get_path(output_format), FORMATS[output_format].write_classes
                if write_classes is not None:
                    (shutil.copytree if path.is_dir() else shutil.copyfile)(path, staging / path.name)
                (write_classes or FORMATS[output_format].write)(staging / path.name, result)

    def write_files(self) -> bool:
        """Write the files that do not match the rules. Return whether there were any."""
        if not (formats := self._select_formats()):
            return False
        paths, entry = list(map(self._get_path, formats)), self.table.record.files[self.table.path.name]
        signatures = {path.name: get_file_signature(path) for path in paths}
        if self.contour_source is not None:
            deferred = self.contour_source.deferred
            signatures = {file: signatures[file] for file in signatures if file not in deferred.files}
            signatures |= {file: value for file, value in deferred.existing_signatures if file in deferred.files}
        spec = OutputSpec(
            self.table.name,
            tuple(path.name for path in paths),
            settings=entry.settings,
            sources_hash=entry.state or "",
            existing_signatures=tuple(signatures.items()),
        )
        notes: dict[str, Any] = {get_note_key(name): describe_rules(self.rules, name) for name in formats}
        with self.output_directory.stage_files(spec, notes, keeps_sources=True) as staging:
            table = None
            if "csv" in formats:
                table, rows = self._write_object_table(staging / self.table.path.name), self.table.image_rows
                counts = build_class_counts(table, rows, self.rules) if self.rules.classes else [{}] * len(rows)
                notes[IMAGE_COLUMNS_NOTE_KEY] = [row | self.rules.threshold_columns for row in counts]
            if "regions" in formats:
                classes = (table or self._read_object_table(["class"]))["class"]
                self._write_region_table(staging / self._get_path("regions").name, classes)
            if contour_formats := [name for name in formats if name in OBJECT_FORMATS]:
                self._write_contour_files(staging, contour_formats)
        return True


def _restore_integers(column: np.ndarray) -> np.ndarray:
    """Convert a parsed column of whole numbers to int64, so that ids and sums are not rounded when written."""
    is_whole = column.dtype.kind == "f" and (np.abs(column) < 2**53).all() and (column % 1 == 0).all()
    return column.astype(np.int64) if is_whole else column


def apply_rules(
    output_directory: OutputDirectory,
    tables: Sequence[StoredTable],
    rules: Rules,
    contour_sources: Mapping[str, ContourSource],
    context: Context,
) -> dict[str, str]:
    """Bring the files of the images with `tables` up to date with `rules`. A collective.

    Return the error message of each image that failed, by name.
    """
    communicator, failed, updated_count = context.communicator, {}, 0
    updates = [
        _ImageUpdate(output_directory, table, rules, contour_sources.get(table.name))
        for table in tables[communicator.rank :: communicator.size]
    ]

    def update_image(update: _ImageUpdate) -> bool:
        context.raise_if_stopped()
        try:
            return update.write_files()
        except InputError as error:
            failed[update.table.name] = str(error)
            return False

    with communicator.synchronize_errors():
        is_small = all(get_file_signature(update.table.path).size < _MAX_CONCURRENT_TABLE_BYTES for update in updates)
        with closing(map_in_threads(update_image, updates, context.threads if is_small else 1)) as outcomes:
            for done_count, is_updated in enumerate(outcomes, 1):
                updated_count += is_updated
                if updated_count:
                    context.report_progress(done_count, len(updates))
    local_outcome = updated_count, failed, [path for update in updates for path in update.stale_files]
    updated_counts, failures, stale_files = zip(*communicator.all_gather(local_outcome), strict=True)
    if communicator.rank == 0 and any(updated_counts):
        log.info("Updated the derived columns and classes of %d images.", sum(updated_counts))
    if communicator.rank == 0 and any(stale_files):
        log.warning(
            "These files keep their previous classes and columns, since they or their table were edited, or this "
            "command does not write them. Regenerate or delete them:%s",
            format_list(sorted(path for paths in stale_files for path in paths)),
        )
    return {name: message for rank_failures in failures for name, message in rank_failures.items()}
