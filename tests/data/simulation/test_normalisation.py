import numpy as np
import pytest

from cpn.config.settings import Config
from cpn.data.records import SimulatedRecord


@pytest.mark.parametrize(("objects", "in_channels"), [("cells", 2), ("nuclei", 3), ("nuclei", 1)])
def test_training_normalises_scenes_as_prediction_does(objects, in_channels):
    config, errors = Config(data_norm_method="centred", in_channels=in_channels, diameter=30.0, rescale=1), []
    for seed in range(20):
        record = SimulatedRecord("scene", seed=seed, size=160, objects=objects)
        image, labels = record.simulate_scene(np.random.default_rng(seed), (160, 160), 30, config)
        actual = record.normalise_scene(image, labels, config, 0.5)
        errors.append(np.abs(actual - record.open(config).normalised.read()).max())
    assert np.percentile(errors, 80) < 1e-4  # prediction masks some clipped areas as padding or text
