"""Atomic file writes, decoding of text and JSON files, and lookup of the files that ship with cpn."""

import errno
import json
import os
import re
import shutil
import socket
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from cpn.utils.errors import InputError

PARTIAL_PREFIX = ".partial-"
#: The maximum length of a file name on all common file systems.
MAX_NAME_BYTES = 255
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f\x85\u2028\u2029]")
_HOST_HASH = f"{zlib.crc32(socket.gethostname().encode()):08x}"
#: Windows error codes for a file that another program has open: access denied and sharing violation.
_FILE_IN_USE_ERRORS = 5, 32
#: Seconds before each retry on such a file. Virus scanners and indexers briefly open every new file.
_RETRY_DELAYS = 0.05, 0.2, 0.5, 1.0
#: The check function of each directory with an active `guard_writes` block.
_write_checks: dict[str, Callable[[], None]] = {}

#: The maximum nesting depth. Code that copies or validates a value recurses once per level.
MAX_DEPTH = 64
#: A code page cannot be detected from bytes. Western words have few accents, so a word of accented letters indicates
#: another script.
_NON_WESTERN_WORD = re.compile(r"[^\x00-\x7f]{4}|(?<![A-Za-zÀ-ÿ])[À-ÿ\xa8\xb8\xb3\xba\xbf]{2,3}(?![A-Za-zÀ-ÿ])")
_JSON_SYNTAX_HINT = (
    'JSON has plain double quotes ("), true, false and null, and paths with / or \\\\; it has no comments and no '
    "trailing commas, and closes every bracket"
)


def check_path(path: str | Path) -> None:
    """Raise InputError if `path` cannot be accessed for any other reason than that it does not exist.

    Call this before reporting a path as missing: `exists`, `is_file` and `is_dir` return False for every OSError.
    """
    try:
        os.stat(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL):  # EINVAL: a glob pattern on Windows
            raise InputError(
                f"{path}: {error.strerror}. Check the path, and the permissions of its parent directories."
            ) from None


def truncate_name(stem: str, reserved_bytes: int = 24) -> str:
    """Return `stem`, truncated and suffixed with a hash if needed to keep `reserved_bytes` of a file name free."""
    encoded = os.fsencode(stem)
    if len(encoded) + reserved_bytes <= MAX_NAME_BYTES:
        return stem
    return f"{encoded[: MAX_NAME_BYTES - reserved_bytes - 9].decode(errors='ignore')}-{zlib.crc32(encoded):08x}"


def _retry_while_in_use(operation: Callable[[], object], path: Path) -> None:
    """Call `operation`, which renames or deletes `path`, with retries. Both fail on Windows while the file is open."""
    for delay in (*_RETRY_DELAYS, None):
        try:
            operation()
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _FILE_IN_USE_ERRORS:
                raise
            if delay is None:
                raise InputError(
                    f"{path}: is open in another program, or read-only. Close it there, and run this again."
                ) from None
            time.sleep(delay)


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        _retry_while_in_use(lambda: shutil.rmtree(path), path)
    else:
        _retry_while_in_use(lambda: path.unlink(missing_ok=True), path)


def _remove_partial(path: Path) -> None:
    """Remove a temporary file or directory if possible. A failure is ignored, since a later job retries the removal."""
    with suppress(InputError):
        remove_path(path)


def _make_partial_name() -> str:
    return f"{PARTIAL_PREFIX}{_HOST_HASH}-{os.getpid()}-{os.urandom(4).hex()}"


def remove_partials(directory: Path, only_dead_processes: bool = False) -> None:
    """Remove the partial files of killed jobs from `directory`.

    A caller that does not hold the directory lock passes `only_dead_processes`, which keeps the files of this process
    and of other hosts, whose jobs may still be running.
    """
    for path in directory.glob(f"{PARTIAL_PREFIX}*"):
        if match := re.match(f"{PARTIAL_PREFIX}{_HOST_HASH}-([0-9]{{1,8}})-", path.name):
            import psutil

            pid = int(match[1])
            is_stale = not only_dead_processes if pid == os.getpid() else not psutil.pid_exists(pid)
        else:
            is_stale = not only_dead_processes
        if is_stale:
            _remove_partial(path)


@contextmanager
def guard_writes(directory: Path, check: Callable[[], None]) -> Iterator[None]:
    """Within the block, call `check` before each write below `directory` is committed. `check` raises to abort it."""
    key = os.path.abspath(directory)
    _write_checks[key] = check
    try:
        yield
    finally:
        _write_checks.pop(key, None)


def commit_partial(partial: Path, path: Path, backup_path: Path | None = None) -> None:
    """Flush the file or directory `partial` and rename it to `path`. The previous file is moved to `backup_path`."""
    if not partial.is_dir():
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
    for directory, check in list(_write_checks.items()):
        if Path(os.path.abspath(path)).is_relative_to(directory):
            check()
    if backup_path is not None and path.exists():
        _retry_while_in_use(lambda: path.replace(backup_path), path)
    if os.path.lexists(path) and (partial.is_dir() or path.is_dir()):  # only files can be replaced atomically
        displaced = path.with_name(_make_partial_name())
        _retry_while_in_use(lambda: path.replace(displaced), path)
        try:
            _retry_while_in_use(lambda: partial.replace(path), path)
        except (OSError, InputError):
            displaced.replace(path)
            raise
        _remove_partial(displaced)
    else:
        _retry_while_in_use(lambda: partial.replace(path), path)


@contextmanager
def write_atomically(path: Path, backup_path: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path next to `path`. The file or directory that the block writes there then replaces `path`."""
    partial = path.with_name(_make_partial_name() + path.suffix[:16])
    try:
        yield partial
        commit_partial(partial, path, backup_path)
    except OSError as error:
        if error.errno is not None:
            error.filename = str(path)
        raise
    finally:
        _remove_partial(partial)


@contextmanager
def create_staging_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary hidden directory inside `directory`. OS errors report paths in `directory` instead."""
    staging = directory / _make_partial_name()
    try:
        staging.mkdir()
        yield staging
    except OSError as error:
        if error.errno is not None:
            error.filename = str(error.filename or directory).replace(str(staging), str(directory))
        raise
    finally:
        _remove_partial(staging)


def make_directory(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise InputError(
            f"{path}: cannot create this directory: a file exists at that path. Choose another output directory."
        ) from None
    except OSError as error:
        raise InputError(f"{path}: cannot create this directory ({error.strerror}). Choose another path.") from None


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def sanitize_text(text: str) -> str:
    """Escape control characters in user text, and prefix it so that spreadsheets do not evaluate it as a formula."""
    text = _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def format_csv_field(text: str) -> str:
    """Sanitise and quote a CSV field. Semicolons are quoted too, since many spreadsheets use them as the delimiter."""
    text = sanitize_text(text)
    return '"' + text.replace('"', '""') + '"' if any(character in text for character in ',;"') else text


def write_rows(file: TextIO, rows: Iterable[Sequence[Any]]) -> None:
    for row in rows:
        fields = (
            format_csv_field(cell) if isinstance(cell, str) else "" if cell is None else str(cell) for cell in row
        )
        file.write(",".join(fields) + "\n")


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    with write_atomically(path) as partial, partial.open("w", encoding="utf-8", errors="replace", newline="") as file:
        write_rows(file, rows)


def get_bundled_directory(name: str) -> Path:
    """Return the `schedules` or `slurm` directory: inside the package when installed, next to it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def _detect_encoding(raw: bytes) -> tuple[str, str, bool]:
    """Return the text of `raw`, its encoding, and whether any character could not be decoded."""
    from bs4.dammit import UnicodeDammit

    decoded = UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252"])
    return decoded.unicode_markup or "", decoded.original_encoding or "utf-8", decoded.contains_replacement_characters


def read_text(path: Path, max_bytes: int) -> str:
    """Read a file of at most `max_bytes` in UTF-8, in UTF-16 or UTF-32 with a BOM, or in Windows-1252."""
    try:
        if (size := path.stat().st_size) > max_bytes:
            raise InputError(f"{path}: {size:,} bytes is over the limit of {max_bytes:,} for such a file. Split it.")
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path and its permissions.") from None
    text, encoding, is_lossy = (raw.decode(), "utf-8", False) if raw.isascii() else _detect_encoding(raw)
    if "\0" in text:
        raise InputError(f"{path}: this is not a text file. Save it as UTF-8 text.")
    is_western = encoding == "windows-1252" and not _NON_WESTERN_WORD.search(text)
    if is_lossy or not (is_western or encoding.startswith("utf")):
        raise InputError(f"{path}: its text encoding cannot be determined reliably. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _make_depth_error(source: str) -> InputError:
    return InputError(f"{source}: values are nested more than {MAX_DEPTH} deep. Remove the surplus brackets.")


def _check_depth(value: Any, source: str) -> None:
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        level = [
            item
            for container in level
            for item in (container.values() if type(container) is dict else container)
            if type(item) is list or type(item) is dict
        ]
        if not level:
            return
    raise _make_depth_error(source)


def parse_json(text: str, source: str, on_object: Callable[[dict[str, Any]], None] | None = None) -> Any:
    """Parse `text` strictly. `on_object` may modify each object as soon as it is complete."""

    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise InputError(f'{source}: the key "{key}" appears twice in one object. Keep one of them.')
        if on_object is not None:
            on_object(result)
        return result

    if not text.strip():
        raise InputError(f"{source}: the file is empty, but must contain JSON.")
    try:
        value = json.loads(text, object_pairs_hook=reject_duplicate_keys)
    except json.JSONDecodeError as error:
        excerpt = text[error.pos : error.pos + 20].partition("\n")[0]
        context = f"at {excerpt!r}" if excerpt else "at the end"
        raise InputError(
            f"{source}, line {error.lineno}, column {error.colno}: {error.msg.removesuffix(' at')}, {context}. "
            f"{_JSON_SYNTAX_HINT}."
        ) from None
    except RecursionError:
        raise _make_depth_error(source) from None
    except ValueError:
        raise InputError(f"{source}: contains a number with thousands of digits. Correct it.") from None
    _check_depth(value, source)
    return value


def read_json(path: Path, max_bytes: int = 2**30, on_object: Callable[[dict[str, Any]], None] | None = None) -> Any:
    return parse_json(read_text(path, max_bytes), str(path), on_object)
