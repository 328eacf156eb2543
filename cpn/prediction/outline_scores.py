"""Scoring of the markers of a panel by whether they outline the cells around known nuclei.

The edges of a membrane or cytoplasm marker run around the nuclei, so its gradient points towards them or away from
them. That of fibres, granules and noise has no preferred direction.
"""

from collections.abc import Iterable

import cv2
import numpy as np

#: Distances from the edge of the nearest nucleus, in nuclear radii: the range that is cytoplasm, the maximum at which
#: gradients are evaluated, and the minimum that is outside the cells.
_RING_RANGE, _MAX_EDGE_DISTANCE, _MIN_MATRIX_DISTANCE = (0.3, 0.8), 1.5, 3.0
#: Sigma of the Gaussian that suppresses noise, in nuclear radii.
_SMOOTHING_FRACTION = 0.2
#: The radial alignments that score 0 and 1. Fibres and granules reach 0.13, and cell markers have 0.2 to 0.6.
_ALIGNMENT_RANGE = 0.12, 0.27
#: A nuclear marker has less than this fraction of its intensity in the cytoplasm. Blur alone gives up to 0.55.
_MIN_RING_RATIO = 0.62
#: A matrix marker has more than this fraction of its energy outside the cells.
_MAX_MATRIX_FRACTION = 0.3


def _accumulate_evidence(signals: np.ndarray, nuclei: np.ndarray) -> np.ndarray:
    """Return 3 x 2 x C numerators and denominators: of the radial alignment, the ring ratio and the matrix fraction."""
    from scipy import ndimage  # takes 0.3 s, and most predictions do not need it

    is_nucleus, bin_count = nuclei > 0, nuclei.max() + 1
    areas = np.bincount(nuclei.ravel()).clip(1)
    radius = np.sqrt(np.median(areas[np.unique(nuclei[is_nucleus])]) / np.pi)
    distances, nearest_pixels = ndimage.distance_transform_edt(~is_nucleus, return_indices=True)
    distances, zones = distances / radius, nuclei[tuple(nearest_pixels)]
    is_near, is_far = ~is_nucleus & (distances < _MAX_EDGE_DISTANCE), distances > _MIN_MATRIX_DISTANCE
    is_ring = (distances > _RING_RANGE[0]) & (distances < _RING_RANGE[1])
    ring_areas = np.bincount(zones[is_ring], None, bin_count).clip(1)
    y, x = (
        axis[is_near] - (np.bincount(nuclei.ravel(), axis.ravel()) / areas)[zones[is_near]]
        for axis in np.indices(nuclei.shape)
    )
    y, x = np.array([y, x] / np.hypot(y, x).clip(1), np.float32)
    evidence = []
    for signal in np.moveaxis(signals, 2, 0):
        smooth = cv2.GaussianBlur(signal.clip(-1, 2), (0, 0), max(_SMOOTHING_FRACTION * radius, 1))
        gradient_y, gradient_x = (gradient[is_near] for gradient in np.gradient(smooth))
        radial, tangential = (
            np.square(values).sum() for values in (gradient_y * y + gradient_x * x, gradient_y * x - gradient_x * y)
        )
        nuclear_means = np.bincount(nuclei[is_nucleus], smooth[is_nucleus], bin_count) / areas
        ring_means = np.bincount(zones[is_ring], smooth[is_ring], bin_count) / ring_areas
        peaks = np.maximum(nuclear_means, ring_means).clip(0)  # as weights, they select the positive cells
        energy = np.square((smooth - np.median(smooth[is_nucleus])).clip(0))
        evidence.append([
            [radial - tangential, radial + tangential],
            [peaks**2 @ ring_means, peaks**2 @ peaks],
            [energy[is_far].sum(), energy.sum()],
        ])  # fmt: skip
    return np.moveaxis(np.array(evidence), 0, 2)


def compute_outline_scores(views: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Return a score from 0 to 1 per channel, which is high for markers of the membrane or cytoplasm of any cells.

    Each view has H x W x C differences from the background in units of the contrast, and H x W labels of nuclei.
    """
    totals = np.sum([_accumulate_evidence(signals, nuclei) for signals, nuclei in views if nuclei.any()], axis=0)
    alignment, ring_ratio, matrix_fraction = totals[:, 0] / totals[:, 1].clip(1e-12)
    is_cellular = (ring_ratio > _MIN_RING_RATIO) & (matrix_fraction < _MAX_MATRIX_FRACTION)
    return np.asarray(np.interp(alignment, _ALIGNMENT_RANGE, (0, 1)) * is_cellular)
