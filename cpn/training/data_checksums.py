"""`data.json`: a checksum of each image of a run, to detect changes to the data."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cpn.io.signatures import compute_checksum, hash_value
from cpn.training.run_directory import FINGERPRINT_FILE_NAME, make_damaged_error
from cpn.utils.errors import InputError, format_list
from cpn.utils.files import read_json

if TYPE_CHECKING:
    from cpn.data.records import Record, UserRecord
    from cpn.data.splits import DataSplit

SCORED_ROLES = ("validation", "test")
#: Maps "GROUP: FILE NAME" to the checksums of the image's files or arrays. Directories are omitted, so the data may
#: move.
Fingerprint = dict[str, str]
#: Up to this many files are compared by content, reading at most `_MAX_READ_BYTES` in total; more are compared by size
#: only.
_MAX_CHECKSUMMED_FILES = 10_000
_MAX_READ_BYTES = 2**28
#: For a data set that generates its items: how many are checked, and how many repeated reads test it for randomness.
_MAX_CHECKED_ITEMS, _REPEATED_READS = 1000, 24
#: Matches any checksum. The first release wrote it for every Zarr directory.
_UNKNOWN_CHECKSUM = "0"


def _checksum_items(records: Sequence["UserRecord"]) -> dict["Record", str]:
    """Return the checksums of a sample of a data set's items, or none if the items change between reads."""
    from cpn.data.records import compute_array_checksum, seed_global_generators
    from cpn.data.splits import select_evenly_spaced

    def checksum_item(record: "UserRecord") -> str:
        seed_global_generators(0)
        return " ".join(map(compute_array_checksum, record.fetch_item()))

    if type(records[0].items) in (list, tuple):
        return {record: checksum_item(record) for record in records}
    selected = select_evenly_spaced(records, _MAX_CHECKED_ITEMS)
    checksums: dict[Record, str] = {record: checksum_item(record) for record in selected}
    repeated_records = (selected[index % len(selected)] for index in range(_REPEATED_READS))
    return checksums if all(checksum_item(record) == checksums[record] for record in repeated_records) else {}


def _checksum_records(groups: Mapping[str, Sequence["Record"]]) -> Fingerprint:
    from cpn.data.records import UserRecord

    paths = list(dict.fromkeys(path for records in groups.values() for record in records for path in record.files))
    bytes_per_file = 0 if len(paths) > _MAX_CHECKSUMMED_FILES else _MAX_READ_BYTES // max(len(paths), 1)
    with ThreadPoolExecutor(8) as pool:
        results = (pool.map if bytes_per_file else map)(partial(compute_checksum, max_bytes=bytes_per_file), paths)
        file_checksums = dict(zip(paths, results, strict=True))
    checksums: Fingerprint = {}
    for name, records in groups.items():
        items = [record for record in records if isinstance(record, UserRecord)]
        item_checksums = _checksum_items(items) if items else {}
        for record in dict.fromkeys(record.parent_record for record in records):
            key = f"{name}: {os.path.basename(record.image)}"
            parts = [
                checksums.get(key, ""),
                item_checksums.get(record, ""),
                *(file_checksums[path] for path in record.files),
            ]
            checksums[key] = " ".join(filter(None, parts))
    return checksums


def compute_fingerprint(data: "DataSplit") -> Fingerprint:
    training = {f"source {index}": source.records for index, source in enumerate(data.train, 1)}
    return _checksum_records(training | {"validation": data.val, "test": data.test})


def compute_role_digests(checksums: Fingerprint, max_images: int | None) -> dict[str, str]:
    """Return one digest each for the validation and the test images, of which at most `max_images` are scored."""
    role_digests = {}
    for role in SCORED_ROLES:
        if scored := sorted(item for item in checksums.items() if item[0].startswith(f"{role}: ")):
            role_digests[role] = hash_value((scored, min(len(scored), max_images or len(scored))))[:16]
    return role_digests


def compute_split_digests(data: "DataSplit", max_images: int | None) -> dict[str, str]:
    """Return `compute_role_digests` of a split.

    The training data is excluded, since its size would change how many bytes of each file are read.
    """
    return compute_role_digests(
        _checksum_records({"validation": data.val}) | _checksum_records({"test": data.test}), max_images
    )


def read_fingerprint(directory: Path) -> Fingerprint:
    checksums = read_json(directory / FINGERPRINT_FILE_NAME)
    if not isinstance(checksums, dict) or not all(isinstance(text, str) for text in checksums.values()):
        raise make_damaged_error(directory / FINGERPRINT_FILE_NAME, "expected a string for each file")
    return checksums


def _is_same_checksum(old: str, new: str) -> bool:
    """Return whether two entries match. An in-memory image may have no checksum, and then matches any."""
    old_checksums, new_checksums = old.split(), new.split()
    if not old_checksums or not new_checksums:
        return True
    return len(old_checksums) == len(new_checksums) and all(
        stored in (current, _UNKNOWN_CHECKSUM) for stored, current in zip(old_checksums, new_checksums, strict=True)
    )


def reject_changed_data(directory: Path, new: Fingerprint) -> None:
    old = read_fingerprint(directory)
    changes = [f"{key} (changed)" for key in new if key in old and not _is_same_checksum(old[key], new[key])]
    changes += [f"{key} (added)" for key in new if key not in old]
    changes += [f"{key} (missing)" for key in old if key not in new]
    if changes:
        raise InputError(
            f"{directory}: the data changed since this run started. Restore it, or start a new run from these weights "
            f"with --set checkpoint={directory}:{format_list(changes)}"
        )
