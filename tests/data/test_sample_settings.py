"""The effect of the crop and intensity settings on a sample."""

import numpy as np
import pytest
from helpers import make_disc

from cpn import Config
from cpn.config.settings import resolve_config
from cpn.data.records import UserRecord
from cpn.data.sampling import make_sample

LABELS = make_disc(64, 32, 32, 10) * 1
IMAGE = (np.add.outer(np.arange(64), 2 * np.arange(64)) + 50 * LABELS).astype(np.uint8)


def draw_samples(count=12, **settings):
    config = resolve_config(Config(**{"crop_size": [64, 64], "in_channels": 1, "aug_plan": None} | settings))
    example = UserRecord("disc", items=[(IMAGE, LABELS)], index=0).open(config)
    return [make_sample(example, config, config.crop_shape, np.random.default_rng(seed)) for seed in range(count)]


def test_without_a_plan_a_crop_is_the_image_itself():
    for sample in draw_samples(data_norm_method="cstm"):
        np.testing.assert_allclose(sample["image"][..., 0], IMAGE / 255, atol=2**-14)
    for plan in ("mild", "strong"):
        assert len({sample["image"].tobytes() for sample in draw_samples(aug_plan=plan)}) == 12


def test_rand_mix_blends_the_two_methods_anew_for_each_crop():
    provided, custom = (draw_samples(1, data_norm_method=method)[0]["image"] for method in ("prov", "cstm"))
    blend_weights = []
    for sample in draw_samples(data_norm_method="rand-mix"):
        blend_weights.append((sample["image"] - custom).sum() / (provided - custom).sum())
        np.testing.assert_allclose(
            sample["image"], blend_weights[-1] * provided + (1 - blend_weights[-1]) * custom, atol=1e-4
        )
    assert 0 <= min(blend_weights) < 0.3 and 0.7 < max(blend_weights) <= 1


def test_bg_fg_dists_are_the_depths_where_background_ends_and_foreground_starts():
    classes = draw_samples(1, bg_fg_dists=[0.2, 0.6])[0]["classes"]
    radii = [np.sqrt(area / np.pi) for area in ((classes != 0).sum(), (classes > 0).sum())]
    assert radii == pytest.approx([8.4, 4.2], abs=0.7)


def test_dyn_resize_aspect_std_makes_a_disc_an_ellipse():
    def measure_log_aspects(deviation):
        resized = {"dyn_resize_min": 18, "dyn_resize_max": 24, "dyn_resize_probability": 1}
        harmonics = [sample["fourier"][0, 0] for sample in draw_samples(30, dyn_resize_aspect_std=deviation, **resized)]
        return np.log([np.hypot(*first[:2]) / np.hypot(*first[2:]) for first in harmonics])

    assert measure_log_aspects(0).std() < 0.04 and measure_log_aspects(0.3).std() == pytest.approx(0.3, abs=0.1)
