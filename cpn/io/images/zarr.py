"""OME-Zarr support: reads images and plates up to NGFF 0.5, and writes labels as NGFF 0.4."""

import itertools
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cpn.io.images.chunks import ChunkGrid, ChunkIndex
from cpn.io.images.raw import (
    Calibration,
    Columns,
    ImagePosition,
    RawArray,
    SliceIndex,
    ZarrAxis,
    check_decoded_size,
    check_level,
    make_channel_names,
    make_pixel_size,
    select_series,
    to_microns,
    to_seconds,
)
from cpn.ops.windows import Window, iter_blocks
from cpn.utils.errors import InputError, format_list, import_optional
from cpn.utils.files import check_path

_CHUNK_SIZE = 1024
_MAX_NGFF_VERSION = (0, 5)


def _read_attributes(group_path: Path) -> dict[str, Any]:
    """Read the attributes of a group as plain JSON, which lists a plate much faster than zarr does."""
    check_path(group_path / "zarr.json")
    if (group_path / "zarr.json").is_file():
        attributes = json.loads((group_path / "zarr.json").read_bytes()).get("attributes", {})
    else:
        attributes = json.loads((group_path / ".zattrs").read_bytes()) if (group_path / ".zattrs").is_file() else {}
    version = str(attributes.get("ome", {}).get("version", "0.5"))
    if tuple(int(part) for part in version.replace("-", ".").split(".")[:2]) > _MAX_NGFF_VERSION:
        raise InputError(
            f"{group_path}: is OME-Zarr {version}, which is newer than cpn supports. Save it as 0.4 or 0.5."
        )
    return attributes.get("ome", attributes)


def _is_array(group_path: Path) -> bool:
    check_path(group_path / "zarr.json")
    if (group_path / "zarr.json").is_file():
        return json.loads((group_path / "zarr.json").read_bytes()).get("node_type") == "array"
    return (group_path / ".zarray").is_file()


def _list_well_fields(well: Path, plate: dict[str, Any]) -> dict[str, Columns]:
    """Return the columns of each field of a well, by group path. A missing well has one unreadable field."""
    row, column = well.absolute().parts[-2:]
    name = row + column if row.isalpha() and column.isdecimal() else f"{row}_{column}"
    acquisitions = {entry["id"]: str(entry.get("name") or entry["id"]) for entry in plate.get("acquisitions", [])}
    fields = {}
    for image in _read_attributes(well).get("well", {}).get("images", [{"path": "0"}]):
        columns: Columns = ("well", name), ("field", str(image["path"]))
        # Multiple acquisitions are imaging rounds of the same cells, which must not be summed.
        if "acquisition" in image and len(acquisitions) != 1:
            columns += (("acquisition", acquisitions.get(image["acquisition"], str(image["acquisition"]))),)
        fields[str(image["path"])] = columns
    return fields


def _list_standalone_well_fields(well: Path) -> dict[str, Columns]:
    """Return the fields of a well that was opened directly instead of through its plate. Empty if it is not a well."""
    if "well" not in _read_attributes(well):
        return {}
    return _list_well_fields(well, _read_attributes(well.absolute().parent.parent).get("plate", {}))


def _list_pyramids(attributes: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the image pyramids of a group, deduplicated by their finest level."""
    by_finest_level: dict[str, Any] = {}
    for pyramid in attributes.get("multiscales", []):
        by_finest_level.setdefault(pyramid["datasets"][0]["path"], pyramid)
    return list(by_finest_level.values())


def list_positions(path: Path) -> list[ImagePosition]:
    """List the fields of a plate or well, the numbered images that bioformats2raw writes, or a single image."""
    attributes = _read_attributes(path)
    if "plate" in attributes or "well" in attributes:
        fields = _list_standalone_well_fields(path)
        for well in attributes.get("plate", {}).get("wells", []):
            well_fields = _list_well_fields(path / well["path"], attributes["plate"])
            fields |= {f"{well['path']}/{group_path}": columns for group_path, columns in well_fields.items()}
        return [
            ImagePosition(index, group_path=group_path, columns=fields[group_path])
            for index, group_path in enumerate(fields)
        ]
    if "multiscales" in attributes or _is_array(path):
        well_columns = _list_standalone_well_fields(path.absolute().parent).get(path.name, ())
        return [ImagePosition(index, columns=well_columns) for index in range(len(_list_pyramids(attributes)) or 1)]
    indices = list(itertools.takewhile(lambda index: (path / str(index)).is_dir(), itertools.count()))
    # Bio-Formats adds a slide's label and overview as further images.
    return [ImagePosition(index) for index in indices if not _is_slide_label(path / str(index))]


def _is_slide_label(group_path: Path) -> bool:
    pyramids = _read_attributes(group_path).get("multiscales") or [{}]
    return pyramids[0].get("name") in ("label image", "macro image")


def _read_slices(array: Any, index: SliceIndex) -> np.ndarray:
    return np.asarray(array[index])


def _open_store(path: Path) -> Any:
    array = import_optional("zarr", f"{path}: OME-Zarr").open_array(str(path), mode="r")
    check_decoded_size(path, array.chunks)
    return array


def _has_chunk_file(path: Path, array: Any, chunk_index: ChunkIndex) -> bool:
    return (path / array.metadata.encode_chunk_key(chunk_index)).exists()


def _open_raw_array(path: Path) -> RawArray:
    array = _open_store(path)
    read = partial(_read_slices, array)
    is_stored = None if array.shards else partial(_has_chunk_file, path, array)
    chunks = ChunkGrid(array.shape, array.chunks, array.fill_value or 0, read, is_stored)
    return RawArray(array.shape, array.dtype, read, supports_windows=True, read_missing=chunks.read_missing)


def _parse_axes(pyramid: dict[str, Any], level: int) -> list[ZarrAxis]:
    axis_entries = [axis if isinstance(axis, dict) else {"name": axis} for axis in pyramid.get("axes", "tczyx")]
    scale, translation = np.ones(len(axis_entries)), np.zeros(len(axis_entries))
    for entry in (pyramid["datasets"][level], pyramid):  # the image's transforms apply after those of the level
        for transform in entry.get("coordinateTransformations", []):
            if transform["type"] == "scale":
                scale, translation = scale * transform["scale"], translation * transform["scale"]
            elif transform["type"] == "translation":
                translation = translation + transform["translation"]
    names = [{"time": "t", "channel": "c"}.get(axis.get("type", ""), axis["name"].lower()) for axis in axis_entries]
    return list(map(ZarrAxis, names, [axis.get("unit") for axis in axis_entries], scale.tolist(), translation.tolist()))


def _make_calibration(axes: list[ZarrAxis], finest: list[ZarrAxis], shape_ratios: dict[str, float]) -> Calibration:
    """Return the calibration of a pyramid level.

    `shape_ratios` are the size ratios between the levels, used for files before NGFF 0.4, which have no scales.
    """
    by_name = {axis.name: axis for axis in axes}
    t, z, y, x = (by_name.get(name, ZarrAxis(name, None, 1.0, 0.0)) for name in "tzyx")
    factors = {axis.name: axis.scale / fine.scale for axis, fine in zip(axes, finest, strict=True) if axis != fine}
    pixel_size = make_pixel_size(to_microns(y.scale, y.unit), to_microns(x.scale, x.unit))
    depth, top, left = (axis.translation * (to_microns(1, axis.unit) or 0.0) for axis in (z, y, x))
    return Calibration(
        pixel_size,
        to_microns(z.scale, z.unit),
        to_seconds(t.scale, t.unit),
        (depth, top, left) if pixel_size and (depth or top or left) else None,
        (factors.get("y", shape_ratios.get("y", 1.0)), factors.get("x", shape_ratios.get("x", 1.0))),
        tuple(axes),
    )


def open_array(path: Path, series: int | None, level: int, as_labels: bool = False) -> RawArray:
    attributes = _read_attributes(path)
    if _is_array(path):
        check_level(path, level, 1)
        return _open_raw_array(path)
    if "multiscales" not in attributes:
        positions = list_positions(path)
        if not positions and (arrays := sorted(group_path for group_path in path.iterdir() if _is_array(group_path))):
            raise InputError(f"{path}: is a group of arrays, not an image. Name one of them:{format_list(arrays)}")
        if series is None and len(positions) > 1 and positions[0].group_path:
            raise InputError(
                f"{path}: is a plate of {len(positions)} fields. Name one, such as {path / positions[0].group_path}, "
                'or choose it with the setting "series".'
            )
        indices = [position.series for position in positions]
        series = select_series(path, series, indices, max(indices, default=-1) + 1)
        return open_array(
            path / (positions[series].group_path if positions[0].group_path else str(series)), None, level
        )
    pyramids = _list_pyramids(attributes)
    pyramid = pyramids[select_series(path, series, range(len(pyramids)), len(pyramids))]
    check_level(path, level, len(pyramid["datasets"]))
    array = _open_raw_array(path / pyramid["datasets"][level]["path"])
    finest = _open_store(path / pyramid["datasets"][0]["path"]) if level else array
    axes = _parse_axes(pyramid, level)
    shape_ratios = {
        axis.name: fine / length for axis, fine, length in zip(axes, finest.shape, array.shape, strict=True)
    }
    return replace(
        array,
        axes="".join(axis.name.upper() if axis.name in set("tzcyx") else "?" for axis in axes),
        calibration=_make_calibration(axes, _parse_axes(pyramid, 0), shape_ratios),
        full_size=(finest.shape[-2], finest.shape[-1]) if level else None,
        channel_names=make_channel_names(
            [entry.get("label") for entry in attributes.get("omero", {}).get("channels", [])]
        ),
    )


def _make_label_axes(letters: str, calibration: Calibration) -> list[ZarrAxis]:
    steps = (calibration.frame_interval, calibration.z_step, *(calibration.pixel_size or (None, None)))
    axes = {
        name: ZarrAxis(name, ("second" if name == "t" else "micrometer") if step else None, step or 1.0, start)
        for name, step, start in zip("tzyx", steps, (0.0, *(calibration.origin or (0.0, 0.0, 0.0))), strict=True)
    }
    axes |= {axis.name: axis for axis in calibration.zarr_axes}
    return [axes[name] for name in letters]


def _make_level_metadata(level: int, axes: list[ZarrAxis]) -> dict[str, Any]:
    """Return the metadata of `level`. Each level keeps the first of every two pixels, so all have one translation."""
    scale = [axis.scale * 2**level if axis.name in "yx" else axis.scale for axis in axes]
    transforms: list[dict[str, Any]] = [{"type": "scale", "scale": scale}]
    if any(axis.translation for axis in axes):
        transforms.append({"type": "translation", "translation": [axis.translation for axis in axes]})
    return {"path": str(level), "coordinateTransformations": transforms}


def write_label_stack(
    path: Path,
    read: Callable[[int, int, Window], np.ndarray],
    shape: tuple[int, int, int, int],
    dtype: np.dtype,
    calibration: Calibration | None,
) -> None:
    """Write the T x Z x H x W labels that `read(t, z, window)` returns, as a pyramid down to one chunk per plane."""
    frames, depth, height, width = shape
    stack_lengths = {name: length for name, length in (("t", frames), ("z", depth)) if length > 1}
    axes = _make_label_axes("".join(stack_lengths) + "yx", calibration or Calibration())
    root = import_optional("zarr", "OME-Zarr").open_group(str(path), mode="w", zarr_format=2)
    sizes = [(height, width)]
    while max(sizes[-1]) > _CHUNK_SIZE:
        sizes.append(((sizes[-1][0] + 1) // 2, (sizes[-1][1] + 1) // 2))
    previous_level = None
    for level, size in enumerate(sizes):
        array = root.create_array(
            str(level),
            shape=(*stack_lengths.values(), *size),
            dtype=dtype,
            chunks=(*[1] * len(stack_lengths), min(size[0], _CHUNK_SIZE), min(size[1], _CHUNK_SIZE)),
            fill_value=0,
            chunk_key_encoding={"name": "v2", "separator": "/"},
        )
        for t, z in np.ndindex(frames, depth):
            plane = tuple({"t": t, "z": z}[name] for name in stack_lengths)
            for window in iter_blocks(size, _CHUNK_SIZE):
                if previous_level is None:
                    array[*plane, *window.slices] = read(t, z, window)
                else:
                    source_window = Window(*(2 * edge for edge in window))
                    array[*plane, *window.slices] = previous_level[*plane, *source_window.slices][::2, ::2]
        previous_level = array
    axes_metadata = [
        {"name": axis.name, "type": "time" if axis.name == "t" else "space"}
        | ({"unit": axis.unit} if axis.unit else {})
        for axis in axes
    ]
    datasets = [_make_level_metadata(level, axes) for level in range(len(sizes))]
    root.attrs["multiscales"] = [{"version": "0.4", "name": "cells", "axes": axes_metadata, "datasets": datasets}]
    root.attrs["image-label"] = {"version": "0.4"}
