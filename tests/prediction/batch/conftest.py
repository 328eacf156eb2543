import numpy as np
import pytest
import tifffile

import cpn


@pytest.fixture(scope="session")
def nuclei():
    return cpn.Predictor("nuclei", "cpu", scale=1, tile=64, overlap=16)


@pytest.fixture
def write_field():
    def write(path, brightness=1000, centres=((32, 32),)):
        """Write an image whose nuclei have the mean `brightness`, which identifies their table rows."""
        y, x = np.mgrid[:64, :64]
        inside = sum((y - cy) ** 2 + (x - cx) ** 2 <= 100 for cy, cx in centres)
        path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, np.uint16(brightness * inside + np.random.default_rng(0).normal(100, 5, (64, 64))))
        return path

    return write
