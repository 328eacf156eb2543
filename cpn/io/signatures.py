"""File signatures and checksums for change detection. A directory, such as a Zarr store, is treated as one file."""

import hashlib
import os
import stat
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_CHUNK_BYTES = 2**22


class FileSignature(NamedTuple):
    """The size and modification time of a file. It changes when the file is written, and also when it is copied."""

    size: int
    #: In nanoseconds. For a directory, a hash of the names and modification times of its files.
    mtime: int


MISSING_SIGNATURE = FileSignature(-1, 0)


def hash_value(value: object) -> str:
    """Return the SHA-256 hash of a value whose `repr` is identical in every run."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _walk_files(directory: str | Path, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield the relative name and entry of each file below `directory`, except hidden files other than `.z*`."""
    with os.scandir(directory) as iterator:
        entries = sorted(iterator, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith(".") and not entry.name.startswith(".z"):
            continue
        if entry.is_dir():
            yield from _walk_files(entry.path, f"{prefix}{entry.name}/")
        elif entry.is_file():
            yield prefix + entry.name, entry


def get_file_signature(path: str | Path) -> FileSignature:
    try:
        stat_result = os.stat(path)
        if not stat.S_ISDIR(stat_result.st_mode):
            return FileSignature(stat_result.st_size, stat_result.st_mtime_ns)
        size, mtime_hash = 0, hashlib.blake2b(digest_size=6)
        for name, entry in _walk_files(path):
            size += entry.stat().st_size
            mtime_hash.update(ascii((name, entry.stat().st_mtime_ns)).encode())
        return FileSignature(size, int.from_bytes(mtime_hash.digest()))
    except (OSError, ValueError):
        return MISSING_SIGNATURE


def get_change_time(path: str | Path) -> int | None:
    """Return the time of the last change to a file, including replacement by a file of equal size and mtime."""
    try:
        stat_result = os.stat(path)
        return max(stat_result.st_ctime_ns, stat_result.st_mtime_ns)  # on Windows, st_ctime is the creation time
    except (OSError, ValueError):
        return None


def hash_signatures(paths: Iterable[str | Path]) -> str:
    """Return one hash of the signatures of all `paths`."""
    return hash_value([tuple(get_file_signature(path)) for path in paths])[:24]


def _update_crc(path: str | Path, size: int, max_bytes: int | None, crc: int) -> int:
    with open(path, "rb") as file:
        if max_bytes is None or size <= max_bytes:
            while chunk := file.read(_CHUNK_BYTES):
                crc = zlib.crc32(chunk, crc)
            return crc
        length = max_bytes // 3
        for start in (0, (size - length) // 2, size - length):
            file.seek(start)
            crc = zlib.crc32(file.read(length), crc)
    return crc


def compute_checksum(path: str | Path, max_bytes: int | None = None) -> str:
    """Return the size and CRC of the content, which copying preserves. Content larger than `max_bytes` is sampled."""
    try:
        if not os.path.isdir(path):
            size = os.stat(path).st_size
            return str(size) if max_bytes == 0 else f"{size}-{_update_crc(path, size, max_bytes, 0):08x}"
        files = list(_walk_files(path))
        size, crc = sum(entry.stat().st_size for _, entry in files), 0
        step = 1 if max_bytes is None else size // max(max_bytes, 1) + 1
        for index, (name, entry) in enumerate(files):
            crc = zlib.crc32(ascii((name, entry.stat().st_size)).encode(), crc)
            if max_bytes != 0 and index % step == 0:
                crc = _update_crc(entry.path, entry.stat().st_size, max_bytes, crc)
        return f"{size}-{crc:08x}"
    except (OSError, ValueError):
        return "unreadable"
