"""Simulated sources, and the crops that train a size head."""

import numpy as np
import pytest

from cpn import Config, InputError
from cpn.config.settings import resolve_config
from cpn.data.cache import ExampleCache
from cpn.data.sampling import RecordSampler, SampleGenerator
from cpn.training.plan import gather_data


def create_samples(source, **settings):
    config = Config(data=[source], val_fraction=0, crop_size=[64, 64], pixel_head=True, **settings)
    resolved, data = resolve_config(config, 1), gather_data(None, config)
    return SampleGenerator(
        resolved, (32, 32), RecordSampler(data.train, 0, True, 4, 100), ExampleCache(resolved, data.records)
    )


@pytest.mark.parametrize("objects", ["cells", "nuclei"])
@pytest.mark.parametrize(("in_channels", "method"), [(1, "centred"), (2, "centred"), (3, "centred"), (3, "prov")])
def test_each_simulated_sample_is_a_new_scene_and_a_function_of_its_position(objects, in_channels, method):
    source = {"kind": "simulated", "objects": objects, "images": 1}
    samples = create_samples(source, in_channels=in_channels, data_norm_method=method, aug_plan="strong")
    forward = [samples(0, position) for position in range(12)]
    np.testing.assert_equal(forward, [samples(0, position) for position in reversed(range(12))][::-1])
    assert {sample["image"].shape for sample in forward} == {(64, 64, in_channels)}
    assert len({sample["flows"].tobytes() for sample in forward}) > 8


def test_a_missing_nuclear_channel_is_neutral():
    samples = create_samples({"kind": "simulated"}, in_channels=2, data_norm_method="centred", aug_plan=None)
    missing = [(samples(0, position)["image"][..., 1] == 0.5).all() for position in range(30)]
    assert 10 < sum(missing) < 28


def test_simulated_objects_have_no_classes():
    with pytest.raises(InputError, match="no classes"):
        create_samples({"kind": "simulated"}, classes=3)(0, 0)


def test_size_targets_match_the_crop_diameter_over_a_wide_range():
    samples = create_samples(
        {"kind": "synthetic", "images": 2, "size": 256}, size_head=True, diameter=16, aug_plan="strong"
    )
    crops = [samples(0, position) for position in range(150)]
    diameters = np.array([sample["diameter"] for sample in crops])
    assert diameters.min() < 8 and diameters.max() > 80 and 13 < np.median(diameters) < 19
    for sample in crops:
        assert (sample["cover"] < 0).all() == (not 16 / 2.5 < sample["diameter"] < 16 * 2.5)
    labelled_crops = [sample for sample in crops if sample["valid"].any()]
    radii = [np.median(np.linalg.norm(sample["fourier"][sample["valid"], 0], axis=1)) for sample in labelled_crops]
    assert np.corrcoef(radii, [sample["diameter"] for sample in labelled_crops])[0, 1] > 0.7
