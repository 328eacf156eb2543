"""Output records for files that the first release wrote without one."""

from dataclasses import replace

from cpn.io.manifest import OutputRecord, OutputSpec, WrittenFile
from cpn.io.output_directory import OutputDirectory
from cpn.io.signatures import compute_checksum, get_file_signature, hash_signatures


def adopt_legacy_files(directory: OutputDirectory, spec: OutputSpec, up_to_date: dict[str, bool]) -> OutputRecord:
    """Return the record of `spec`, extended with the existing files in `up_to_date`.

    A file that maps to False is recorded without settings, so that the job replaces it.
    """
    record = directory.load_record(spec.name) or OutputRecord((), {}).with_sources(spec.sources, directory.path)
    sources_hash = hash_signatures(spec.sources)
    adopted = {
        file: WrittenFile(
            spec.settings if is_current else "", sources_hash, get_file_signature(path), compute_checksum(path)
        )
        for file, is_current in up_to_date.items()
        if (path := directory.path / file).exists()
    }
    return replace(record, files=record.files | adopted)
