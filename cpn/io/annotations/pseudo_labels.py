"""Reader of pseudo-label files: the contours of a teacher model, with their scores and uncertainties."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cpn.io.annotations.labels import MAX_OBJECTS
from cpn.io.images import h5
from cpn.io.images.axes import resolve_axes
from cpn.io.images.planes import Planes
from cpn.ops.boxes import compute_bounding_boxes
from cpn.ops.raster import rasterize_layers
from cpn.ops.windows import Window
from cpn.utils.errors import InputError


@dataclass(frozen=True)
class PseudoLabelFile:
    """The pseudo-labels of one image. The object at index i has the id i + 1."""

    path: Path
    boxes: np.ndarray
    scores: np.ndarray
    uncertainty: np.ndarray
    score_map: Planes

    @property
    def size(self) -> tuple[int, int]:
        return self.score_map.size

    def read(self, window: Window | None = None) -> np.ndarray:
        """Return H x W x layers labels, rasterised from the contours so that overlaps are preserved."""
        window = window or Window.from_size(self.size)
        indices = np.flatnonzero(window.intersects(self.boxes))
        if not len(indices):
            return np.zeros((*window.size, 1), np.int64)
        with h5.open_h5_reader(self.path) as file:
            # h5py reads a slice much faster than a list of rows.
            is_dense = indices[-1] - indices[0] < 16 * len(indices) + 1024
            contours = (
                file["contours"][indices[0] : indices[-1] + 1][indices - indices[0]]
                if is_dense
                else file["contours"][indices]
            )
        return rasterize_layers(contours, indices + 1, window).astype(np.int64)


def open_pseudo_label_file(path: Path) -> PseudoLabelFile:
    with h5.open_h5_reader(path) as file:
        missing = [name for name in ("contours", "scores", "uncertainty", "score_maps") if name not in file]
        if missing:
            raise InputError(
                f"{path}: pseudo-labels need {', '.join(missing)}. Write them with cpn predict --format h5."
            )
        contours, count = file["contours"], len(file["contours"])
        if count > MAX_OBJECTS:
            raise InputError(f"{path}: {count:,} objects exceed the limit of {MAX_OBJECTS:,}. Split the image.")
        scores, uncertainty = file["scores"][()].reshape(-1), file["uncertainty"][()].reshape(-1, 4)
        if len(scores) != count or len(uncertainty) != count or (count and contours.shape[2:] != (2,)):
            raise InputError(
                f"{path}: needs N x samples x 2 contours, N scores and N x 4 uncertainties. Write it again."
            )
        parts = [compute_bounding_boxes(contours[start : start + 65536]) for start in range(0, count, 65536)]
    raw = h5.open_h5_dataset(path, "score_maps")
    score_map = Planes(path, raw, resolve_axes(path, raw.shape, raw.axes, None, False, None))
    return PseudoLabelFile(path, np.concatenate([np.zeros((0, 4), np.float32), *parts]), scores, uncertainty, score_map)
