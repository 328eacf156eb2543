"""Pairing of ground truth with predictions, and reading of both as planes of the same shape."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cpn.config.keys import ReadOptions
from cpn.io import filenames, pairing
from cpn.io.annotations.contour_labels import ContourLabels, LabelCanvas, open_contour_labels, read_contour_file
from cpn.io.annotations.labels import LabelImage, LabelStack, open_label_stack, open_labels
from cpn.io.filenames import is_contour_file
from cpn.io.images.stack import Stack, open_stack
from cpn.io.output_directory import OutputDirectory
from cpn.io.pairing import LabelFiles
from cpn.measurement import provenance
from cpn.measurement.writers import SUFFIXES
from cpn.ops.overlaps import Overlaps, count_overlaps
from cpn.ops.windows import Window, iter_blocks
from cpn.utils.errors import InputError, format_list

log = logging.getLogger(__name__)
#: The number of values per read of one file, over all its layers.
_MAX_WINDOW_VALUES = 2**22


@dataclass(frozen=True)
class EvaluationCase:
    """The ground truth and the prediction for one image."""

    name: str
    truth: str
    predicted: str
    #: The image that the ground truth belongs to; None if it is unavailable.
    image: str | None = None
    #: From the provenance of cpn predict: the name, path and hash of its models, and whether it used `--z each`.
    models: tuple[dict[str, Any], ...] = ()
    by_plane: bool = False
    #: The files that hold the classes of `truth` and `predicted`, if those are stored separately.
    true_classes: str | None = None
    predicted_classes: str | None = None

    def get_plane_groups(self, depth: int) -> list[range]:
        """Return the ranges of planes within which objects are matched."""
        return [range(z, z + 1) for z in range(depth)] if self.by_plane else [range(depth)]


def _list_label_files(path: Path) -> LabelFiles:
    label_files = pairing.list_labels(path)
    if not label_files.labels and not label_files.contour_files:
        raise InputError(
            f"{path}: no labels found. Specify a directory of label images, H5 files, ROI zips or GeoJSON."
        )
    return label_files


def _match_true_contour_files(truth: LabelFiles, predicted: LabelFiles) -> dict[str, str]:
    """Return the contour file of each image without a label file. Without images, names come from `predicted`."""
    labelled = set(map(pairing.get_image_key, truth.labels))
    names = [filenames.get_stem(image) for image in truth.images] or predicted.image_names
    unlabelled = [name for name in names if pairing.get_image_key(name) not in labelled]
    pairs, problems, matched_files = pairing.pair_contour_files(unlabelled, truth.contour_files, str)
    if problems:
        raise InputError("\n".join(problems))
    if truth.labels:
        return pairs
    if unannotated := [image for image in truth.images if filenames.get_stem(image) not in pairs]:
        log.warning("These images have no contour file, and are skipped:%s", format_list(unannotated))
    unmatched = [
        file for file in truth.contour_files if file not in matched_files and not file.lower().endswith(".json")
    ]
    return pairs | {filenames.get_stem(file): file for file in unmatched}


def _read_provenance_fields(predicted: Path) -> dict[str, dict[str, Any]]:
    """Return the `EvaluationCase` fields that come from provenance.json, keyed by prediction name."""
    fields: dict[str, dict[str, Any]] = {}
    directory = predicted if filenames.is_plain_directory(predicted) else predicted.parent
    for job in (provenance.read_provenance(directory) or {}).get("jobs", ()):
        by_plane = isinstance(job.get("settings"), dict) and job["settings"].get("z") == "each"
        fields |= {str(name): {"models": tuple(job["models"]), "by_plane": by_plane} for name in job["images"]}
    return fields


def _map_suggested_names(truth: Path, predicted: Path) -> dict[str, str]:
    """Map the name of each image that `cpn suggest` copied to the name that `cpn predict` used for the same content."""
    suggested = OutputDirectory(truth, "suggest").load_records()
    names = defaultdict(list)
    for name, record in (OutputDirectory(predicted, "predict").load_records() if suggested else {}).items():
        if record.get_current_files():
            names[record.checksum].append(name)
    return {name: names[r.checksum][0] for name, r in suggested.items() if len(names[r.checksum]) == 1}


def _find_class_files(label_files: dict[str, str]) -> dict[str, str]:
    """Return the class file for each name in `label_files` that has one: an annotation, or a result of cpn predict."""
    image_names = {name: pairing.get_image_name(file) for name, file in label_files.items()}
    candidates = [
        file
        for directory in {Path(file).parent for file in label_files.values()}
        for file in pairing.list_class_files(directory)
    ]
    annotated = pairing.pair_files(list(set(image_names.values())), candidates, pairing.CLASS_TAG, get_name=str)[0]
    class_files = {}
    for name, image_name in image_names.items():
        results = (Path(label_files[name]).with_name(image_name + SUFFIXES[key]) for key in ("csv", "h5"))
        is_result = label_files[name].endswith((SUFFIXES["tiff"], SUFFIXES["zarr"]))
        if class_file := annotated.get(image_name) or (is_result and next(filter(Path.is_file, results), None)):
            class_files[name] = str(class_file)
    return class_files


def pair_cases(truth: Path, predicted: Path, images: Path | None = None) -> tuple[list[EvaluationCase], int]:
    """Return one case per ground-truth image, and the number of predictions without ground truth."""
    annotations, predictions = _list_label_files(truth), _list_label_files(predicted)
    candidates = annotations.images
    if truth.is_file() and predicted.is_file():
        name = next(iter(annotations.labels), filenames.get_stem(truth))
        true_files, predicted_files = {name: str(truth)}, {name: str(predicted)}
        candidates = [
            f for f in candidates or filenames.expand_path(truth.parent) if filenames.is_h5(f) or not truth.samefile(f)
        ]
    else:
        true_files = annotations.labels | (
            _match_true_contour_files(annotations, predictions) if annotations.contour_files else {}
        )
        renamed = _map_suggested_names(truth, predicted)
        files = predictions.match_images({renamed.get(name, name) for name in true_files})
        predicted_files = {
            name: files[predicted_name] for name in true_files if (predicted_name := renamed.get(name, name)) in files
        }
    if not true_files:
        raise InputError(
            f"{truth}: no contour file here is named after an image. Name each NAME_rois.zip or NAME.geojson."
        )
    if unpredicted := [f"{file} has no prediction" for name, file in true_files.items() if name not in predicted_files]:
        raise InputError(
            f"Some ground-truth images have no prediction. Predict these, or remove them:{format_list(unpredicted)}"
        )
    candidates = candidates if images is None else filenames.expand_path(images)
    image_by_name = pairing.pair_files(list(true_files), candidates, pairing.IMAGE_TAG, get_name=str)[0]
    recorded, cases = _read_provenance_fields(predicted), []
    true_classes, predicted_classes = _find_class_files(true_files), _find_class_files(predicted_files)
    for name in sorted(true_files, key=pairing.get_image_key):
        provenance_fields = recorded.get(pairing.get_image_name(predicted_files[name]), {})
        cases.append(
            EvaluationCase(
                name,
                true_files[name],
                predicted_files[name],
                image_by_name.get(name),
                true_classes=true_classes.get(name),
                predicted_classes=predicted_classes.get(name),
                **provenance_fields,
            )
        )
    return cases, len(predictions.image_names) - len(cases)


@dataclass(frozen=True)
class LabelPlanes:
    """The ground-truth or predicted labels of a case."""

    path: str
    #: (T, Z, H, W)
    shape: tuple[int, int, int, int]
    get_plane: Callable[[int, int], LabelImage | ContourLabels]
    stack: LabelStack | None = None

    @property
    def size(self) -> tuple[int, int]:
        return self.shape[2:]

    @property
    def stack_axes(self) -> str:
        """The axes among T and Z that have more than one plane."""
        return "".join(axis for axis, length in zip("TZ", self.shape, strict=False) if length > 1)

    @property
    def by_layer(self) -> bool:
        """Whether equal ids in different layers are different objects."""
        return not is_contour_file(self.path)

    @property
    def layer_count(self) -> int:
        return self.get_plane(0, 0).read(Window(0, 0, 1, 1)).shape[2]


def _try_open_stack(path: str, read_options: ReadOptions) -> LabelStack | None:
    with suppress(InputError):  # the error is reported when it is opened as a plane
        if not is_contour_file(path) and (stack := open_label_stack(Path(path), read_options)).frames * stack.depth > 1:
            return stack
    return None


def _open_label_file(
    path: str, read_options: ReadOptions, reference: LabelStack | None, size: tuple[int, int] | None
) -> LabelPlanes:
    if reference is None:
        labels = open_labels(Path(path), read_options, size)
        return LabelPlanes(path, (1, 1, *labels.size), lambda t, z: labels)
    stack = open_label_stack(Path(path), read_options, Stack(reference.planes))
    return LabelPlanes(path, (stack.frames, stack.depth, *stack.size), stack.get_plane, stack)


def _open_contour_file(
    path: str, case: EvaluationCase, read_options: ReadOptions, other: LabelPlanes | None
) -> LabelPlanes:
    """Rasterise contours onto the planes of their image if it is available, otherwise onto those of `other`."""
    if case.image is not None:
        stack = open_stack(Path(case.image), read_options, default_axes=other.stack_axes if other else "")
        if other is None or other.stack is None:
            labels = open_contour_labels(Path(path), LabelCanvas.from_image(stack.reduce_to_plane(read_options.stack)))
            return LabelPlanes(path, (1, 1, *labels.size), lambda t, z: labels)
        stack = stack.select_planes(*(None if axis in other.stack_axes else "max" for axis in "TZ"))
        shape = stack.frames, stack.depth, *stack.size
        return LabelPlanes(
            path,
            shape,
            lambda t, z: open_contour_labels(
                Path(path), LabelCanvas.from_image(stack.get_plane(t, z), all_planes=True)
            ),
        )
    size = other.size if other else read_contour_file(Path(case.predicted)).size
    if size is None:
        raise InputError(f"{path}: the file does not specify its image size. Pass the images with --images DIR.")
    frames, depth = other.shape[:2] if other else (1, 1)

    def get_plane(t: int, z: int) -> ContourLabels:
        plane_indices = (t if frames > 1 else None), (z if depth > 1 else None)
        return open_contour_labels(Path(path), LabelCanvas(size, *plane_indices, page_counts=(frames, depth, 1)))

    return LabelPlanes(path, (frames, depth, *size), get_plane)


def open_case(case: EvaluationCase, read_options: ReadOptions) -> tuple[LabelPlanes, LabelPlanes]:
    """Open the ground-truth and predicted labels. If only one file names its axes, they apply to both."""
    prediction_options = ReadOptions(
        split_labels=read_options.split_labels, axes=read_options.axes, stack=read_options.stack
    )
    reference = None
    if read_options.stack is None:
        reference = _try_open_stack(case.predicted, prediction_options) or _try_open_stack(case.truth, read_options)
    truth = predicted = None
    if not is_contour_file(case.truth):
        truth = _open_label_file(case.truth, read_options, reference, None)
    if not is_contour_file(case.predicted):
        predicted = _open_label_file(case.predicted, prediction_options, reference, truth.size if truth else None)
    truth = truth or _open_contour_file(case.truth, case, read_options, predicted)
    predicted = predicted or _open_contour_file(case.predicted, case, read_options, truth)
    if truth.shape != predicted.shape:
        if reference is None or truth.shape[:2] == predicted.shape[:2]:
            raise InputError(
                f"{case.predicted}: has the shape {predicted.size}, but {case.truth} has {truth.size}. Predict at the "
                "labels' resolution."
            )
        raise InputError(
            f"{case.predicted}: has (T, Z, height, width) {predicted.shape}, but {case.truth} has {truth.shape}. "
            "Predict with --z stitch or --t each, or select one plane with --set stack=N."
        )
    return truth, predicted


def get_window_size(truth: LabelPlanes, predicted: LabelPlanes) -> int:
    """Return the side length of the read windows, chosen so that memory use is independent of the layer count."""
    return max(256, math.isqrt(_MAX_WINDOW_VALUES // max(truth.layer_count, predicted.layer_count)))


def count_frame_overlaps(
    truth: LabelPlanes, predicted: LabelPlanes, t: int, planes: range, split: bool | None
) -> Overlaps:
    """Count the overlaps in `planes` of frame `t`. With `split`, objects are connected components."""

    def iter_label_pairs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if split and len(planes) > 1 and truth.stack and predicted.stack:
            yield from zip(truth.stack.read_volume(t), predicted.stack.read_volume(t), strict=True)
            return
        windows = (
            [Window.from_size(truth.size)]
            if split
            else list(iter_blocks(truth.size, get_window_size(truth, predicted)))
        )
        for z in planes:
            true_plane, predicted_plane = truth.get_plane(t, z), predicted.get_plane(t, z)
            yield from ((true_plane.read(window), predicted_plane.read(window)) for window in windows)

    return count_overlaps(iter_label_pairs(), (truth.by_layer, predicted.by_layer))
