"""Reader of Micro-Manager stacks and NDTiff data sets. Both have a plane index, and each position is one image."""

import glob
import json
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile

from cpn.io.images.raw import (
    Calibration,
    Columns,
    ImagePosition,
    RawArray,
    SliceIndex,
    apply_acquired_mask,
    cache_per_file,
    make_channel_names,
    make_columns,
    make_pixel_size,
    make_plane_mask,
    read_by_plane,
    select_series,
    to_microns,
    to_seconds,
)
from cpn.io.images.tiff_pages import PageReader, check_tags, suppress_tifffile_log

#: After 4 GB, NAME.ome.tif continues in NAME_1.ome.tif.
_PART_SUFFIX = re.compile(r"(_[1-9]\d*)?((\.ome)?\.tiff?)$", re.IGNORECASE)
_NDTIFF_INDEX = "NDTiff.index"


class _Acquisition(NamedTuple):
    """The planes of one stage position."""

    #: The file and offset of each (t, z, channel): the page offset, or in NDTiff the pixel data offset.
    planes: dict[tuple[int, ...], tuple[str, int]]
    #: The index among the positions of all files, if each position has separate files.
    position_index: int | None = None
    columns: Columns = ()
    channel_names: tuple[str, ...] = ()
    #: The file, offset and length of the metadata of each frame, in NDTiff.
    metadata_locations: tuple[tuple[str, int, int], ...] = ()


def _read_index_map(path: str) -> list[list[int]]:
    with open(path, "rb") as file:
        rows = tifffile.read_micromanager_metadata(file, {"IndexMap"}).get("IndexMap")
    return [] if rows is None else [row for row in rows.tolist() if row[-1]]


def _read_stack_positions(path: Path) -> list[_Acquisition]:
    """Return the positions that have planes in this file, including their planes in its other parts."""
    acquisitions = {
        position_index: _Acquisition({}, position_index)
        for position_index in sorted({row[3] for row in _read_index_map(str(path))})
    }
    first_name = _PART_SUFFIX.sub(r"\2", path.name)
    siblings = path.parent.glob(glob.escape(_PART_SUFFIX.sub("", path.name)) + "*")
    for part in {str(path), *(str(other) for other in siblings if _PART_SUFFIX.sub(r"\2", other.name) == first_name)}:
        for channel, z, t, position_index, offset in _read_index_map(part):
            # Two acquisitions can be named like parts of one. The planes of this file then take precedence.
            if position_index in acquisitions and (
                part == str(path) or (t, z, channel) not in acquisitions[position_index].planes
            ):
                acquisitions[position_index].planes[t, z, channel] = part, offset
    return list(acquisitions.values())


@cache_per_file
def _read_ndtiff_positions(index_path: Path) -> list[_Acquisition]:
    """Read the positions, which all axes except time, Z and channel identify. Axis values are any integers or names."""
    entries = defaultdict(list)
    for axes, name, pixel_offset, *_, start, length, _ in tifffile.read_ndtiff_index(index_path):
        coordinates = tuple(axes.pop(axis, 0) for axis in ("time", "z", "channel"))
        entries[tuple(sorted(axes.items()))].append(
            (coordinates, str(index_path.with_name(name)), pixel_offset, start, length)
        )
    acquisitions = []
    for axes, rows in entries.items():
        index_maps = [_make_index_map([row[0][axis] for row in rows]) for axis in range(3)]
        planes: dict[tuple[int, ...], tuple[str, int]] = {}
        metadata_locations: dict[int, tuple[str, int, int]] = {}
        for coordinates, file, pixel_offset, start, length in rows:
            t, z, channel = (index_map[value] for index_map, value in zip(index_maps, coordinates, strict=True))
            planes[t, z, channel] = file, pixel_offset
            metadata_locations.setdefault(t, (file, start, length))
        names = tuple(name for name in index_maps[2] if isinstance(name, str))
        columns = _make_position_columns("_".join(str(value) for _, value in axes), len(entries) > 1)
        acquisitions.append(
            _Acquisition(planes, None, columns, names, tuple(metadata_locations[t] for t in sorted(metadata_locations)))
        )
    return acquisitions


def _make_index_map(values: list[Any]) -> dict[Any, int]:
    """Map `values` to zero-based indices: integers relative to their minimum, names in order of first appearance."""
    unique = list(dict.fromkeys(values))
    if any(isinstance(value, str) for value in unique):
        return {value: index for index, value in enumerate(unique)}
    minimum = min(unique)
    return {value: value - minimum for value in unique}


def _make_position_columns(name: str | None, is_multi_position: bool) -> Columns:
    """Return the well and scene columns of a position. Micro-Manager's plate tool uses names such as B3-Site_0."""
    well = re.match(r"([A-Z]{1,2}\d{1,2})-Site_", name or "")
    return make_columns(well=well and well[1], scene=name if is_multi_position or well else None)


def _is_ndtiff(file: Any) -> bool:
    return bool(file.is_ndtiff) and Path(file.filehandle.path).with_name(_NDTIFF_INDEX).is_file()


def has_index(file: Any) -> bool:
    return _is_ndtiff(file) or bool(file.is_mmstack and _read_index_map(file.filehandle.path))


def _read_acquisitions(path: Path, file: Any) -> list[_Acquisition]:
    return _read_ndtiff_positions(path.with_name(_NDTIFF_INDEX)) if _is_ndtiff(file) else _read_stack_positions(path)


def _read_page_metadata(path: str, offset: int) -> dict[str, Any]:
    """Read the metadata of one plane of a stack."""
    with suppress_tifffile_log(), tifffile.TiffFile(path) as file:
        file.filehandle.seek(offset)
        metadata = tifffile.TiffPage(file, 0).tags.valueof("MicroManagerMetadata")
    return metadata if isinstance(metadata, dict) else {}


def _read_ndtiff_metadata(path: str, start: int, length: int) -> dict[str, Any]:
    with open(path, "rb") as file:
        file.seek(start)
        return json.loads(file.read(length).decode(errors="replace"))


def list_positions(path: Path, file: Any) -> list[ImagePosition]:
    positions = []
    for series, (planes, position_index, columns, *_) in enumerate(_read_acquisitions(path, file)):
        if position_index is not None:
            name = _read_page_metadata(*planes[min(planes)]).get("PositionName")
            columns = _make_position_columns(name, name != "Default")
        positions.append(
            ImagePosition(series, tuple(sorted({part for part, _ in planes.values()})), position_index, columns=columns)
        )
    return positions


def _read_plane(
    planes: dict[tuple[int, ...], tuple[str, int]],
    first_page: PageReader,
    is_ndtiff: bool,
    coordinates: tuple[int, ...],
    index: SliceIndex,
) -> np.ndarray:
    """Read one plane, or zeros if it was not acquired. All pages have the same layout as `first_page`."""
    if coordinates not in planes:
        return np.zeros_like(first_page.read(index))
    path, offset = planes[coordinates]
    if is_ndtiff:
        return first_page._replace(file=path, offsets=np.array([offset])).read(index)
    with suppress_tifffile_log(), tifffile.TiffFile(path) as file:
        file.filehandle.seek(offset)
        check_tags(page := tifffile.TiffPage(file, 0))
        return PageReader.from_page(page).read(index)


def open_acquisition(path: Path, file: Any, series: int | None) -> RawArray:
    acquisitions = _read_acquisitions(path, file)
    planes, _, _, names, metadata_locations = acquisitions[
        select_series(path, series, range(len(acquisitions)), len(acquisitions))
    ]
    page, summary = file.pages.first, file.micromanager_metadata.get("Summary", {})
    acquired = make_plane_mask((np.max(list(planes), axis=0) + 1).tolist(), planes)
    shape = (*acquired.shape, *page.shape)
    if metadata_locations:
        metadata = [_read_ndtiff_metadata(*location) for location in metadata_locations]
    else:
        first_of_frame = {coordinates[0]: location for coordinates, location in sorted(planes.items(), reverse=True)}
        metadata = [_read_page_metadata(*first_of_frame[t]) for t in sorted(first_of_frame)]
    pixel_size = to_microns(metadata[0].get("PixelSizeUm", summary.get("PixelSize_um")))
    z_step = to_microns(str(summary.get("z-step_um")).lstrip("-"))
    timestamps = (
        [float(entry.get("ElapsedTime-ms", "nan")) / 1000 for entry in metadata] if len(metadata) == shape[0] else []
    )
    raw = RawArray(
        shape,
        page.dtype,
        partial(
            read_by_plane, shape, 3, partial(_read_plane, planes, PageReader.from_page(page), bool(metadata_locations))
        ),
        "TZC" + page.axes.replace("S", "C"),
        supports_windows=True,
        calibration=Calibration(
            make_pixel_size(pixel_size, pixel_size), z_step, to_seconds(summary.get("Interval_ms"), "ms")
        ).with_timestamps(timestamps),
        channel_names=make_channel_names(names or summary.get("ChNames", [])[: shape[2]]) if shape[2] > 1 else None,
    )
    return apply_acquired_mask(path, raw, acquired)
