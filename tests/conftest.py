import os
import signal
from functools import cache
from pathlib import Path

# The thread count affects rounding, and runs in different processes are compared bit for bit.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
from helpers import LONG_CONFIG, TINY_CONFIG, RankPool, write_schedule
from hypothesis import settings

import cpn
from cpn.cli.main import main
from cpn.distributed import signals

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run only the tests marked gpu, with the GPUs visible")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and runs only with --gpu")
    config.addinivalue_line("markers", "slow: a test or a module that takes more than about ten seconds")
    if not config.getoption("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or two ranks would ask NCCL for the same GPU


def pytest_collection_modifyitems(config, items):
    if config.getoption("gpu"):
        config.hook.pytest_deselected(items=[item for item in items if not item.get_closest_marker("gpu")])
        items[:] = [item for item in items if item.get_closest_marker("gpu")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU and pytest --gpu")


@pytest.fixture(autouse=True)
def _check_signal_handlers():
    """Check that the signal handlers are restored. `main` keeps its handlers until exit, which would disable Ctrl-C."""
    yield
    assert signal.getsignal(signal.SIGTERM) is not signals._record_signal, (
        "call main through `cli`, or in signals.defer_signals()"
    )


@pytest.fixture
def cli(capsys):
    """Run the command in this process and return its stdout, or its stderr if the expected `status` is not 0."""

    def run_cli(*arguments, status=0):
        capsys.readouterr()
        with signals.defer_signals():
            actual_status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert actual_status == status, out + err
        assert "Traceback" not in err
        return err or out if status else out

    return run_cli


@pytest.fixture
def cli_stderr(capsys):
    """Like `cli`, but returns the stderr of a successful command, which holds its warnings."""

    def run_cli(*arguments):
        capsys.readouterr()
        with signals.defer_signals():
            assert main([str(argument) for argument in arguments]) == 0
        return capsys.readouterr().err

    return run_cli


@pytest.fixture
def samples():
    if "CPN_SAMPLES" not in os.environ:
        pytest.skip("set CPN_SAMPLES to the directory of sample formats")
    return Path(os.environ["CPN_SAMPLES"])


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The run directory of a small model trained on synthetic cells."""
    config = cpn.Schedule.load("schedule.json")[3].dump_explicit() | {"seed": 0, "epochs": 2, "steps_per_epoch": 70}
    config |= {"uncertainty_head": True, "uncertainty_nms": True, "tweaks": {"BatchNorm2d": {"momentum": 0.2}}}
    return cpn.train(config, output_path=tmp_path_factory.mktemp("trained"), name="run").folder


@pytest.fixture(scope="session")
def ranks():
    """A factory of rank pools: `ranks(2).run(function, *arguments)`. See `helpers.RankPool`."""
    pools = []

    @cache
    def get_pool(size):
        pools.append(RankPool(size))
        return pools[-1]

    yield get_pool
    for pool in pools:
        pool.close()


@pytest.fixture
def tiny(tmp_path):
    return write_schedule(tmp_path / "tiny.json", TINY_CONFIG)


@pytest.fixture
def long(tmp_path):
    return write_schedule(tmp_path / "long.json", LONG_CONFIG)
