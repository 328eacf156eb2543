"""The position, scale and rotation of a crop."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import make_disc
from hypothesis import given
from hypothesis import strategies as st

import cpn
from cpn.config.settings import resolve_config
from cpn.data.records import UserRecord, measure_object_sizes
from cpn.data.sampling import draw_crop


def open_example(image, labels, config):
    return UserRecord("item", items=[(image, labels)], index=0).open(config)


@given(st.integers(0, 10**6), st.sampled_from([0.5, 0.8, 1.0, 1.7]), st.integers(20, 150), st.integers(20, 150))
def test_an_image_and_its_labels_stay_aligned(seed, rescale, height, width):
    labels = make_disc(150, height // 2, width // 2, 9)[:height, :width] * 7
    config = resolve_config(cpn.Config(crop_size=[48, 64], rescale=rescale, aug_plan="strong", split_labels=False))
    example = open_example(labels.astype(np.float32), labels, config)
    crop = replace(draw_crop(example, config, np.random.default_rng(seed)), blur=0)
    image, (warped, outside) = (
        crop.transform_image(example.image.read(crop.window)),
        crop.transform_labels(example.labels.read(crop.window)),
    )
    assert (
        image.shape == warped.shape == (48, 64, 1) and ((warped[..., 0] == -1) == outside).all() and not outside.all()
    )
    assert (image[warped == 7] > 3.2).all() and (image[warped == 0] < 3.8).all()


@given(st.integers(0, 10**6))
def test_transposes_and_flips_preserve_values(seed):
    image = np.arange(70 * 90, dtype=np.float32).reshape(70, 90)
    config = resolve_config(cpn.Config(crop_size=[32, 48], split_labels=False))
    example = open_example(image, image.astype(int), config)
    crop = draw_crop(example, config, np.random.default_rng(seed))
    labels = crop.transform_labels(example.labels.read(crop.window))[0]
    assert (crop.transform_image(example.image.read(crop.window)) == labels).all() and len(np.unique(labels)) == 32 * 48


@pytest.mark.parametrize(("radius", "diameter"), [(5, 20), (11, 22), (14, 28), (40, 24), (3, 12)])
def test_each_image_is_scaled_to_the_diameter_unless_it_is_near_or_would_be_enlarged_too_much(radius, diameter):
    labels = make_disc(100, 50, 50, radius) * 3
    config = resolve_config(cpn.Config(diameter=24, crop_size=[200, 200], aug_plan=None, split_labels=False))
    example = open_example(labels, labels, config)
    crop = draw_crop(example, config, np.random.default_rng(0))
    assert measure_object_sizes(crop.transform_labels(example.labels.read(crop.window))[0]).diameter == pytest.approx(
        diameter, abs=1
    )


def test_more_tries_give_more_crops_with_an_object_and_still_some_without():
    labels = make_disc(128, 64, 64, 14) * 3

    def measure_nonempty_fraction(tries):
        config = resolve_config(cpn.Config(crop_tries=tries, crop_size=[32, 32], split_labels=False))
        example = open_example(labels, labels, config)
        crops = [draw_crop(example, config, np.random.default_rng(seed)) for seed in range(200)]
        return np.mean([example.labels.read(crop.window).any() for crop in crops])

    assert measure_nonempty_fraction(1) + 0.15 < measure_nonempty_fraction(3) < 0.9
