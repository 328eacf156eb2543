"""Timing of a few real samples, steps and validation images, to estimate a run before it starts."""

import math
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

import psutil

from cpn.config.model_metadata import ModelMetadata
from cpn.data import loader
from cpn.data.packing import pack_sample, unpack_batch
from cpn.data.records import Record, preserve_global_generators
from cpn.data.sampling import SampleGenerator
from cpn.data.splits import DataSplit, Source, select_evenly_spaced
from cpn.distributed import process_group
from cpn.distributed.accelerators import get_accelerator
from cpn.distributed.communicator import Communicator
from cpn.distributed.context import Context
from cpn.distributed.devices import Placement
from cpn.prediction.detectors.torch_detector import TorchDetector
from cpn.training.estimate import RunEstimate
from cpn.training.network import PreparedNetwork
from cpn.training.optimisers import ScheduledOptimiser
from cpn.training.step import GRAPH_WARM_UP_STEPS, StepRunner
from cpn.training.validation import MAX_TRAINING_IMAGES, Validator
from cpn.utils.errors import InputError

#: Returns a time in seconds.
type Clock = Callable[[], float]

_TIMED_CROP_COUNT = 32
WARM_UP_STEPS, _MIN_TIMED_STEPS, _MAX_TIMED_STEPS = 2, 2, 16
#: The number of timed steps is chosen so that they take about this long.
_TARGET_SECONDS = 3.0
#: On CPUs, a batch with more pixels is measured in part, because a login node may lack the memory for all of it.
_MAX_HOST_BATCH_PIXELS = 2**18
#: Validation is timed on the central square of one image, and scaled by the mean area of a sample of the images.
_TIMED_IMAGE_SIDE, _AREA_SAMPLE_SIZE = 512, 16


def _measure_seconds(function: Callable[[], object], clock: Clock) -> float:
    start = clock()
    function()
    return clock() - start


class _LoaderProfile(NamedTuple):
    #: The mean for a crop, including the decoding of images that do not fit in the cache.
    crop_seconds: float
    #: The total for decoding each cached image once.
    cache_fill_seconds: float
    cache_bytes: float


def _profile_loader(samples: SampleGenerator, crop_count: int, clock: Clock) -> _LoaderProfile:
    """Time the first crops of a run of `crop_count` crops twice: before and after their images are cached."""
    memory, positions = samples.cache.memory, range(_TIMED_CROP_COUNT)

    def time_crop(position: int) -> float:
        return _measure_seconds(lambda: loader.collate_samples([pack_sample(samples(0, position))]), clock)

    uncached_seconds = {}
    for position in positions:
        previous_bytes, seconds = memory.used_bytes, time_crop(position)
        if memory.used_bytes > previous_bytes:
            uncached_seconds[position] = seconds
    cached_seconds = list(map(time_crop, positions))
    # The median excludes the crops during which a kernel was compiled.
    differences = [max(seconds - cached_seconds[position], 0) for position, seconds in uncached_seconds.items()]
    decode_seconds = statistics.median(differences or [0])
    opened_count = len({samples.sampler.get_record(0, position) for position in positions})
    image_count = min(len(samples.sampler.records), crop_count)
    total_bytes = memory.used_bytes / opened_count * image_count
    cached_fraction = min(memory.budget / total_bytes, 1) if total_bytes else 1
    return _LoaderProfile(
        statistics.mean(cached_seconds) + (1 - cached_fraction) * decode_seconds,
        cached_fraction * image_count * decode_seconds,
        cached_fraction * total_bytes,
    )


def _time_steps(
    step_runner: StepRunner, batch: loader.Batch, max_steps: int, communicator: Communicator, clock: Clock
) -> tuple[float, float]:
    """Return the seconds of a step on the slowest rank, and the additional seconds of the first steps."""
    config, accelerator = step_runner.config, get_accelerator(step_runner.device)

    def time_step_range(steps: range) -> float:
        start = clock()
        for step in steps:
            step_runner([unpack_batch(accelerator.move_batch(batch)) for _ in range(config.accumulate)], step)
        accelerator.synchronize()
        return max(communicator.all_gather(clock() - start))

    warm_up_count = WARM_UP_STEPS + (GRAPH_WARM_UP_STEPS if config.cuda_graph else 0)
    warm_up_seconds = [time_step_range(range(step, step + 1)) for step in range(warm_up_count)]
    count = max(int(min(_TARGET_SECONDS / warm_up_seconds[-1], _MAX_TIMED_STEPS, max_steps)), _MIN_TIMED_STEPS)
    step_seconds = time_step_range(range(warm_up_count, warm_up_count + count)) / count
    return step_seconds, max(sum(warm_up_seconds) - warm_up_count * step_seconds, 0)


def estimate_scoring_seconds(validator: Validator, rank_count: int, clock: Clock) -> tuple[float, float]:
    """Return the time of one validation and that of the test, by scoring one image on this rank alone."""
    config, data = validator.config, validator.data

    def get_areas(records: Sequence[Record], max_side: int | None) -> dict[Record, int]:
        areas = {}
        for record in select_evenly_spaced(records, _AREA_SAMPLE_SIZE):
            try:
                size = validator.cache.open(record).image.size
            except InputError:
                if not config.skip_bad_files:
                    raise
            else:
                areas[record] = math.prod(min(length, max_side or length) for length in size)
        return areas

    def count_pixels_per_rank(records: Sequence[Record]) -> float:
        image_count = len(select_evenly_spaced(records, config.val_max_images))
        mean_area = statistics.mean(get_areas(records, config.val_max_size).values() or [0])
        return math.ceil(image_count / rank_count) * mean_area

    training_records = [record for source in data.train for record in source.records]
    records = data.val or select_evenly_spaced(training_records, MAX_TRAINING_IMAGES)
    side = min(_TIMED_IMAGE_SIDE, config.val_max_size or _TIMED_IMAGE_SIDE)
    if not (areas := get_areas(records, side)):
        return 0.0, 0.0
    record = max(areas, key=areas.__getitem__)
    probe = replace(
        validator,
        context=Context(),
        config=config.model_copy(update={"val_max_size": side}),
        data=DataSplit([Source("probe", "train", [record])], [record], []),
    )
    seconds = min(_measure_seconds(probe.tune_thresholds, clock) for _ in range(2))  # the first call loads kernels
    pixel_seconds = seconds / areas[record]
    return pixel_seconds * count_pixels_per_rank(records), pixel_seconds * count_pixels_per_rank(data.test)


def _get_max_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def estimate_run(
    network: PreparedNetwork,
    build_optimiser: Callable[[int], ScheduledOptimiser],
    samples: SampleGenerator,
    data: DataSplit,
    metadata: ModelMetadata,
    total_steps: int,
    placement: Placement,
    communicator: Communicator,
    clock: Clock = time.perf_counter,
) -> RunEstimate:
    """Estimate a run of `total_steps` steps. This is a collective operation; no process group may be open.

    `build_optimiser(step_count)` returns a new optimiser for `network`, whose weights are restored afterwards.
    """
    config, model, accelerator = network.config, network.model, get_accelerator(placement.device)
    batch_size = config.batch_size
    if accelerator.is_host:
        batch_size = min(batch_size, max(_MAX_HOST_BATCH_PIXELS // math.prod(config.crop_shape), 2))
    batch_fraction, crops_per_step = batch_size / config.batch_size, config.batch_size * config.accumulate
    with ExitStack() as stack:
        stack.enter_context(preserve_global_generators())
        stack.enter_context(loader.disable_opencv_threads())
        loader_profile = communicator.run_on_rank_zero(
            lambda: _profile_loader(samples, total_steps * config.global_batch_size, clock)
        )
        with communicator.synchronize_errors():
            batch = loader.collate_samples([pack_sample(samples(0, position)) for position in range(batch_size)])
            optimiser = build_optimiser(max(total_steps, GRAPH_WARM_UP_STEPS + WARM_UP_STEPS + _MAX_TIMED_STEPS))
        weights = model.state_dict()  # not a new dictionary: celldetection reads its version metadata when loading
        weights.update({name: value.to("cpu", copy=True) for name, value in weights.items()})
        stack.callback(model.load_state_dict, weights)
        stack.callback(model.zero_grad)
        stack.callback(model.train)
        stack.enter_context(process_group.open_process_group(communicator, placement.backend, placement.device))
        initial_bytes, previous_max_bytes = psutil.Process().memory_info().rss, _get_max_resident_bytes()
        step_runner = StepRunner(model, optimiser, config, placement.device, communicator.rank)
        stack.enter_context(closing(step_runner))
        step_seconds, warm_up_seconds = _time_steps(step_runner, batch, total_steps, communicator, clock)
        peak_memory_gib = accelerator.get_peak_memory_gib()
        if accelerator.is_host:
            if (peak_bytes := _get_max_resident_bytes()) == previous_max_bytes:  # the maximum predates the steps
                peak_bytes = psutil.Process().memory_info().rss
            peak_memory_gib = (initial_bytes + max(peak_bytes - initial_bytes, 0) / batch_fraction) / 2**30
        detector = TorchDetector(step_runner.eval_model.eval(), step_runner.eval_device, step_runner.eval_precision)
        validator = Validator(Context(), config, data, samples.cache, detector, metadata, network.thresholds)
        total_epochs = math.ceil(total_steps / samples.sampler.steps_per_epoch)
        validation_count = math.ceil(total_epochs / config.val_frequency) if data.val else 1
        validation_seconds, test_seconds = communicator.run_on_rank_zero(
            lambda: estimate_scoring_seconds(validator, communicator.size, clock)
        )
    loader_count = len(communicator.node_ranks) * max(placement.workers, 1)
    return RunEstimate(
        device_name=None if accelerator.is_host else accelerator.hardware_name or placement.device.type,
        rank_count=communicator.size,
        thread_count=placement.threads,
        worker_count=placement.workers,
        step_count=total_steps,
        crops_per_step=crops_per_step,
        batch_fraction=batch_fraction,
        step_seconds=step_seconds / batch_fraction,
        loader_seconds=loader_profile.crop_seconds * crops_per_step,
        warm_up_seconds=warm_up_seconds + loader_profile.cache_fill_seconds / loader_count,
        validation_seconds=validation_count * validation_seconds + test_seconds,
        final_scoring_seconds=validation_seconds + test_seconds,
        peak_memory_gib=peak_memory_gib,
        cache_gib=loader_profile.cache_bytes / 2**30,
    )
