"""A small marker panel: three cell types with one marker each, and channels that do not outline cells."""

import cv2
import numpy as np
import tifffile
from segmentation_helpers import make_grid_labels

CELL_LABELS, NUCLEUS_LABELS = make_grid_labels(6, 35, 15), make_grid_labels(6, 35, 8)
MARKERS = ["CD45", "panCK", "vimentin"]


def _make_fibres(rng):
    fibres = np.zeros(CELL_LABELS.shape, np.uint8)
    for start, end in rng.integers(-50, 250, (25, 2, 2)).tolist():
        cv2.line(fibres, start, end, 1, 2)
    return fibres


def _make_panel():
    rng = np.random.default_rng(0)
    cytoplasm = (CELL_LABELS > 0) - 0.6 * (NUCLEUS_LABELS > 0)
    signals = {
        "Ki67": 3000 * (NUCLEUS_LABELS % 4 == 1),
        "CD45": 200 * cytoplasm * (CELL_LABELS % 3 == 0),
        "collagen": 2000.0 * _make_fibres(rng),
        "DAPI": 900 * (NUCLEUS_LABELS > 0),
        "panCK": 9000 * cytoplasm * (CELL_LABELS % 3 == 1),
        "blank": 0 * cytoplasm,
        "vimentin": 1000 * cytoplasm * (CELL_LABELS % 3 == 2),
        "CD3": 0 * cytoplasm,
    }
    pixels = np.stack([cv2.GaussianBlur(np.float64(signal), (0, 0), 1) for signal in signals.values()])
    pixels += rng.normal(300, 8, pixels.shape)
    pixels[-1][rng.random(CELL_LABELS.shape) < 0.001] = 60000
    return np.uint16(pixels), list(signals)


#: C x H x W pixels, and the name of each channel.
PANEL, PANEL_NAMES = _make_panel()


def write_panel(path, pixels=PANEL):
    metadata = {"axes": "CYX", "Channel": {"Name": PANEL_NAMES}}
    tifffile.imwrite(path, pixels, photometric="minisblack", ome=True, metadata=metadata)
    return path
