"""The output manifest, `.cpn/NAME.json` for each source, and the check of planned outputs against it.

A command replaces or deletes a file only if it wrote that file from the same source and the file is unchanged.
Otherwise it fails before it changes anything. `--overwrite` lifts this restriction, except for inputs.
"""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from cpn.io.filenames import normalize_name
from cpn.io.signatures import (
    MISSING_SIGNATURE,
    FileSignature,
    compute_checksum,
    get_change_time,
    get_file_signature,
    hash_signatures,
)
from cpn.utils.errors import InputError, check_format_version, format_list
from cpn.utils.files import write_text

RECORD_FORMAT_VERSION = 2
#: The number of bytes of a source that are read to identify it after a move.
_SOURCE_SAMPLE_BYTES = 3 * 2**18
#: The `state` of a file whose source now has different content, or results under another name.
SUPERSEDED = "superseded"
#: Format 1 stored format names instead of file names.
_FORMAT_1_SUFFIXES = {
    "tiff": "_label.tiff",
    "h5": "_contours.h5",
    "rois": "_rois.zip",
    "geojson": ".geojson",
    "csv": "_cells.csv",
    "zarr": "_label.ome.zarr",
    "overlay": "_overlay.png",
}


@dataclass(frozen=True)
class WrittenFile:
    """The metadata of an output file at the time it was written."""

    #: Hashes of the settings and of the source signatures. Format 1 had one combined hash, stored as `settings`.
    settings: str
    state: str | None
    #: None for a planned file that was not needed.
    stamp: FileSignature | None
    checksum: str | None = None
    #: The checksum of the previous file, which still exists if the job was killed between recording and renaming.
    replaces: str | None = None

    def matches_file(self, path: str | Path, verify_content: bool = False) -> bool:
        """Return whether the file is unmodified. Without `verify_content`, an equal signature skips the checksum."""
        signature = get_file_signature(path)
        if self.stamp is None or signature.size != self.stamp.size:
            return False
        if signature == self.stamp and (self.checksum is None or not verify_content):
            return True
        return compute_checksum(path) == self.checksum

    def is_pending(self, path: str | Path) -> bool:
        """Return whether `path` still contains the previous file, which this one was to replace."""
        return self.replaces is not None and compute_checksum(path) == self.replaces


@dataclass(frozen=True)
class OutputRecord:
    """The sources of one output spec, and the files that were written from them."""

    #: Absolute paths. The first is the primary source; `relative` is its path from the output directory.
    sources: tuple[str, ...]
    #: In write order.
    files: dict[str, WrittenFile]
    relative: str | None = None
    checksum: str | None = None
    #: The change time (ctime) of the primary source, which copying or unpacking cannot set.
    touched: int | None = None
    #: Command-specific metadata about this source.
    notes: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        has_external_path = any(not file or os.path.isabs(file) or ".." in file.split("/") for file in self.files)
        if has_external_path or not all(self.sources):
            raise ValueError("record files must be inside the output directory, and sources must be non-empty")

    def with_sources(self, sources: Sequence[str], directory: Path) -> "OutputRecord":
        """Return a copy with the current metadata of `sources`. `directory` is the output directory."""
        if not sources:
            return replace(self, sources=(), relative=None, checksum=None, touched=None)
        return replace(
            self,
            sources=tuple(map(os.path.abspath, sources)),
            relative=get_relative_path(sources[0], directory),
            checksum=compute_source_checksum(sources[0]),
            touched=get_change_time(sources[0]),
        )

    def get_current_files(self) -> dict[str, WrittenFile]:
        """Return the files that are not superseded."""
        return {file: entry for file, entry in self.files.items() if entry.state != SUPERSEDED}

    def mark_superseded(self) -> "OutputRecord":
        """Return a copy in which all files are marked as superseded."""
        return replace(self, files={file: replace(entry, state=SUPERSEDED) for file, entry in self.files.items()})

    def get_source_candidates(self, directory: Path) -> list[str]:
        """Return the primary source's recorded path, and its path if it moved with the output `directory`."""
        relocated = [os.path.abspath(os.path.join(directory, self.relative))] if self.relative else []
        return list(dict.fromkeys([*self.sources[:1], *relocated]))

    def relocate_sources(self, primary_path: str) -> tuple[str, ...]:
        """Return the source paths after all sources moved together, the primary source to `primary_path`."""
        relative_paths = [(source, get_relative_path(source, self.sources[0])) for source in self.sources]
        return tuple(
            source if relative is None else os.path.abspath(os.path.join(primary_path, relative))
            for source, relative in relative_paths
        )

    def matches_source(self, path: str, verify_content: bool = False) -> bool:
        """Return whether `path` has the recorded content of the primary source.

        Unless `verify_content` is set, the file is read only if its change time differs.
        """
        if self.checksum is None:  # format 1
            return os.path.exists(path)
        is_untouched = not verify_content and self.touched == (get_change_time(path) or 0)
        return is_untouched or compute_source_checksum(path) == self.checksum


def compute_source_checksum(path: str | Path) -> str:
    """Return a sampled checksum that identifies a source independently of its path and name."""
    return compute_checksum(path, _SOURCE_SAMPLE_BYTES)


def get_relative_path(path: str | Path, start: str | Path) -> str | None:
    """Return `path` relative to `start`, with forward slashes, or None if they are on different Windows drives."""
    try:
        return os.path.relpath(path, start).replace(os.sep, "/")
    except ValueError:
        return None


_RECORD_ADAPTER = TypeAdapter(OutputRecord)


def _get_latest_mtime(path: Path) -> int:
    return max(part.lstat().st_mtime_ns for part in [path, *path.rglob("*")])


def _migrate_format_1(path: Path, values: dict[str, Any]) -> OutputRecord:
    """Convert a format 1 record. It has no signatures, so a file that is newer than the record counts as modified."""
    files, record_mtime = {}, path.stat().st_mtime_ns
    for format_name, settings in values["formats"].items():
        file = path.parent.parent / (path.stem + _FORMAT_1_SUFFIXES[format_name])
        # A missing hash means that the job was killed while writing the files, so they are newer than the record.
        is_unmodified = os.path.exists(file) and (settings is None or _get_latest_mtime(file) <= record_mtime)
        files[file.name] = WrittenFile(
            str(settings), None, get_file_signature(file) if is_unmodified else MISSING_SIGNATURE
        )
    return OutputRecord((os.fspath(values["source"]),), files)


def read_record(path: str | Path) -> OutputRecord | None:
    """Read a record. Return None if it is missing or corrupt; its files then count as not written by cpn."""
    try:
        with open(path, "rb") as file:
            values = json.loads(file.read())
        check_format_version(path, values["format"], RECORD_FORMAT_VERSION)
        return (
            _migrate_format_1(Path(path), values)
            if values["format"] < RECORD_FORMAT_VERSION
            else _RECORD_ADAPTER.validate_python(values)
        )
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return None


def write_record(path: Path, record: OutputRecord) -> None:
    write_text(path, json.dumps({"format": RECORD_FORMAT_VERSION, **vars(record)}, default=vars) + "\n")


@dataclass(frozen=True)
class OutputSpec:
    """The files that a job creates from one source."""

    #: The record name. It is unique in the directory and stable across runs.
    name: str
    #: Relative to the output directory.
    files: tuple[str, ...]
    #: The first is the primary source. A change to any of them makes the files outdated.
    sources: tuple[str, ...] = ()
    #: A hash of all other parameters that affect the files.
    settings: str = ""
    #: Delete previous outputs of this source that are not in `files`. Secondary sources are then part of its identity.
    exclusive: bool = False
    #: Set by the planner: the hash of the source signatures before reading, the files to delete, and the signatures of
    #: existing files.
    sources_hash: str = ""
    obsolete: tuple[str, ...] = ()
    existing_signatures: tuple[tuple[str, FileSignature], ...] = ()


class _FileStatus(Enum):
    """The status of an output file. Each value is the message text that follows the file name."""

    CURRENT = "is up to date"
    OUTDATED = "is missing or out of date"
    EDITED = "was changed after cpn wrote it"
    FOREIGN = "has no record of being written by this command"


@dataclass
class OutputPlan:
    """The files that a job must write, and the existing files that it warns about."""

    #: Specs reduced to the files that must be written, and specs with no such file.
    pending: list[OutputSpec] = field(default_factory=list)
    up_to_date: list[OutputSpec] = field(default_factory=list)
    #: Files that are up to date but were modified externally. They are kept.
    edited: list[Path] = field(default_factory=list)
    #: Files from other settings or a previous version of their source, which this job does not rewrite.
    stale: list[Path] = field(default_factory=list)
    #: Files whose source no longer exists.
    orphans: list[Path] = field(default_factory=list)
    #: Files whose source has results under another name now.
    superseded: list[Path] = field(default_factory=list)
    #: The records of the directory before the job, by name.
    records: dict[str, OutputRecord] = field(default_factory=dict)
    #: The records that must be saved again, such as those of moved sources.
    updated: dict[str, OutputRecord] = field(default_factory=dict)


def get_file_identity(path: str | Path) -> tuple[int, int] | str | None:
    """Return a key that is equal for all links to one file, or None if the file does not exist.

    Some network drives have no inode numbers; the real path is used there.
    """
    try:
        stat_result = os.stat(path)
    except (OSError, ValueError):
        return None
    return (stat_result.st_dev, stat_result.st_ino) if stat_result.st_ino else os.path.realpath(path)


def _is_source_replaced(spec: OutputSpec, record: OutputRecord) -> bool:
    """Return whether the source has different content, even if its size and mtime are unchanged."""
    return bool(spec.sources) and record.touched is not None and not record.matches_source(spec.sources[0])


def _has_moved(spec: OutputSpec, record: OutputRecord, directory: Path) -> bool:
    """Return whether the source or the output directory was moved or copied since the record was written."""
    source = os.path.abspath(spec.sources[0])
    return record.get_source_candidates(directory) != [source] or record.touched != get_change_time(source)


def _is_current(spec: OutputSpec, entry: WrittenFile) -> bool:
    return (entry.settings, entry.state) == (spec.settings, spec.sources_hash)


def _find_dropped_source(spec: OutputSpec, record: OutputRecord) -> str | None:
    """Return a secondary source of `record` that still exists and is not in `spec`, such as another annotation file."""
    if len(record.sources) < 2 or record.sources == tuple(map(os.path.abspath, spec.sources)):
        return None
    current_identities = {None, *map(get_file_identity, spec.sources)}
    return next(
        (
            source
            for source in record.relocate_sources(spec.sources[0])[1:]
            if get_file_identity(source) not in current_identities
        ),
        None,
    )


@dataclass
class OutputPlanner:
    """Compares output specs with the records and files of an output directory."""

    directory: Path
    records: dict[str, OutputRecord]
    specs: Sequence[OutputSpec]
    inputs: Iterable[str | Path]
    overwrite: bool
    _input_conflicts: list[str] = field(default_factory=list)
    _conflicts: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._hash_sources = cache(hash_signatures)  # all positions of a file have the same source
        self._directory_entries = set(
            map(normalize_name, os.listdir(self.directory) if os.path.isdir(self.directory) else ())
        )

    def _file_exists(self, file: str) -> bool:
        """Return whether `file` exists. The cached listing avoids stat calls, which are slow on clusters."""
        is_listed = normalize_name(file.partition("/")[0]) in self._directory_entries
        return is_listed and os.path.lexists(f"{self.directory}/{file}")

    @cached_property
    def _input_paths(self) -> set[str]:
        return {*map(str, self.inputs), *(source for spec in self.specs for source in spec.sources)}

    @cached_property
    def _input_identities(self) -> set[object]:
        return set(filter(None, map(get_file_identity, self._input_paths)))

    def _is_input(self, path: Path) -> bool:
        """Return whether `path` is an input, contains one, or is part of an input Zarr store."""
        stores = [parent for parent in path.absolute().parents if parent.suffix.lower() == ".zarr"]
        descendants = path.rglob("*") if path.is_dir() else ()
        return any(get_file_identity(other) in self._input_identities for other in (path, *stores, *descendants))

    def _is_same_source(self, spec: OutputSpec, record: OutputRecord) -> bool:
        if not spec.sources or not record.sources:
            return spec.sources == record.sources
        current_path, recorded_path = os.path.abspath(spec.sources[0]), record.sources[0]
        if current_path == recorded_path or (
            record.relative and get_relative_path(current_path, self.directory) == record.relative
        ):
            return True
        if os.path.exists(recorded_path):
            return get_file_identity(current_path) == get_file_identity(recorded_path)
        if record.checksum is None:  # format 1
            return os.path.basename(current_path) == os.path.basename(recorded_path)
        return os.path.exists(current_path) and compute_source_checksum(current_path) == record.checksum

    def _find_conflicting_source(self, spec: OutputSpec, record: OutputRecord) -> str | None:
        if not self._is_same_source(spec, record):
            return record.sources[0] if record.sources else "another source"
        return _find_dropped_source(spec, record) if spec.exclusive else None

    def _get_file_status(
        self, spec: OutputSpec, entry: WrittenFile | None, path: Path, is_requested: bool = True
    ) -> _FileStatus:
        if entry is None:
            if path.is_file() and not path.is_symlink() and not path.stat().st_size:
                return _FileStatus.OUTDATED
            return _FileStatus.FOREIGN
        is_current = is_requested and _is_current(spec, entry)
        if get_file_signature(path).size == 0:
            return _FileStatus.OUTDATED
        if entry.matches_file(path, verify_content=not is_current):
            return _FileStatus.CURRENT if is_current else _FileStatus.OUTDATED
        return _FileStatus.OUTDATED if entry.is_pending(path) else _FileStatus.EDITED

    def _check_replaceable(self, path: Path, conflict_reason: str | None) -> None:
        if self._is_input(path):
            self._input_conflicts.append(str(path))
        elif conflict_reason is not None and not self.overwrite:
            self._conflicts.append(f"{path} {conflict_reason}")

    def _needs_writing(self, spec: OutputSpec, file: str, entry: WrittenFile | None, plan: OutputPlan) -> bool:
        if not self._file_exists(file):
            return entry is None or entry.stamp is not None or not _is_current(spec, entry)
        path = self.directory / file
        status = self._get_file_status(spec, entry, path)
        if status is _FileStatus.CURRENT:
            return False
        if status is _FileStatus.EDITED and not self.overwrite and entry and _is_current(spec, entry):
            plan.edited.append(path)
            return False
        self._check_replaceable(path, None if status is _FileStatus.OUTDATED else status.value)
        return True

    def _restrict_spec(self, spec: OutputSpec, files: tuple[str, ...], obsolete: tuple[str, ...]) -> OutputSpec:
        signatures = tuple(
            (file, get_file_signature(self.directory / file)) for file in files + obsolete if self._file_exists(file)
        )
        return replace(spec, files=files, obsolete=obsolete, existing_signatures=signatures)

    def _plan_spec(self, spec: OutputSpec, plan: OutputPlan) -> None:
        spec, record = replace(spec, sources_hash=self._hash_sources(spec.sources)), self.records.get(spec.name)
        entries = record.files if record else {}
        requested_files = set(spec.files)
        unrequested_files = [file for file in entries if file not in requested_files and self._file_exists(file)]
        if record and (other_source := self._find_conflicting_source(spec, record)):
            for file in (*spec.files, *unrequested_files):
                if self._file_exists(file):
                    self._check_replaceable(self.directory / file, f"was made from {other_source}")
            plan.pending.append(self._restrict_spec(spec, spec.files, tuple(unrequested_files)))
            return
        if record and _is_source_replaced(spec, record):
            entries = {file: replace(entry, state="") for file, entry in entries.items()}
        files = tuple(file for file in spec.files if self._needs_writing(spec, file, entries.get(file), plan))
        for file in unrequested_files:
            path = self.directory / file
            if spec.exclusive:
                status = self._get_file_status(spec, entries[file], path, is_requested=False)
                self._check_replaceable(path, None if status is _FileStatus.OUTDATED else status.value)
            elif not _is_current(spec, entries[file]):
                plan.stale.append(path)
            elif not entries[file].matches_file(path):
                plan.edited.append(path)
        obsolete = tuple(unrequested_files) if spec.exclusive else ()
        if files or obsolete:
            plan.pending.append(self._restrict_spec(spec, files, obsolete))
        else:
            plan.up_to_date.append(spec)
            if record and spec.sources and _has_moved(spec, record, self.directory):
                plan.updated[spec.name] = record.with_sources(spec.sources, self.directory)

    def _check_unrequested_record(self, name: str, moved_directories: dict[str, str], plan: OutputPlan) -> None:
        """Add the superseded, orphaned and stale files of a record that this job does not write to `plan`.

        `moved_directories` maps the previous source directories to the current ones.
        """
        record = self.records[name]
        sources = record.sources
        existing = {file: entry for file, entry in record.files.items() if self._file_exists(file)}
        if existing and all(entry.state == SUPERSEDED for entry in existing.values()):
            plan.superseded += [self.directory / file for file in existing]
            return
        if sources and not os.path.exists(sources[0]):
            parent, file = os.path.split(sources[0])
            candidates = [
                *record.get_source_candidates(self.directory)[1:],
                os.path.join(moved_directories.get(parent, parent), file),
            ]
            if (source_path := next(filter(record.matches_source, candidates), None)) is None:
                plan.orphans += [self.directory / file for file in existing]
                return
            sources = record.relocate_sources(source_path)
            plan.updated[name] = record.with_sources(sources, self.directory)
        if existing:
            latest_hashes = next(reversed(existing.values())).settings, self._hash_sources(sources)
            hashed_files = (file for file, entry in existing.items() if entry.state is not None)
            plan.stale += [
                self.directory / f for f in hashed_files if (existing[f].settings, existing[f].state) != latest_hashes
            ]

    def create_plan(self) -> OutputPlan:
        """Plan all specs, or raise one `InputError` that lists every conflicting file."""
        plan = OutputPlan(records=self.records)
        for spec in self.specs:
            self._plan_spec(spec, plan)
        if self._input_conflicts:
            raise InputError(
                "Nothing was written, since that would replace files that this command reads. Choose another "
                f"output path:{format_list(self._input_conflicts)}"
            )
        if self._conflicts:
            raise InputError(
                "Nothing was written, since these files would be lost. Choose another output path, move the "
                f"files, or add --overwrite (in Python, overwrite=True):{format_list(self._conflicts)}"
            )
        moved_directories = {
            os.path.dirname(record.sources[0]): os.path.dirname(os.path.abspath(spec.sources[0]))
            for spec in self.specs
            if spec.sources and (record := self.records.get(spec.name)) and record.sources
        }
        for name in sorted(self.records.keys() - {spec.name for spec in self.specs}):
            self._check_unrequested_record(name, moved_directories, plan)
        return plan
