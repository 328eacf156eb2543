"""The objects in one plane of user-provided labels, with their exact pixels."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from cpn.io.annotations.supplied_labels import IdReader, SuppliedLabels
from cpn.measurement.features import get_bounding_window, group_by_block
from cpn.measurement.label_runs import BlockRuns, encode_block, merge_by_id
from cpn.measurement.object_store import BLOCK_SIZE, ArraySpool, ResultPlane
from cpn.measurement.objects import Objects
from cpn.ops.components import sample_longest_borders
from cpn.ops.windows import Window, iter_blocks

#: Labels count as 3D objects unless more than this fraction of their ids change position between adjacent planes.
_MAX_JUMP_FRACTION = 0.02


def _create_objects(boxes: np.ndarray) -> Objects:
    nans, ones = np.full((len(boxes), 4), np.nan, np.float32), np.ones(len(boxes), np.int32)
    contours = np.zeros((len(boxes), 0, 2), np.float32)
    return Objects(contours, boxes.astype(np.float32), nans[:, 0], ones, nans, ones.astype(np.float32))


@dataclass
class LabelPlane:
    """The `PlaneLabels` implementation for a user's labels. Its objects have no scores."""

    size: tuple[int, int]
    blocks: list[BlockRuns]
    #: The ascending ids of the user's labels, and the object id that each maps to, or 0.
    stored_ids: np.ndarray
    mapped_ids: np.ndarray
    #: One entry per object, ordered by id.
    ids: np.ndarray
    areas: np.ndarray
    objects: Objects
    samples: int = 96

    @classmethod
    def from_blocks(cls, read: IdReader, size: tuple[int, int], spool: ArraySpool | None = None) -> "LabelPlane":
        """Find the objects by reading the labels block by block. Planes that are kept should share one `spool`."""
        spool = spool or ArraySpool()
        encoded = [encode_block(read(window), window, spool) for window in iter_blocks(size, BLOCK_SIZE)]
        blocks, block_boxes, block_areas = zip(*encoded, strict=True)
        parts = [block.ids for block in blocks], block_boxes, block_areas
        ids, boxes, areas, _ = merge_by_id(*map(np.concatenate, parts))
        return cls(size, list(blocks), ids, ids, ids, areas, _create_objects(boxes))

    def with_ids(self, ids: np.ndarray) -> "LabelPlane":
        """Return the plane with new `ids`. Objects with id 0 are removed, and objects with equal ids are merged."""
        if np.array_equal(ids, self.ids):
            return self
        mapped_ids, is_kept = np.append(0, ids)[np.searchsorted(self.ids, self.mapped_ids, "right")], ids > 0
        kept_boxes = self.objects.boxes[is_kept].astype(np.int64)
        ids, boxes, areas, _ = merge_by_id(ids[is_kept], kept_boxes, self.areas[is_kept])
        return LabelPlane(self.size, self.blocks, self.stored_ids, mapped_ids, ids, areas, _create_objects(boxes))

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def _block_values(self) -> list[np.ndarray]:
        """For each id of each block, the value that `read_labels` returns."""
        values = self.ids.searchsorted(self.mapped_ids, "right").astype(np.int32)
        return [values[self.stored_ids.searchsorted(block.ids)] for block in self.blocks]

    def read_labels(self, window: Window) -> np.ndarray:
        labels, column_count = np.zeros(window.size, np.int32), -(-self.size[1] // BLOCK_SIZE)
        top, left, bottom, right = window.clip(self.size)
        for row in range(top // BLOCK_SIZE, -(-bottom // BLOCK_SIZE)):
            for column in range(left // BLOCK_SIZE, -(-right // BLOCK_SIZE)):
                index = row * column_count + column
                self.blocks[index].paint_labels(labels, window, self._block_values[index])
        return labels

    def read_contours(self, indices: np.ndarray) -> np.ndarray:
        """Return points along the border pixels of each object's longest contour, for drawing."""
        contours = np.zeros((len(indices), self.samples, 2), np.float32)
        for members, boxes in group_by_block(self, indices):
            window = get_bounding_window(boxes)
            points = sample_longest_borders(self.read_labels(window), members + 1, self.samples, window)
            contours[indices.searchsorted(members)] = points
        return contours

    def iter_score_maps(self) -> Iterator[tuple[Window, np.ndarray]]:
        return iter(())


@dataclass(frozen=True)
class ScannedPlanes:
    """The `LabelledPlanes` of a user's `labels`. A plane is scanned whenever it is requested."""

    labels: SuppliedLabels

    def __getitem__(self, plane_index: tuple[int, int], /) -> ResultPlane:
        t, z = plane_index
        plane = LabelPlane.from_blocks(partial(self.labels.read, t=t, z=z), self.labels.size)
        return ResultPlane(t, z, plane, np.arange(len(plane)))


def has_3d_ids(frame: list[LabelPlane]) -> bool:
    """Return whether each id denotes one object across the planes of `frame`, rather than being assigned per plane."""
    jumps = [np.zeros(0, bool)]
    for previous_plane, next_plane in pairwise(frame):
        _, previous_indices, next_indices = np.intersect1d(previous_plane.ids, next_plane.ids, return_indices=True)
        previous_boxes = previous_plane.objects.boxes[previous_indices]
        next_boxes = next_plane.objects.boxes[next_indices]
        jumps.append(
            (
                np.maximum(previous_boxes[:, :2], next_boxes[:, :2])
                > np.minimum(previous_boxes[:, 2:], next_boxes[:, 2:]) + 1
            ).any(1)
        )
    jumped, counts = np.concatenate(jumps), np.array([len(plane.stored_ids) for plane in frame])
    if all(plane.stored_ids.max(initial=0) == len(plane.stored_ids) for plane in frame):
        # Each plane is numbered from 1, so one id that jumps, or disappears and reappears, is conclusive.
        prefix_max, suffix_max = np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1]
        if jumped.any() or (counts < np.minimum(prefix_max, suffix_max)).any():
            return False
    return len(jumped) > 0 and jumped.mean() <= _MAX_JUMP_FRACTION
