"""Selection of a run's best epoch from the rows of `metrics.csv`."""

from collections.abc import Mapping
from typing import Any

#: With fewer validation objects, one object changes the F1 by over 0.01, which exceeds typical differences between
#: late epochs and between thresholds.
MIN_VALIDATION_OBJECTS = 50
#: Follows "val_" or "train_" in the column of a class's F1, and precedes the class's name or number.
CLASS_F1_PREFIX = "f1_class_"


def get_f1_by_class(row: Mapping[str, Any], split: str = "val") -> dict[str, float]:
    """Return the per-class F1 scores in `row`, keyed by class name or number."""
    prefix = f"{split}_{CLASS_F1_PREFIX}"
    return {column.removeprefix(prefix): value for column, value in row.items() if column.startswith(prefix)}


def _get_ranking_key(row: Mapping[str, Any]) -> tuple[float, float]:
    return row["val_mean_f1"] + row.get("val_class_f1", 0.0), row["val_f1"]


def is_better_epoch(row: Mapping[str, Any], best: Mapping[str, Any] | None) -> bool:
    """Return whether the epoch of `row` replaces the earlier epoch of `best` as the run's model.

    Epochs are ranked by the mean F1 over IoU thresholds, because the F1 at IoU 0.5 saturates early, plus the mean F1
    over classes. If there are too few validation objects to rank them, the latest epoch is selected.
    """
    if "val_f1" not in row:
        return False
    has_too_few_objects = row.get("val_objects", MIN_VALIDATION_OBJECTS) < MIN_VALIDATION_OBJECTS
    return best is None or has_too_few_objects or _get_ranking_key(row) > _get_ranking_key(best)
