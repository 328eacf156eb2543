"""Division of an image into overlapping tiles at the network's scale, and handling of the objects at tile seams."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cpn.measurement.objects import Objects, find_covering_contour
from cpn.measurement.options import DEFAULT_TILE_SIZE, TILE_ALIGNMENT, align_up, resolve_tile_sizes
from cpn.ops.boxes import compute_bounding_boxes
from cpn.ops.warp import get_antialias_blur, warp_image
from cpn.ops.windows import Window

#: Returns the H x W x C normalised pixels of a window.
WindowReader = Callable[[Window], np.ndarray]
#: An object within this distance of a tile edge, in network pixels, may be truncated.
_EDGE_MARGIN = 3


class Tile(NamedTuple):
    #: May extend past the bottom and right edges of the image.
    window: Window
    #: Only proposals that originate inside the core are kept; the rest of the tile is context.
    core: Window


class _Span(NamedTuple):
    """A tile and its core along one axis."""

    start: int
    end: int
    core_start: int
    core_end: int


def _compute_spans(length: int, tile: int, overlap: int) -> list[_Span]:
    end = align_up(length)
    tile_count = max(math.ceil((end - overlap) / (tile - overlap)), 1)
    tile = align_up(math.ceil((end + (tile_count - 1) * overlap) / tile_count))
    starts = [*range(0, end - tile, max(tile - overlap, 1)), end - tile]
    core_edges = [0, *((a + tile + b) // 2 for a, b in itertools.pairwise(starts)), length]
    return [_Span(start, start + tile, core_edges[i], core_edges[i + 1]) for i, start in enumerate(starts)]


def plan_tiles(size: tuple[int, int], tile: int = DEFAULT_TILE_SIZE, overlap: int | None = None) -> list[Tile]:
    """Return tiles of equal shape in row-major order, whose cores partition the image.

    They are as few as `tile` allows, and as small as their number and `overlap` allow.
    """
    rows, columns = (_compute_spans(length, *resolve_tile_sizes(tile, overlap)) for length in size)
    return [
        Tile(Window(r.start, c.start, r.end, c.end), Window(r.core_start, c.core_start, r.core_end, c.core_end))
        for r in rows
        for c in columns
    ]


def read_tile(read: WindowReader, size: tuple[int, int], window: Window) -> np.ndarray:
    """Read H x W x C pixels, with mirror padding where `window` extends past the image."""
    pixels = read(window.clip(size))
    padding = (0, window.size[0] - pixels.shape[0]), (0, window.size[1] - pixels.shape[1]), (0, 0)
    return pixels if pixels.shape[:2] == window.size else np.pad(pixels, padding, mode="symmetric")


def resample_window(
    pixels: np.ndarray, origin: Window, window: Window, factors: tuple[float, float], sigma: float = 0.0
) -> np.ndarray:
    """Extract `window` from an image rescaled by the (y, x) `factors`, given its H x W x C `pixels` at `origin`.

    The mapping is that of the whole image, so adjacent windows align.
    """
    scale_y, scale_x = factors
    matrix = [
        [1 / scale_x, 0, (window.left + 0.5) / scale_x - 0.5 - origin.left],
        [0, 1 / scale_y, (window.top + 0.5) / scale_y - 0.5 - origin.top],
    ]
    return warp_image(pixels, np.array(matrix), window.size, sigma)


def scale_window(window: Window, factor: float) -> Window:
    return Window(*(math.ceil(edge * factor) for edge in window))


def create_rescaled_reader(read: WindowReader, size: tuple[int, int], scale: float) -> WindowReader:
    """Return a reader of the image of `size`, rescaled by `scale`."""
    if scale == 1:
        return read
    sigma, margin = get_antialias_blur(scale)

    def read_scaled(window: Window) -> np.ndarray:
        source = scale_window(window, 1 / scale).expand(margin + 1).clip(size)
        return resample_window(read(source), source, window, (scale, scale), sigma)

    return read_scaled


def unscale_objects(objects: Objects, scale: float) -> Objects:
    """Transform `objects` from the network's scale to image pixels.

    A contour lies half a pixel inside its object's edge at any scale, so it is also offset along its normals.
    """
    if scale == 1 or not len(objects):
        return objects
    points = (objects.contours + 0.5) / scale - 0.5
    tangent_step = max(1, points.shape[1] // 16)
    tangents = np.roll(points, -tangent_step, axis=1) - np.roll(points, tangent_step, axis=1)
    normals = tangents[..., ::-1] * np.array([1, -1]) / (np.linalg.norm(tangents, axis=2, keepdims=True) + 1e-6)
    outward = np.sign(((points - points.mean(1, keepdims=True)) * normals).sum((1, 2)))[:, None, None]
    # Border pixels lie on average 0.45 inside the edge, taken over all directions.
    contours = (points + 0.45 * (1 / scale - 1) * outward * normals).astype(np.float32)
    return replace(objects, contours=contours, boxes=compute_bounding_boxes(contours))


def get_max_object_length(tile: int) -> int:
    """Return the maximum object length, in network pixels, that is guaranteed to fit in one tile."""
    return tile - TILE_ALIGNMENT - 2 * _EDGE_MARGIN


def _find_truncated_sides(boxes: np.ndarray, window: Window, size: tuple[int, int]) -> np.ndarray:
    """Return N x (left, top, right, bottom) flags for `boxes` that touch a window edge that is not an image edge."""
    edges = np.array([window.left, window.top, window.right - 1, window.bottom - 1])
    is_inner_edge = np.array([window.left > 0, window.top > 0, window.right < size[1], window.bottom < size[0]])
    return is_inner_edge & ((boxes - edges) * [1, 1, -1, -1] < _EDGE_MARGIN)


def _shift_window_to_box(box: np.ndarray, window: Window, size: tuple[int, int], tile_size: int) -> Window:
    """Return a window of up to `tile_size` that contains `box`, and extends as far as possible beyond the sides at
    which `window` truncates it.
    """
    start_truncated, end_truncated = _find_truncated_sides(box[None], window, size).reshape(2, 2)
    height, width = (min(tile_size, align_up(length)) for length in size)
    window_size = np.array([width, height])
    min_steps = np.ceil((box[2:] + _EDGE_MARGIN + 1 - window_size) / TILE_ALIGNMENT)
    max_steps = np.floor((box[:2] - _EDGE_MARGIN) / TILE_ALIGNMENT)
    steps = np.select(
        [start_truncated & ~end_truncated, end_truncated & ~start_truncated],
        [min_steps, max_steps],
        np.round((min_steps + max_steps) / 2),
    )
    left, top = (
        (TILE_ALIGNMENT * steps.clip(0, np.ceil((size[::-1] - window_size) / TILE_ALIGNMENT))).astype(int).tolist()
    )
    return Window(top, left, top + height, left + width)


def redetect_truncated_objects(
    objects: Objects,
    window: Window,
    size: tuple[int, int],
    scale: float,
    tile_size: int,
    detect: Callable[[Window], Objects],
) -> Objects:
    """Replace the objects that the tile `window` truncates with those that `detect` returns for a shifted tile.

    Objects are in image coordinates. Windows, `size` and `tile_size` refer to the image rescaled by `scale`.
    """

    def scale_boxes(tile_objects: Objects) -> np.ndarray:
        return (tile_objects.boxes + 0.5) * scale - 0.5

    def is_truncated(tile_objects: Objects, tile: Window) -> np.ndarray:
        return np.asarray(_find_truncated_sides(scale_boxes(tile_objects), tile, size).any(1))

    truncated = is_truncated(objects, window)
    if not truncated.any():
        return objects
    parts, fragments = [objects[~truncated]], objects[truncated]
    while len(fragments):
        tile = _shift_window_to_box(scale_boxes(fragments)[0], window, size, tile_size)
        redetected = detect(tile)
        covering_indices = [find_covering_contour(fragment, redetected.contours) for fragment in fragments.contours]
        still_truncated = is_truncated(redetected, tile)
        resolved = np.array(
            [covering_index is not None and not still_truncated[covering_index] for covering_index in covering_indices]
        )
        resolved[0] = True  # the tile was positioned for this fragment, so no other tile contains more of it
        selected = {
            covering_index
            for covering_index, is_resolved in zip(covering_indices, resolved, strict=True)
            if is_resolved and covering_index is not None
        }
        parts.append(redetected[np.array(sorted(selected), int)])
        fragments = fragments[~resolved]
    return Objects.concatenate(parts)
