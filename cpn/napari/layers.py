"""Conversion of predictions, result directories and the sample image to napari layers."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd

from cpn.config.keys import ReadOptions
from cpn.distributed.context import Context
from cpn.io.annotations.labels import open_label_stack
from cpn.io.images.arrays import LazyArray
from cpn.io.images.fields import FieldOfView, list_fields
from cpn.io.images.stack import Stack
from cpn.io.manifest import OutputRecord
from cpn.io.output_directory import OutputDirectory
from cpn.io.pairing import find_nuclei_file
from cpn.measurement import provenance
from cpn.measurement.options import MEASURE_OPTION_NAMES, Options, get_unit, make_options
from cpn.measurement.preprocessing import NO_EXPERIMENT
from cpn.measurement.writers import SUFFIXES
from cpn.napari.images import ImageExtent
from cpn.napari.measurements import Measurer
from cpn.ops.windows import Window
from cpn.prediction.batch.consistency import read_note
from cpn.prediction.batch.inputs import get_series_index
from cpn.prediction.batch.stored_tables import load_rules, read_table
from cpn.prediction.options import ValidatedOptions
from cpn.prediction.predictor import resolve_companions
from cpn.prediction.segment import PredictionInput, open_input
from cpn.utils.errors import InputError

#: Arrays with more elements stay lazy. Labels can be painted only in memory.
MAX_IN_MEMORY_ELEMENTS = 2**28
#: A lazy plane with a longer side is shown through a pyramid.
_MAX_PLANE_SIDE = 8192
_CHUNK_SIDE = 2048
#: The formats that a result can be shown from, in order of preference.
_LABEL_FORMATS = "tiff", "zarr"


def to_dask_array(array: LazyArray) -> da.Array:
    chunks = [1] * len(array.stack_axes) + [_CHUNK_SIDE, _CHUNK_SIDE] + [-1] * (array.ndim - len(array.stack_axes) - 2)
    return da.from_array(array, tuple(chunks), name=False, fancy=False, meta=np.empty((0,) * array.ndim, array.dtype))


def _compute_array(array: da.Array, context: Context) -> np.ndarray:
    """Compute `array` block by block, so that `context` can cancel it."""
    values = np.empty(array.shape, array.dtype)
    for block_index, index in zip(np.ndindex(array.numblocks), da.core.slices_from_chunks(array.chunks), strict=True):
        context.raise_if_stopped()
        values[index] = array.blocks[block_index].compute(scheduler="synchronous")
    return values


def to_layer_data(array: da.Array, axes: str, context: Context) -> Any:
    """Convert a lazy `array` to layer data: in memory if it is small, and a pyramid if its planes are large."""
    if array.size <= MAX_IN_MEMORY_ELEMENTS:
        return _compute_array(array, context)
    levels = [array]
    while max(levels[-1].shape[axes.index(axis)] for axis in "YX") > _MAX_PLANE_SIDE:
        levels.append(levels[-1][tuple(slice(None, None, 2 if axis in "YX" else 1) for axis in axes)])
    if len(levels) == 1:
        return array
    if levels[-1].size <= MAX_IN_MEMORY_ELEMENTS:  # otherwise each view of the whole image would read all of it
        levels[-1] = _compute_array(levels[-1], context)
    return levels


def build_labels_arguments(data: Any, table: Mapping[str, Any] | None, extent: ImageExtent) -> dict[str, Any]:
    """Return the arguments of `viewer.add_labels`. napari looks up a label's features by the column `index`."""
    features = None if table is None else {"index": table["id"], **table}
    return {"data": data, "multiscale": isinstance(data, list), "features": features, **extent.get_layer_arguments()}


def build_tracks_arguments(table: Mapping[str, Any], extent: ImageExtent) -> dict[str, Any]:
    """Return the arguments of `viewer.add_tracks`, with the divisions as its graph."""
    if extent.axes[0] != "T" or len(extent.axes) > 4:
        raise InputError(
            f"napari draws tracks only where time is the first of at most four axes, and these are {extent.axes}. The "
            "labels have the ids of their tracks. For a Tracks layer, split the channels into layers."
        )
    tracks, parents = np.asarray(table["track"]), np.asarray(table["parent"])
    coordinates = {"T": table["t"], "Y": table["y"] - extent.window.top, "X": table["x"] - extent.window.left}
    if "Z" in extent.options.kept_axes:
        coordinates["Z"] = table["z"]
    data = np.column_stack([tracks, *(coordinates.get(axis, np.zeros(len(tracks))) for axis in extent.axes)])
    track_ids = set(tracks.tolist())
    graph = {
        track: [parent] for track, parent in zip(tracks.tolist(), parents.tolist(), strict=True) if parent in track_ids
    }
    return {"data": data, "graph": graph, "features": dict(table), **extent.get_layer_arguments()}


@dataclass(frozen=True)
class StoredResult:
    """An image of a result directory: the planes that were segmented, their labels and their table."""

    name: str
    #: For `viewer.add_image`.
    image_arguments: dict[str, Any]
    #: "", "T", "Z" or "TZ": the axes of both before Y and X.
    leading_axes: str
    labels: Any
    table: dict[str, np.ndarray] | None
    #: Like `labels`, if the objects are cells with nuclei.
    nuclei: Any
    #: Recomputes `table`, if there is one.
    measurer: Measurer | None


def _find_label_file(directory: Path, name: str, record: OutputRecord) -> Path | None:
    files = (name + SUFFIXES[output_format] for output_format in _LABEL_FORMATS)
    return next(
        (directory / file for file in files if file in record.get_current_files() and (directory / file).exists()), None
    )


def list_result_names(directory: Path) -> list[str]:
    """Return the names of the results in `directory` that can be displayed."""
    records = OutputDirectory(directory, "predict").load_records()
    if not records:
        raise InputError(f"{directory}: contains no results. Choose a directory that cpn predict wrote.")
    if names := [name for name, record in records.items() if _find_label_file(directory, name, record)]:
        return names
    raise InputError(f"{directory}: contains no label images. Predict again with --format tiff.")


def _read_job_settings(directory: Path, name: str) -> tuple[Options, ReadOptions]:
    """Return the options with which the job that wrote the result `name` read its image."""
    jobs = (provenance.read_provenance(directory) or {}).get("jobs", [])
    settings: dict[str, Any] = next((job.get("settings", {}) for job in reversed(jobs) if name in job["images"]), {})
    values = {key: settings[key] for key in MEASURE_OPTION_NAMES if key in settings}
    microns = {key: f"{size:f}{get_unit(key)}" for key, size in settings.get("microns", {}).items() if key in values}
    options = make_options(values | microns | {"axes": None, "stack": None})
    model = settings.get("model", {})
    return options, ReadOptions(
        axes=model.get("axes"), stack=model.get("stack"), series=options.series, level=options.level
    )


def open_with_companions(
    source: Any, options: Options, read_options: ReadOptions, expected_channels: int | None = None
) -> PredictionInput:
    """Open an image with the files of the options `mask` and `parents`."""
    (mask,), (parents,) = (
        resolve_companions(name, [source], ValidatedOptions(options, {})) for name in ("mask", "parents")
    )
    return open_input(source, options, read_options, expected_channels, mask, parents)


def _find_source_field(directory: Path, name: str, record: OutputRecord, options: Options) -> FieldOfView:
    candidate_paths = record.get_source_candidates(directory)
    source_path = next(filter(record.matches_source, filter(os.path.exists, candidate_paths)), None)
    if source_path is None:
        raise InputError(
            f"{candidate_paths[0] if candidate_paths else name}: has moved or changed since its result was made. "
            "Restore it, or predict again."
        )
    files = [source_path] if options.pattern is None else record.relocate_sources(source_path)
    for field in list_fields(files, options.pattern, options.series).fields:
        if field.series == get_series_index(record):
            return field
    raise InputError(f"{source_path}: no longer holds the image of {name}. Predict again.")


def _build_image_data(stacks: list[Stack], leading_axes: str, context: Context) -> Any:
    """Return T x Z x H x W x C layer data for the pyramid levels `stacks`."""

    def build_lazy_array(stack: Stack) -> da.Array:
        shape = (
            *({"T": stack.frames, "Z": stack.depth}[axis] for axis in leading_axes),
            *stack.size,
            stack.channel_count,
        )
        return to_dask_array(
            LazyArray(lambda t, z, window: stack.get_plane(t, z).read(window), shape, stack.dtype, leading_axes)
        )

    levels = list(map(build_lazy_array, stacks))
    if len(levels) > 1 and levels[0].size > MAX_IN_MEMORY_ELEMENTS:
        return levels
    return to_layer_data(levels[0], leading_axes + "YXC", context)


def _build_image_arguments(name: str, stacks: list[Stack], leading_axes: str, context: Context) -> dict[str, Any]:
    stack, data = stacks[0], _build_image_data(stacks, leading_axes, context)
    (pixel_height, pixel_width), calibration = stack.pixel_size or (None, None), stack.calibration
    steps = {
        "T": calibration.frame_interval,
        "Z": calibration.z_step if pixel_height else None,
        "Y": pixel_height,
        "X": pixel_width,
    }
    axes = leading_axes + "YX"
    arguments = {
        "data": data,
        "name": name,
        "multiscale": isinstance(data, list),
        "rgb": stack.is_rgb,
        "axis_labels": tuple(axes),
        "scale": tuple(steps[axis] or 1.0 for axis in axes),
        "units": tuple(("s" if axis == "T" else "um") if steps[axis] else "pixel" for axis in axes),
    }
    if stack.is_rgb:
        return arguments
    if stack.channel_count == 1:
        return arguments | {"data": [level[..., 0] for level in data] if isinstance(data, list) else data[..., 0]}
    names = [f"{name} {channel}" for channel in stack.channel_names] if stack.channel_names else name
    return arguments | {"channel_axis": len(axes), "name": names}


def _read_features(path: Path) -> dict[str, np.ndarray] | None:
    if not path.exists():
        return None
    list(read_table(path))  # raises a clear error for a malformed table
    return {str(name): column.to_numpy() for name, column in pd.read_csv(path, encoding="utf-8-sig").items()}


def _open_stored_labels(file: Path, stack: Stack, leading_axes: str, context: Context) -> Any:
    """Return the layer data of the label `file` of `stack`."""
    stored = open_label_stack(file, ReadOptions(split_labels=False), reference=stack)
    if (stored.frames, stored.depth, stored.size) != (stack.frames, stack.depth, stack.size):
        raise InputError(f"{file}: does not have the size or planes of {stack.path}. Predict again.")

    def read_labels(t: int, z: int, window: Window) -> np.ndarray:
        return stored.get_plane(t, z).read(window).max(2)

    shape = (*({"T": stack.frames, "Z": stack.depth}[axis] for axis in leading_axes), *stack.size)
    dtype = np.dtype(np.int32 if np.can_cast(stored.planes.dtype, np.int32) else np.int64)
    return to_layer_data(
        to_dask_array(LazyArray(read_labels, shape, dtype, leading_axes)), leading_axes + "YX", context
    )


def open_result(directory: Path, name: str, context: Context) -> StoredResult:
    record = OutputDirectory(directory, "predict").load_record(name)
    if record is None or (file := _find_label_file(directory, name, record)) is None:
        raise InputError(f"{directory}: no longer holds labels for {name}. Predict again.")
    options, read_options = _read_job_settings(directory, name)
    field = _find_source_field(directory, name, record, options)
    stacks = [open_input(field, options, read_options).stack]
    with suppress(InputError):  # raised after the last level
        for level in count(read_options.level + 1):
            coarser = open_input(field, options, read_options.model_copy(update={"level": level})).stack
            has_same_planes = (coarser.frames, coarser.depth) == (stacks[0].frames, stacks[0].depth)
            if not has_same_planes or coarser.size >= stacks[-1].size:
                break
            stacks.append(coarser)
    stack = stacks[0]
    leading_axes = "".join(axis for axis, length in (("T", stack.frames), ("Z", stack.depth)) if length > 1)
    labels, nuclei = (
        path and _open_stored_labels(path, stack, leading_axes, context) for path in (file, find_nuclei_file(file))
    )
    image = _build_image_arguments(name, stacks, leading_axes, context)
    table, measurer = _read_features(directory / (name + SUFFIXES["csv"])), None
    if table is not None:
        open_image, note = partial(open_with_companions, field, options, read_options), read_note(record)
        measurer = Measurer(
            open_image, options, load_rules(record), table, note.preprocessing if note else NO_EXPERIMENT
        )
    return StoredResult(name, image, leading_axes, labels, table, nuclei, measurer)


def create_sample_data() -> list[tuple[np.ndarray, dict[str, Any]]]:
    """Return the first simulated image of fluorescent nuclei that has a moderate object count and little noise."""
    from cpn.data.simulation.scenes import simulate_nuclei

    for seed in count():
        image, labels = simulate_nuclei(np.random.default_rng(seed), (384, 512), 26)
        noise = np.median(np.abs(np.diff(image, axis=0))) / image.std()
        if image.shape[2] == 1 and 40 < labels.max() < 160 and noise < 0.15:
            break
    return [((image[..., 0] * 65535).astype(np.uint16), {"name": "Simulated nuclei"})]
