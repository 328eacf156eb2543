"""Separate objects that share an id are counted apart."""

import numpy as np
import pytest
from skimage.segmentation import expand_labels

import cpn

Y, X = np.indices((400, 400))
LABELS = (1 + Y // 20 * 20 + X // 20) * (np.hypot(Y % 20 - 10, X % 20 - 10) < 6)
IMAGE = np.random.default_rng(0).normal(100, 5, LABELS.shape)
PALETTE = np.random.default_rng(0).integers(40, 256, (13, 3), np.uint8)
EXPORTS = {
    "scaled": np.ceil(LABELS * (255 / 400)).astype(np.uint8),
    "clipped": LABELS.clip(0, 255).astype(np.uint8),
    "wrapped": np.where(LABELS > 255, LABELS - 255, LABELS).astype(np.uint8),
    "palette": PALETTE[LABELS % 13] * (LABELS > 0)[..., None],
    "one reused id": np.where(LABELS == 400, 7, LABELS),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_objects_are_separated(name):
    measured = cpn.measure(IMAGE, EXPORTS[name])
    assert measured.table["area"].tolist() == [(LABELS == 1).sum()] * 400
    assert measured.warnings[0].startswith("shared ids")
    assert len(cpn.measure(IMAGE, EXPORTS[name], split_labels=False).scores) < 400


def test_touching_parents_and_volumes_are_separated():
    cells = expand_labels(EXPORTS["wrapped"], 20)
    assert cpn.measure(IMAGE, LABELS, parents=cells).parents["count"].tolist() == [1] * 400
    for name in ("wrapped", "one reused id"):
        table = cpn.measure(np.stack([IMAGE] * 3), np.stack([EXPORTS[name]] * 3), z="stitch").table
        assert table["extent_z"].tolist() == [3] * 400


def test_covered_object_fragment_and_branches_keep_their_id():
    labels = np.zeros((2, 400, 400), np.uint16)
    labels[:, 10:30, 10:90], labels[:, :60, 46:54], labels[:, 300:303, 300:303] = 1, 2, 2
    for index in range(3, 12):
        labels[:, 100:140, 30 * index : 30 * index + 20] = index
    assert np.array_equal(cpn.measure(IMAGE, labels[0]).labels, labels[0])
    labels[1, 115:125] = 0
    assert np.array_equal(cpn.measure(np.stack([IMAGE] * 2), labels, z="stitch").labels, labels)
