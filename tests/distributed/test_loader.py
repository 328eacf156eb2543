"""The lifetime of loader workers, and the messages for their failures."""

import gc
import multiprocessing
import os
import shutil
import signal
import time

import pytest
import torch
from helpers import TINY_CONFIG

import cpn
from cpn.data import loader
from cpn.distributed import process_group
from cpn.distributed.communicator import Communicator, get_communicator
from cpn.distributed.devices import Placement


def test_workers_fork_before_the_process_group_and_end_with_the_run(tmp_path, monkeypatch):
    existing_children, workers = set(multiprocessing.active_children()), []
    open_process_group = process_group.open_process_group

    def record_workers(*arguments):
        workers.extend(set(multiprocessing.active_children()) - existing_children)
        return open_process_group(*arguments)

    monkeypatch.setattr(process_group, "open_process_group", record_workers)
    cpn.train(TINY_CONFIG | {"epochs": 1}, output_path=tmp_path, workers=2)
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_a_worker_frees_nothing_that_it_inherited(tmp_path, monkeypatch):
    """The garbage of an earlier run on a GPU holds tensors and events, which a forked process cannot free."""

    class Garbage:
        def __del__(self):
            (tmp_path / "freed").touch()

    inherited, collate = [Garbage()], loader.collate_samples
    inherited[0].cycle = inherited[0]

    def collect_and_collate(samples):
        inherited.clear()
        gc.collect()
        return collate(samples)

    monkeypatch.setattr(loader, "collate_samples", collect_and_collate)
    cpn.train(TINY_CONFIG | {"epochs": 1, "steps_per_epoch": 1}, output_path=tmp_path, workers=1)
    assert not (tmp_path / "freed").exists()


def test_insufficient_shared_memory_is_detected_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(2**16, 0, 2**16))
    with pytest.raises(cpn.RunError, match="--shm-size"):
        cpn.train(TINY_CONFIG, output_path=tmp_path, workers=2)


@pytest.mark.parametrize(
    ("signal_number", "message"), [(signal.SIGBUS, "--shm-size"), (signal.SIGKILL, "lack of memory")]
)
def test_worker_crash_reports_the_remedy(tmp_path, monkeypatch, signal_number, message):
    monkeypatch.setattr(loader, "collate_samples", lambda _: (time.sleep(0.3), os.kill(os.getpid(), signal_number)))
    with pytest.raises(cpn.RunError, match=message):
        cpn.train(TINY_CONFIG, output_path=tmp_path, workers=1)


def check_starvation_on_last_rank(wait_seconds):
    world = get_communicator()
    local_wait_seconds = wait_seconds if world.rank == world.size - 1 else 0
    return loader.warn_if_data_bound(
        world, Placement(torch.device("cpu"), "gloo", 1, 0, cores=1), local_wait_seconds, 10
    )


def test_one_starved_rank_is_enough_for_a_warning(ranks):
    assert ranks(2).run(check_starvation_on_last_rank, 4) == [False, False]
    assert ranks(2).run(check_starvation_on_last_rank, 8) == [True, True]


@pytest.mark.parametrize(("workers", "remedy"), [(2, "-w 7"), (7, "--cpus-per-task")])
def test_starvation_warning_names_the_applicable_remedy(caplog, workers, remedy):
    assert loader.warn_if_data_bound(Communicator(), Placement(torch.device("cpu"), "gloo", 1, workers, cores=8), 8, 10)
    assert "mostly waits for data: 80%" in caplog.text and remedy in caplog.text
