"""Zeiss CZI: czifile parses the file and decodes its tiles, and this module assembles them into planes."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import czifile
import numpy as np

from cpn.io.filenames import CONVERSION_ADVICE
from cpn.io.images.raw import (
    PHASES_AVERAGED_WARNING,
    Calibration,
    ImagePosition,
    RawArray,
    SliceIndex,
    apply_acquired_mask,
    average_along_axis,
    cache_per_file,
    check_decoded_size,
    check_level,
    make_channel_names,
    make_columns,
    make_pixel_size,
    make_plane_mask,
    read_by_plane,
    select_series,
    to_microns,
    to_seconds,
)
from cpn.utils.errors import InputError

#: The dimensions that distinguish images: scene, view and block.
_IMAGE_AXES = "SVB"
#: The dimensions of repeated exposures, which are averaged: phase or detector element, rotation, illumination.
_EXPOSURE_AXES = "HRI"
_DIMENSIONS_XPATH = "Metadata/Information/Image/Dimensions"


class _CziTile(NamedTuple):
    #: The start index in each dimension; Y and X are full-resolution stage pixels.
    start: dict[str, int]
    size: tuple[int, int]
    #: Smaller than `size` in the levels of a pyramid.
    stored_size: tuple[int, int]
    entry: czifile.CziDirectoryEntryDV

    def get_coordinates(self, axes: str) -> tuple[int, ...]:
        return tuple(self.start.get(axis, 0) for axis in axes)

    @property
    def factor(self) -> int:
        """The downsampling factor of its pyramid level: a power of 2 or 3. The sizes of small tiles are rounded."""
        ratio = max(self.size) / max(self.stored_size)
        return min((base ** round(math.log(ratio, base)) for base in (2, 3)), key=lambda power: abs(power - ratio))


def _create_tile(path: Path, entry: czifile.CziDirectoryEntryDV) -> _CziTile:
    """Convert a directory entry to a tile. Raise InputError if czifile cannot decode its pixels."""
    if entry.file_part:
        raise InputError(
            f"{path}: cpn cannot decode a CZI whose tiles are stored in several files. {CONVERSION_ADVICE}"
        )
    is_supported_type = entry.pixel_type.name != "UNKNOWN" and entry.dtype.kind != "c"
    if not is_supported_type or (entry.compression and entry.decode is None):
        raise InputError(
            f"{path}: cpn cannot decode CZI pixel type {entry.pixel_type.value} with compression "
            f"{entry.compression.value}. {CONVERSION_ADVICE}"
        )
    # In `entry.dims`, S is the sample axis; here it is the scene.
    start = dict(zip(entry.dims, entry.start, strict=True)) | {"S": max(entry.scene_index, 0)}
    y, x = entry.dims.index("Y"), entry.dims.index("X")
    return _CziTile(start, (entry.shape[y], entry.shape[x]), (entry.stored_shape[y], entry.stored_shape[x]), entry)


class _CziContents(NamedTuple):
    #: The tiles of each image in drawing order, keyed by coordinates along `_IMAGE_AXES`.
    images: dict[tuple[int, ...], list[_CziTile]]
    xml: ElementTree.Element
    timestamps: list[float]


@cache_per_file
def _parse_czi(path: Path) -> _CziContents:
    # Segments are read at the header's offsets. `CziFile.subblock_directory` and `metadata` would accept a truncated or
    # multi-file CZI, and return a part of it.
    with czifile.CziFile(path) as file:
        header, xml, timestamps = file.header, ElementTree.Element("ImageDocument"), []
        directory = czifile.CziSubBlockDirectorySegmentData(czifile.CziSegment(file, header.directory_position))
        tiles = [_create_tile(path, entry) for entry in directory.entries]
        if header.metadata_position:
            metadata = czifile.CziMetadataSegmentData(czifile.CziSegment(file, header.metadata_position))
            xml = ElementTree.fromstring(metadata.data() or "<ImageDocument/>")
        if header.attachment_directory_position and file.timestamps is not None:
            timestamps = file.timestamps.tolist()
    timestamps = timestamps or list(
        map(float, xml.findtext(f"{_DIMENSIONS_XPATH}/T/Positions/List/Offsets", "").split())
    )
    frames = max(
        int(xml.findtext("Metadata/Information/Image/SizeT", "0")), *(t.get_coordinates("T")[0] + 1 for t in tiles)
    )
    timestamps = timestamps if len(timestamps) <= frames else []  # surplus timestamps are not per frame
    images = defaultdict(list)
    # Later mosaic tiles are drawn over earlier ones.
    for tile in sorted(tiles, key=lambda tile: tile.entry.mosaic_index):
        images[tile.get_coordinates(_IMAGE_AXES)].append(tile)
    return _CziContents(dict(sorted(images.items())), xml, timestamps)


def list_positions(path: Path) -> list[ImagePosition]:
    images, xml, _ = _parse_czi(path)
    scenes = {scene.get("Index"): scene for scene in xml.iterfind(f"{_DIMENSIONS_XPATH}/S/Scenes/Scene")}
    views, blocks = ({coordinates[axis] for coordinates in images} for axis in (1, 2))
    positions = []
    for series, (index, view, block) in enumerate(images):
        scene = scenes.get(str(index), ElementTree.Element("Scene"))
        well, array = scene.find("Shape"), scene.findtext("ArrayName", "")
        coordinates = make_columns(
            well=(array if re.fullmatch(r"[A-Z]{1,2}\d{1,2}", array) else None) if well is None else well.get("Name"),
            scene=scene.get("Name") if len(images) > 1 else None,
            view=view if len(views) > 1 else None,
            block=block if len(blocks) > 1 else None,
        )
        positions.append(ImagePosition(series, columns=coordinates))
    return positions


def _decode_tile(path: Path, tile: _CziTile) -> np.ndarray:
    """Decode `tile` to H x W x 1, or H x W x (red, green, blue)."""
    shape = (*tile.stored_size, tile.entry.pixel_type.samples)
    check_decoded_size(path, tile.entry.stored_shape)
    with czifile.CziFile(path) as file:
        subblock = tile.entry.read_segment_data(file)
        if not isinstance(subblock, czifile.CziSubBlockSegmentData):
            raise ValueError(f"the tile at byte {tile.entry.file_position} is missing")
        return subblock.data().reshape(shape)[..., :3]


#: A tile with its top and left coordinates in the image.
_PositionedTile = tuple[_CziTile, int, int]


@dataclass(frozen=True)
class _Mosaic:
    path: Path
    #: For each (t, z, channel), the tiles of each of its exposures.
    planes: dict[tuple[int, ...], dict[tuple[int, ...], list[_PositionedTile]]]
    size: tuple[int, int]
    #: For each of the file's channels, 3 if it is in colour, else 1.
    sample_counts: list[int]
    dtype: np.dtype

    def _read_tiles(self, tiles: list[_PositionedTile], rows: range, columns: range, samples: int) -> np.ndarray:
        out = np.zeros((len(rows), len(columns), samples), self.dtype)
        for tile, top, left in tiles:
            top, left = top - rows.start, left - columns.start
            if -tile.stored_size[0] < top < len(rows) and -tile.stored_size[1] < left < len(columns):
                pixels = _decode_tile(self.path, tile)
                part = pixels[max(-top, 0) : len(rows) - top, max(-left, 0) : len(columns) - left]
                out[max(top, 0) :, max(left, 0) :][: part.shape[0], : part.shape[1]] = part
        return out

    def read_plane(self, coordinates: tuple[int, ...], index: SliceIndex) -> np.ndarray:
        """Read the H x W x C plane at `coordinates` (t, z). Pixels that no tile covers are zero."""
        rows, columns = range(self.size[0])[index[0]], range(self.size[1])[index[1]]
        channels = []
        for channel, samples in enumerate(self.sample_counts):
            exposures = self.planes.get((*coordinates, channel), {(): []}).values()
            pixels = [self._read_tiles(tiles, rows, columns, samples) for tiles in exposures]
            channels.append(pixels[0] if len(pixels) == 1 else average_along_axis(np.stack(pixels), 0)[0])
        return np.concatenate(channels, axis=2)[..., index[2]]

    def read_missing(self, coordinates: tuple[int, ...], index: SliceIndex) -> np.ndarray:
        """Return the H x W x C mask of the pixels of the plane at `coordinates` (t, z) that no tile covers."""
        rows, columns = range(self.size[0])[index[0]], range(self.size[1])[index[1]]
        mask = np.ones((len(rows), len(columns), len(self.sample_counts)), bool)
        for channel in range(len(self.sample_counts)):
            for tiles in self.planes.get((*coordinates, channel), {}).values():
                for tile, top, left in tiles:
                    top, left = top - rows.start, left - columns.start
                    bottom, right = max(top + tile.stored_size[0], 0), max(left + tile.stored_size[1], 0)
                    mask[max(top, 0) : bottom, max(left, 0) : right, channel] = False
        return mask.repeat(self.sample_counts, axis=2)[..., index[2]]


def _read_calibration(xml: ElementTree.Element, factor: int) -> Calibration:
    z, y, x = (to_microns(xml.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value"), "m") for axis in "ZYX")
    interval = to_seconds(xml.findtext(f"{_DIMENSIONS_XPATH}/T/Positions/Interval/Increment"))
    return Calibration(make_pixel_size(y and y * factor, x and x * factor), z, interval, level_factor=(factor, factor))


def _read_channel_names(
    xml: ElementTree.Element, first_channel: int, sample_counts: list[int]
) -> tuple[str, ...] | None:
    """Read the channel names. Among several channels, a colour channel yields NAME_red, NAME_green and NAME_blue."""
    channel_elements = xml.findall(f"{_DIMENSIONS_XPATH}/Channels/Channel")[first_channel:][: len(sample_counts)]
    names = make_channel_names([channel.get("Name") or channel.findtext("Fluor") for channel in channel_elements])
    if len(sample_counts) == 1 or max(sample_counts) == 1:
        return names
    if not names or len(names) != len(sample_counts):
        names = tuple(f"channel_{index}" for index in range(len(sample_counts)))
    suffixes = {1: [""], 3: ["_red", "_green", "_blue"]}
    return tuple(name + suffix for name, count in zip(names, sample_counts, strict=True) for suffix in suffixes[count])


def open_array(path: Path, series: int | None, level: int, as_labels: bool) -> RawArray:
    images, xml, timestamps = _parse_czi(path)
    tiles = list(images.values())[select_series(path, series, range(len(images)), len(images))]
    full_resolution_tiles = [tile for tile in tiles if tile.factor <= 1]
    factors = sorted({max(tile.factor, 1) for tile in tiles})
    check_level(path, level, len(factors))
    if any(tile.stored_size != tile.size for tile in full_resolution_tiles):
        raise InputError(f"{path}: its channels differ in resolution. {CONVERSION_ADVICE}")
    starts = np.array([tile.get_coordinates("TZCYX") for tile in full_resolution_tiles])
    origin = starts.min(axis=0)
    counts = (starts[:, :3].max(axis=0) - origin[:3] + 1).tolist()
    stops = starts[:, 3:] + np.array([tile.size for tile in full_resolution_tiles])
    height, width = (stops.max(axis=0) - origin[3:]).tolist()
    factor = factors[level]
    planes: dict[tuple[int, ...], dict[tuple[int, ...], list[_PositionedTile]]] = defaultdict(dict)
    colour_channels = set()
    for tile in tiles:
        if tile.factor == factor:
            t, z, channel, top, left = (tile.get_coordinates("TZCYX") - origin).tolist()
            positioned_tile = tile, round(top / factor), round(left / factor)
            planes[t, z, channel].setdefault(tile.get_coordinates(_EXPOSURE_AXES), []).append(positioned_tile)
            if tile.entry.pixel_type.samples > 1:
                colour_channels.add(channel)
    acquired = make_plane_mask(counts, planes)
    sample_counts = [3 if channel in colour_channels else 1 for channel in range(counts[2])]
    dtype = np.result_type(*{tile.entry.dtype for tile in tiles})
    mosaic = _Mosaic(path, planes, (height // factor, width // factor), sample_counts, dtype)
    shape, exposure_count = (*counts[:2], *mosaic.size, sum(sample_counts)), max(map(len, planes.values()))
    is_mosaic = len(full_resolution_tiles) > len(planes) * exposure_count
    has_gaps = is_mosaic or any(tile.size != (height, width) for tile in full_resolution_tiles)
    raw = RawArray(
        shape,
        dtype,
        partial(read_by_plane, shape, 2, mosaic.read_plane),
        "TZYXC",
        supports_windows=is_mosaic,
        is_colour=sample_counts == [3],
        calibration=_read_calibration(xml, factor).with_timestamps(timestamps[origin[0] :][: counts[0]]),
        channel_names=_read_channel_names(xml, origin[2], sample_counts),
        full_size=(height, width),
        warnings=(PHASES_AVERAGED_WARNING,) if exposure_count > 1 else (),
        read_missing=partial(read_by_plane, shape, 2, mosaic.read_missing) if has_gaps else None,
    )
    return apply_acquired_mask(path, raw, acquired.repeat(sample_counts, axis=2))
