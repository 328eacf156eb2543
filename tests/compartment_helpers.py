"""A colony whose cell stain shows no borders, so that only the nuclei separate its cells."""

import cv2
import numpy as np
import tifffile

SIZE = 192, 256
#: (x, y): a colony of 4 x 4 cells, then a nucleus without a stained cell.
CENTRES = np.array([*((40 + 26 * column, 50 + 26 * row) for row in range(4) for column in range(4)), (210, 60)])
#: The reporter's intensity in the nuclei and in the cytoplasm.
NUCLEAR_LEVEL, CYTOPLASMIC_LEVEL = 3000, 1000
CHANNEL_NAMES = ["actin", "DAPI", "reporter"]


def draw_discs(centres, radius, size=SIZE):
    labels = np.zeros(size, np.int32)
    for object_id, centre in enumerate(centres.tolist(), 1):
        cv2.circle(labels, centre, radius, object_id, -1)
    return labels


def _make_colony():
    is_nuclear, is_stained = draw_discs(CENTRES, 7) > 0, draw_discs(CENTRES[:-1], 19) > 0
    stains = np.stack([cv2.GaussianBlur(2000.0 * mask, (0, 0), 1) for mask in (is_stained, is_nuclear)])
    reporter = np.where(is_nuclear, NUCLEAR_LEVEL, CYTOPLASMIC_LEVEL)
    return np.uint16([*(stains + np.random.default_rng(0).normal(300, 20, stains.shape)), reporter])


#: C x H x W
COLONY = _make_colony()


def write_colony(path, pixels=COLONY):
    path.parent.mkdir(exist_ok=True)
    metadata = {"axes": "CYX", "Channel": {"Name": CHANNEL_NAMES[: len(pixels)]}}
    metadata |= {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    tifffile.imwrite(path, pixels, photometric="minisblack", ome=True, metadata=metadata)
    return path


def assert_one_cell_per_nucleus(labels, nuclei, centres=CENTRES):
    x, y = centres.T
    assert np.array_equal(nuclei[y, x], labels[y, x])
    assert len(set(labels[y, x].tolist()) - {0}) == len(centres) == len(np.unique(nuclei)) - 1
    assert np.array_equal(nuclei[nuclei > 0], labels[nuclei > 0])
