"""Small annotated images, and writers for the formats of annotation tools."""

import json

import h5py
import numpy as np
import roifile
from helpers import make_disc
from PIL import Image

from cpn.ops.polygons import Polygons
from cpn.ops.raster import LocalMask, trace_polygons
from cpn.ops.windows import Window

SIZE = (30, 44)
#: The first two overlap.
OBJECTS = [make_disc(44, y, x, r)[:30] for y, x, r in ((10, 10, 6), (12, 18, 6), (22, 36, 4))]


def write_source(directory, name="im.1.png", intensity=90):
    directory.mkdir(exist_ok=True)
    Image.fromarray(np.sum(OBJECTS, 0).astype(np.uint8) * intensity).save(directory / name)
    return directory


def fill_rings(rings, size):
    return Polygons([rings or [np.zeros((1, 2))]]).fill_mask(0, Window.from_size(size))


def expand_mask(mask, size):
    full_mask = np.zeros(size, bool)
    full_mask[mask.slices] = mask.pixels
    return full_mask


def encode_runs(mask, order):
    """Return the zero-based start and the length of each run of `mask`."""
    edges = np.flatnonzero(np.diff(np.pad(mask.ravel(order), 1))).reshape(-1, 2)
    return edges[:, 0], edges[:, 1] - edges[:, 0]


def encode_coco_counts(mask):
    return np.diff([0, *np.column_stack(encode_runs(mask, "F")).cumsum(1).ravel(), mask.size]).tolist()


def trace_ring(mask):
    return trace_polygons(LocalMask(mask))[0][0]


def make_square(left, top, side=8):
    return np.array([[0, 0], [side, 0], [side, side], [0, side]]) + np.array([left, top])


def make_feature(points, name="", class_name="", **plane):
    geometry = {"type": "Polygon", "coordinates": [np.asarray(points).tolist()]} | ({"plane": plane} if plane else {})
    return {
        "type": "Feature",
        "geometry": geometry,
        "properties": {"name": name, "classification": {"name": class_name}},
    }


def write_geojson(path, features):
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def make_roi(points, name="", **fields):
    roi = roifile.ImagejRoi.frompoints(points, name=name)
    vars(roi).update(fields)
    return roi


def write_rois(path, rois):
    roifile.roiwrite(path, rois, name=[str(index) for index in range(len(rois))], mode="w")
    return path


def make_coco_dataset(file_name, annotations, categories=("cell",), size=SIZE):
    """Build a COCO data set. Each of `annotations` is a dictionary with at least a segmentation."""
    return {
        "images": [{"id": 5, "file_name": file_name, "height": size[0], "width": size[1]}],
        "categories": [{"id": index, "name": name} for index, name in enumerate(categories, 1)],
        "annotations": [{"id": i, "image_id": 5, "category_id": 1} | fields for i, fields in enumerate(annotations)],
    }


def split_into_masks(labels):
    return [(labels == label_id).any(2) for label_id in np.unique(labels[labels > 0])]


def read_prepared(path):
    """Read the datasets of an H5 file, or of the only one in a directory, with the labels as H x W x layers."""
    (path,) = path.glob("*.h5") if path.is_dir() else [path]
    with h5py.File(path) as file:
        return {name: file[name][()] for name in file} | {"labels": np.atleast_3d(file["labels"][()])}


def snapshot_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
