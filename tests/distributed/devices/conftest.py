import pytest
import torch
from helpers import RankPool


def install_gpu():
    import fake_gpu

    fake_gpu.install_fake_gpu()


def _start_gpu_ranks(size):
    if torch.version.cuda is None:
        pytest.skip("the fake GPU needs a build of torch for CUDA")
    pool = RankPool(size, first_call=install_gpu)
    yield pool
    pool.close()


@pytest.fixture(scope="package")
def gpu():
    """`gpu.run(function, *arguments)` calls `function` in a process that has a fake GPU."""
    yield from _start_gpu_ranks(1)


@pytest.fixture(scope="package")
def two_gpus():
    yield from _start_gpu_ranks(2)
