"""Oracle detectors, which return the objects of a tile whose pixels encode their ids."""

import cv2
import numpy as np
from result_helpers import trace_masks
from scipy import ndimage

from cpn.config.model_metadata import ModelMetadata, Thresholds
from cpn.data.synthetic import synthetic_cells
from cpn.evaluation.metrics import MatchStatistics
from cpn.measurement.objects import Objects
from cpn.ops.boxes import compute_bounding_boxes, compute_box_centres
from cpn.ops.overlaps import count_overlaps
from cpn.prediction.detectors.interface import Detection, LoadedModel, Peaks

IMAGE, LABELS, _ = synthetic_cells(77, 300)


def compute_f1(truth, predicted, threshold_index=0):
    """Return the F1 score at an IoU of 0.5 + 0.05 x `threshold_index`."""
    return MatchStatistics.from_overlaps(count_overlaps([(truth, predicted)])).compute_curves()["f1"][threshold_index]


def make_objects(masks):
    """Create objects from `masks`. Larger masks score higher, so a complete object outranks a truncated one."""
    contours = np.float32(trace_masks(masks)).reshape(-1, 256, 2)
    scores = np.float32([1 - 1 / (2 + mask.sum()) for mask in masks])
    classes, uncertainty = np.ones(len(masks), np.int32), np.zeros((len(masks), 4), np.float32)
    return Objects(contours, compute_bounding_boxes(contours), scores, classes, uncertainty, scores)


def make_pixel_map(ids):
    """Return the output of a perfect pixel head: flows towards the centre of each object."""
    pixels = np.zeros((*ids.shape, 4), np.float32)
    pixels[..., 0], pixels[..., 1] = np.where(ids > 0, 5, -5), -5
    for label in np.unique(ids[ids > 0]):
        rows, columns = np.nonzero(ids == label)
        flow = np.stack([columns.mean() - columns, rows.mean() - rows], 1)
        pixels[rows, columns, 2:] = flow / np.maximum(np.hypot(*flow.T), 1)[:, None]
    return pixels


class OracleDetector:
    in_channels = score_channels = batch = 1
    samples = 256
    has_pixel_head = True

    def __init__(self):
        self.tile_count = 0

    def _detect(self, tile, query):
        self.tile_count += 1
        ids = np.rint(tile[..., 0] * 255).astype(int)
        proposals = make_objects([ids == i for i in np.unique(ids[query.core.slices]) if i])
        peaks = None
        if query.peak_score is not None:  # eroded, so that only flow decoding can recover the true contours
            masks = [ndimage.binary_erosion(ids == i) for i in np.unique(ids) if i]
            eroded_objects = make_objects([mask for mask in masks if mask.any()])
            peaks = Peaks(eroded_objects, compute_box_centres(eroded_objects.boxes), make_pixel_map(ids))
        return Detection(proposals[proposals.scores > query.score], np.float32(ids > 0), peaks)

    def __call__(self, tiles, queries):
        return [self._detect(tile, query) for tile, query in zip(tiles, queries, strict=True)]


def make_oracle_model(finish=False):
    return LoadedModel(OracleDetector(), ModelMetadata(thresholds=Thresholds(0.0, 0.5, finish)))


def encode_labels(labels):
    return np.float32(labels / 255)[..., None]


def make_grid_labels(side_count, spacing, radius):
    """Return a label image of `side_count` x `side_count` discs, with ids from 1."""
    y, x = np.indices((side_count * spacing,) * 2)
    is_inside = np.hypot(y % spacing - spacing / 2, x % spacing - spacing / 2) <= radius
    return (y // spacing * side_count + x // spacing + 1) * is_inside


def render_nuclei(labels, brightness=900.0, extra_mask=0):
    """Return a noisy uint16 fluorescence image of the objects in `labels` and `extra_mask`."""
    signal = cv2.GaussianBlur((labels + extra_mask > 0) * np.float64(brightness), (0, 0), 1)
    return np.uint16(signal + np.random.default_rng(0).normal(300, 8, labels.shape))
