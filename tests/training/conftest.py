import pytest
from helpers import TINY_CONFIG

import cpn


@pytest.fixture
def train(tmp_path):
    def run_training(name="run", workers=0, options=(), **overrides):
        return cpn.train(
            TINY_CONFIG | overrides, output_path=tmp_path, name=name, workers=workers, **dict(options)
        ).folder

    return run_training
