"""The run directory: its name, lock and manifest, and `run.json`, which determines whether a job may resume."""

import filecmp
import itertools
import json
import logging
import math
import os
import platform
import secrets
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

import cpn
from cpn.config.settings import OPERATIONAL_KEYS, Config, make_config, resolve_run_values
from cpn.config.types import Fraction, PositiveInt
from cpn.distributed import lock
from cpn.io import signatures
from cpn.io.manifest import OutputSpec
from cpn.io.output_directory import MANIFEST_DIRECTORY, OutputDirectory
from cpn.utils.errors import InputError, check_format_version, format_list
from cpn.utils.files import (
    PARTIAL_PREFIX,
    check_path,
    make_directory,
    read_json,
    remove_partials,
    remove_path,
    write_json,
)

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECORD_FILE_NAME = "run.json"
MAX_JSON_BYTES = 2**24
#: The keys that every run resolves on startup. Values that were "auto" or inherited are stored with them.
RESOLVED_KEYS = ("seed", "sampler_seed", "lr", "global_batch_size")
_BATCH_KEYS = ("accumulate", "batch_size", "global_batch_size")
_LENGTH_KEYS = ("epochs", "max_steps")
#: The keys in which a run stores the length that `max_minutes` determined.
TIMED_KEYS = (*_LENGTH_KEYS, "scheduler")
BEST_FILE_NAME, LAST_FILE_NAME, PREVIOUS_FILE_NAME = "best.pt", "last.pt", "last.prev.pt"
CONFIG_FILE_NAME, METRICS_FILE_NAME, FINGERPRINT_FILE_NAME = "config.json", "metrics.csv", "data.json"
#: The words of random run names.
_COLOURS = "amber azure bronze coral crimson golden indigo ivory jade lilac olive russet scarlet silver teal violet"
_NOUNS = (
    "axon cilium diatom euglena lumen mitosis neuron nucleus plastid radula rotifer spindle stoma volvox yeast zygote"
)
_MAX_NAME_BYTES = 200
_COMMAND = "train"
#: The files that a job writes before its run record.
_STARTUP_FILES = {lock.LOCK_FILE_NAME, MANIFEST_DIRECTORY, CONFIG_FILE_NAME, FINGERPRINT_FILE_NAME}


class _StoredModel(BaseModel):
    """Declares only the keys that are read back. The file contains more for human readers."""

    model_config = ConfigDict(strict=True, frozen=True)


class FinalScore(_StoredModel):
    f1: Fraction


class RunRecord(_StoredModel):
    status: Literal["running", "stopped", "failed", "finished"]
    ranks: PositiveInt
    input_path: str
    #: All keys as requested, the keys that were set explicitly, and the values that the run resolved.
    requested: dict[str, Any]
    given: list[str]
    drawn: dict[str, Any]
    #: The names of the factories that the user passed.
    factories: list[str]
    test: FinalScore | None = None
    #: The row of `metrics.csv` whose model is `best.pt`, when the run last finished.
    best: dict[str, float | None] | None = None
    #: For "validation" and "test", a digest of the images that are scored. The first release stored none.
    scored_on: dict[str, str] | None = None


def _read_record_json(directory: Path) -> dict[str, Any]:
    path = directory / RECORD_FILE_NAME
    if not os.path.isfile(path):
        check_path(path)
        raise InputError(
            f"{directory}: is not a run directory, as it has no {RECORD_FILE_NAME}. Specify a directory created by "
            "cpn train."
        )
    content = read_json(path, MAX_JSON_BYTES)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise InputError(f"{path}: was not written by cpn. Specify a directory created by cpn train.")
    check_format_version(path, content["format"], FORMAT_VERSION)
    return content


def make_damaged_error(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path}: was edited or damaged ({cause}). Restore it, or start a new run from these weights with "
        f"--set checkpoint={path.parent}"
    )


def read_run(directory: Path) -> RunRecord:
    try:
        return RunRecord.model_validate(_read_record_json(directory))
    except ValidationError as error:
        first_error = error.errors()[0]
        raise make_damaged_error(
            directory / RECORD_FILE_NAME, f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}"
        ) from None


def update_run(directory: Path, **values: Any) -> None:
    previous_values = (
        _read_record_json(directory) if (directory / RECORD_FILE_NAME).exists() else {"format": FORMAT_VERSION}
    )
    write_json(directory / RECORD_FILE_NAME, previous_values | values)


def collect_provenance() -> dict[str, Any]:
    """Return the package versions, and the commit if cpn runs from a checkout."""
    versions = {"cpn": cpn.__version__, "python": platform.python_version()}
    for package in ("torch", "torchvision", "celldetection", "numpy", "mpi4py", "timm"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    root, commit = Path(cpn.__file__).parent.parent, None
    if (root / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            commit = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=10).stdout.strip()
    return {"versions": versions, "commit": commit or None}


def get_stored_config(directory: Path, run: RunRecord) -> Config:
    """Return the run's settings as requested. Keys that later versions added have their defaults."""
    path, defaults = directory / RECORD_FILE_NAME, Config().dump_all()
    if unknown := sorted(run.requested.keys() - defaults.keys()):
        raise InputError(f'{path}: has the key "{unknown[0]}", so it was written by a newer cpn. Upgrade cpn.')
    if missing := [key for key in RESOLVED_KEYS if run.drawn.get(key) is None]:
        raise make_damaged_error(path, f"drawn.{missing[0]} is missing")
    values = {key: value for key, value in run.requested.items() if key in run.given or value != defaults[key]}
    return make_config(values, str(path))


def find_config_changes(directory: Path, config: Config) -> dict[str, Any]:
    """Return the explicit values of `config` that differ from those in the run's `config.json`."""
    reject_modified_files(directory)
    stored_values = read_json(directory / CONFIG_FILE_NAME, MAX_JSON_BYTES)
    return {key: value for key, value in config.dump_explicit().items() if value != stored_values.get(key)}


def _find_changed_keys(old: dict[str, Any], new: dict[str, Any], resolved_values: dict[str, Any]) -> list[str]:
    """Return the keys whose new value would change the trained weights."""
    changed = []
    for key, value in new.items():
        if key in OPERATIONAL_KEYS or key in _BATCH_KEYS or value == old[key]:
            continue
        equals_resolved = key in resolved_values and value == resolved_values[key]
        is_longer = key in _LENGTH_KEYS and (value or math.inf) > (resolved_values.get(key, old[key]) or math.inf)
        if not equals_resolved and not is_longer:
            changed.append(key)
    return changed


def build_resumed_config(directory: Path, run: RunRecord, config: Config, rank_count: int) -> Config:
    """Return `config` with the run's resolved values and global batch size."""
    old, new = get_stored_config(directory, run).dump_all(), config.dump_all()
    changed = _find_changed_keys(old, new, run.drawn)
    global_batch_size = run.drawn["global_batch_size"]
    if (config.global_batch_size or config.batch_size * rank_count * config.accumulate) != global_batch_size:
        changed += [key for key in _BATCH_KEYS if new[key] != old[key]]
    if changed:
        differences = format_list(
            [f"{key}: {json.dumps(old[key])} then, {json.dumps(new[key])} now" for key in changed]
        )
        raise InputError(
            f"{directory}: this run was started with other settings. Restore them, continue with --resume "
            f'{directory}, or start a new run with another --name ("epochs" may be raised, and the global batch of '
            f"{global_batch_size} divided differently):{differences}"
        )
    if rank_count != run.ranks and not config.sampler_seed_sync:
        raise InputError(
            f'{directory}: with "sampler_seed_sync": false the image order differs between ranks, so this run can only '
            f"continue on {run.ranks} ranks, not {rank_count}."
        )
    resolved_values = dict(run.drawn)
    length_keys = config.model_fields_set.intersection(_LENGTH_KEYS)
    if any(key not in run.given or new[key] != old[key] for key in length_keys):
        # A newly specified length replaces the one that the plan or the time limit determined.
        resolved_values = {key: value for key, value in run.drawn.items() if key not in TIMED_KEYS}
        resolved_values |= {"max_minutes": None} if config.max_minutes else {}
    resumed_config = make_config(config.dump_explicit() | resolved_values, str(directory / RECORD_FILE_NAME))
    try:
        resolve_run_values(resumed_config, rank_count)
    except InputError as error:
        raise InputError(f"{directory}: cannot continue on {rank_count} ranks. {error}") from None
    return resumed_config


def create_run_directory(output_path: Path) -> Path:
    """Create a directory with a new random name in `output_path`."""
    make_directory(output_path)
    while True:
        colour, noun = secrets.choice(_COLOURS.split()), secrets.choice(_NOUNS.split())
        path = output_path / f"{colour}-{noun}-{secrets.randbelow(1000):03}"
        with suppress(FileExistsError):
            path.mkdir()
            return path


def validate_run_name(name: str) -> str:
    is_valid = name.strip() and name not in (".", "..") and "/" not in name and "\0" not in name
    if not is_valid or len(name.encode(errors="replace")) > _MAX_NAME_BYTES:
        raise InputError(
            f"--name {name!r}: expected a directory name of up to {_MAX_NAME_BYTES} bytes. Set its parent with -o."
        )
    return name


def is_run_directory(directory: Path) -> bool:
    return os.path.exists(directory / RECORD_FILE_NAME)


def has_training_state(directory: Path) -> bool:
    """Return whether the run has saved a training state."""
    return any(os.path.exists(directory / name) for name in (LAST_FILE_NAME, PREVIOUS_FILE_NAME))


def reject_non_run_directory(directory: Path) -> None:
    """Raise `InputError` unless `directory` is a run, is empty, or holds only the startup files of a killed job."""
    if not os.path.isdir(directory) or is_run_directory(directory):
        return
    existing_names = {name for name in os.listdir(directory) if not name.startswith(PARTIAL_PREFIX)}
    if existing_names and not (lock.LOCK_FILE_NAME in existing_names and existing_names <= _STARTUP_FILES):
        raise InputError(f"{directory}: this directory contains other files and is not a run. Choose another --name.")


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Lock a run directory and remove the partial files of killed jobs.

    The directory is removed on exit if no run was created in it.
    """
    make_directory(directory)
    with lock.lock_directory(directory):
        remove_partials(directory)
        remove_partials(directory / MANIFEST_DIRECTORY / _COMMAND)
        try:
            yield
        finally:
            if not is_run_directory(directory):
                with suppress(OSError):
                    for name in _STARTUP_FILES:
                        remove_path(directory / name)
                    directory.rmdir()


def _is_unmodified(directory: Path, name: str) -> bool | None:
    """Return whether the file `name` is as the run wrote it, or None if it has no manifest record, as in cpn 0.1."""
    output_record = OutputDirectory(directory, _COMMAND).load_record(name)
    if output_record is None or (file_record := output_record.files.get(name)) is None:
        return None
    return (
        file_record.matches_file(directory / name)
        or signatures.compute_checksum(directory / name) == file_record.replaces
    )


def reject_modified_files(directory: Path) -> None:
    """Raise `InputError` if resuming would overwrite a file that the user has modified."""
    existing_names = [
        name for name in (BEST_FILE_NAME, METRICS_FILE_NAME, CONFIG_FILE_NAME) if (directory / name).exists()
    ]
    if changed := [directory / name for name in existing_names if _is_unmodified(directory, name) is False]:
        raise InputError(
            "Resuming would replace these files, which were changed after the run wrote them. Rename or move them, "
            f"and rerun the command, which writes new ones. To change a setting, use --set:{format_list(changed)}"
        )


def write_config(directory: Path, config: Config) -> None:
    with stage_run_file(directory, CONFIG_FILE_NAME) as path:
        write_json(path, config.dump_all())


def record_length(directory: Path, config: Config) -> None:
    """Store the length that `max_minutes` determined, so that the run can be resumed and repeated with it."""
    write_config(directory, config)
    resolved_values = read_run(directory).drawn | {key: getattr(config, key) for key in TIMED_KEYS}
    update_run(directory, total_steps=config.max_steps, drawn=resolved_values)


def _rename_to_backup(path: Path) -> None:
    names = (path.with_name(f"{path.stem}.kept-{index}{path.suffix}") for index in itertools.count(1))
    backup_path = path.rename(next(name for name in names if not os.path.lexists(name)))
    log.warning("%s may contain your changes, so it is kept as %s.", path, backup_path.name)


@contextmanager
def stage_run_file(directory: Path, name: str) -> Iterator[Path]:
    """Yield the path at which to write the run's file `name`.

    If the existing file was modified, it is kept under another name, so that the run does not have to stop.
    """
    path = directory / name
    output_spec = OutputSpec(name, (name,), existing_signatures=((name, signatures.get_file_signature(path)),))
    with OutputDirectory(directory, _COMMAND).stage_files(output_spec) as staging:
        yield staging / name
        if (
            path.exists()
            and not _is_unmodified(directory, name)
            and not filecmp.cmp(path, staging / name, shallow=False)
        ):
            _rename_to_backup(path)
