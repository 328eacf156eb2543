"""`cpn.train` inside another program: arrays, progress, cancellation and process state."""

import gc
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from helpers import TINY_CONFIG, assert_same_run

import cpn
from cpn.data import loader
from cpn.data.synthetic import synthetic_cells
from cpn.training import validation

SHORT_RUN = TINY_CONFIG | {"data": None, "max_steps": 1, "writer_kwargs": None}


class RandomFlipDataset:
    """Makes each item on request, flipped at random."""

    def __init__(self, items, draw):
        self.items, self.draw = items, draw

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        step = 1 if self.draw() < 0.5 else -1
        return tuple(part[::step] for part in self.items[index])


def generate_cells(count=3):
    return [synthetic_cells(seed, 48)[:2] for seed in range(count)]


@pytest.mark.parametrize("role", ["train_data", "val_data"])
@pytest.mark.parametrize(
    "wrap", [list, lambda items: RandomFlipDataset(items, random.random)], ids=["list", "data set"]
)
def test_named_run_detects_one_changed_pixel(tmp_path, role, wrap):
    data = {"train_data": generate_cells(), "val_data": generate_cells(1)}
    factories = {name: lambda _, items=items: wrap(items) for name, items in data.items()}
    first, second = (cpn.train(SHORT_RUN, output_path=tmp_path, name="run", workers=0, **factories) for _ in range(2))
    assert isinstance(first, cpn.Run) and first == second
    data[role][0][1][0, 0] += 1
    with pytest.raises(cpn.InputError, match=rf"{role}\[0\] \(changed\)"):
        cpn.train(SHORT_RUN, output_path=tmp_path, name="run", workers=0, **factories)


def test_dataset_with_a_private_generator_resumes(tmp_path):
    options = {"output_path": tmp_path, "name": "run", "workers": 0}
    items = RandomFlipDataset(generate_cells(), random.Random(0).random)
    for steps in (1, 2):
        run = cpn.train(SHORT_RUN | {"max_steps": steps}, train_data=lambda _: items, **options)
    assert torch.load(run.folder / "last.pt", weights_only=True)["cpn"]["training"]["history"]["step"] == 2


def test_worker_thread_reports_progress_cancels_and_resumes_exactly(train, tmp_path, monkeypatch):
    cancel, progress_calls = threading.Event(), []

    def progress(done, total):
        progress_calls.append((done, total, threading.current_thread()))
        if len(progress_calls) == 3:
            cancel.set()

    uninterrupted, batches = train("unbroken"), loader.open_batch_loader
    monkeypatch.setattr("cpn.distributed.devices.get_core_count", lambda _: 16)
    monkeypatch.setattr(
        loader, "open_batch_loader", lambda *parts: batches(*parts) if parts[2].workers == 0 else pytest.fail()
    )
    with ThreadPoolExecutor(1) as pool:
        options = {"progress": progress, "cancel": cancel}
        with pytest.raises(cpn.Stopped, match="Cancelled and saved at step"):
            pool.submit(train, workers=None, options=options).result()
        thread = pool.submit(threading.current_thread).result()
        assert progress_calls[:3] == [(done, 8, thread) for done in range(3)] and len(progress_calls) <= 4
        cancel.clear()
        assert_same_run(pool.submit(train, options=options).result(), uninterrupted)
    assert progress_calls[-1] == (8, 8, thread)


def test_cancel_interrupts_validation_and_early_cancel_writes_nothing(train, tmp_path, monkeypatch):
    cancel, scored, score = threading.Event(), [], validation._score_image
    monkeypatch.setattr(validation, "_score_image", lambda *parts: (cancel.set(), scored.append(1), score(*parts))[2])
    for name in ("validating", "early"):
        with pytest.raises(cpn.Stopped):
            train(name, options={"cancel": cancel}, steps_per_epoch=1)
    assert len(scored) == 1 and [path.name for path in tmp_path.iterdir()] == ["validating"]


@pytest.mark.slow
def test_progress_and_cancel_reach_the_processes_of_nproc(train):
    cancel, progress_calls = threading.Event(), []
    options = {
        "nproc": 2,
        "cancel": cancel,
        "progress": lambda done, _: (progress_calls.append(done), done and cancel.set()),
    }
    with pytest.raises(cpn.Stopped, match="saved at step"):
        train(options=options, steps_per_epoch=10_000, writer_kwargs=None)
    assert len(progress_calls) > 1 and progress_calls == list(range(len(progress_calls)))


def test_process_state_is_restored(tmp_path, monkeypatch):
    def get_process_state():
        return {
            "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
            "threads": (torch.get_num_threads(), cv2.getNumThreads()),
            "random": (random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()),
            "determinism": torch.are_deterministic_algorithms_enabled(),
            "filling": torch.utils.deterministic.fill_uninitialized_memory,
            "collector": gc.isenabled(),
        }

    threads = cv2.getNumThreads()
    cv2.setNumThreads(3)
    try:
        before, frozen_count = get_process_state(), gc.get_freeze_count()
        cpn.train(
            SHORT_RUN | {"writer_kwargs": {}}, output_path=tmp_path, workers=0, train_data=lambda _: generate_cells()
        )
        assert get_process_state() == before
        # Neither freeze nor unfreeze was called. Reference counting may still free objects that earlier tests froze.
        assert 0.9 * frozen_count <= gc.get_freeze_count() <= frozen_count
    finally:
        cv2.setNumThreads(threads)
