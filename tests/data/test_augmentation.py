"""The intensity transforms of the augmentation plans."""

import numpy as np
import pytest

from cpn import Config
from cpn.data.augmentation import augment_sample, augment_tissue
from cpn.data.synthetic import synthetic_cells


def augment_repeatedly(image, labels, count, is_photograph=False, **settings):
    config = Config(in_channels=max(image.shape[2], 3), **settings)
    rngs = map(np.random.default_rng, range(count))
    return [augment_sample(image.copy(), labels[..., None], is_photograph, config, rng) for rng in rngs]


@pytest.mark.parametrize("method", ["oriented", "centred"])
@pytest.mark.parametrize("channels", [1, 2, 3, 5])
def test_the_strong_plan_changes_most_crops_and_keeps_their_objects_visible(channels, method):
    labels = synthetic_cells(0, 64)[1]
    image = (0.5 + np.float32(0.25) * (labels > 0))[..., None].repeat(channels, 2).astype(np.float32)
    results = [
        output for output, _ in augment_repeatedly(image, labels, 100, aug_plan="strong", data_norm_method=method)
    ]
    assert all(output.dtype == np.float32 and 0 <= output.min() <= output.max() <= 1 for output in results)
    assert sum(abs(output[..., :1] - image[..., :1]).mean() > 0.005 for output in results) > 60
    assert sum(abs(output[labels > 0].mean() - output[labels == 0].mean()) > 0.05 for output in results) > 90


@pytest.mark.parametrize("method", ["oriented", "centred"])
@pytest.mark.parametrize("plan", ["mild", "strong", "tissue"])
def test_a_marker_stays_in_its_channel_unless_the_channels_are_the_colours_of_a_photograph(plan, method):
    labels = (np.indices((48, 48)).sum(0) // 4 % 2).astype(np.int64)
    image = np.full((48, 48, 3), 0.5, np.float32)
    image[labels > 0, 0] = 0.8

    def count_leaks(is_photograph):
        results = augment_repeatedly(image, labels, 200, is_photograph, aug_plan=plan, data_norm_method=method)
        steps = [abs(np.median(output[labels > 0], 0) - np.median(output[labels == 0], 0)) for output, _ in results]
        return sum(step[-1] > 0.04 or len(step) != 3 for step in steps)

    # The tissue plan paints chromatin into the objects of all channels, which is no leak.
    assert count_leaks(False) <= (40 if (plan, method) == ("tissue", "oriented") else 0) < count_leaks(True)


def test_artifacts_change_labels_only_under_padding():
    labels = synthetic_cells(0, 96)[1]
    image = (0.5 + np.float32(0.2) * (labels > 0))[..., None].astype(np.float32)
    results = augment_repeatedly(image, labels, 300, aug_plan="strong", data_norm_method="centred")
    padded = [
        (output, new_labels[..., 0] != labels) for output, new_labels in results if (new_labels[..., 0] != labels).any()
    ]
    assert 2 < len(padded) < 30 and all((output[padded_mask] == 0.5).all() for output, padded_mask in padded)
    assert 5 < sum(abs(output - 0.5).max() > 0.44 for output, _ in results) < 60


def test_the_tissue_plan_shows_some_crops_as_sections_in_which_nuclei_hold_the_most_haematoxylin():
    labels = synthetic_cells(0, 64)[1]
    image = (labels > 0)[..., None] * np.float32(0.6)
    sections = 0
    for seed in range(60):
        output = augment_tissue(image, labels, 3, False, np.random.default_rng(seed))
        assert output.dtype == np.float32 and 0 <= output.min() <= output.max() <= 1
        if np.random.default_rng(seed).random() < 0.4:
            sections += 1
            assert output.shape == (64, 64, 3) and output[labels == 0, 1].std() > 0.02
            assert abs(output[labels > 0, 0].mean() - output[labels == 0, 0].mean()) > 0.1
    assert sections > 10
    assert augment_tissue(image, labels * 0, 3, False, np.random.default_rng(2)).shape == (64, 64, 3)


def test_the_tissue_plan_never_shows_sparse_fluorescence_dark_on_bright():
    labels = np.pad(np.ones((12, 12), int), 18)
    image = labels[..., None] * np.float32(0.6)
    for seed in range(100):
        output = augment_tissue(image, labels, 1, False, np.random.default_rng(seed))
        assert output[labels > 0].mean() > output[labels == 0].mean()
