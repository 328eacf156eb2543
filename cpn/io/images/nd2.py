"""Reader of Nikon ND2 files, based on the nd2 package. Each stage position is one image."""

import math
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cpn.io.filenames import CONVERSION_ADVICE
from cpn.io.images.raw import (
    Calibration,
    ImagePosition,
    RawArray,
    SliceIndex,
    apply_acquired_mask,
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
from cpn.utils.errors import InputError, import_optional


def _open_nd2(path: Path) -> Any:
    return import_optional("nd2", f"{path}: ND2").ND2File(path)


def list_positions(path: Path) -> list[ImagePosition]:
    with _open_nd2(path) as file:
        points = [point for loop in file.experiment if loop.type == "XYPosLoop" for point in loop.parameters.points]
        names = dict(enumerate(point.name for point in points))
        return [
            ImagePosition(index, columns=make_columns(scene=names.get(index)))
            for index in range(file.sizes.get("P", 1))
        ]


def _get_frame_index(loops: dict[str, int], position: int, t: int, z: int) -> int:
    """Return the index of a plane in the file. `loops` holds the acquisition loop lengths, outermost first."""
    frame_index = 0
    for axis, length in loops.items():
        frame_index = frame_index * length + {"P": position, "T": t, "Z": z}[axis]
    return frame_index


def _read_frame(
    path: Path, loops: dict[str, int], position: int, coordinates: tuple[int, ...], index: SliceIndex
) -> np.ndarray:
    """Read the H x W x C frame at `coordinates` (t, z)."""
    with _open_nd2(path) as file:
        height, width, samples = file.attributes.heightPx, file.attributes.widthPx, file.components_per_channel
        frame = file.read_frame(_get_frame_index(loops, position, *coordinates))
        frame = frame.reshape(-1, height, width, samples)[:, index[0], index[1]]
        if samples == 3:
            frame = frame[..., ::-1]  # stored as BGR
        return np.concatenate(frame, axis=2)[..., index[2]]  # copy, since the frame is a view of the open file


def _read_timestamps(file: Any, frame_indices: list[int]) -> list[float | None]:
    """Return the acquisition time in seconds of each of `frame_indices`."""
    if len(frame_indices) < 2:
        return []
    times = {}
    # The events include the log of every device. A parse error in them must not prevent reading the pixels.
    with warnings.catch_warnings(action="ignore"), suppress(KeyError, ValueError, TypeError, UnboundLocalError):
        times = {event.get("Index"): event.get("Time [s]") for event in file.events()}
    return [times.get(frame_index) for frame_index in frame_indices]


def _read_names_and_pixel_size(file: Any) -> tuple[list[str], float, float]:
    try:
        voxel = file.voxel_size()
        return [entry.channel.name for entry in file.metadata.channels or ()], voxel.y, voxel.x
    except NotImplementedError:  # a legacy file
        return [], file.voxel_size().y, file.voxel_size().x
    except UnboundLocalError:  # nd2 0.12 fails on a channel without a dye
        key = "ImageMetadataSeqLV|0"
        metadata = file.unstructured_metadata(include={key})[key]["SLxPictureMetadata"]
        size = metadata["Calibration"] if metadata.get("Calibrated") else 1
        planes = metadata["PicturePlanes"].get("PlaneNew", {}).values()
        return [plane.get("Description") for plane in planes], size, size


def _read_calibration(file: Any, height: float, width: float) -> Calibration:
    loops = {loop.type: loop.parameters for loop in file.experiment}
    periods = loops["NETimeLoop"].periods if "NETimeLoop" in loops else [loops.get("TimeLoop")]
    intervals = {period.periodMs for period in periods if period}
    is_calibrated = width != 1  # 1 means an uncalibrated objective
    return Calibration(
        make_pixel_size(to_microns(height), to_microns(width)) if is_calibrated else None,
        to_microns(abs(loops["ZStackLoop"].stepUm)) if "ZStackLoop" in loops else None,
        to_seconds(intervals.pop(), "ms") if len(intervals) == 1 else None,
    )


def open_array(path: Path, series: int | None, level: int, as_labels: bool) -> RawArray:
    check_level(path, level, 1)
    with _open_nd2(path) as file:
        sizes = dict(file.sizes)
        loops = {axis: length for axis, length in sizes.items() if axis not in "CYXS"}
        if set(loops) - set("PTZ"):
            raise InputError(f"{path}: has a loop that is not over positions, time or Z. {CONVERSION_ADVICE}")
        position = select_series(path, series, range(sizes.get("P", 1)), sizes.get("P", 1))
        shape = (*(sizes.get(axis, 1) for axis in "TZYX"), math.prod(sizes.get(axis, 1) for axis in "CS"))
        get_frame_index, frame_count = partial(_get_frame_index, loops, position), file.attributes.sequenceCount
        acquired = make_plane_mask(
            (*shape[:2], shape[4]),
            (coordinates for coordinates in np.ndindex(shape[:2]) if get_frame_index(*coordinates) < frame_count),
        )
        timestamps = _read_timestamps(
            file, [get_frame_index(t, 0) for t in range(shape[0]) if get_frame_index(t, 0) < frame_count]
        )
        names, height, width = _read_names_and_pixel_size(file)
        raw = RawArray(
            shape,
            file.dtype,
            partial(read_by_plane, shape, 2, partial(_read_frame, path, loops, position)),
            "TZYXC",
            supports_windows=not file.is_legacy and file.attributes.compressionType != "lossless",
            is_colour=file.is_rgb,
            calibration=_read_calibration(file, height, width).with_timestamps(timestamps),
            channel_names=make_channel_names(names),
        )
    return apply_acquired_mask(path, raw, acquired)
