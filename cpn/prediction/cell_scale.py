"""Estimation of the diameter of cells from their nuclei.

A size head may take a colony for one cell. Cells that are cut between their nuclei cannot be colonies, so their size is
measured instead, at a scale that starts from the size of the nuclei.
"""

import numpy as np

from cpn.measurement.objects import Objects
from cpn.measurement.preprocessing import NetworkInput
from cpn.ops.diameters import compute_contour_areas, compute_diameters, compute_scale
from cpn.prediction.inference import DecodedImage, detect_array_objects
from cpn.prediction.scale import find_high_contrast_centres, make_centred_window
from cpn.prediction.segmenter import Segmenter, segment_array

#: Side length of the view at the nucleus model's scale, and the maximum side length that is read for it.
_VIEW_SIZE, _MAX_READ_SIZE = 512, 2048
#: Up to this many views are searched for one with this many nuclei.
_MAX_VIEW_COUNT, _MIN_NUCLEUS_COUNT = 4, 3
#: Cells are 1.2 to 5 times as wide as their nuclei. A network that starts from this ratio finds most of them.
_INITIAL_DIAMETER_RATIO = 2.5
#: The view is segmented at most this often, until the scale changes by less than this factor.
_MAX_PASSES, _SCALE_TOLERANCE = 3, 1.25


def _compute_median_diameter(objects: Objects) -> float:
    return float(np.median(compute_diameters(compute_contour_areas(objects.contours))))


def _measure_cells(segmenter: Segmenter, pixels: np.ndarray, nuclei: Objects) -> float:
    """Return the diameter of the cells of `nuclei` in H x W x C normalised `pixels`."""
    model = segmenter.models[0]
    training_diameter = model.metadata.diameter
    assert training_diameter is not None
    model = model.with_thresholds(model.thresholds._replace(score=0.5))  # the user's threshold has no influence
    diameter = _INITIAL_DIAMETER_RATIO * _compute_median_diameter(nuclei)
    for _ in range(_MAX_PASSES):
        scale = compute_scale(diameter, training_diameter, 1.0)
        diameter = _compute_median_diameter(segment_array(model, pixels, scale, nuclei) or nuclei)
        if 1 / _SCALE_TOLERANCE < compute_scale(diameter, training_diameter, 1.0) / scale < _SCALE_TOLERANCE:
            break
    return diameter


def estimate_cell_diameter(
    segmenter: Segmenter, network_input: NetworkInput, decoded: DecodedImage | None = None
) -> float | None:
    """Return the typical diameter of cells with one nucleus each, in image pixels, or None if too few nuclei are found.

    `network_input.nuclei` must have its scale. `decoded` is from its `FirstPass`.
    """
    if (nuclear_input := network_input.nuclei) is None or segmenter.nuclei_per_cell != "one":
        return None
    nuclear_plane, scale = nuclear_input.normalised[0], nuclear_input.scale
    size, side_length = nuclear_plane.image.size, min(round(_VIEW_SIZE / scale), _MAX_READ_SIZE)
    if not nuclear_input.scale_selection.is_estimated and nuclear_input.scale_selection.reason != "diameter":
        return None
    model = segmenter.get_nucleus_model()
    for x, y in find_high_contrast_centres(nuclear_plane.read, size, side_length)[:_MAX_VIEW_COUNT]:
        window = make_centred_window(x, y, side_length, size)
        if decoded is not None and decoded.scale == scale and window.size == size:
            nuclei = decoded.objects[decoded.objects.scores > model.thresholds.score]
        else:
            nuclei = detect_array_objects(model, nuclear_plane.read(window), scale)
        if len(nuclei) >= _MIN_NUCLEUS_COUNT:
            return _measure_cells(segmenter, network_input.normalised[0].read(window), nuclei)
    return None
