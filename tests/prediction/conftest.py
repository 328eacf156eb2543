import pytest
from result_helpers import MODEL, write_images

import cpn


@pytest.fixture(scope="session")
def predictor():
    return cpn.Predictor(MODEL)


@pytest.fixture
def images(tmp_path):
    return write_images(tmp_path / "in", "a.tif", "b.tif")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
