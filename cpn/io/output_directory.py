"""Writing to an output directory under the overwrite policy: one job at a time, with a record of every file."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cpn.distributed import lock
from cpn.io import signatures
from cpn.io.manifest import OutputPlan, OutputPlanner, OutputRecord, OutputSpec, WrittenFile, read_record, write_record
from cpn.utils.errors import InputError, format_list
from cpn.utils.files import (
    MAX_NAME_BYTES,
    commit_partial,
    create_staging_directory,
    make_directory,
    remove_partials,
    remove_path,
    truncate_name,
)

log = logging.getLogger(__name__)
MANIFEST_DIRECTORY = ".cpn"
_LOCK_FILE = f"{MANIFEST_DIRECTORY}/lock"


def _warn_about_kept_files(plan: OutputPlan) -> None:
    for files, message in (
        (
            plan.edited,
            "were changed after cpn wrote them, and are kept. Only cells.csv and images.csv follow an edited table",
        ),
        (plan.stale, "are out of date: their source or the settings have changed. Regenerate or delete them"),
        (plan.orphans, "were made from sources that are gone. Delete them if they are not needed"),
        (
            plan.superseded,
            "belong to images that now have results under another name. They are excluded from all tables. Delete them",
        ),
    ):
        if files:
            log.warning("These files %s:%s", message, format_list(files))


@dataclass(frozen=True)
class OutputDirectory:
    """The output directory of a command. It is stateless, so each worker and rank can have a copy."""

    path: Path
    command: str
    overwrite: bool = False

    @property
    def _records_directory(self) -> Path:
        manifest_directory = self.path / MANIFEST_DIRECTORY
        return manifest_directory if self.command == "predict" else manifest_directory / self.command

    def _get_record_path(self, name: str) -> Path:
        return self._records_directory / f"{name}.json"

    def load_record(self, name: str) -> OutputRecord | None:
        return read_record(self._get_record_path(name))

    def load_records(self) -> dict[str, OutputRecord]:
        """Load all records of this command, keyed by name."""
        directory = os.fspath(self._records_directory)
        files = sorted(os.listdir(directory)) if os.path.isdir(directory) else []
        names = [file.removesuffix(".json") for file in files if file.endswith(".json") and file[0] != "."]
        return {name: record for name in names if (record := read_record(f"{directory}/{name}.json"))}

    def is_unmodified(self, record: OutputRecord, file: str) -> bool:
        """Return whether `file` is identical to what the command wrote."""
        return file in record.files and record.files[file].matches_file(self.path / file)

    def list_unmodified_files(self) -> set[str]:
        """Return the files that the command wrote to this directory and that are unmodified."""
        return {
            file for record in self.load_records().values() for file in record.files if self.is_unmodified(record, file)
        }

    def create_plan(
        self,
        specs: Sequence[OutputSpec],
        inputs: Iterable[str | Path] = (),
        records: dict[str, OutputRecord] | None = None,
        updated: dict[str, OutputRecord] | None = None,
    ) -> OutputPlan:
        """Plan the writes for `specs` without modifying the directory, or raise `InputError` on a conflict.

        `inputs` are the files that the job reads in addition to the sources of `specs`. Pass `records` to avoid
        reloading them. `updated` are records that the caller has changed or added; `begin_job` saves them.
        """
        records = (self.load_records() if records is None else records) | (updated or {})
        plan = OutputPlanner(self.path, records, specs, inputs, self.overwrite).create_plan()
        return replace(plan, updated=(updated or {}) | plan.updated)

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Lock the directory against other jobs. On `InputError`, remove the paths that were created for the lock."""
        lock_path = self.path / _LOCK_FILE
        created_paths = [path for path in (lock_path, lock_path.parent, self.path) if not os.path.lexists(path)]
        make_directory(self.path)
        make_directory(lock_path.parent)
        if not os.access(lock_path.parent, os.W_OK):
            raise InputError(f"{self.path}: no write permission for this directory. Choose another output directory.")
        with lock.lock_directory(self.path, _LOCK_FILE, "to this directory", "use another output directory"):
            try:
                yield
            except InputError:
                for path in created_paths:
                    with suppress(OSError):
                        path.unlink() if path == lock_path else path.rmdir()
                raise

    def remove_partial_files(self, plan: OutputPlan) -> None:
        """With the lock held, remove what killed processes left in each directory that `plan` writes to."""
        subdirectories = {os.path.dirname(file) for spec in plan.pending + plan.up_to_date for file in spec.files}
        for directory in {self.path, self._records_directory, *(self.path / name for name in subdirectories)}:
            remove_partials(directory)

    def begin_job(self, plan: OutputPlan) -> None:
        """With the lock held, remove partial files of killed jobs, save updated records and warn about kept files."""
        self.remove_partial_files(plan)
        for name, record in plan.updated.items():
            self._save_record(name, record)
        _warn_about_kept_files(plan)

    def _save_record(self, name: str, record: OutputRecord) -> None:
        make_directory(self._records_directory)
        write_record(self._get_record_path(name), record)

    def _record_staged_files(
        self, spec: OutputSpec, staging: Path, notes: dict[str, Any] | None, keeps_sources: bool
    ) -> None:
        previous = self.load_record(spec.name) or OutputRecord((), {})
        record = previous if keeps_sources else previous.with_sources(spec.sources, self.path)
        entries = dict((previous if previous.checksum in (None, record.checksum) else previous.mark_superseded()).files)
        for file in spec.files:
            previous_entry, staged_path = entries.pop(file, None), staging / file
            entries[file] = WrittenFile(spec.settings, spec.sources_hash, None)
            if staged_path.exists():
                entries[file] = WrittenFile(
                    spec.settings,
                    spec.sources_hash,
                    signatures.get_file_signature(staged_path),
                    signatures.compute_checksum(staged_path),
                )
            if previous_entry is not None and os.path.exists(self.path / file):
                entries[file] = replace(entries[file], replaces=signatures.compute_checksum(self.path / file))
        self._save_record(spec.name, replace(record, files=entries, notes=previous.notes | (notes or {})))

    @contextmanager
    def stage_files(
        self, spec: OutputSpec, notes: dict[str, Any] | None = None, keeps_sources: bool = False
    ) -> Iterator[Path]:
        """Yield a staging directory for the files of a planned `spec`. On exit, record and commit them.

        `notes` are merged into the record's notes with the values that they have at the end of the block.
        `keeps_sources` is for files that are computed from the record's other files, without reading the sources.
        """
        with create_staging_directory(self.path) as staging:
            for subdirectory in {os.path.dirname(file) for file in spec.files} - {""}:
                (staging / subdirectory).mkdir(parents=True, exist_ok=True)
            yield staging
            planned_signatures = dict(spec.existing_signatures)
            for file in (*spec.files, *spec.obsolete):
                signature = signatures.get_file_signature(self.path / file)
                if signature not in (planned_signatures.get(file), signatures.MISSING_SIGNATURE):
                    raise InputError(
                        f"{self.path / file}: was modified while cpn was running, so it is kept. Rerun the command."
                    )
            self._record_staged_files(spec, staging, notes, keeps_sources)
            for file in spec.files:
                if (staging / file).exists():
                    make_directory((self.path / file).parent)
                    commit_partial(staging / file, self.path / file)
                else:
                    remove_path(self.path / file)
        for file in spec.obsolete:
            remove_path(self.path / file)


@contextmanager
def stage_output_file(
    path: Path, command: str, source: str | Path, inputs: Iterable[str | Path] = (), overwrite: bool = False
) -> Iterator[Path]:
    """Yield the staging path for one file that is regenerated in every run. Conflicts raise `InputError` on entry."""
    if len(os.fsencode(path.name)) > MAX_NAME_BYTES:
        raise InputError(f"{path}: a file name can have at most {MAX_NAME_BYTES} bytes. Choose a shorter one.")
    directory, name = OutputDirectory(path.parent, command, overwrite), truncate_name(path.name)
    record = directory.load_record(name)
    if record is None and os.path.isdir(path):
        raise InputError(f"{path}: is a directory. Specify a file name.")
    spec = OutputSpec(name, (path.name,), (os.fspath(source),), settings=os.urandom(8).hex())
    plan = OutputPlanner(directory.path, {name: record} if record else {}, [spec], inputs, overwrite).create_plan()
    make_directory(directory.path)
    remove_partials(directory.path, only_dead_processes=True)
    with directory.stage_files(plan.pending[0]) as staging:
        yield staging / path.name
