"""Class names, and the class of each object from a table of ids or a class image.

Classes count from 1, so a sequence of names holds the name of class i + 1 at index i.
"""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cpn.config.keys import ReadOptions
from cpn.io.annotations.csv_reader import parse_integer, read_table
from cpn.io.annotations.labels import MAX_OBJECTS, LabelImage, open_labels
from cpn.io.filenames import is_h5
from cpn.io.images.axes import resolve_axes
from cpn.io.images.planes import Planes
from cpn.io.images.raw import translate_read_errors
from cpn.ops.windows import Window
from cpn.utils.errors import InputError
from cpn.utils.files import read_json

log = logging.getLogger(__name__)
#: Stored next to the H5 files that `cpn prepare` writes.
CLASS_NAMES_FILE = "class_names.json"
MAX_CLASSES = 2000
_MAX_NAME_LENGTH = 200

#: Maps a window and its H x W x L labels to the sorted object ids and their classes (0 if unspecified).
ClassLookup = Callable[[Window, np.ndarray], tuple[np.ndarray, np.ndarray]]


def sanitize_name(name: object) -> str:
    """Return `name` as a single line of printable text, which is valid in every output format."""
    text = str(name)[:_MAX_NAME_LENGTH]
    return " ".join((text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)).split())


def get_class_name(class_id: int, names: Sequence[str]) -> str:
    return names[class_id - 1] if 0 < class_id <= len(names) else f"Class {class_id}"


def complete_class_names(classes: np.ndarray, names: Sequence[str]) -> Sequence[str]:
    """Return `names`, or default names if there are none and the ids in `classes` are not all 1."""
    class_count = 0 if names else int(classes.max(initial=0))
    return [get_class_name(class_id, ()) for class_id in range(1, class_count + 1)] if class_count > 1 else names


def get_class_id(name: str, names: Sequence[str] = ()) -> int:
    """Return the id of the class `name`, or 0 if it is unknown.

    An ImageJ group such as "3" and a default name such as "Class 3" are parsed as ids.
    """
    if name in names:
        return names.index(name) + 1
    match = re.fullmatch("(?:Class )?([0-9]{1,3})", name)
    return int(match[1]) if match else 0


def sort_class_names(names: Iterable[str]) -> list[str]:
    """Sort unique names: numeric names first, by value, then the others alphabetically."""
    return sorted(set(names), key=lambda name: (len(name) if name.isdecimal() else _MAX_NAME_LENGTH + 1, name))


def merge_class_names(existing: Sequence[str], additional: Iterable[str]) -> tuple[str, ...]:
    """Return the `existing` classes, which keep their ids, followed by the new names in `additional`."""
    names = tuple(dict.fromkeys([*existing, *additional]))
    if len(names) > MAX_CLASSES:
        raise InputError(
            f'The annotations have {len(names):,} classes, such as "{names[-1]}", which exceeds the limit of '
            f"{MAX_CLASSES:,}. Assign the same class to objects of one type."
        )
    spellings = defaultdict(list)
    for name in names:
        spellings[unicodedata.normalize("NFKC", name).casefold().rstrip(".")].append(f'"{name}"')
    for variants in spellings.values():
        if len(variants) > 1:
            log.warning(
                "%s count as different classes. If they are the same class, use one spelling.", " and ".join(variants)
            )
    return names


def read_class_names(path: Path) -> tuple[str, ...]:
    content = read_json(path, 2**22)
    if isinstance(content, dict):
        names = [content.get(str(index + 1)) for index in range(len(content))]
        if all(isinstance(name, str) for name in names) and len(set(names)) == len(names):
            return tuple(map(sanitize_name, names))
    raise InputError(f'{path}: must map each class id, from 1, to a unique name, as in {{"1": "live", "2": "dead"}}.')


def make_table_lookup(ids: np.ndarray, classes: np.ndarray) -> ClassLookup:
    order = np.argsort(ids)
    sorted_ids, sorted_classes = np.append(ids[order], np.iinfo(np.int64).max), np.append(classes[order], 0)

    def look_up_classes(_: Window, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        object_ids = np.unique(labels[labels > 0])
        indices = np.searchsorted(sorted_ids, object_ids)
        return object_ids, np.where(sorted_ids[indices] == object_ids, sorted_classes[indices], 0)

    return look_up_classes


def _make_image_lookup(image: LabelImage, size: tuple[int, int]) -> ClassLookup:
    if image.size != size:
        raise InputError(
            f"{image.path}: the classes have shape {image.size}, but the labels {size}. Export both at the same size."
        )

    def look_up_classes(window: Window, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        votes = np.broadcast_to(image.read_stored(window).max(2, keepdims=True), labels.shape)[labels > 0]
        object_ids, object_indices = np.unique(labels[labels > 0], return_inverse=True)
        classes, best_count = np.zeros(len(object_ids), np.int64), np.zeros(len(object_ids), np.int64)
        for value in np.unique(votes[votes > 0]):
            count = np.bincount(object_indices[votes == value], minlength=len(object_ids))
            classes[count > best_count], best_count = value, np.maximum(best_count, count)
        return object_ids, classes

    return look_up_classes


def _read_class_table(path: Path) -> tuple[np.ndarray, np.ndarray]:
    if path.suffix.lower() == ".json":
        content = read_json(path)
        rows = [("", *row) for row in (content.items() if isinstance(content, dict) else [("", content)])]
    else:
        rows = [(f", line {line}", row["id"], row["class"]) for line, row in read_table(path, ("id", "class"))]
    table: dict[int, int] = {}
    for location, *row in rows:
        object_id, class_id = map(parse_integer, row)
        if object_id is None or class_id is None or table.setdefault(object_id, class_id) != class_id:
            raise InputError(
                f"{path}{location}: cannot use the entry {str(row)[:80]}. Assign one class id to each id, as the CSV "
                'columns "id" and "class" or as a JSON object such as {"1": 2}.'
            )
    return np.array(list(table), np.int64), np.array(list(table.values()), np.int64)


def _make_component_lookup(id_lookup: ClassLookup, read_original_ids: Callable[[Window], np.ndarray]) -> ClassLookup:
    def look_up_classes(window: Window, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        original = read_original_ids(window)
        ids, classes = id_lookup(window, original)
        components, first_indices = np.unique(labels[labels > 0], return_index=True)
        return components, classes[np.searchsorted(ids, original[labels > 0][first_indices])]

    return look_up_classes


def write_class_names(file: Any, names: Sequence[str]) -> None:
    import h5py

    file.attrs["class_names"] = np.array(names, h5py.string_dtype())


def read_h5_class_names(path: Path) -> tuple[str, ...]:
    """Read the class names of an H5 file. Older versions of `cpn prepare` stored them only in a sidecar file."""
    from cpn.io.images import h5  # h5py takes 30 ms to import, and most predictions do not need it

    with h5.open_h5_reader(path) as file:
        if "class_names" in file.attrs:
            stored_names = np.atleast_1d(file.attrs["class_names"])
            return tuple(sanitize_name(n.decode() if isinstance(n, bytes) else n) for n in stored_names)
        if "cpn_source" not in file.attrs or "classes" not in file:
            return ()
    sidecar_files = [
        directory / CLASS_NAMES_FILE
        for directory in path.absolute().parents[:2]
        if (directory / CLASS_NAMES_FILE).is_file()
    ]
    return read_class_names(sidecar_files[0]) if sidecar_files else ()


def _remap_class_ids(path: Path, classes: np.ndarray, class_names: Sequence[str]) -> np.ndarray:
    """Map the file's class ids to the order of `class_names`, since data sets may number their classes differently."""
    file_class_names = read_h5_class_names(path) if class_names else ()
    result = classes.copy()
    for class_id in np.unique(classes[(classes > 0) & (classes <= len(file_class_names))]):
        if file_class_names[class_id - 1] not in class_names:
            raise InputError(
                f'{path}: has the class "{file_class_names[class_id - 1]}", which is not in {", ".join(class_names)}. '
                "Keep data sets with different classes in separate directories."
            )
        result[classes == class_id] = class_names.index(file_class_names[class_id - 1]) + 1
    return result


def open_classes(
    path: Path,
    size: tuple[int, int],
    read_options: ReadOptions,
    read_original_ids: Callable[[Window], np.ndarray] | None = None,
    class_names: Sequence[str] = (),
) -> ClassLookup:
    """Open a class table or class image.

    If labels are split into connected components, `read_original_ids` reads the ids that a table refers to.
    """
    from cpn.io.images import h5

    if path.suffix.lower() in (".csv", ".json"):
        table = _read_class_table(path)
    elif not is_h5(path):
        return _make_image_lookup(open_labels(path, read_options, size), size)
    elif len((raw := h5.open_h5_dataset(path, "classes")).shape) != 1:
        return _make_image_lookup(
            LabelImage(Planes(path, raw, resolve_axes(path, raw.shape, raw.axes, None, True, None)), False), size
        )
    elif raw.shape[0] > MAX_OBJECTS:
        raise InputError(f"{path}: {raw.shape[0]:,} objects exceed the limit of {MAX_OBJECTS:,}. Split the image.")
    else:
        with translate_read_errors(path):
            classes = raw.read((slice(None),)).astype(np.int64)
        table = np.arange(1, len(classes) + 1), _remap_class_ids(path, classes, class_names)
    return (
        make_table_lookup(*table)
        if read_original_ids is None
        else _make_component_lookup(make_table_lookup(*table), read_original_ids)
    )
