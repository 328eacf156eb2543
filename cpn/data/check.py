"""Validation of a data directory: reads every file, and reports statistics and all problems."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cpn.config.settings import Config
from cpn.data.preflight import collect_class_names, resolve_auto_sizes
from cpn.data.records import Example, ObjectSizes, PlaneRecord, Record, list_plane_records
from cpn.data.splits import (
    DataSplit,
    list_input_directory,
    read_suggested_channels,
    select_evenly_spaced,
    split_sources,
)
from cpn.distributed.parallel import parallel_map
from cpn.io import filenames
from cpn.io.annotations.classes import ClassLookup
from cpn.io.annotations.contour_labels import ContourLabels
from cpn.io.annotations.labels import MAX_OBJECTS, LabelImage
from cpn.io.images import h5
from cpn.io.images.stack import Image, ImageBase, open_image, open_stack
from cpn.ops import drawing
from cpn.ops.components import find_components
from cpn.ops.windows import Window, iter_blocks
from cpn.transforms.normalisation import get_read_options
from cpn.utils.errors import InputError
from cpn.utils.files import check_path

_BLOCK_SIZE = 4096
#: Objects shorter than this many pixels have too few cells in the score map of any network.
_MIN_OBJECT_LENGTH = 5
_SHEET_IMAGE_COUNT, _SHEET_COLUMN_COUNT = 20, 4
#: The side length of the central crop in the image, and on the contact sheet.
_CROP_SIZE, _THUMBNAIL_SIZE = 768, 384


@dataclass(frozen=True)
class FileStatistics:
    """The header, statistics and warnings of one image file."""

    header: dict[str, Any]
    #: A hash of the pixel values; None for a blank image.
    pixel_hash: str | None
    warnings: list[str]
    #: An object that spans several planes of a stack counts once.
    object_count: int = 0
    class_counts: Counter[int] = field(default_factory=Counter)
    #: For each plane, the longer side of each object's bounding box.
    lengths: list[np.ndarray] = field(default_factory=list)
    #: The typical object size; measured only if a setting depends on it.
    sizes: ObjectSizes | None = None


def describe_image(image: ImageBase) -> dict[str, Any]:
    header: dict[str, Any] = {
        "shape": [*image.size, image.channel_count],
        "dtype": image.dtype.name,
        "range": None,
        "pixel_size_um": image.pixel_size,
        "channel_names": image.channel_names,
    }
    frames, depth = image.planes.get_length("T"), image.planes.get_length("Z")
    if frames * depth > 1:
        header |= {"frames": frames, "depth": depth, "z_step_um": image.calibration.z_step}
    return header


class _PixelAccumulator:
    """Accumulates pixel statistics over the planes of one file."""

    def __init__(self) -> None:
        self._hash, self._nonfinite_count, self._min, self._max = hashlib.sha256(), 0, np.inf, -np.inf

    def add_plane(self, image: Image) -> None:
        self._last_image = image
        for window in iter_blocks(image.size, _BLOCK_SIZE):
            pixels = image.read(window)
            grey = pixels[..., :1] if (pixels == pixels[..., :1]).all() else pixels
            self._hash.update(np.ascontiguousarray(grey, np.float32).data)
            finite = pixels[np.isfinite(pixels)]
            self._nonfinite_count += pixels.size - finite.size
            if finite.size:
                self._min, self._max = min(self._min, float(finite.min())), max(self._max, float(finite.max()))

    def get_statistics(self) -> FileStatistics:
        image, header, warnings = self._last_image, describe_image(self._last_image), list(self._last_image.warnings)
        if self._min <= self._max:
            header["range"] = [self._min, self._max]
        if self._nonfinite_count:
            warnings.append(f"{image.path}: has {self._nonfinite_count} NaN or infinite values; NaN counts as darkest.")
        if self._min >= self._max:
            return FileStatistics(header, None, [*warnings, f"{image.path}: is blank, with one value everywhere."])
        return FileStatistics(header, self._hash.hexdigest(), warnings)


def compute_image_statistics(images: Iterable[Image]) -> FileStatistics:
    accumulator = _PixelAccumulator()
    for image in images:
        accumulator.add_plane(image)
    return accumulator.get_statistics()


@dataclass
class _PlaneLabelStatistics:
    ids: np.ndarray
    lengths: np.ndarray
    class_by_id: dict[int, int]
    component_count: int
    #: Pixel counts: in total, in at least one object, and in several objects.
    area: int
    covered_area: int
    overlap_area: int


def _measure_labels(example: Example, class_lookup: ClassLookup | None, by_layer: bool) -> _PlaneLabelStatistics:
    """Count and measure the objects of a plane. With `by_layer`, each layer has separate IDs."""
    keys, sides, covered_area, overlap_area = [], [], 0, 0
    class_by_id: dict[int, int] = {}
    for window_index, window in enumerate(iter_blocks(example.image.size, _BLOCK_SIZE)):
        labels = example.labels.read(window)
        if ids_and_classes := example.get_object_classes(window, labels) or (
            class_lookup and class_lookup(window, labels)
        ):
            class_by_id.update(zip(ids_and_classes[0].tolist(), ids_and_classes[1].tolist(), strict=True))
        components = find_components(labels)
        group = components.starts[:, 0] if by_layer else np.zeros_like(components.ids)
        if example.config.split_labels:  # components are renumbered in each window
            group = np.full_like(components.ids, window_index)
        keys.append(np.column_stack([group, components.ids]))
        sides.append((components.boxes[:, 2:] - components.boxes[:, :2]).max(1) + 1)
        layer_counts = (labels > 0).sum(2)
        covered_area += int((layer_counts > 0).sum())
        overlap_area += int((layer_counts > 1).sum())
    objects, object_indices = np.unique(np.concatenate(keys), axis=0, return_inverse=True)
    if len(objects) > MAX_OBJECTS:
        raise InputError(
            f"{example.labels.path}: {len(objects):,} objects exceed the limit of {MAX_OBJECTS:,}. Split the image."
        )
    lengths = np.zeros(len(objects))
    np.maximum.at(lengths, object_indices.ravel(), np.concatenate(sides))
    height, width = example.image.size
    return _PlaneLabelStatistics(
        objects, lengths, class_by_id, len(object_indices), height * width, covered_area, overlap_area
    )


def _collect_label_warnings(planes: Sequence[_PlaneLabelStatistics]) -> list[str]:
    id_count, component_count = sum(len(plane.ids) for plane in planes), sum(plane.component_count for plane in planes)
    covered_area, warnings = sum(plane.covered_area for plane in planes), []
    if component_count > 3 * id_count + 10:
        warnings.append(
            f"its {id_count} ids come in {component_count} pieces. It may be a photograph, a class map, or labels "
            "resized with interpolation."
        )
    if sum(plane.overlap_area for plane in planes) > covered_area / 2:
        warnings.append("most labelled pixels are in several layers. It may be a 3D stack or a colour image.")
    if covered_area == sum(plane.area for plane in planes):
        warnings.append("no pixel is background, which must be 0 (black).")
    return warnings


def compute_labelled_statistics(
    config: Config, class_names: Sequence[str], records: Sequence[Record]
) -> FileStatistics:
    """Read one labelled image, or the planes of one stack, and compute its statistics."""
    accumulator, planes, sizes, warnings = _PixelAccumulator(), [], [], []
    objects: list[np.ndarray] = []
    classes: dict[tuple[int, int], int] = {}
    for index, record in enumerate(records):
        example = record.open(config, class_names)
        accumulator.add_plane(example.image)
        example.normalised.read(Window.from_centre(example.image.size, 16))
        class_lookup = None if record.kind == "pseudo" else record.open_classes(example.labels, config, class_names)
        planes.append(plane := _measure_labels(example, class_lookup, by_layer=isinstance(example.labels, LabelImage)))
        if "auto" in (config.rescale, config.diameter, config.crop_size) and example.sizes is not None:
            sizes.append(example.sizes)
        # IDs are consistent across a volume, unless they number the connected components of each plane.
        volume = record.t if isinstance(record, PlaneRecord) and not config.split_labels else index
        objects.append(np.insert(plane.ids, 0, volume, axis=1))
        classes |= {(volume, label): class_id for label, class_id in plane.class_by_id.items() if class_id}
        if isinstance(example.labels, ContourLabels):
            warnings += example.labels.warnings
    warnings += [f"{example.labels.path}: {text}" for text in _collect_label_warnings(planes)]
    image_stats = accumulator.get_statistics()
    return FileStatistics(
        image_stats.header,
        image_stats.pixel_hash,
        image_stats.warnings + list(dict.fromkeys(warnings)),
        object_count=len(np.unique(np.concatenate(objects), axis=0)),
        class_counts=Counter(classes.values()),
        lengths=[plane.lengths for plane in planes],
        sizes=ObjectSizes(*np.median(sizes, axis=0)) if sizes else None,
    )


@dataclass(frozen=True)
class CheckResult:
    #: The output of `--json`.
    report: dict[str, Any]
    #: The readable images, or the planes of a stack. An unlabelled image is represented by its path.
    readable: Sequence[Record | Path] = ()
    #: All files that were treated as data, whether usable or not.
    files: set[str] = field(default_factory=set)


def _collect_size_warnings(statistics: Sequence[FileStatistics], config: Config) -> list[str]:
    lengths = np.concatenate([lengths for file_stats in statistics for lengths in file_stats.lengths])
    if not len(lengths):
        return ["No image has an object. Check that the labels were exported."]
    resolved = config.dump_all() | resolve_auto_sizes(
        config, [file_stats.sizes for file_stats in statistics if file_stats.sizes]
    )
    if resolved["diameter"] is not None:  # each image is then rescaled individually
        return []
    lengths, crop_size = lengths * resolved["rescale"], min(resolved["crop_size"])
    warnings = []
    if (large_fraction := (lengths > 0.75 * crop_size).mean()) > 0.02:
        warnings.append(
            f'{large_fraction:.0%} of the objects are too large for crops of {crop_size} px. Raise "crop_size" or '
            'lower "rescale".'
        )
    if (small_fraction := (lengths < _MIN_OBJECT_LENGTH).mean()) > 0.1:
        warnings.append(
            f"{small_fraction:.0%} of the objects are under {_MIN_OBJECT_LENGTH} px, too small for the model. Raise "
            '"rescale".'
        )
    return warnings


def _find_leaks(data: DataSplit, statistics: dict[Record, FileStatistics]) -> list[str]:
    """Report validation and test images that also occur in training, except for the planes of a single stack."""
    hashes = {record: file_stats.pixel_hash for record, file_stats in statistics.items() if file_stats.pixel_hash}
    training = [record for source in data.train for record in source.records]
    training_files = [record.parent_record for record in training if record.parent_record in hashes]
    records_by_hash = {hashes[file_record]: file_record for file_record in reversed(training_files)}
    training_records, leaks = set(training), []
    for role, records in (("validation", data.val), ("test", data.test)):
        for record in records:
            duplicate = records_by_hash.get(hashes.get(record.parent_record, ""))
            if duplicate is not None and (duplicate != record.parent_record or record in training_records):
                leaks.append(
                    f"{record.image}: this {role} image is also in training, as {duplicate.image}, so scores will be "
                    "too good. Remove one."
                )
    return list(dict.fromkeys(leaks))


def _build_report(
    statistics: Sequence[FileStatistics],
    errors: Sequence[str] = (),
    leaks: Sequence[str] = (),
    warnings: Sequence[str] = (),
) -> dict[str, Any]:
    per_plane = [lengths for file_stats in statistics for lengths in file_stats.lengths]
    lengths, sizes = np.concatenate([np.zeros(0), *per_plane]), {}
    if len(lengths):
        percentiles = {"min": 0, "p5": 5, "median": 50, "p95": 95, "max": 100}
        sizes = {name: float(np.percentile(lengths, percentile)) for name, percentile in percentiles.items()}
    shapes = [file_stats.header["shape"] for file_stats in statistics]
    return {
        "images": len(statistics),
        **({"planes": len(per_plane)} if len(per_plane) > len(statistics) else {}),
        "objects": sum(file_stats.object_count for file_stats in statistics),
        "empty_images": sum(not file_stats.object_count for file_stats in statistics),
        "types": dict(Counter(file_stats.header["dtype"] for file_stats in statistics)),
        "channels": dict(Counter(channels for _, _, channels in shapes)),
        "image_sizes": dict(Counter(f"{height} x {width}" for height, width, _ in shapes).most_common(8)),
        "object_length_px": sizes,
        "classes": dict(sorted(sum((file_stats.class_counts for file_stats in statistics), Counter()).items())),
        "usable": not errors,
        "problems": [*errors, *leaks],
        "warnings": [*(warning for file_stats in statistics for warning in file_stats.warnings), *warnings],
    }


def _format_class_names(class_names: Sequence[str]) -> dict[str, Any]:
    return {"class_names": dict(enumerate(class_names, 1))} if class_names else {}


def _check_file(path: Path, config: Config) -> CheckResult:
    read_options = get_read_options(config)
    class_names: Sequence[str] = ()
    readable: Sequence[Record | Path] = [path]
    try:
        if filenames.is_h5(path) and "labels" in h5.list_datasets(path):
            readable = records = list_plane_records(Record("labelled", str(path)), config)
            file_stats = compute_labelled_statistics(config, class_names := collect_class_names(records), records)
        else:
            file_stats = compute_image_statistics([open_image(path, read_options, config.in_channels)])
    except InputError as error:
        report = _build_report([], [str(error)])
        with suppress(InputError):  # still report the header of a stack
            report |= describe_image(open_stack(path, read_options, config.in_channels))
        return CheckResult(report)
    return CheckResult(
        _build_report([file_stats]) | file_stats.header | _format_class_names(class_names), readable, {str(path)}
    )


def check_data(path: Path, config: Config, workers: int | None = None) -> CheckResult:
    """Read a data directory or a single image, and return the report."""
    check_path(path)
    if path.is_file() or filenames.is_zarr(path):
        if config.pattern is not None:
            raise InputError(f"{path}: is one image, but --pattern joins the files of a directory. Pass the directory.")
        return _check_file(path, config)
    try:
        if config.channels is None and (channels := read_suggested_channels([path])):
            config = config.model_copy(update={"channels": channels})
        listing = list_input_directory(path, config)
        data = split_sources(listing.sources, config)
        class_names = collect_class_names(data.records)
    except InputError as error:
        return CheckResult(_build_report([], [str(error)]))
    planes = defaultdict(list)
    for record in dict.fromkeys(data.records):
        planes[record.parent_record].append(record)
    results = parallel_map(
        "Reading", partial(compute_labelled_statistics, config, class_names), list(planes.values()), workers
    )
    statistics = {
        file_record: result
        for file_record, result in zip(planes, results, strict=True)
        if isinstance(result, FileStatistics)
    }
    errors = listing.problems + [str(result) for result in results if isinstance(result, InputError)]
    warnings = listing.warnings
    if statistics:
        warnings += _collect_size_warnings(list(statistics.values()), config)
    max_class_id = max(
        (class_id for file_stats in statistics.values() for class_id in file_stats.class_counts), default=0
    )
    if config.classes < 3 and max_class_id > 1:
        warnings.append(f'The objects have classes, which are only learnt with "classes": {max_class_id + 1}.')
    counts = {"train": sum(len(source.records) for source in data.train), "val": len(data.val), "test": len(data.test)}
    report = {"split": counts} | _build_report(
        list(statistics.values()), errors, _find_leaks(data, statistics), warnings
    )
    files = listing.files | {file for file_record in planes for file in file_record.files}
    return CheckResult(
        report | _format_class_names(class_names),
        [record for file_record in statistics for record in planes[file_record]],
        files,
    )


def _render_thumbnail(image: Image, config: Config) -> np.ndarray:
    channels = image.resolve_channels(config.channels or ())
    display = drawing.DisplayTransform.from_sample(image.sample_pixels(), image.is_rgb, channels)
    return drawing.resize_to_side(display(image.read(Window.from_centre(image.size, _CROP_SIZE))), _THUMBNAIL_SIZE)[0]


def render_contact_sheet(readable: Sequence[Record | Path], config: Config, class_names: Sequence[str]) -> np.ndarray:
    """Render evenly spaced images in their original colours, with the contours of their objects."""
    selected, thumbnails, captions = select_evenly_spaced(readable, _SHEET_IMAGE_COUNT), [], []
    for item in selected:
        if isinstance(item, Path):
            image = open_image(item, get_read_options(config), config.in_channels)
            thumbnails.append(_render_thumbnail(image, config))
            captions.append(filenames.get_stem(item))
            continue
        example = item.open(config, class_names)
        thumbnails.append(_render_thumbnail(example.image, config))
        drawing.draw_labels(thumbnails[-1], example.labels.read(Window.from_centre(example.image.size, _CROP_SIZE)))
        captions.append(item.name)
    return drawing.make_contact_sheet(thumbnails, _SHEET_COLUMN_COUNT, captions)
