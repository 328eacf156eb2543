"""Data checks that run before training, and resolution of the "auto" settings from the training images."""

import json
import logging
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cpn.config.settings import Config
from cpn.data.records import Example, ObjectSizes, Record, SimulatedRecord
from cpn.data.splits import MAX_HEADER_READS, DataSplit, select_evenly_spaced
from cpn.io.annotations.classes import (
    get_class_id,
    get_class_name,
    merge_class_names,
    read_h5_class_names,
    sort_class_names,
)
from cpn.io.annotations.contour_labels import ContourLabels, read_object_classes
from cpn.io.filenames import is_contour_file, is_h5
from cpn.ops.diameters import compute_scale
from cpn.ops.windows import Window
from cpn.utils.errors import InputError, format_list

log = logging.getLogger(__name__)
#: H5 files whose class names are read, besides one per directory. All files of one `cpn prepare` have the same.
_MAX_INSPECTED_H5_FILES = 500
#: The number of evenly spaced files that are decoded, and of extra ones that may have more channels.
MAX_DECODED_FILES, _MAX_EXTRA_FILES = 16, 48
#: Pixel sizes within this factor of each other count as one.
_PIXEL_SIZE_TOLERANCE = 1.1
_MAX_MEASURED_IMAGES = 128
#: In pixels after rescaling: the range of the typical object's diameter, and its minimum thickness.
DIAMETER_RANGE, MIN_THICKNESS = (22.0, 32.0), 8.0
#: The range of an automatic crop's side, and the number of objects that should fit along it.
CROP_SIDE_RANGE, OBJECTS_PER_SIDE = (256, 384), 2.2
#: Images whose diameters differ by more than this factor (from the 10th to the 90th percentile) are scaled one by one.
_MAX_DIAMETER_RATIO = 2.2


def collect_class_names(records: Sequence[Record], existing_names: Sequence[str] = ()) -> tuple[str, ...]:
    """List the class names of `records` in the order of their IDs.

    `existing_names` keep their IDs. Unreadable files are skipped here, and reported when they are opened.
    """
    files = list(dict.fromkeys(record.labels or record.image for record in records if record.files))
    h5_files = [file for file in files if is_h5(file)]
    inspected = {
        *select_evenly_spaced(h5_files, _MAX_INSPECTED_H5_FILES),
        *{os.path.dirname(file): file for file in h5_files}.values(),
    }
    names, annotated = list(existing_names), set()
    for file in files:
        with suppress(InputError):
            if file in inspected:
                names += read_h5_class_names(Path(file))
            elif is_contour_file(file):
                annotated |= read_object_classes(Path(file))
    names = list(dict.fromkeys(names))
    if new_names := [class_name for class_name in annotated if not get_class_id(class_name, names)]:
        # Classes that have only a numeric ID keep it.
        max_id = max(get_class_id(class_name, names) for class_name in annotated)
        names += [get_class_name(index + 1, ()) for index in range(len(names), max_id)]
    return merge_class_names(names, sort_class_names(new_names))


@dataclass(frozen=True)
class DatasetStatistics:
    """Properties of the training data. A field is None if the images do not specify it, or disagree."""

    class_names: tuple[str, ...]
    #: The maximum number of channels that an image passes to the network.
    channels: int | None
    channel_names: list[str] | None
    #: In microns.
    pixel_size: float | None
    #: The diameter of a typical object, in pixels of the original images.
    diameter: float | None


class _StatisticsCollector:
    """Collects the statistics of the training images."""

    def __init__(self) -> None:
        self.channels = 0
        self._channel_names: set[tuple[str, ...] | None] = set()
        self._pixel_sizes: list[float | None] = []
        self._diameters: list[float] = []
        self._extra_file_count = 0

    def add_header(self, example: Example) -> None:
        size = example.image.pixel_size
        self._pixel_sizes.append(None if size is None else math.sqrt(math.prod(size)))

    def may_have_more_channels(self, example: Example) -> bool:
        """Return whether `example` must be decoded to count its channels: grey saved as RGB counts as one channel."""
        if (
            example.config.channels
            or example.image.channel_count <= self.channels
            or self._extra_file_count == _MAX_EXTRA_FILES
        ):
            return False
        self._extra_file_count += 1
        return True

    def add_decoded(self, example: Example) -> None:
        used, names = example.normalised.channels, example.normalised.image.channel_names
        self.channels = max(self.channels, len(used))
        self._channel_names.add(tuple(names[channel] for channel in used) if names else None)
        if example.sizes is not None:
            self._diameters.append(example.sizes.diameter)

    def compute_statistics(self, class_names: tuple[str, ...]) -> DatasetStatistics:
        names = next(iter(self._channel_names)) if len(self._channel_names) == 1 else None
        sizes = sorted(size for size in self._pixel_sizes if size is not None)
        sizes_agree = sizes and len(sizes) == len(self._pixel_sizes) and sizes[-1] <= _PIXEL_SIZE_TOLERANCE * sizes[0]
        pixel_size = sizes[len(sizes) // 2] if sizes_agree else None
        diameter = statistics.median(self._diameters) if self._diameters else None
        return DatasetStatistics(
            class_names, self.channels or None, list(names) if names else None, pixel_size, diameter
        )


def _select_records(data: DataSplit) -> tuple[list[Record], set[Record]]:
    """Return the records to open, with the planes of a stack adjacent, and the subset to decode."""
    records = list(dict.fromkeys(data.records))
    decoded = set(select_evenly_spaced(records, MAX_DECODED_FILES))
    decoded.update(part[0] for part in (*(source.records for source in data.train), data.val, data.test) if part)
    # Opening a plane computes the statistics of its stack, which costs more than reading a header.
    image_records = [record for record in records if record.files and record.parent_record == record]
    contour_records = [record for record in records if record.labels and is_contour_file(record.labels)]
    opened = decoded.union(
        select_evenly_spaced(image_records, MAX_HEADER_READS), select_evenly_spaced(contour_records, MAX_HEADER_READS)
    )
    return sorted((record for record in records if record in opened), key=lambda record: record.image), decoded


def _report_problems(problems: list[str], file_count: int, skip_bad_files: bool) -> None:
    if problems and skip_bad_files and len(problems) < file_count:
        log.warning("These files will be skipped:%s", format_list(problems))
    elif len(problems) == 1:
        raise InputError(problems[0])
    elif problems:
        raise InputError(f"{len(problems)} images cannot be used; cpn check reads all files:{format_list(problems, 8)}")


def run_preflight_checks(data: DataSplit, config: Config, known_classes: Sequence[str] = ()) -> DatasetStatistics:
    """Open a sample of the images, reject unusable ones, and return their common properties.

    `known_classes` are those of a checkpoint, which keep their IDs.
    """
    class_names = collect_class_names(data.records, known_classes)
    training = {record for source in data.train for record in source.records}
    opened, decoded = _select_records(data)
    collector = _StatisticsCollector()
    problems: dict[Record, str] = {}
    warnings: list[str] = []
    for record in opened:
        try:
            example = record.open(config, class_names)
            warnings += example.image.warnings
            if isinstance(example.labels, ContourLabels):
                warnings += example.labels.warnings
            if record in training:
                collector.add_header(example)
            if record in decoded or (record in training and collector.may_have_more_channels(example)):
                window = Window.from_centre(example.image.size, 2048)
                example.normalised.read(window)
                example.get_object_classes(window, example.labels.read(window))
                if record in training:
                    collector.add_decoded(example)
        except InputError as error:
            problems.setdefault(record.parent_record, str(error))
    if warnings := list(dict.fromkeys(warnings)):
        log.warning("%s", warnings[0] if len(warnings) == 1 else f"About the data:{format_list(warnings)}")
    _report_problems(list(problems.values()), len({record.parent_record for record in opened}), config.skip_bad_files)
    return collector.compute_statistics(class_names)


def _compute_ideal_scale(typical: ObjectSizes, side: int) -> float:
    """Return the scale at which objects are within `DIAMETER_RANGE` and fit a crop, subject to `MIN_THICKNESS`."""
    fitting = min(
        np.clip(typical.diameter, *DIAMETER_RANGE) / typical.diameter, side / OBJECTS_PER_SIDE / typical.length
    )
    return float(max(fitting, min(MIN_THICKNESS / typical.thickness, 2.0)))


def _quantise_scale(scale: float) -> float:
    """Round `scale`, so that similar data gets the same factor and data that nearly fits is not resampled."""
    steps = 0 if 0.82 < scale < 1.22 else min(max(round(3 * math.log2(scale)), -12), 6)
    return round(2 ** (steps / 3), 4)


def resolve_auto_sizes(config: Config, image_sizes: Sequence[ObjectSizes]) -> dict[str, Any]:
    """Resolve those of `rescale`, `diameter` and `crop_size` that are "auto". All images have equal weight."""
    image_sizes = image_sizes or [ObjectSizes(DIAMETER_RANGE[0], DIAMETER_RANGE[0], DIAMETER_RANGE[0])]
    typical = ObjectSizes(*np.median(image_sizes, axis=0))
    if config.rescale != "auto":
        ideal = scale = config.rescale
    elif isinstance(config.diameter, float):
        ideal = config.diameter / typical.diameter
        scale = _quantise_scale(ideal)
    else:
        ideal = _compute_ideal_scale(
            typical, CROP_SIDE_RANGE[1] if config.crop_size == "auto" else min(config.crop_size)
        )
        scale = _quantise_scale(ideal)
    diameter = config.diameter
    if diameter == "auto":
        small, large = np.percentile([image.diameter for image in image_sizes], (10, 90))
        diameter = round(float(typical.diameter * ideal), 1) if large > _MAX_DIAMETER_RATIO * small else None
    scales = [scale if diameter is None else compute_scale(image.diameter, diameter, scale) for image in image_sizes]
    long_length = np.percentile(
        [image.length * image_scale for image, image_scale in zip(image_sizes, scales, strict=True)], 90
    )
    side = int(np.clip(32 * math.ceil(1.3 * OBJECTS_PER_SIDE * long_length / 32), *CROP_SIDE_RANGE))
    values = {"rescale": scale, "diameter": diameter, "crop_size": [side, side]}
    return {key: value for key, value in values.items() if getattr(config, key) == "auto"}


def get_auto_defaults(config: Config) -> dict[str, Any]:
    """Return default values for the "auto" keys, to run a network without images."""
    return resolve_auto_sizes(config, []) | (
        {"data_norm_method": "centred"} if config.data_norm_method == "auto" else {}
    )


class MeasuredImage(NamedTuple):
    record: Record
    #: H x W.
    shape: tuple[int, int]
    #: None if the image has no objects.
    sizes: ObjectSizes | None


def measure_training_images(config: Config, data: DataSplit) -> list[MeasuredImage]:
    """Measure an evenly spaced sample of the training images, preferring real images with manual labels."""
    records = [record for source in data.train for record in source.records]
    labelled = [record for record in records if record.kind != "pseudo" and not isinstance(record, SimulatedRecord)]
    images, errors = [], []
    for record in select_evenly_spaced(labelled or records, _MAX_MEASURED_IMAGES):
        try:
            example = record.open(config)
            images.append(MeasuredImage(record, example.image.size, example.sizes))
        except InputError as error:
            if not config.skip_bad_files:
                raise
            errors.append(error)
    if not images:
        raise errors[0]
    return images


def resolve_auto_values(config: Config, data: DataSplit) -> dict[str, Any]:
    """Return the value of each "auto" key, measured on the training images of `data`.

    A new network for which this sets a `diameter` also gets a `size_head`, unless `config` sets that key.
    """
    values: dict[str, Any] = {}
    if "auto" in (config.rescale, config.diameter, config.crop_size):
        by_file: dict[Record, list[ObjectSizes]] = defaultdict(list)
        for image in measure_training_images(config, data):
            if image.sizes is not None:
                by_file[image.record.parent_record].append(image.sizes)
        values = resolve_auto_sizes(config, [ObjectSizes(*np.median(planes, axis=0)) for planes in by_file.values()])
        if values.get("diameter") and config.checkpoint is None and "size_head" not in config.model_fields_set:
            values["size_head"] = True  # without it, confident fragments at a wrong scale can cost a whole image
        listed_values = ", ".join(f"{key} {json.dumps(value)}" for key, value in values.items())
        log.info("From the training images: %s", listed_values)
    return values | ({"data_norm_method": "centred"} if config.data_norm_method == "auto" else {})
