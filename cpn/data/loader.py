"""The batches of this rank, from one set of workers that persists for the whole run."""

import gc
import logging
import math
import multiprocessing
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from cpn.config.keys import ReadOptions
from cpn.config.settings import ResolvedConfig
from cpn.data.packing import pack_sample, unpack_batch
from cpn.data.records import SyntheticRecord
from cpn.data.sampling import SampleGenerator, make_sample
from cpn.data.targets import pad_to_length
from cpn.distributed import process, signals
from cpn.distributed.accelerators import get_accelerator
from cpn.distributed.communicator import Communicator
from cpn.distributed.devices import MORE_CORES_HINT, Placement
from cpn.utils.errors import RunError

log = logging.getLogger(__name__)
Batch = dict[str, Tensor]
_SHARED_MEMORY = Path("/dev/shm")
_SHM_REMEDY = "Increase its size (docker run --shm-size=8g), use fewer workers (-w), or none (-w 0)."
#: A warning is logged if a run waits for data for this fraction of its step time.
_MAX_DATA_WAIT_FRACTION = 0.5


def _check_free_shared_memory(required_bytes: int) -> None:
    if _SHARED_MEMORY.is_dir() and (free := shutil.disk_usage(_SHARED_MEMORY).free) < required_bytes:
        raise RunError(
            f"{_SHARED_MEMORY} is too small for the loader's batches: it has {free / 2**20:.1f} MiB free, and they "
            f"need {required_bytes / 2**20:.1f}. {_SHM_REMEDY}"
        )


def _stack_arrays(values: list[np.ndarray]) -> Tensor:
    """Stack arrays into a tensor. In a worker, `default_collate` writes it straight into shared memory."""
    try:
        return default_collate([torch.from_numpy(value if value.flags.writeable else value.copy()) for value in values])
    except RuntimeError:
        _check_free_shared_memory(sum(value.nbytes for value in values))
        raise


def collate_samples(samples: list[dict[str, np.ndarray]]) -> Batch:
    """Join samples into a batch. `image` becomes B x C x H x W with channels last in memory."""
    batch = {}
    for name in samples[0]:
        values = [sample[name] for sample in samples]
        if len({value.shape for value in values}) > 1:  # without `proposals_per_image`, pixel counts differ
            values = [pad_to_length(value, max(map(len, values))) for value in values]
        batch[name] = _stack_arrays(values)
    return batch | {"image": batch["image"].permute(0, 3, 1, 2)} if "image" in batch else batch


class BatchDataset(Dataset[Batch | RunError]):
    """Item n is this rank's part of the run's n-th forward pass, as packed samples."""

    def __init__(self, samples: SampleGenerator, rank: int, rank_count: int) -> None:
        self.samples, self.rank, self.rank_count = samples, rank, rank_count

    def __getitem__(self, index: int) -> Batch | RunError:
        config = self.samples.config
        epoch, batch_index = divmod(index, self.samples.sampler.steps_per_epoch * config.accumulate)
        first_position = (batch_index * self.rank_count + self.rank) * config.batch_size
        try:
            return collate_samples(
                [pack_sample(self.samples(epoch, first_position + i)) for i in range(config.batch_size)]
            )
        except RunError as error:
            return error  # raised here, torch would wrap it in a traceback


def _estimate_sample_bytes(config: ResolvedConfig, grid: tuple[int, int]) -> int:
    """Return the bytes of a synthetic sample. Unlimited proposals count as a quarter of the score map `grid`."""
    proposals = config.proposals_per_image or math.prod(grid) // 4
    sample_config = config.model_copy(update=ReadOptions().model_dump() | {"proposals_per_image": proposals})
    example = SyntheticRecord("cells", seed=0, size=64).open(sample_config)
    sample = pack_sample(make_sample(example, sample_config, grid, np.random.default_rng(0)))
    return sum(array.nbytes for array in sample.values())


def check_shared_memory(samples: SampleGenerator, communicator: Communicator, workers: int) -> None:
    """Raise `RunError` if /dev/shm cannot hold the batches that this node's workers prefetch."""
    if not workers:
        return
    config = samples.config
    batch_count = workers * config.prefetch_factor + config.accumulate + 1
    _check_free_shared_memory(
        _estimate_sample_bytes(config, samples.grid) * config.batch_size * batch_count * len(communicator.node_ranks)
    )


def _init_worker(exit_semaphore: Any, _: int) -> None:
    def exit_on_release() -> None:
        exit_semaphore.acquire()
        os._exit(0)

    gc.freeze()  # the rank's garbage may hold CUDA memory or events, and freeing those after a fork aborts
    with process.own_process():
        process.retain_freed_memory()  # otherwise each sample page-faults its temporary arrays again
    signals.install_handler(signal.SIG_IGN)  # the rank decides when to stop, and needs batches until then
    threading.Thread(target=exit_on_release, daemon=True).start()


class _BatchIterator(Iterator[Batch]):
    """Iterates over batches on the device. Its workers start immediately."""

    def __init__(self, loader: DataLoader[Any], device: torch.device) -> None:
        self._items, self._device = iter(loader), device

    def __next__(self) -> Batch:
        item = next(self._items)
        if isinstance(item, RunError):
            raise item
        return unpack_batch(get_accelerator(self._device).move_batch(item))

    def close(self) -> None:
        del self._items  # torch terminates the workers when their iterator is deleted


@contextmanager
def disable_opencv_threads() -> Iterator[None]:
    """Keep OpenCV on the calling thread within the block. Its pool does not survive a fork."""
    previous_count = cv2.getNumThreads()
    cv2.setNumThreads(0)
    try:
        yield
    finally:
        cv2.setNumThreads(previous_count)


@contextmanager
def open_batch_loader(
    samples: SampleGenerator, communicator: Communicator, placement: Placement, steps: range
) -> Iterator[Iterator[Batch]]:
    """Yield an iterator over `accumulate` batches for each of `steps`, on the device.

    Workers fork on entry, so enter this before the process group, in which NCCL registers memory with the network.
    """
    config, workers = samples.config, placement.workers
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    exit_semaphore = context.Semaphore(0) if workers else None
    existing_children = set(multiprocessing.active_children())
    loader = DataLoader(
        BatchDataset(samples, communicator.rank, communicator.size),
        batch_size=None,
        sampler=range(steps.start * config.accumulate, steps.stop * config.accumulate),
        num_workers=workers,
        pin_memory=config.pin_memory and get_accelerator(placement.device).pins_memory,
        prefetch_factor=config.prefetch_factor if workers else None,
        worker_init_fn=partial(_init_worker, exit_semaphore),
        multiprocessing_context=context if workers else None,
    )
    stream = _BatchIterator(loader, placement.device)
    processes = set(multiprocessing.active_children()) - existing_children
    try:
        yield stream
    except RuntimeError as error:  # torch raises one wherever the rank is when a worker dies
        statuses = [worker.exitcode for worker in processes]
        if -signal.SIGBUS in statuses:
            raise RunError(f"{_SHARED_MEMORY} is too small for the loader's batches. {_SHM_REMEDY}") from error
        if -signal.SIGKILL in statuses:
            raise RunError(
                'A loader worker was killed, probably for lack of memory. Request more, or lower "cache_gb" or -w.'
            ) from error
        raise
    finally:
        stream.close()
        if exit_semaphore is not None:
            for _ in processes:  # they ignore SIGTERM, so one that is blocked on a read would prevent the exit
                exit_semaphore.release()


def warn_if_data_bound(communicator: Communicator, placement: Placement, wait_seconds: float, seconds: float) -> bool:
    """Warn if `wait_seconds` is most of the step time `seconds` on any rank. This is a collective operation."""
    rank_waits = communicator.all_gather(
        (wait_seconds / max(seconds, 1e-9), seconds, communicator.rank, placement.workers, placement.cores)
    )
    wait_fraction, seconds, rank, workers, cores = max(rank_waits)
    if wait_fraction < _MAX_DATA_WAIT_FRACTION or seconds < 1:  # such a short time is mostly the workers' start-up
        return False
    if communicator.rank == 0:
        remedy = f"Start more workers (-w {cores - 1})." if workers < cores - 1 else MORE_CORES_HINT
        log.warning(
            f"This run mostly waits for data: {wait_fraction:.0%} of the time on rank {rank}, which has {workers} "
            f'loader workers and {cores} cores. {remedy} If the images do not fit in the cache, raise "cache_gb", or '
            "convert them with `cpn prepare`."
        )
    return True
