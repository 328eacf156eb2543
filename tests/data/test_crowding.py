"""Copies of a crop's objects in its gaps."""

import numpy as np
import pytest

from cpn.data.augmentation import add_object_copies


@pytest.mark.parametrize("seed", range(20))
def test_copies_are_nearly_complete_match_their_source_and_occlude_nothing(seed):
    labels = np.zeros((48, 64, 1), np.int64)
    labels[10:20, 10:20], labels[:6, 30:40], labels[25:35, 48:56], labels[:, 56:] = 7, 9, 11, -1
    image = np.float32(0.5) * (labels == 7) + np.float32(1) * (labels > 7)
    new_image, new_labels = add_object_copies(image, labels, np.random.default_rng(seed))
    assert new_image.dtype == np.float32
    assert (new_labels == labels)[labels != 0].all() and (new_image == image)[labels != 0].all()
    for label in np.unique(new_labels[labels == 0])[1:]:  # only 7 is whole
        assert 80 <= (new_labels == label).sum() <= 100
        assert new_image[new_labels == label] == pytest.approx(0.5)


def test_crops_gain_objects_and_empty_ones_stay_empty():
    labels = np.pad(np.ones((8, 8, 1), np.int64), ((20, 20), (20, 20), (0, 0)))
    image, rng = labels.astype(np.float32), np.random.default_rng(0)
    assert np.mean([len(np.unique(add_object_copies(image, labels, rng)[1])) - 1 for _ in range(20)]) > 3
    assert not add_object_copies(image * 0, labels * 0, rng)[1].any()
