import os
import pickle
import shutil
import signal

import numpy as np
import pytest
import torch
from helpers import write_pairs

from cpn import Config
from cpn.data.cache import ExampleCache
from cpn.data.records import UserRecord
from cpn.data.synthetic import synthetic_cells
from cpn.distributed.communicator import get_communicator
from cpn.training.plan import gather_data
from cpn.transforms.normalisation import NormalisedPlane


def write_records(directory, count):
    return gather_data(write_pairs(directory, count), Config(val_fraction=0)).records


def read_through_cache(cache, record):
    example = cache.open(record)
    arrays = example.normalised.read(), example.labels.read()
    cache.store_example(record, example)
    return arrays


def test_entries_of_a_killed_worker_stay_readable_and_leave_no_file(tmp_path):
    records = write_records(tmp_path / "data", 3)
    expected = [read_through_cache(ExampleCache(Config(), []), record) for record in records]
    cache = ExampleCache(Config(), records)
    if (worker := os.fork()) == 0:
        try:
            for record in records:
                read_through_cache(cache, record)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(worker, 0)
    shutil.rmtree(tmp_path / "data")
    for reader in (cache, pickle.loads(pickle.dumps(cache))):
        np.testing.assert_equal([read_through_cache(reader, record) for record in records], expected)
    assert os.stat(cache.memory.address.path).st_nlink == 0


def test_cache_gb_bounds_the_memory_and_the_rest_is_decoded_again(tmp_path):
    records = write_records(tmp_path, 8)
    cache = ExampleCache(Config(cache_gb=2**-14), records)
    first, second = ([read_through_cache(cache, record) for record in records] for _ in range(2))
    np.testing.assert_equal(first, second)
    assert 0 < cache.memory.used_bytes <= 2**16 and cache.memory.get(7) is None


@pytest.mark.parametrize("container_type", ["list", "views", "copies", "tensors"])
def test_a_users_item_is_measured_once_and_again_when_it_changes(container_type, monkeypatch):
    images, labels = (np.stack([part]).astype(np.int32) for part in synthetic_cells(0, 200)[:2])

    class Items:
        def __getitem__(self, index):
            return [part[index].copy() if container_type == "copies" else part[index] for part in (images, labels)]

    items = {"list": [(images[0], labels[0])], "tensors": [(torch.from_numpy(images[0]), labels[0])]}.get(
        container_type, Items()
    )
    record, measured, measure = UserRecord("item", items=items, index=0), [], NormalisedPlane.from_image
    monkeypatch.setattr(NormalisedPlane, "from_image", lambda *arguments: (measured.append(1), measure(*arguments))[1])
    cache = ExampleCache(Config(), [record])
    first = read_through_cache(cache, record)
    np.testing.assert_equal(read_through_cache(cache, record), first)
    assert len(measured) == 1
    images *= 3
    labels[:] = labels[:, ::-1]
    pixels, ids = read_through_cache(cache, record)
    np.testing.assert_allclose(pixels, first[0], atol=1e-6)
    np.testing.assert_array_equal(ids[..., 0], labels[0])


def decode_one_record_per_rank(records):
    communicator = get_communicator()
    cache = ExampleCache(Config(), records, communicator)
    read_through_cache(cache, records[communicator.rank])
    communicator.all_gather(None)
    stored = [slot for slot in range(len(records)) if cache.memory.get(slot) is not None]
    communicator.all_gather(None)
    return stored, list(communicator.node_ranks)


@pytest.mark.slow
def test_ranks_of_a_node_share_the_cache(tmp_path, ranks):
    for stored, neighbours in ranks(3).run(decode_one_record_per_rank, write_records(tmp_path, 3)):
        assert stored == neighbours == [0, 1, 2]
