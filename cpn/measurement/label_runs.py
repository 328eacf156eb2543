"""Run-length encoding of a user's labels, from which any window is rendered without reading their file again."""

from typing import Any, NamedTuple

import numpy as np

from cpn.measurement.object_store import ArraySpool
from cpn.ops.components import find_runs
from cpn.ops.jit import jit
from cpn.ops.windows import Window

#: Consecutive pixels of one id in a row of a block. `index` is that of the id in `BlockRuns.ids`.
_RUN = np.dtype([("y", np.uint16), ("x", np.uint16), ("length", np.uint16), ("index", np.int32)])


@jit
def _add_parts(
    indices: np.ndarray, boxes: np.ndarray, areas: np.ndarray, merged_boxes: np.ndarray, merged_areas: np.ndarray
) -> None:
    for part, index in enumerate(indices):
        for side in range(4):
            merged, value = merged_boxes[index, side], boxes[part, side]
            if not merged_areas[index] or (value < merged if side < 2 else value > merged):
                merged_boxes[index, side] = value
        merged_areas[index] += areas[part]


def merge_by_id(ids: np.ndarray, boxes: np.ndarray, areas: np.ndarray) -> tuple[np.ndarray, ...]:
    """Merge N parts with equal `ids`. Their `boxes` are N x (left, top, right, bottom) int64, inclusive.

    Return the ascending distinct ids, the bounding box and the total area of each, and each part's index into them.
    """
    merged_ids, indices = np.unique(ids, return_inverse=True)
    merged_boxes, merged_areas = np.zeros((len(merged_ids), 4), np.int64), np.zeros(len(merged_ids), np.int64)
    _add_parts(indices, boxes, areas, merged_boxes, merged_areas)
    return merged_ids, merged_boxes, merged_areas, indices


@jit
def _paint_runs(runs: Any, values: np.ndarray, top: int, left: int, labels: np.ndarray) -> None:
    """Set each of `runs` to its entry of `values`. The block's corner is at (`top`, `left`) in `labels`."""
    for run in runs:
        row, start, value = labels[top + run.y], left + run.x, values[run.index]
        for x in range(max(start, 0), min(start + run.length, len(row))):
            row[np.uint64(x)] = value


class BlockRuns(NamedTuple):
    """The runs of the positive ids in one block of a plane."""

    window: Window
    #: Ascending.
    ids: np.ndarray
    spool: ArraySpool
    #: The byte offset in `spool` of each row's runs, followed by the end of the last.
    row_offsets: np.ndarray

    def paint_labels(self, labels: np.ndarray, window: Window, values: np.ndarray) -> None:
        """Draw the runs within `window` into its H x W `labels`, with `values[i]` in place of `ids[i]`."""
        rows = window.relative_to(self.window).clip(self.window.size)
        start, stop = int(self.row_offsets[rows.top]), int(self.row_offsets[rows.bottom])
        runs = self.spool.read_array(start, stop - start, _RUN)
        _paint_runs(runs, values, *map(int, self.window.relative_to(window)[:2]), labels)


def encode_block(labels: np.ndarray, window: Window, spool: ArraySpool) -> tuple[BlockRuns, np.ndarray, np.ndarray]:
    """Store the H x W `labels` of `window` in `spool`. Return their runs, and the box and the area of each id."""
    run_ids, y, x, stops = find_runs(labels).T
    runs, lengths = np.empty(len(run_ids), _RUN), stops - x
    runs["y"], runs["x"], runs["length"] = y, x, lengths
    ids, boxes, areas, runs["index"] = merge_by_id(run_ids, np.column_stack([x, y, stops - 1, y]), lengths)
    row_offsets = spool.append_array(runs) + _RUN.itemsize * y.searchsorted(np.arange(len(labels) + 1))
    return BlockRuns(window, ids, spool, row_offsets), boxes + (window.left, window.top) * 2, areas
