"""Measurement of the object table, from the 2D label image and the raw pixels."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import lru_cache, partial
from itertools import pairwise

import cv2
import numpy as np

from cpn.distributed.context import Context, map_in_threads
from cpn.io.images.stack import Image
from cpn.measurement.object_store import BLOCK_SIZE, PlaneLabels
from cpn.measurement.tables import Table
from cpn.measurement.white_level import Colour
from cpn.ops import region_properties
from cpn.ops.raster import LocalMask
from cpn.ops.rings import compute_ring_labels
from cpn.ops.windows import Window

#: The local background is measured within this many pixels of an object's bounding box. Around a nucleus, it is
#: cytoplasm.
BACKGROUND_MARGIN = 5
#: The RGB absorbance of each stain, from Ruifrok and Johnston (2001), as in scikit-image.
STAINS = {"haematoxylin": (0.65, 0.70, 0.29), "eosin": (0.07, 0.99, 0.11), "dab": (0.27, 0.57, 0.78)}
#: Lower bound of the transmittance. As in scikit-image, it corresponds to an optical density of 1.
_MIN_TRANSMITTANCE = 1e-6
#: Floats are quantised to 16 bits with white at this value, a multiple of 255 that leaves room for noise above it.
_QUANTISED_WHITE = 255 * 200
#: Limits memory: each thread holds a block of labels and pixels.
_MAX_THREADS = 16
_NEIGHBOURHOOD = np.ones((3, 3), np.uint8)


def group_by_block(
    plane_labels: PlaneLabels, indices: np.ndarray | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Group all objects, or those at the ascending `indices`, by the block in which their box starts.

    Yield each group's indices and its N x (left, top, right, bottom) pixel boxes, with exclusive ends.
    """
    indices = np.arange(len(plane_labels)) if indices is None else indices
    float_boxes = plane_labels.objects.boxes.take(indices, 0)
    boxes = np.concatenate([np.floor(float_boxes[:, :2]), np.ceil(float_boxes[:, 2:]) + 1], 1).astype(np.int64)
    boxes = expand_boxes(boxes, 0, plane_labels.size)
    block_ids = (boxes[:, :2] // BLOCK_SIZE) @ (1, plane_labels.size[1])
    order = block_ids.argsort(kind="stable")
    for start, stop in pairwise([0, *(np.diff(block_ids[order]).nonzero()[0] + 1).tolist(), len(order)]):
        if stop > start:
            yield indices[order[start:stop]], boxes.take(order[start:stop], 0)


def get_bounding_window(boxes: np.ndarray) -> Window:
    (left, top), (right, bottom) = boxes[:, :2].min(0).tolist(), boxes[:, 2:].max(0).tolist()
    return Window(top, left, bottom, right)


def iter_masks(plane_labels: PlaneLabels, indices: np.ndarray) -> Iterator[tuple[int, LocalMask]]:
    """Yield the index and the mask of each object at `indices`, block by block."""
    for members, boxes in group_by_block(plane_labels, indices):
        window = get_bounding_window(boxes)
        labels = plane_labels.read_labels(window)
        for index, (left, top, right, bottom) in zip(members.tolist(), boxes.tolist(), strict=True):
            yield (
                index,
                LocalMask(labels[Window(top, left, bottom, right).relative_to(window).slices] == index + 1, top, left),
            )


def expand_boxes(boxes: np.ndarray, margin: int, size: tuple[int, int]) -> np.ndarray:
    return np.minimum(np.maximum(boxes + np.array([-margin, -margin, margin, margin]), 0), size[::-1] * 2)


def _to_readonly(array: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
    """Return a contiguous read-only view. numba recompiles a kernel for each new dtype, layout or write flag."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view


def measure_tight_boxes(labels: np.ndarray, ids: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Shrink the N x (left, top, right, bottom) `boxes` to the pixels of `ids` in `labels`."""
    return region_properties.measure_shapes(_to_readonly(labels, np.int32), ids, boxes)[0]


def compute_invalid_mask(pixels: np.ndarray) -> np.ndarray | None:
    """Return the H x W mask of the `pixels` (H x W x C) that are NaN in every channel, or None if it is empty."""
    if pixels.dtype.kind != "f":
        return None
    mask = np.isnan(pixels).all(2)
    return mask if mask.any() else None


def compute_quantile(values: np.ndarray, fraction: float) -> float:
    """Return `np.quantile` of 1D `values` without NaN. That function's overhead would dominate for a small plane."""
    position = fraction * (len(values) - 1)
    values = np.partition(values, math.ceil(position))
    lower, upper = float(values[: math.floor(position) + 1].max()), float(values[math.ceil(position)])
    return lower + position % 1 * (upper - lower)


def compute_finite_medians(values: np.ndarray) -> np.ndarray:
    """Return the median of the finite values in each column, or NaN if there are none."""
    finite_columns = (column[np.isfinite(column)] for column in values.T)
    return np.array([compute_quantile(column, 0.5) if len(column) else np.nan for column in finite_columns], np.float64)


def compute_intensity_statistics(
    labels: np.ndarray, ids: np.ndarray, boxes: np.ndarray, pixels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each object's area, and its N x C x (sum, median, std, max, mean) of the H x W x C `pixels`."""
    dtype = pixels.dtype if pixels.dtype in (np.uint8, np.uint16, np.float32) else np.float64
    flat = _to_readonly(pixels, dtype).reshape(labels.size, pixels.shape[2])
    return region_properties.measure_intensities(
        _to_readonly(labels, np.int32), ids, boxes, flat, pixels.dtype.kind != "f"
    )


@lru_cache(4)
def _build_stain_table(white_level: Colour, value_count: int) -> np.ndarray:
    """Return a 3 x `value_count` x stains table of the contribution of each red, green and blue value to each stain."""
    transmittance = (np.arange(value_count) / np.array(white_level)[:, None]).clip(_MIN_TRANSMITTANCE)
    density = np.log(transmittance) / np.log(_MIN_TRANSMITTANCE)
    return np.ascontiguousarray(density[..., None] * np.linalg.inv(list(STAINS.values()))[:, None])


def measure_optical_densities(
    labels: np.ndarray, ids: np.ndarray, boxes: np.ndarray, pixels: np.ndarray, white_level: Colour
) -> np.ndarray:
    """Return the N x `STAINS` means per object of scikit-image's `rgb2hed` of `pixels` divided by `white_level`."""
    if pixels.dtype not in (np.uint8, np.uint16):
        labels = labels * np.isfinite(pixels).all(2)
        pixels = np.rint(np.nan_to_num(pixels / white_level * _QUANTISED_WHITE).clip(0, 65535)).astype(np.uint16)
        white_level = (_QUANTISED_WHITE,) * 3
    table = _build_stain_table(white_level, 256**pixels.itemsize)
    return region_properties.measure_stain_means(
        _to_readonly(labels, np.int32), ids, boxes, _to_readonly(pixels, pixels.dtype), table
    )


def _measure_block(
    plane_labels: PlaneLabels,
    image: Image,
    ring_width: int | None,
    white_level: Colour | None,
    group: tuple[np.ndarray, np.ndarray],
) -> dict[str, np.ndarray]:
    """Run the kernels on the objects of one block."""
    indices, boxes = group
    # A ring pixel may be nearer to an object that lies up to one more ring width away.
    window = get_bounding_window(boxes).expand(max(BACKGROUND_MARGIN, 2 * (ring_width or 0))).clip(plane_labels.size)
    corner, ids = np.array([window.left, window.top] * 2), indices + 1
    labels = _to_readonly(plane_labels.read_labels(window), np.int32)
    pixels = np.ascontiguousarray(image.read(window))
    tight_boxes, moments, crossings, hull_areas = region_properties.measure_shapes(labels, ids, boxes - corner)
    raw = {"indices": indices, "origin": boxes[:, :2], "tight": tight_boxes + corner}
    raw |= {
        "moments": moments,
        "crossings": crossings,
        "hulls": hull_areas,
        "inside": compute_intensity_statistics(labels, ids, tight_boxes, pixels)[1],
    }
    invalid_mask = compute_invalid_mask(pixels)
    raw["touches_gap"] = np.zeros(len(ids), bool)
    if invalid_mask is not None:
        gaps = cv2.morphologyEx(invalid_mask.view(np.uint8), cv2.MORPH_OPEN, _NEIGHBOURHOOD)  # without single pixels
        raw["touches_gap"] = np.isin(ids, labels[cv2.dilate(gaps, _NEIGHBOURHOOD).view(bool)])
    background_boxes = expand_boxes(tight_boxes, BACKGROUND_MARGIN, labels.shape)
    raw["background"] = compute_intensity_statistics(labels, np.zeros_like(ids), background_boxes, pixels)[1]
    if white_level is not None:
        raw["od"] = measure_optical_densities(labels, ids, tight_boxes, pixels, white_level)
    if ring_width is not None:
        ring_labels = compute_ring_labels(labels, ring_width)
        if invalid_mask is not None:
            ring_labels[invalid_mask] = 0
        ring_boxes = expand_boxes(tight_boxes, ring_width, labels.shape)
        raw["ring_area"], raw["ring"] = compute_intensity_statistics(ring_labels, ids, ring_boxes, pixels)
        if white_level is not None:
            raw["ring_od"] = measure_optical_densities(ring_labels, ids, ring_boxes, pixels, white_level)
    return raw


def map_blocks(
    function: Callable[[tuple[np.ndarray, np.ndarray]], Table],
    plane_labels: PlaneLabels,
    indices: np.ndarray,
    context: Context,
) -> dict[str, np.ndarray]:
    """Apply `function` to the objects at `indices` block by block, and return its results in object order.

    `context` provides the threads. It is advanced and checked for cancellation after each block.
    """
    if not len(indices):  # measure one pixel and drop its row, to get empty arrays of the right shapes and types
        return {key: values[:0] for key, values in function((np.zeros(1, np.int64), np.array([[0, 0, 1, 1]]))).items()}
    groups, parts = list(group_by_block(plane_labels, indices)), []
    with closing(map_in_threads(function, groups, min(context.threads, _MAX_THREADS))) as results:
        for part in results:
            context.raise_if_stopped()
            context.advance_progress()
            parts.append(part)
    if len(parts) == 1:
        return parts[0]
    order = np.argsort(np.concatenate([part["indices"] for part in parts]))
    return {key: np.concatenate([part[key] for part in parts])[order] for key in parts[0]}


@lru_cache(4)
def _compute_crofton_weights(pixel_size: tuple[float, float]) -> np.ndarray:
    """Return the perimeter that a boundary crossing along each of `CROFTON_DIRECTIONS` adds, by Crofton's formula.

    Each direction is weighted by its angular range, so pixels need not be square.
    """
    steps = np.array(region_properties.CROFTON_DIRECTIONS) * pixel_size
    gaps = np.diff(np.arctan2(*steps.T), append=np.pi)
    return (gaps + np.roll(gaps, 1)) / 2 * np.prod(pixel_size) / np.hypot(*steps.T)


def _compute_geometry(raw: dict[str, np.ndarray], pixel_size: tuple[float, float]) -> Table:
    """Compute the position, area, perimeter and axis lengths in the unit of `pixel_size`, which is (y, x)."""
    (size_y, size_x), area = pixel_size, raw["moments"][:, 0]
    x, y, xx, xy, yy = raw["moments"][:, 1:].T / area
    a, b, c = (xx - x * x) * size_x**2, (xy - x * y) * size_x * size_y, (yy - y * y) * size_y**2
    spread = np.hypot((a - c) / 2, b)
    return {
        "x": (x + raw["origin"][:, 0]) * size_x,
        "y": (y + raw["origin"][:, 1]) * size_y,
        "area": area * size_y * size_x,
        "perimeter": raw["crossings"] @ _compute_crofton_weights((size_y, size_x)),
        "major_axis": 4 * np.sqrt(((a + c) / 2 + spread).clip(0)),
        "minor_axis": 4 * np.sqrt(((a + c) / 2 - spread).clip(0)),
    }


def _compute_orientations(raw: dict[str, np.ndarray]) -> np.ndarray:
    """Return the angle from the y axis to the major axis in radians, as in scikit-image."""
    area, x, y, xx, xy, yy = raw["moments"].T
    return np.arctan2(2 * (xy * area - x * y), (yy - xx) * area + x * x - y * y) / 2


def get_channel_labels(image: Image) -> list[str]:
    """Return the suffix of each channel in column names such as `mean_<suffix>`."""
    names = image.channel_names or ()
    return [names[i] if names and names.count(names[i]) == 1 else f"channel_{i}" for i in range(image.channel_count)]


def build_channel_columns(prefix: str, image: Image, values: np.ndarray) -> Table:
    """Build columns from N x C `values`. Sums and maxima of integer pixels stay integers, so the CSV is exact."""
    is_integer = prefix.endswith(("sum", "max")) and image.dtype.kind != "f"
    return {
        f"{prefix}_{name}": column.astype(np.int64) if is_integer and (np.abs(column) < 2**63).all() else column
        for name, column in zip(get_channel_labels(image), values.T, strict=True)
    }


def build_stain_columns(prefix: str, values: np.ndarray) -> Table:
    return {f"{prefix}_{name}": column for name, column in zip(STAINS, values.T, strict=True)}


def measure_compartment(
    name: str,
    labels: np.ndarray,
    ids: np.ndarray,
    boxes: np.ndarray,
    pixels: np.ndarray,
    image: Image,
    white_level: Colour | None,
) -> Table:
    """Return the area and the intensities of `ids` in `labels`, in columns such as `<name>_mean_<channel>`.

    `pixels` is the H x W x C window of `image` that `labels` and the N x (left, top, right, bottom) `boxes` refer to.
    """
    area, statistics = compute_intensity_statistics(labels, ids, boxes, pixels)
    table = {f"{name}_area": area}
    for statistic, index in (("mean", 4), ("median", 1), ("sum", 0)):
        table |= build_channel_columns(f"{name}_{statistic}", image, statistics[..., index])
    if white_level is not None:
        table |= build_stain_columns(f"{name}_od", measure_optical_densities(labels, ids, boxes, pixels, white_level))
    return table


def measure_objects(
    plane_labels: PlaneLabels,
    image: Image,
    ring_width: int | None = None,
    white_level: Colour | None = None,
    context: Context | None = None,
    indices: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Return the raw measurements for `build_object_table`, of all objects or of those at the ascending `indices`.

    If the `white_level` of a stained section is set, optical densities are included. NaN pixels of `image` enter no
    intensity.
    """
    indices, objects = np.arange(len(plane_labels)) if indices is None else indices, plane_labels.objects
    measure_block = partial(_measure_block, plane_labels, image, ring_width, white_level)
    raw = map_blocks(measure_block, plane_labels, indices, context or Context())
    return raw | {name: getattr(objects, name)[indices] for name in ("classes", "scores", "uncertainty")}


def build_object_table(raw: dict[str, np.ndarray], image: Image, class_names: Sequence[str] = ()) -> Table:
    """Return the columns of the CSV from the `raw` measurements of `image`, or of several planes of its stack.

    Lengths and areas are in pixels, and also in microns if the pixel size is known.
    """
    geometry = _compute_geometry(raw, (1.0, 1.0))
    area = geometry["area"] = geometry["area"].astype(np.int64)
    table = {"id": raw["indices"] + 1, "class": raw["classes"], **geometry}
    if image.pixel_size is not None:
        geometry_um = _compute_geometry(raw, image.pixel_size)
        table |= {"area_um2" if name == "area" else f"{name}_um": values for name, values in geometry_um.items()}
    on_edge = (raw["tight"] == np.array([0, 0, image.size[1], image.size[0]])).any(1)
    table |= {"touches_edge": (on_edge | raw["touches_gap"]).astype(np.int8), "score": raw["scores"]}
    table["uncertainty"] = raw["uncertainty"].mean(1)
    total, median, deviation, maximum, mean = raw["inside"].transpose(2, 0, 1)
    table |= build_channel_columns("mean", image, mean)
    if class_names:
        table["class_name"] = np.array([None, *class_names, None], object).take(raw["classes"], mode="clip")
    table |= build_channel_columns("sum", image, total)
    table |= build_channel_columns("median", image, median)
    table |= build_channel_columns("std", image, deviation)
    table |= build_channel_columns("max", image, maximum)
    table |= build_channel_columns("background", image, raw["background"][..., 1])
    table["solidity"] = area / raw["hulls"]
    major, minor = geometry["major_axis"], geometry["minor_axis"]
    table["eccentricity"] = np.sqrt(1 - np.divide(minor, major, out=np.ones_like(major), where=major > 0) ** 2)
    table["orientation"] = _compute_orientations(raw)
    if "ring" in raw:
        table["ring_area"] = raw["ring_area"]
        table |= build_channel_columns("ring_mean", image, raw["ring"][..., 4])
        table |= build_channel_columns("ring_median", image, raw["ring"][..., 1])
        table |= build_channel_columns(
            "ring_sum", image, np.where(raw["ring_area"][:, None] > 0, raw["ring"][..., 0], 0)
        )
    for prefix in ("od", "ring_od"):
        if prefix in raw:
            table |= build_stain_columns(prefix, raw[prefix])
    return table
