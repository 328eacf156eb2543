import pytest
from helpers import LONG_CONFIG

import cpn


def train_long(output):
    return cpn.train(LONG_CONFIG, output_path=output, name="uninterrupted").folder


@pytest.fixture(scope="session")
def uninterrupted_run(ranks, tmp_path_factory):
    """An uninterrupted run of `LONG_CONFIG` on two ranks."""
    return ranks(2).run(train_long, tmp_path_factory.mktemp("uninterrupted"))[0]
