import h5py
import numpy as np
import pytest
from helpers import make_disc

from cpn import Config
from cpn.config.settings import resolve_config
from cpn.data.cache import ExampleCache
from cpn.data.records import Record, UserRecord
from cpn.data.sampling import RecordSampler, SampleGenerator, make_sample
from cpn.data.splits import find_sources


def write_pseudo_labels(path, circles, scores):
    """Write circles (x, y, radius) whose brightness in the image equals their uncertainty."""
    angles = np.linspace(0, 2 * np.pi, 64)
    shades = np.linspace(0.3, 1, len(circles))
    with h5py.File(path, "w") as file:
        file["image"] = np.max(
            [255 * shade * make_disc(96, y, x, r + 4) for (x, y, r), shade in zip(circles, shades, strict=True)], 0
        ).astype(np.uint8)
        file["contours"] = [np.stack([x + r * np.cos(angles), y + r * np.sin(angles)], 1) for x, y, r in circles]
        file["scores"], file["uncertainty"], file["score_maps"] = (
            scores,
            np.repeat(shades[:, None], 4, 1),
            np.zeros((96, 96)),
        )


def test_a_sample_depends_only_on_seed_epoch_and_position():
    config = Config(
        data="synthetic", crop_size=[48, 64], dyn_resize_max=40, dyn_resize_probability=0.5, data_norm_method="rand-mix"
    )

    def make_sample_generator(seed, cache_gb):
        resolved, (source,) = resolve_config(config, 1, {"cache_gb": cache_gb}), find_sources(None, config)[0]
        return SampleGenerator(
            resolved, (24, 32), RecordSampler([source], seed, True, 4, 9), ExampleCache(resolved, source.records)
        )

    positions = [(epoch, position) for epoch in range(3) for position in range(8)]
    cached, uncached = make_sample_generator(0, 2**-10), make_sample_generator(0, 0)
    for epoch_position in positions:
        cached(*epoch_position)
    forward, backward = (
        [cached(*epoch_position) for epoch_position in positions],
        [uncached(*epoch_position) for epoch_position in reversed(positions)],
    )
    np.testing.assert_equal(forward, backward[::-1])
    assert len({sample["image"].tobytes() for sample in [*forward, make_sample_generator(1, 0)(0, 0)]}) == 25
    assert 0 < cached.cache.memory.used_bytes <= 2**20 and uncached.cache.memory.used_bytes == 0


def test_scores_and_uncertainties_follow_their_objects_through_every_transform(tmp_path):
    write_pseudo_labels(
        path := tmp_path / "p.h5", [(20, 20, 9), (70, 25, 12), (30, 70, 10), (70, 70, 14)], [0.95, 0.2, 0.95, 0.2]
    )
    config = resolve_config(
        Config(crop_size=[64, 48], dyn_resize_min=12, dyn_resize_max=50, dyn_resize_probability=0.7, in_channels=1)
    )
    example, checked = Record("pseudo", str(path)).open(config), 0
    shades = example.normalised.read()[[20, 25, 70, 70], [20, 70, 30, 70], 0]
    for seed in range(40):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("cpn.data.sampling.augment_sample", lambda image, labels, *_: (image, labels))
            sample = make_sample(example, config, (64, 48), np.random.default_rng(seed))
        pixels = sample["pixels"][sample["valid"]]
        owners = abs(sample["image"].ravel()[pixels, None] - shades).argmin(1)
        matches = np.isclose(sample["teacher_uncertainty"][sample["valid"], 0], np.linspace(0.3, 1, 4)[owners])
        assert matches.all() and (sample["classes"].ravel()[pixels] == np.where(owners % 2, -1, 1)).all()
        checked += len(pixels)
    assert checked > 1000


def test_overlapping_pseudo_labels_keep_their_whole_contour(tmp_path):
    write_pseudo_labels(path := tmp_path / "p.h5", [(40, 48, 15), (60, 48, 15)], [1, 1])
    config = resolve_config(Config(crop_size=[96, 96], aug_plan=None))
    sample = make_sample(Record("pseudo", str(path)).open(config), config, (96, 96), np.random.default_rng(0))
    np.testing.assert_allclose(np.unique(sample["locations"][sample["valid"]], axis=0), [[40, 48], [60, 48]], atol=0.3)
    assert sample["classes"][48, 50] == -1


def test_rescaled_objects_stay_within_the_sizes():
    labels = make_disc(200, 100, 100, 10) * 1
    config = resolve_config(
        Config(crop_size=[512, 512], dyn_resize_min=14, dyn_resize_max=40, dyn_resize_probability=0.5)
    )
    example = UserRecord("disc", items=[(labels, labels)], index=0).open(config)
    sizes = np.array(
        [
            2 * np.hypot(*make_sample(example, config, (256, 256), np.random.default_rng(i))["fourier"][0, 0, :2]) + 1
            for i in range(40)
        ]
    )
    assert 12.5 < sizes.min() < 18 and 32 < sizes.max() < 41.5 and 10 < (abs(sizes - np.median(sizes)) < 0.2).sum() < 30
