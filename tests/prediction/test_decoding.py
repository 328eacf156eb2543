"""Flow decoding of ground-truth pixel maps."""

import numpy as np
import pytest
from helpers import make_disc

from cpn.config.model_metadata import Thresholds
from cpn.data.targets import compute_depths
from cpn.measurement.objects import Objects
from cpn.ops.components import find_components
from cpn.ops.flows import compute_target_flows
from cpn.ops.raster import rasterize_contours
from cpn.ops.windows import Window
from cpn.prediction.decoding import decode_flows


def make_pixel_maps(*masks):
    pieces, cover = find_components(np.stack(masks, 2) * 1), np.sum(masks, 0)
    flows = compute_target_flows(pieces, *compute_depths(pieces))
    return np.stack([np.where(cover > 0, 5, -5), np.where(cover > 1, 5, -5), *flows], 2).astype(np.float32)


def run_decoding(pixels, origins, scores, boxes=None, scale=1.0, nms=0.5):
    count, size = len(origins), pixels.shape[:2]
    boxes = np.array(boxes or [[x - 2, y - 2, x + 2, y + 2] for x, y in origins], np.float32)
    scores, uncertainty = np.array(scores, np.float32), np.arange(4.0 * count).reshape(-1, 4)
    proposals = Objects(np.zeros((count, 4, 2), np.float32), boxes, scores, np.arange(count) + 1, uncertainty, scores)
    image_size = round(size[0] / scale), round(size[1] / scale)
    thresholds = Thresholds(0.55, nms, True)
    objects = decode_flows(
        proposals, np.array(origins, float), pixels, thresholds, Window.from_size(size), scale, image_size
    )
    return objects, [
        rasterize_contours(contour[None], [1], Window.from_size(image_size)) > 0 for contour in objects.contours
    ]


def test_curved_object_has_exact_mask_and_attributes_of_best_proposal():
    bent = make_disc(64, 50, 32, 28) & ~make_disc(64, 50, 32, 21)
    objects, (mask,) = run_decoding(make_pixel_maps(bent), [(7, 50), (32, 25), (32, 50)], [0.3, 0.8, 0.99])
    assert (mask == bent).all()
    assert objects.classes.tolist() == [2] and objects.uncertainty.tolist() == [[4, 5, 6, 7]]
    assert objects.scores[0] == pytest.approx(0.9, abs=0.01)


def test_both_of_two_overlapping_objects_keep_the_shared_pixels():
    left, right = make_disc(48, 24, 15, 10), make_disc(48, 24, 32, 10)
    masks = run_decoding(make_pixel_maps(left, right), [(15, 24), (32, 24)], [0.9, 0.8])[1]
    assert (masks[0] == left).all() and (masks[1] == right).all()


def test_basin_requires_a_proposal_and_confident_flows():
    pixels = make_pixel_maps(make_disc(64, 12, 12, 8), make_disc(64, 12, 40, 8), make_disc(64, 45, 30, 8))
    pixels[32:, :, 2:] *= 0.3
    assert run_decoding(pixels, [(12, 12), (30, 45)], [0.6, 0.6])[0].classes.tolist() == [1]


def test_fragments_merge_if_proposals_overlap_and_border_divergence_is_low():
    first, second = np.zeros((2, 20, 64), bool)
    first[6:14, 4:32], second[6:14, 32:60] = True, True
    pixels, arguments = (
        make_pixel_maps(first, second),
        ([(18, 10), (46, 10)], [0.9, 0.8], [[4, 6, 59, 13], [8, 6, 59, 13]]),
    )
    assert len(run_decoding(pixels, *arguments)[0]) == 2
    pixels[:, 31:33, 2] *= 0.1
    assert len(run_decoding(pixels, *arguments, nms=0.99)[0]) == 2
    (mask,) = run_decoding(pixels, *arguments)[1]
    assert (mask == first | second).all()


def test_contours_of_downscaled_image_have_subpixel_accuracy():
    pixels = make_pixel_maps(make_disc(32, 15.5, 15.5, 10.3))
    pixels[..., 0] = 10.3 - np.hypot(*(np.indices((32, 32)) - 15.5))
    (mask,) = run_decoding(pixels, [(15, 15)], [0.9], scale=0.25)[1]
    expected = make_disc(128, 63.5, 63.5, 41.2)
    assert (mask & expected).sum() / (mask | expected).sum() > 0.985


def test_values_that_are_not_finite_give_no_object():
    assert not len(run_decoding(np.full((8, 8, 4), np.nan, np.float32), [(3, 3)], [0.9])[0])
