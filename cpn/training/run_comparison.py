"""A comparison table of the runs in a directory."""

import csv
import io
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cpn.distributed import lock
from cpn.training import data_checksums
from cpn.training.run_directory import CONFIG_FILE_NAME, MAX_JSON_BYTES, METRICS_FILE_NAME, RECORD_FILE_NAME, read_run
from cpn.training.selection import get_f1_by_class, is_better_epoch
from cpn.utils.errors import InputError, summarize_error
from cpn.utils.files import read_json, read_text

log = logging.getLogger(__name__)
_SCORE_COLUMNS = ("epoch", "best_f1", "best_mean_f1", "test_f1", "images_per_second")
_CLASS_COLUMN_PREFIX = "f1_class_"
_DATA_COLUMNS = {"validation": "val_data", "test": "test_data"}


@dataclass(frozen=True)
class _RunSummary:
    name: str
    status: str
    settings: dict[str, Any] = field(default_factory=dict)
    scores: dict[str, Any] = field(default_factory=dict)
    scored_on: dict[str, str] = field(default_factory=dict)


def _read_scores(metrics_path: Path, best: dict[str, Any] | None) -> dict[str, Any]:
    """Return the scores of a run. `best` is the row of its selected epoch, if the run has recorded it."""
    if not metrics_path.exists():
        return {"epoch": 0}
    try:
        rows = list(csv.DictReader(io.StringIO(read_text(metrics_path, 2**28)), strict=True))
        validated_rows = [
            {column: float(value) for column, value in row.items() if value} for row in rows if row["val_f1"]
        ]
        if best is None:
            for validated_row in validated_rows:
                best = validated_row if is_better_epoch(validated_row, best) else best
        best_scores = {} if best is None else {"best_f1": best["val_f1"], "best_mean_f1": best["val_mean_f1"]}
        best_scores |= {_CLASS_COLUMN_PREFIX + name: f1 for name, f1 in get_f1_by_class(best or {}).items()}
        rounded_scores = {column: round(value, 4) for column, value in best_scores.items()}
        seconds = sum(float(row["seconds"]) for row in rows)
        image_count = sum(float(row["images_per_second"]) * float(row["seconds"]) for row in rows)
    except (csv.Error, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{metrics_path}: was edited or damaged ({summarize_error(error)}). Restore it.") from None
    scores = {"epoch": len(rows), "images_per_second": round(image_count / seconds, 1) if seconds else None}
    return scores | rounded_scores


def _summarize_run(directory: Path) -> _RunSummary:
    run, settings = read_run(directory), read_json(directory / CONFIG_FILE_NAME, MAX_JSON_BYTES)
    if not isinstance(settings, dict) or not isinstance(max_images := settings.get("val_max_images"), int | None):
        raise InputError(f"{directory / CONFIG_FILE_NAME}: was edited or damaged. Restore it.")
    # Random seeds differ between any two runs, so they are compared only if the user set them.
    settings |= {key: run.requested.get(key) for key in ("seed", "sampler_seed")} | {"ranks": run.ranks}
    scores = _read_scores(directory / METRICS_FILE_NAME, run.best if run.status == "finished" else None)
    scores |= {"test_f1": run.test and round(run.test.f1, 4)}
    status = "killed" if run.status == "running" and not lock.is_locked(directory) else run.status
    scored_on = run.scored_on
    if scored_on is None:
        scored_on = data_checksums.compute_role_digests(data_checksums.read_fingerprint(directory), max_images)
    return _RunSummary(directory.name, status, settings, scores, scored_on)


def _format_letters(index: int) -> str:
    """Format `index` as A to Z, then AA and so on, like a spreadsheet column."""
    return (_format_letters(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def _find_varying_keys(runs: list[_RunSummary]) -> list[str]:
    """Return the keys whose values differ. A key that an older run lacks is compared among the other runs."""
    keys = sorted({key for run in runs for key in run.settings})
    values = {key: [run.settings[key] for run in runs if key in run.settings] for key in keys}
    return [key for key in keys if any(value != values[key][0] for value in values[key])]


def compare_runs(root: Path) -> list[dict[str, Any]]:
    """Return a row for each run in `root`, best first, with the settings in which the runs differ.

    If runs were scored on different images, each image set gets a letter, and runs are ranked within their letter.
    """
    patterns = RECORD_FILE_NAME, f"*/{RECORD_FILE_NAME}"
    run_directories = sorted(path.parent for pattern in patterns for path in root.glob(pattern))
    if not run_directories:
        raise InputError(f"{root}: contains no runs. Specify the output directory of cpn train.")
    runs = []
    for directory in run_directories:
        try:
            runs.append(_summarize_run(directory))
        except InputError as error:
            log.warning("%s", error)
            runs.append(_RunSummary(directory.name, "unreadable"))
    runs.sort(key=lambda run: -(run.scores.get("best_f1") or 0))
    varying_keys = _find_varying_keys(runs)
    score_columns = dict.fromkeys([*_SCORE_COLUMNS, *(column for run in runs for column in run.scores)])
    rows = [
        {"run": run.name, "status": run.status}
        | {key: run.settings.get(key) for key in varying_keys}
        | {key: run.scores.get(key) for key in score_columns}
        for run in runs
    ]
    for role, column in _DATA_COLUMNS.items():
        data_digests = dict.fromkeys(run.scored_on[role] for run in runs if role in run.scored_on)
        if len(data_digests) > 1:
            log.warning(f"These runs were scored on different {role} data. Compare only those of equal {column}.")
            letters = {digest: _format_letters(index) for index, digest in enumerate(data_digests)}
            for row, run in zip(rows, runs, strict=True):
                row[column] = letters.get(run.scored_on.get(role, ""))
    return sorted(rows, key=lambda row: (row.get("val_data") is None, row.get("val_data") or ""))
