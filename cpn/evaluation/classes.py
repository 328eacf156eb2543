"""The classes of true and predicted objects, and the per-class scores of an evaluation."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cpn.config.keys import ReadOptions
from cpn.evaluation.cases import LabelPlanes, get_window_size
from cpn.evaluation.metrics import ClassScores, compute_f1_by_class
from cpn.io.annotations.classes import get_class_id, open_classes, read_h5_class_names
from cpn.io.annotations.contour_labels import ContourLabels
from cpn.io.annotations.csv_reader import parse_integer, read_table
from cpn.io.annotations.labels import LabelImage
from cpn.io.filenames import is_contour_file, is_h5
from cpn.io.images import h5
from cpn.io.images.raw import translate_read_errors
from cpn.measurement.writers import SUFFIXES
from cpn.ops.windows import iter_blocks

#: The name of a class, or its id if it has none. The id 0 means that an object has no class.
ClassKey = int | str
#: Counts by (true class, predicted class), as `count_class_matches` returns them.
Confusion = Counter[tuple[ClassKey | None, ClassKey | None]]
_UNCLASSIFIED = "Unclassified"


@dataclass
class ObjectClasses:
    """The classes of the objects in one label or contour file."""

    #: Keyed by (t, z, object id). A t or z of None applies to all frames or planes.
    by_object: dict[tuple[int | None, int | None, int], ClassKey] = field(default_factory=dict)
    #: The class names, by class id.
    names: dict[int, str] = field(default_factory=dict)

    def add_object(self, t: int | None, z: int | None, object_id: int, class_id: int, name: str = "") -> None:
        self.by_object[t, z, object_id] = name or class_id
        if name and class_id:
            self.names[class_id] = name

    def get_classes(self, t: int, planes: range, ids: np.ndarray) -> np.ndarray:
        """Return the `ClassKey` of each of the objects `ids` in `planes` of frame `t`."""
        positions = [(frame, z) for frame in (t, None) for z in (None, *planes)]
        classes = []
        for object_id in ids.tolist():
            candidates = (self.by_object.get((*position, object_id)) for position in positions)
            classes.append(next(filter(None, candidates), 0))
        return np.array(classes, object)


def _read_contour_classes(labels: LabelPlanes) -> ObjectClasses | None:
    classes = ObjectClasses()
    for t, z in np.ndindex(labels.shape[:2]):
        plane = labels.get_plane(t, z)
        assert isinstance(plane, ContourLabels)
        for object_id, name in plane.object_classes.items():
            class_id = get_class_id(name)
            classes.add_object(t, z, object_id, class_id, "" if class_id else name)
    return classes if any(classes.by_object.values()) or not classes.by_object else None


def _read_cell_table(path: Path) -> ObjectClasses:
    """Read the classes from the object table that `cpn predict` writes."""
    classes = ObjectClasses()
    for _, row in read_table(path, ("id", "class"), ("class_name", "t", "z")):
        t, z, object_id, class_id = (parse_integer(row.get(column)) for column in ("t", "z", "id", "class"))
        classes.add_object(t, z, object_id or 0, class_id or 0, row.get("class_name", ""))
    return classes


def _read_h5_table(path: Path) -> ObjectClasses:
    """Read the one-dimensional dataset `classes`. Its rows are the objects from id 1, unless the file has `ids`."""
    with translate_read_errors(path), h5.open_h5_reader(path) as file:
        columns = {name: file[name][()].tolist() for name in ("classes", "ids", "t", "z") if name in file}
    classes, names = ObjectClasses(), dict(enumerate(read_h5_class_names(path), 1))
    for index, class_id in enumerate(map(int, columns["classes"])):
        t, z, object_id = (columns[name][index] if name in columns else None for name in ("t", "z", "ids"))
        classes.add_object(t, z, object_id or index + 1, class_id, names.get(class_id, ""))
    return classes


def _read_annotated_classes(path: Path, labels: LabelPlanes, read_options: ReadOptions) -> ObjectClasses:
    """Read a class table or class image, as training does."""
    classes = ObjectClasses()
    look_up_classes = open_classes(path, labels.size, read_options)
    for t, z in np.ndindex(labels.shape[:2]):
        plane = labels.get_plane(t, z)
        assert isinstance(plane, LabelImage)
        for window in iter_blocks(labels.size, get_window_size(labels, labels)):
            ids, class_ids = look_up_classes(window, plane.read_stored(window))
            for object_id, class_id in zip(ids.tolist(), class_ids.tolist(), strict=True):
                classes.add_object(t, z, object_id, class_id)
    return classes


def _map_to_components(stored: ObjectClasses, labels: LabelPlanes) -> ObjectClasses:
    """Key the classes by the ids of connected components, for `split_labels`."""
    classes = ObjectClasses(names=stored.names)
    for t in range(labels.shape[0]):
        volume = labels.stack.read_volume(t) if labels.stack and labels.shape[1] > 1 else None
        for z in range(labels.shape[1]):
            plane = labels.get_plane(t, z)
            assert isinstance(plane, LabelImage)
            component_ids, indices = np.unique(plane.read() if volume is None else volume[z], return_index=True)
            keys = stored.get_classes(t, range(z, z + 1), plane.read_stored().ravel()[indices])
            classes.by_object |= {(t, z, i): key for i, key in zip(component_ids.tolist(), keys, strict=True)}
    return classes


def read_classes(labels: LabelPlanes, class_file: str | None, read_options: ReadOptions) -> ObjectClasses | None:
    """Read the classes of `labels` from `class_file`, or else from their own file. Return None if they have none."""
    if is_contour_file(labels.path):
        return _read_contour_classes(labels)
    path = Path(class_file or labels.path)
    if path.name.endswith(SUFFIXES["csv"]):
        classes = _read_cell_table(path)
    elif class_file is None and not (is_h5(path) and "classes" in h5.list_datasets(path)):
        return None
    elif is_h5(path) and len(h5.open_h5_dataset(path, "classes").shape) == 1:
        classes = _read_h5_table(path)
    else:
        classes = _read_annotated_classes(path, labels, read_options)
    return _map_to_components(classes, labels) if read_options.split_labels else classes


def summarise_classes(confusions: Sequence[Confusion], names: dict[int, str]) -> ClassScores:
    """Pool the `confusions` of all images. A class id counts as the class of that name in `names`."""
    names = {0: _UNCLASSIFIED} | names

    def get_label(key: ClassKey | None) -> str | None:
        return names.get(key, str(key)) if isinstance(key, int) else key

    pooled: Counter[tuple[str | None, str | None]] = Counter()
    for confusion in confusions:
        for (true_key, predicted_key), count in confusion.items():
            pooled[get_label(true_key), get_label(predicted_key)] += count
    f1_by_class = compute_f1_by_class(pooled)
    ids = {name: class_id for class_id, name in names.items()}
    labels = sorted(f1_by_class, key=lambda label: (ids.get(label) or get_class_id(label) or np.inf, label))
    keys = [*labels, None] if labels else []
    return {
        "f1_by_class": {label: f1_by_class[label] for label in labels},
        "confusion_matrix": [[pooled[true_key, predicted_key] for predicted_key in keys] for true_key in keys],
    }
