"""Reader of Leica LIF files, based on liffile. Each series, and each tile of an unmerged mosaic, is one image."""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cpn.io.filenames import CONVERSION_ADVICE
from cpn.io.images.raw import (
    Calibration,
    ImagePosition,
    RawArray,
    SliceIndex,
    cache_per_file,
    check_level,
    make_channel_names,
    make_columns,
    make_pixel_size,
    select_series,
    to_microns,
    to_seconds,
)
from cpn.utils.errors import InputError, import_optional

#: Keyed by Leica's dimension id. 5 and 9 are wavelengths.
_AXIS_LETTERS = {1: "X", 2: "Y", 3: "Z", 4: "T", 5: "C", 9: "C", 10: "M"}


class _LifDimension(NamedTuple):
    axis: str
    length: int
    stride: int
    #: The spacing between elements, in `unit`.
    step: float
    unit: str


class _LifSeries(NamedTuple):
    """The pixel layout of a series. Pixels are memory-mapped, since liffile would parse the file for each plane."""

    #: The path of the series in the project.
    path: str
    dimensions: list[_LifDimension]
    #: The XML of each channel, which has its type and its offset in the block.
    channels: list[Any]
    #: The offset and size of its pixel block; None for photon counts (FLIM), whose encoding is proprietary.
    block: tuple[int, int] | None
    dyes: list[str]
    #: In seconds, one for each stored plane and channel.
    timestamps: np.ndarray

    @property
    def tile_dimension(self) -> _LifDimension:
        return next(
            (dimension for dimension in self.dimensions if dimension.axis == "M"), _LifDimension("M", 1, 0, 0.0, "")
        )


def _read_detector_dyes(element: Any) -> list[str]:
    """Return the dye of each active confocal detector, over all steps of a sequential scan."""
    hardware = "Data/Image/Attachment[@Name='HardwareSetting']"
    main = element.findall(f"{hardware}/ATLConfocalSettingDefinition")
    dyes = []
    for step in element.findall(f"{hardware}//LDM_Block_Sequential_List/ATLConfocalSettingDefinition") or main:
        bands = [band for setting in (*main, step) for band in setting.iterfind("Spectro/MultiBand")]
        by_detector = {band.get("Channel"): band.get("DyeName") for band in bands if band.get("DyeName")}
        for detector in step.iterfind("DetectorList/Detector[@IsActive='1']"):
            dyes.append(by_detector.get(detector.get("Channel")) or detector.get("Name", ""))
    return dyes


def _parse_series(image: Any) -> _LifSeries:
    dimensions = []
    for element in image.xml_element.iterfind("Data/Image/ImageDescription/Dimensions/DimensionDescription"):
        if (length := int(element.get("NumberOfElements"))) > 1:
            step = abs(float(element.get("Length", 0))) / (length - 1)
            axis = _AXIS_LETTERS.get(int(element.get("DimID")), "?")
            dimensions.append(_LifDimension(axis, length, int(element.get("BytesInc")), step, element.get("Unit")))
    channels = image.xml_element.findall("Data/Image/ImageDescription/Channels/ChannelDescription")
    if all(int(channel.get("ChannelTag", 0)) for channel in channels):  # red, green and blue, in any order
        channels.sort(key=lambda channel: int(channel.get("ChannelTag")))
    block = None if image.is_flim else (image.memory_block.offset, image.memory_block.size)
    timestamps = np.zeros(0) if image.timestamps is None else image.timestamps.astype(np.int64) / 1000
    return _LifSeries(image.path, dimensions, channels, block, _read_detector_dyes(image.xml_element), timestamps)


@cache_per_file
def _parse_lif(path: Path) -> list[tuple[_LifSeries, int]]:
    """Return the series and tile index of each image."""
    with import_optional("liffile", f"{path}: LIF").LifFile(path) as file:
        all_series = [_parse_series(image) for image in file.images]
    if any(series.block and series.tile_dimension.length > series.block[1] for series in all_series):
        raise ValueError("it has more tiles than pixels")
    return [(series, tile) for series in all_series for tile in range(series.tile_dimension.length)]


def list_positions(path: Path) -> list[ImagePosition]:
    positions = []
    for index, (series, _) in enumerate(_parse_lif(path)):
        group, _, name = series.path.rpartition("/")
        # One group per row, containing one per column.
        well = re.search(r"(?:^|/)([A-Z]{1,2})/(\d{1,2})(?:/|$)", series.path)
        positions.append(
            ImagePosition(index, columns=make_columns(series=name, folder=group, well=well and well[1] + well[2]))
        )
    return positions


def _get_channel_dtype(channel: Any) -> np.dtype:
    width = next(width for width in (1, 2, 4, 8) if int(channel.get("Resolution")) <= 8 * width)
    return np.dtype(f"<{'f' if channel.get('DataType') == '1' else 'u'}{width}")


def _read_pixels(path: Path, series: _LifSeries, tile: int, index: SliceIndex) -> np.ndarray:
    assert series.block is not None
    block = np.memmap(path, np.uint8, "r", series.block[0], (series.block[1],))
    dimensions = [dimension for dimension in series.dimensions if dimension.axis != "M"][::-1]
    shape, strides = [dimension.length for dimension in dimensions], [dimension.stride for dimension in dimensions]
    channels = [
        np.ndarray(
            shape,
            _get_channel_dtype(channel),
            block,
            tile * series.tile_dimension.stride + int(channel.get("BytesInc")),
            strides,
        )
        for channel in series.channels[index[-1]]
    ]
    return np.stack([channel[index[:-1]] for channel in channels], axis=-1)


def _get_channel_names(series: _LifSeries) -> tuple[str, ...] | None:
    """Return the dye names, or otherwise the names of the display colours in LAS X."""
    dyes = [channel.findtext("ChannelProperty[Key='DyeName']/Value", "") for channel in series.channels]
    for names in (dyes, series.dyes, [channel.get("LUTName", "") for channel in series.channels]):
        if len(names) == len(series.channels) and len(set(filter(None, names))) >= min(len(names), 2):
            return make_channel_names([name.removeprefix("Leica/") for name in names])
    return None


def _get_frame_timestamps(series: _LifSeries, tile: int) -> list[float]:
    """Return the timestamp of the first plane of each frame. Timestamps are in the storage order of the planes."""
    time_dimension = next((dimension for dimension in series.dimensions if dimension.axis == "T"), None)
    plane_count = len(series.channels) * math.prod(d.length for d in series.dimensions if d.axis not in "YX")
    if time_dimension is None or series.block is None or len(series.timestamps) != plane_count:
        return []
    offsets = tile * series.tile_dimension.stride + np.arange(time_dimension.length) * time_dimension.stride
    return series.timestamps[offsets * plane_count // series.block[1]].tolist()


def open_array(path: Path, series: int | None, level: int, as_labels: bool) -> RawArray:
    check_level(path, level, 1)
    images = _parse_lif(path)
    selected, tile = images[select_series(path, series, range(len(images)), len(images))]
    dimensions = [dimension for dimension in selected.dimensions if dimension.axis != "M"][::-1]
    axes = "".join(dimension.axis for dimension in dimensions)
    if selected.block is None or not {"Y", "X"} <= set(axes):
        raise InputError(
            f'{path}: its series "{selected.path}" is FLIM data or a line scan, not planes of Y and X. '
            f"{CONVERSION_ADVICE}"
        )
    steps = {dimension.axis: (dimension.step, dimension.unit) for dimension in dimensions}
    z, y, x = (to_microns(*steps.get(axis, (None, None))) for axis in "ZYX")
    return RawArray(
        (*(dimension.length for dimension in dimensions), len(selected.channels)),
        np.result_type(*map(_get_channel_dtype, selected.channels)),
        partial(_read_pixels, path, selected, tile),
        axes + "C",
        supports_windows=True,
        calibration=Calibration(make_pixel_size(y, x), z, to_seconds(*steps.get("T", (None, None)))).with_timestamps(
            _get_frame_timestamps(selected, tile)
        ),
        channel_names=_get_channel_names(selected),
    )
