"""Detected objects, and the search region that restricts them to a rectangle or a mask."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from cpn.config.model_metadata import Thresholds
from cpn.io.annotations.masks import MaskRule
from cpn.io.annotations.supplied_labels import SuppliedLabels
from cpn.io.images.stack import Image, Stack
from cpn.ops.boxes import (
    compute_bounding_boxes,
    compute_box_centres,
    compute_box_iou,
    get_enclosing_window,
    is_inside,
    suppress_boxes,
)
from cpn.ops.diameters import compute_contour_areas
from cpn.ops.raster import rasterize_contours
from cpn.ops.windows import Window
from cpn.utils.errors import InputError

#: Box IoU above which flow-decoded objects from two tiles may be duplicates.
_DUPLICATE_IOU = 0.7

#: An image at any resolution, or annotations.
SearchMask = Image | SuppliedLabels


def pad_contours(contours: np.ndarray, samples: int) -> np.ndarray:
    """Pad N `contours` to `samples` points each by repeating the last point."""
    pad_count = samples - contours.shape[1]
    return np.concatenate([contours, contours[:, -1:].repeat(pad_count, 1)], 1) if pad_count else contours


def _flatten_points(points: np.ndarray) -> np.ndarray:
    """Flatten `points` to N x (x, y, x, y, ...), because NumPy is slow along an axis of length two."""
    return points.reshape(len(points), int(np.prod(points.shape[1:])))


def _translate_points(points: np.ndarray, offset: np.ndarray) -> np.ndarray:
    rows = _flatten_points(points)
    return (rows + np.tile(offset, rows.shape[1] // 2)).reshape(points.shape)


def _clip_points(points: np.ndarray, max_xy: np.ndarray) -> np.ndarray:
    rows = _flatten_points(points)
    return np.minimum(np.maximum(rows, 0), np.tile(max_xy, rows.shape[1] // 2)).reshape(points.shape)


def suppress_clipped_boxes(
    boxes: np.ndarray, weights: np.ndarray, nms: float, size: tuple[int, int] | None
) -> np.ndarray:
    """Return the indices of the boxes that non-maximum suppression keeps, by descending weight.

    If `size` is set, the boxes are first clipped to an image of that size.
    """
    if size is not None:
        boxes = _clip_points(boxes, np.array([size[1] - 1, size[0] - 1], np.float32))
    return suppress_boxes(boxes, weights, nms)


@dataclass(frozen=True)
class Objects:
    """N objects. Points are (x, y), with integer coordinates at pixel centres."""

    #: N x S x 2, and N x (left, top, right, bottom)
    contours: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    #: Class ids, starting at 1.
    classes: np.ndarray
    #: N x 4 from 0 to 1, one for each side of the box; NaN without an uncertainty head.
    uncertainty: np.ndarray
    #: Sort key of non-maximum suppression: the score, optionally reduced by the uncertainty.
    weights: np.ndarray

    @classmethod
    def create_empty(cls, samples: int) -> "Objects":
        contours, boxes, scores = (np.zeros(shape, np.float32) for shape in ((0, samples, 2), (0, 4), 0))
        return cls(contours, boxes, scores, np.zeros(0, np.int32), uncertainty=boxes, weights=scores)

    @classmethod
    def concatenate(cls, parts: Sequence["Objects"]) -> "Objects":
        if len(parts) == 1:
            return parts[0]
        parts = [part for part in parts if len(part)] or parts[:1]
        samples = max(part.contours.shape[1] for part in parts)
        parts = [replace(part, contours=pad_contours(part.contours, samples)) for part in parts]
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, indices: np.ndarray) -> "Objects":
        return Objects(*(getattr(self, field.name)[indices] for field in fields(self)))

    @property
    def lengths(self) -> np.ndarray:
        """The longer side of each box."""
        return (self.boxes[:, 2:] - self.boxes[:, :2]).max(1)

    def translate(self, dx: float, dy: float) -> "Objects":
        offset = np.array([dx, dy], np.float32)
        return replace(
            self, contours=_translate_points(self.contours, offset), boxes=_translate_points(self.boxes, offset)
        )

    def clip(self, size: tuple[int, int]) -> "Objects":
        max_xy = np.array([size[1] - 1, size[0] - 1], np.float32)
        return replace(self, contours=_clip_points(self.contours, max_xy), boxes=_clip_points(self.boxes, max_xy))

    def get_kept_indices(
        self, thresholds: Thresholds, size: tuple[int, int] | None = None, mask: np.ndarray | bool = True
    ) -> np.ndarray:
        """Return the indices that pass the score threshold and non-maximum suppression, by descending weight."""
        candidates = np.flatnonzero((self.scores > thresholds.score) & mask)
        return candidates[
            suppress_clipped_boxes(self.boxes[candidates], self.weights[candidates], thresholds.nms, size)
        ]

    def render_labels(self, window: Window) -> np.ndarray:
        """Render a 2D label image in which object i has the id i + 1, and earlier objects cover later ones."""
        return rasterize_contours(self.contours, np.arange(1, len(self) + 1), window)


def find_covering_contour(contour: np.ndarray, others: np.ndarray) -> int | None:
    """Return the index in N x S x 2 `others` that covers most of `contour`, or None if none covers over half."""
    window, label_ids = get_enclosing_window(compute_bounding_boxes(contour[None])), np.ones(1)
    mask = rasterize_contours(contour[None], label_ids, window) > 0
    candidates = np.flatnonzero(window.intersects(compute_bounding_boxes(others)))
    overlap_areas = [rasterize_contours(others[i][None], label_ids, window)[mask].sum() for i in candidates]
    return int(candidates[np.argmax(overlap_areas)]) if 2 * max(overlap_areas, default=0) > mask.sum() else None


def remove_duplicates(
    objects: Objects,
    counts: Sequence[int],
    nms: float,
    decoded: bool,
    read_contours: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Return the indices that remain after duplicate removal, by descending weight.

    `counts` is the number of objects from each tile. Objects `decoded` from flows can be distinct even if they share a
    box, as parallel worms do. Those from one tile are always distinct, and thin ones from two tiles are compared by
    pixel overlap. `read_contours` returns the contours for ascending indices.
    """
    boxes = objects.boxes
    if not decoded:
        return suppress_boxes(boxes, objects.weights, nms)
    kept = np.zeros(len(objects), bool)
    kept[suppress_boxes(boxes, objects.weights, _DUPLICATE_IOU, np.repeat(np.arange(len(counts)), counts))] = True
    dropped = np.flatnonzero(~kept)
    is_thin = 2 * compute_contour_areas(read_contours(dropped)) < (boxes[dropped, 2:] - boxes[dropped, :2]).prod(1)
    for index in dropped[is_thin]:
        overlapping = np.flatnonzero(
            kept & (compute_box_iou(boxes, boxes[np.full(len(boxes), index)]) > _DUPLICATE_IOU)
        )
        kept[index] = find_covering_contour(read_contours(np.array([index]))[0], read_contours(overlapping)) is None
    order = np.argsort(-objects.weights, kind="stable")
    return order[kept[order]]


class SearchRegion:
    """The part of an image in which objects are kept: the intersection of a rectangle and a mask."""

    def __init__(
        self, stack: Stack | Image, rectangle: list[int] | None = None, mask: SearchMask | None = None
    ) -> None:
        """Validate the region. `rectangle` is [x, y, width, height], and `mask` may have any resolution."""
        self.size, self.mask = stack.size, mask
        self.window = Window.from_size(stack.size)
        if rectangle is not None:
            x, y, width, height = rectangle
            self.window = Window(y, x, y + height, x + width).clip(stack.size)
        if min(self.window.size) <= 0:
            raise InputError(
                f"{stack.path}: the region {rectangle} (x, y, width, height) lies outside this "
                f"{stack.size[1]} x {stack.size[0]} image."
            )
        if (
            mask is not None
            and abs(mask.size[0] * stack.size[1] / stack.size[0] - mask.size[1]) > 2 + mask.size[1] / 50
        ):
            raise InputError(
                f"{mask.path}: a mask of shape {mask.size} cannot cover {stack.path} of {stack.size}. "
                "Use a mask with the same aspect ratio."
            )

    @cached_property
    def _mask_rule(self) -> MaskRule:
        assert isinstance(self.mask, Image)
        return MaskRule.from_image(self.mask)

    def _read_mask(self, mask: SearchMask, window: Window) -> tuple[np.ndarray, Window]:
        """Return the boolean mask pixels that cover an image `window`, and their window in mask coordinates."""
        scale_y, scale_x = np.divide(mask.size, self.size)
        top, left = int(window.top * scale_y), int(window.left * scale_x)
        mask_window = Window(top, left, math.ceil(window.bottom * scale_y), math.ceil(window.right * scale_x)).clip(
            mask.size
        )
        if isinstance(mask, SuppliedLabels):
            return mask.read(mask_window) != 0, mask_window
        return self._mask_rule.select_pixels(mask.planes.read(mask_window)), mask_window

    def intersects(self, window: Window) -> bool:
        """Return whether any pixel of `window` lies in the region."""
        if min(window.relative_to(self.window).clip(self.window.size).size) <= 0:
            return False
        return self.mask is None or bool(self._read_mask(self.mask, window.clip(self.size))[0].any())

    def _sample_mask(self, mask: SearchMask, window: Window, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return the mask values at the image coordinates (`y`, `x`), which must lie in `window`."""
        is_set, mask_window = self._read_mask(mask, window)
        scale_y, scale_x = np.divide(mask.size, self.size)
        rows = ((y + 0.5) * scale_y).astype(int) - mask_window.top
        columns = ((x + 0.5) * scale_x).astype(int) - mask_window.left
        return is_set[rows.clip(0, mask_window.size[0] - 1), columns.clip(0, mask_window.size[1] - 1)]

    def render_mask(self, window: Window) -> np.ndarray:
        """Return an H x W mask of the pixels of `window` that lie in the region."""
        covered = np.zeros(window.size, bool)
        if min((intersection := self.window.relative_to(window).clip(window.size)).size) > 0:
            covered[intersection.slices] = True
        if self.mask is not None and self.mask.size == self.size:
            covered &= self._read_mask(self.mask, window)[0]
        elif self.mask is not None:
            covered &= self._sample_mask(self.mask, window, *np.ogrid[window.slices])
        return covered

    def contains_centres(self, boxes: np.ndarray) -> np.ndarray:
        """Return which `boxes` have their centre in the region. Reads the mask once, in their bounding window."""
        centres = get_centre_pixels(boxes)
        keep = is_inside(self.window, centres)
        if self.mask is not None and len(boxes):
            keep &= self._sample_mask(
                self.mask, get_enclosing_window(np.tile(centres, 2)), centres[:, 1], centres[:, 0]
            )
        return keep

    def filter_objects(self, objects: Objects) -> Objects:
        """Return the objects whose centre lies in the region."""
        keep = self.contains_centres(objects.boxes)
        return objects if keep.all() else objects[keep]


def get_centre_pixels(boxes: np.ndarray) -> np.ndarray:
    """Return the N x (x, y) centre pixels of `boxes`, which determine the region that each object belongs to."""
    return (compute_box_centres(boxes) + 0.5).astype(int)
