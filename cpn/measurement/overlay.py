"""Rendering of a result's contours on its image, with the paths and divisions of tracks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle
from typing import NamedTuple

import cv2
import numpy as np

from cpn.io.annotations.classes import complete_class_names
from cpn.io.annotations.supplied_labels import SuppliedLabels
from cpn.measurement.object_store import BLOCK_SIZE, ResultPlane
from cpn.measurement.preprocessing import get_evenly_spaced_indices
from cpn.measurement.result import Result
from cpn.measurement.tables import iter_index_chunks
from cpn.ops import drawing
from cpn.ops.jit import jit
from cpn.ops.windows import Window, iter_blocks

_COLUMNS, _ROWS = 4, 3
#: Minimum and maximum length of the longer side, in pixels: of a single image, and of each plane in a stack's montage.
_IMAGE_SIZE_RANGE, _PLANE_SIZE_RANGE = (768, 4096), (512, 1024)
#: A path extends back to the previously shown frame, clamped to this range of frames.
_PATH_LENGTH_RANGE = 8, 30
_MAX_ANTIALIASED_SIZE = 2048
_RING_COLOUR, _MASK_COLOUR, _NUCLEUS_COLOUR = (170, 170, 170), (0, 255, 255), (80, 160, 255)


class OverlayLayer(NamedTuple):
    """Labels that are drawn in one colour beneath the objects, and listed in the legend."""

    name: str
    colour: drawing.Colour
    #: Returns the H x W ids for (t, z, window).
    read: Callable[[int, int, Window], np.ndarray]


def _read_layer_labels(labels: SuppliedLabels, t: int, z: int, window: Window) -> np.ndarray:
    return labels.read(window, t, z)


def build_overlay_layers(result: Result) -> list[OverlayLayer]:
    """Return the layers that are drawn in addition to the result's objects: parents, mask, nuclei and rings."""
    layers = []
    for name, colour, labels in (
        ("parents", drawing.WHITE, result.parents),
        ("mask", _MASK_COLOUR, result.search_region.mask),
    ):
        if isinstance(labels, SuppliedLabels):
            layers.append(OverlayLayer(name, colour, partial(_read_layer_labels, labels)))
    if result.nuclei is not None:
        layers.append(OverlayLayer("nuclei", _NUCLEUS_COLOUR, result.read_nucleus_labels))
    if result.options.ring is not None:
        layers.append(
            OverlayLayer("rings", _RING_COLOUR, lambda t, z, window: result.read_ring_labels(t, z, window, filled=True))
        )
    return layers


def _iter_canvas_blocks(canvas: np.ndarray, size: tuple[int, int], scale: float) -> Iterator[tuple[Window, np.ndarray]]:
    """Yield each block of the image with the corresponding view of `canvas`."""
    for window in iter_blocks(size, BLOCK_SIZE):
        part = canvas[Window(*(round(edge * scale) for edge in window)).slices]
        if part.size:
            yield window, part


def _draw_image(result: Result, t: int, z: int, scale: float, display: drawing.DisplayTransform) -> np.ndarray:
    image, size = result.stack.get_plane(t, z), result.stack.size
    canvas = np.zeros((max(1, round(size[0] * scale)), max(1, round(size[1] * scale)), 3), np.uint8)
    interpolation = cv2.INTER_AREA if scale < 0.5 else cv2.INTER_LINEAR  # above 0.5, bilinear uses every pixel
    for window, part in _iter_canvas_blocks(canvas, size, scale):
        result.context.raise_if_stopped()
        part[...] = cv2.resize(display(image.read(window)), part.shape[1::-1], interpolation=interpolation)
    return canvas


def _draw_layer(canvas: np.ndarray, layer: OverlayLayer, t: int, z: int, size: tuple[int, int], scale: float) -> None:
    labels = np.zeros(canvas.shape[:2], np.int64)
    for window, part in _iter_canvas_blocks(labels, size, scale):
        part[...] = drawing.resize_labels(layer.read(t, z, window), part.shape)
    drawing.draw_edges(canvas, labels, layer.colour)


@jit
def _draw_aliased_contours(
    canvas: np.ndarray, contours: np.ndarray, scale: float, colours: np.ndarray, has_border: np.ndarray
) -> None:
    """Draw N x S x (x, y) `contours` one pixel wide in N `colours`, between dark pixels where `has_border`."""
    height, width = canvas.shape[:2]
    for index in range(len(contours)):
        points = contours[index]
        for is_border in (True, False):
            if is_border and not has_border[index]:
                continue
            x, y = (points[-1, 0] + 0.5) * scale, (points[-1, 1] + 0.5) * scale
            for point in range(len(points)):
                dx, dy = (points[point, 0] + 0.5) * scale - x, (points[point, 1] + 0.5) * scale - y
                extent = max(abs(dx), abs(dy))
                if extent < 1 and point < len(points) - 1:
                    continue
                step_count = int(extent) + 1
                for step in range(step_count):
                    column, row = int(x + dx * step / step_count), int(y + dy * step / step_count)
                    for side in range(-int(is_border), is_border + 1, 2):
                        side_column, side_row = column + side * (abs(dy) >= abs(dx)), row + side * (abs(dy) < abs(dx))
                        if 0 <= side_row < height and 0 <= side_column < width:
                            for channel in range(3):
                                canvas[side_row, side_column, channel] = 0 if is_border else colours[index, channel]
                x, y = x + dx, y + dy


def _draw_objects(canvas: np.ndarray, plane: ResultPlane, scale: float, colour_indices: np.ndarray) -> None:
    """Draw the contours of `plane`. A large canvas is viewed reduced, so it needs no slow anti-aliasing."""
    lengths = plane.plane_labels.objects.lengths
    for indices in iter_index_chunks(len(plane.rows)):
        contours, keys = plane.plane_labels.read_contours(indices), colour_indices[plane.rows[indices]]
        if max(canvas.shape) > _MAX_ANTIALIASED_SIZE:
            has_border = lengths[indices] * scale >= drawing.MIN_BORDERED_SIZE
            _draw_aliased_contours(canvas, contours, scale, drawing.get_palette_colours(keys), has_border)
        else:
            drawing.draw_contours(canvas, contours, scale, keys)


def _draw_paths(
    canvas: np.ndarray, result: Result, previous_t: int, t: int, scale: float, colour_indices: np.ndarray
) -> None:
    """Draw the latest steps, and the divisions after `previous_t`, at their drift-corrected positions in frame `t`."""
    table, tracks = result.measurements, result.tracks
    rows = np.arange(*np.searchsorted(table["t"], [t - np.clip(t - previous_t, *_PATH_LENGTH_RANGE) + 1, t + 1]))
    if not len(rows):
        return
    pairs = np.stack([tracks.predecessors[rows], rows], axis=1)[tracks.predecessors[rows] >= 0]
    steps = np.stack([table["x"][pairs], table["y"][pairs]], axis=2)
    steps += (tracks.drift[rows[-1]] - tracks.drift[pairs])[..., :2]
    divided = tracks.tracks[pairs[:, 0]] != tracks.tracks[pairs[:, 1]]
    drawing.draw_track_segments(canvas, steps, scale, colour_indices[pairs[:, 1]])
    drawing.draw_divisions(canvas, steps[divided & (table["t"][pairs[:, 1]] > previous_t)], scale)


def _select_frames(result: Result, count: int) -> Sequence[int]:
    """Select up to `count` frames to show. With tracking the last is included, so that paths cover the whole movie."""
    frames = result.stack.frames
    if result.options.t == "track":
        return np.unique(np.linspace(0, frames - 1, count).round().astype(int)).tolist()
    return get_evenly_spaced_indices(frames, count)


def render_overlay(result: Result) -> np.ndarray:
    """Render H x W x 3 uint8: a single image, or a montage of up to twelve evenly spaced planes of a stack.

    An object has the same colour in all planes. With several classes, the colour indicates the class. Tracks show their
    latest steps, and a division since the previously shown frame is a white dot with a line to each daughter.
    """
    stack, layers, tracked = result.stack, build_overlay_layers(result), result.options.t == "track"
    shown_channels = result.network_input.channels if result.network_input else None
    display = drawing.DisplayTransform.from_sample(stack.sample_pixels(), stack.is_rgb, shown_channels)
    scale = float(np.clip(max(stack.size), *(_PLANE_SIZE_RANGE if result.is_stack else _IMAGE_SIZE_RANGE))) / max(
        stack.size
    )
    classes, class_names = result.get_classification()
    by_class = classes.max(initial=0) > 1 or len(class_names) > 1
    colour_indices = (classes if by_class else result.ids) - 1
    frames = _select_frames(result, _ROWS if stack.depth > 1 else _ROWS * _COLUMNS)
    z_indices = get_evenly_spaced_indices(stack.depth, _COLUMNS if stack.frames > 1 else _ROWS * _COLUMNS)
    canvases, captions = [], []
    for previous_t, t in zip([0, *frames], frames, strict=False):
        for z in z_indices:
            canvas, plane = _draw_image(result, t, z, scale, display), result.get_plane(t, z)
            for layer in layers:
                _draw_layer(canvas, layer, t, z, stack.size, scale)
            _draw_objects(canvas, plane, scale, colour_indices)
            if tracked:
                _draw_paths(canvas, result, previous_t, t, scale, colour_indices)
            canvases.append(canvas)
            axis_lengths = {f"t = {t}": stack.frames, f"z = {z}": stack.depth}
            captions.append(", ".join(text for text, length in axis_lengths.items() if length > 1))
    legend = list(zip(complete_class_names(classes, class_names), cycle(drawing.PALETTE))) if by_class else []
    drawing.draw_legend(canvases[0], legend + [(layer.name, layer.colour) for layer in layers])
    if not result.is_stack:
        return canvases[0]
    return drawing.make_contact_sheet(
        canvases, len(z_indices) if stack.frames > 1 and stack.depth > 1 else _COLUMNS, captions
    )
