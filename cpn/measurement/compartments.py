"""Assignment of objects to the cells that contain them, and measurement of each cell's nucleus and cytoplasm."""

from functools import partial

import numpy as np

from cpn.distributed.context import Context
from cpn.io.annotations.supplied_labels import IdReader
from cpn.io.images.stack import Image
from cpn.measurement.features import (
    get_bounding_window,
    get_channel_labels,
    group_by_block,
    map_blocks,
    measure_compartment,
)
from cpn.measurement.object_store import PlaneLabels
from cpn.measurement.tables import Table
from cpn.measurement.white_level import Colour
from cpn.ops.windows import Window


def assign_parent_ids(plane_labels: PlaneLabels, read_parents: IdReader) -> np.ndarray:
    """Return, for each object, the id of the parent that contains more than half of its pixels, or 0."""
    assigned_ids = np.zeros(len(plane_labels), np.int64)
    for _, boxes in group_by_block(plane_labels):
        window = get_bounding_window(boxes)
        labels = plane_labels.read_labels(window)
        positions = np.flatnonzero(labels)
        object_indices, parent_values = labels.ravel()[positions] - 1, read_parents(window).ravel()[positions]
        starts = np.flatnonzero((np.diff(object_indices, prepend=-1) != 0) | (np.diff(parent_values, prepend=-1) != 0))
        ids, ranks = np.unique(parent_values[starts], return_inverse=True)
        pairs, runs = np.unique(object_indices[starts].astype(np.int64) * len(ids) + ranks, return_inverse=True)
        object_indices, ranks = np.divmod(pairs, len(ids))
        has_majority = (
            2 * np.bincount(runs, np.diff(starts, append=len(positions))) > plane_labels.areas[object_indices]
        )
        assigned_ids[object_indices[has_majority]] = ids[ranks[has_majority]]
    return assigned_ids


class CellCompartments:
    """Divides the `cells` of a plane. A nucleus belongs to the cell that covers over half of it, and ends with it."""

    def __init__(self, cells: PlaneLabels, nuclei: PlaneLabels) -> None:
        self._cells, self._nuclei = cells, nuclei
        self._cell_ids = np.append(0, assign_parent_ids(nuclei, cells.read_labels))

    def read_labels(self, window: Window) -> dict[str, np.ndarray]:
        """Return the H x W labels of "nucleus" and "cytoplasm", in which cell i has the id i + 1.

        The part of a cell that another cell's nucleus covers is in neither.
        """
        cells, nuclei = self._cells.read_labels(window), self._nuclei.read_labels(window)
        return {"nucleus": cells * (self._cell_ids[nuclei] == cells), "cytoplasm": cells * (nuclei == 0)}

    def _measure_block(self, image: Image, white_level: Colour | None, group: tuple[np.ndarray, np.ndarray]) -> Table:
        indices, boxes = group
        window = get_bounding_window(boxes)
        pixels, boxes, table = image.read(window), boxes - (window.left, window.top) * 2, {"indices": indices}
        for name, labels in self.read_labels(window).items():
            table |= measure_compartment(name, labels, indices + 1, boxes, pixels, image, white_level)
        return table

    def measure_cells(self, image: Image, white_level: Colour | None, context: Context, indices: np.ndarray) -> Table:
        """Return the nuclear and cytoplasmic columns of the cells at the ascending `indices`."""
        table = map_blocks(partial(self._measure_block, image, white_level), self._cells, indices, context)
        del table["indices"]
        return {"nucleus_count": np.bincount(self._cell_ids, minlength=len(self._cells) + 1)[indices + 1]} | table


def compute_nuclear_ratios(table: Table, image: Image) -> Table:
    """Return, per channel of `image`, the mean of each nucleus in `table` divided by that of its cytoplasm."""
    ratios = {}
    for label in get_channel_labels(image):
        nucleus, cytoplasm = table[f"nucleus_mean_{label}"], table[f"cytoplasm_mean_{label}"]
        ratios[f"nucleus_cytoplasm_ratio_{label}"] = nucleus / np.where(cytoplasm == 0, np.nan, cytoplasm)
    return ratios
