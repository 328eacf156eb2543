"""Results built without a network, and a pretrained fixture model."""

import cv2
import numpy as np
import tifffile
from released import FIXTURES_89B3B2C

from cpn.data.synthetic import synthetic_cells
from cpn.io.images.stack import Stack
from cpn.measurement.object_store import ObjectStore, ResultPlane
from cpn.measurement.objects import Objects
from cpn.measurement.options import Options
from cpn.measurement.result import Result
from cpn.ops.boxes import compute_bounding_boxes

MODEL = FIXTURES_89B3B2C / "model.pt"


def make_store(contours, size, classes=None):
    """Create an object store in which earlier contours cover later ones."""
    contours, count = np.float32(contours), len(contours)
    weights = np.linspace(1, 0.5, count, dtype=np.float32)
    classes = np.ones(count, np.int32) if classes is None else np.int32(classes)
    store = ObjectStore(size, contours.shape[1])
    store.add(
        Objects(contours, compute_bounding_boxes(contours), weights, classes, np.zeros((count, 4), np.float32), weights)
    )
    store.suppress_duplicates(1.0)
    store.filter_by_area(0, None)
    return store


def trace_masks(masks):
    """Return contours through the centres of the masks' border pixels."""
    contours_per_mask = (
        cv2.findContours(np.uint8(mask), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0] for mask in masks
    )
    longest_contours = [max(contours, key=len)[:, 0] for contours in contours_per_mask]
    return [contour[np.arange(256) * len(contour) // 256] for contour in longest_contours]


def make_result(image, store, class_names=()):
    planes = {(0, 0): ResultPlane(0, 0, store, np.arange(len(store)))}
    return Result(Stack(image.planes), planes, np.arange(1, len(store) + 1), Options(), class_names)


def write_images(directory, *names, seed=0, size=96):
    directory.mkdir(parents=True, exist_ok=True)
    for index, name in enumerate(names, seed):
        tifffile.imwrite(directory / name, synthetic_cells(index, size)[0])
    return directory


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
