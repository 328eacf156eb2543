"""Construction of the training loop from a plan on every rank, and recording of the run's start and outcome."""

import logging
import math
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from cpn.config.model_metadata import PREPROCESSING_KEYS, ModelMetadata
from cpn.config.settings import ResolvedConfig, get_sampler_seeds
from cpn.config.unused_settings import RunConditions, find_ineffective_keys
from cpn.data import loader
from cpn.data.cache import ExampleCache
from cpn.data.preflight import DatasetStatistics, run_preflight_checks
from cpn.data.sampling import RecordSampler, SampleGenerator
from cpn.data.splits import DataSplit
from cpn.distributed import failures, process_group
from cpn.distributed.accelerators import get_accelerator
from cpn.distributed.communicator import Communicator
from cpn.distributed.context import Context
from cpn.distributed.devices import Placement, select_placement
from cpn.models import model_file
from cpn.models.model_file import ModelFile
from cpn.prediction.detectors.interface import LoadedModel
from cpn.prediction.detectors.torch_detector import TorchDetector
from cpn.training import checkpoint, data_checksums
from cpn.training.clearml_client import open_clearml_client
from cpn.training.estimate import RunEstimate
from cpn.training.history import LOW_F1, TrainingHistory, format_low_score_warning, is_too_short
from cpn.training.inheritance import inherit_metadata, warn_if_input_differs
from cpn.training.job import Run, TrainingJob
from cpn.training.loop import Trainer
from cpn.training.monitor import TrainingMonitor, check_writer_arguments
from cpn.training.network import PreparedNetwork, format_network_summary, make_network
from cpn.training.nuclei import has_one_cell_per_nucleus
from cpn.training.optimisers import ScheduledOptimiser, get_lr_factors, make_optimiser, make_scheduler
from cpn.training.plan import RunPlan
from cpn.training.profiling import WARM_UP_STEPS, estimate_run, estimate_scoring_seconds
from cpn.training.run_directory import (
    BEST_FILE_NAME,
    FINGERPRINT_FILE_NAME,
    RESOLVED_KEYS,
    TIMED_KEYS,
    collect_provenance,
    record_length,
    reject_modified_files,
    update_run,
    write_config,
)
from cpn.training.step import GRAPH_WARM_UP_STEPS, StepRunner
from cpn.training.time_budget import OVERHEAD_SECONDS, LengthController
from cpn.training.validation import ValidationResult, Validator
from cpn.utils.errors import InputError, Stopped, format_list
from cpn.utils.files import write_json

log = logging.getLogger(__name__)


def _set_determinism(enabled: bool, stack: ExitStack) -> None:
    if enabled and not torch.are_deterministic_algorithms_enabled():
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
        flags: Any = torch.utils.deterministic
        stack.callback(setattr, flags, "fill_uninitialized_memory", flags.fill_uninitialized_memory)
        flags.fill_uninitialized_memory = False
        stack.callback(torch.use_deterministic_algorithms, False)


def _load_saved_state(job: TrainingJob, plan: RunPlan, communicator: Communicator) -> ModelFile | None:
    directory, previous_run = plan.start.directory, plan.start.previous_run
    if directory is None or previous_run is None or job.dry_run:
        return None
    path = communicator.run_on_rank_zero(lambda: checkpoint.find_state(directory, previous_run.status == "finished"))
    if path is None:
        return None
    with communicator.synchronize_errors():
        return checkpoint.load_state(path)


def _infer_channel_roles(config: ResolvedConfig) -> list[Literal["nuclei", "cells"]] | None:
    """Return the roles of the input channels, if simulated sources specify them."""
    objects = {source.objects for source in config.data or () if source.kind == "simulated"}
    if objects == {"cells"}:
        return ["cells", "nuclei"] if config.in_channels == 2 else ["cells"]
    return ["nuclei"] if objects == {"nuclei"} else None


def _build_metadata(network: PreparedNetwork, data_statistics: DatasetStatistics) -> ModelMetadata:
    config = network.config
    # A single-class network trained on several named classes cannot distinguish them, so it stores no names.
    has_named_classes = config.classes > 2 or len(data_statistics.class_names) == 1
    metadata = ModelMetadata(
        thresholds=network.thresholds,
        class_names=list(data_statistics.class_names) if has_named_classes and data_statistics.class_names else None,
        trained_channels=data_statistics.channels,
        channel_names=data_statistics.channel_names,
        channel_roles=_infer_channel_roles(config),
        pixel_size=data_statistics.pixel_size,
        diameter=config.diameter or (data_statistics.diameter and data_statistics.diameter * config.rescale),
        auto_diameter=config.diameter is not None,
        **{key: getattr(config, key) for key in PREPROCESSING_KEYS},
    )
    if network.previous_metadata is None:
        return metadata
    return inherit_metadata(network.previous_metadata, metadata, network.keeps_classes)


def _inherit_channel_roles(
    metadata: ModelMetadata, network: PreparedNetwork, data: DataSplit, state: ModelFile | None
) -> ModelMetadata:
    """Return `metadata` with the roles of a whole-cell checkpoint, if the labels in `data` are cells with nuclei."""
    if state is not None:
        return metadata.replace_fields(channel_roles=state.metadata.channel_roles)
    config, roles = network.config, network.previous_metadata and network.previous_metadata.channel_roles
    if metadata.channel_roles or roles != ["cells", "nuclei"] or config.in_channels != len(roles):
        return metadata
    inherited = metadata.replace_fields(channel_roles=roles)
    records = [record for source in data.train for record in source.records]
    model = LoadedModel(TorchDetector(network.model, torch.device("cpu")), inherited)  # its network is not run
    return inherited if has_one_cell_per_nucleus(model, config, records) else metadata


def _build_scheduled_optimiser(
    job: TrainingJob, network: PreparedNetwork, steps_per_epoch: int, total_steps: int
) -> ScheduledOptimiser:
    model, config = network.model, network.config
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = (job.factories.optimizer or make_optimiser)(parameters, config)
    length = total_steps if config.scheduler_on_step else math.ceil(total_steps / steps_per_epoch)
    build_scheduler = job.factories.scheduler or (lambda optimiser, length: make_scheduler(optimiser, config, length))
    lr_factors = get_lr_factors(model, network.reinitialised_layers, optimiser)
    return ScheduledOptimiser(optimiser, build_scheduler, config.scheduler_on_step, length, lr_factors)


def _needs_time_limit(config: ResolvedConfig) -> bool:
    return config.max_minutes is not None and config.max_steps is None


def _get_deadline(job: TrainingJob, config: ResolvedConfig) -> float:
    assert config.max_minutes is not None
    return job.start_time + 60 * config.max_minutes - OVERHEAD_SECONDS


def _warn_if_deadline_has_passed(config: ResolvedConfig, deadline: float, communicator: Communicator) -> None:
    """Warn if `deadline`, the time at which the last step should end, leaves no time for training."""
    if communicator.rank == 0 and (excess_seconds := time.time() - deadline) >= 0:
        assert config.max_minutes is not None
        log.warning(
            f'"max_minutes" is {config.max_minutes:g}, but start-up and validation alone take about '
            f"{config.max_minutes + excess_seconds / 60:.2g} minutes. The run ends after its first steps, with an "
            'almost untrained model. Start a new run with a higher "max_minutes".'
        )


def _limit_steps(config: ResolvedConfig, step_count: int, steps_per_epoch: int) -> ResolvedConfig:
    return config.model_copy(update={"max_steps": step_count, "epochs": math.ceil(step_count / steps_per_epoch)})


def _make_length_controller(job: TrainingJob, trainer: Trainer) -> LengthController:
    """Return the controller that fits the run to `max_minutes`. This is a collective operation."""
    config, communicator, optimiser = trainer.config, trainer.communicator, trainer.step_runner.optimiser

    def adopt_length(step_count: int) -> None:
        optimiser.set_length(step_count)
        limited_config = _limit_steps(config, step_count, trainer.steps_per_epoch)
        if (earlier_lengths := optimiser.scheduler.earlier_lengths) and config.scheduler:
            scheduler = {
                name: kwargs | {"earlier_lengths": earlier_lengths} for name, kwargs in config.scheduler.items()
            }
            limited_config = limited_config.model_copy(update={"scheduler": scheduler})
        communicator.run_on_rank_zero(lambda: record_length(trainer.directory, limited_config))

    trainer.step_runner.objective.eval()
    scoring_seconds = communicator.run_on_rank_zero(
        lambda: sum(estimate_scoring_seconds(trainer.validator, communicator.size, time.perf_counter))
    )
    trainer.step_runner.objective.train()
    first_step = trainer.history.step + WARM_UP_STEPS + (GRAPH_WARM_UP_STEPS if config.cuda_graph else 0)
    deadline = _get_deadline(job, config) - scoring_seconds
    _warn_if_deadline_has_passed(config, deadline, communicator)
    return LengthController(communicator, deadline, trainer.total_steps, first_step, adopt_length)


def _log_run_summary(
    network: PreparedNetwork, communicator: Communicator, placement: Placement, sampler: RecordSampler, total_steps: int
) -> None:
    config = network.config
    autocast_dtype = get_accelerator(placement.device).get_autocast_dtype(config.amp)
    precision = str(autocast_dtype or "float32").removeprefix("torch.")
    log.info(
        f"{format_network_summary(network)}\n"
        f"Ranks: {communicator.size} on {placement.device.type} ({placement.backend}, {precision}); rank 0 has "
        f"{placement.threads} threads and {placement.workers} loader workers\n"
        f"Plan: {'at most ' if _needs_time_limit(config) else ''}{total_steps} steps, "
        f"{sampler.steps_per_epoch} per epoch, of {config.global_batch_size} crops "
        f"({config.batch_size} per rank and pass) of {config.crop_shape[0]} x {config.crop_shape[1]}; "
        f"lr {config.lr:.6g}, seed {config.seed}"
    )
    log.debug(
        f"Rank {communicator.rank} (local {communicator.local_rank}) on {socket.gethostname()}: {placement}, lr "
        f"{config.lr!r}, sampler seed {sampler.seed}"
    )


def _warn_about_ineffective_keys(
    job: TrainingJob, plan: RunPlan, network: PreparedNetwork, placement: Placement
) -> None:
    config, data = network.config, plan.data
    gradient_bytes = sum(weight.nbytes for weight in network.model.parameters() if weight.requires_grad)
    uses_buckets = gradient_bytes > config.bucket_cap_mb * 2**20 and not config.cuda_graph
    conditions = RunConditions(
        pseudo_labels=any(source.records[0].kind == "pseudo" for source in data.train),
        validation_images=bool(data.val),
        neurips_data=not config.data and any(source.repeats > 1 for source in data.train),
        held_out=data.held_out,
        gpu=get_accelerator(placement.device).has_graphs,
        loader_workers=placement.workers > 0,
        ddp=config.rank_count > 1 and uses_buckets and placement.backend in ("nccl", "gloo"),
        factories=job.factories.used_names,
        overridden_keys=network.overridden_keys,
        command_line_keys=[override.partition("=")[0].strip() for override in job.overrides],
    )
    if reasons := find_ineffective_keys(plan.start.requested, config, conditions):
        lines = [f'"{key}": {reason}' for key, reason in reasons.items()]
        log.warning("These settings have no effect on this run:%s", format_list(lines))


def _record_start(
    job: TrainingJob, plan: RunPlan, directory: Path, config: ResolvedConfig, hosts: list[str], total_steps: int
) -> None:
    data, requested, previous_run = plan.data, plan.start.requested, plan.start.previous_run
    write_config(directory, config)
    write_json(directory / FINGERPRINT_FILE_NAME, plan.fingerprint)
    sources = {source.name: len(source.records) for source in data.train}
    train_count = sum(len(source.records) for source in data.train)
    auto_keys = [key for key, value in requested if value == "auto"]
    resolved_keys = (*RESOLVED_KEYS, *auto_keys, *plan.start.inherited, *(previous_run.drawn if previous_run else ()))
    resolved_keys += ("size_head",) if "diameter" in auto_keys else ()
    resolved_keys += ("max_minutes", *TIMED_KEYS) if requested.max_minutes else ()
    update_run(
        directory,
        status="running",
        **collect_provenance(),
        hosts=sorted(set(hosts)),
        ranks=len(hosts),
        data={"train": train_count, "val": len(data.val), "test": len(data.test), "sources": sources},
        scored_on=(previous_run and previous_run.scored_on)
        or data_checksums.compute_split_digests(data, config.val_max_images),
        total_steps=total_steps,
        sampler_seeds=get_sampler_seeds(config, len(hosts)),
        input_path=str(plan.start.input_path.absolute()),
        drawn={key: getattr(config, key) for key in resolved_keys},
        factories=job.factories.used_names,
        given=sorted(requested.model_fields_set),
        requested=requested.dump_all(),
    )


@contextmanager
def _record_run_status(
    job: TrainingJob,
    plan: RunPlan,
    directory: Path,
    config: ResolvedConfig,
    communicator: Communicator,
    total_steps: int,
) -> Iterator[None]:
    """Record the run as running within the block, and as stopped or failed if the block raises."""
    hosts = communicator.all_gather(socket.gethostname())
    communicator.run_on_rank_zero(lambda: _record_start(job, plan, directory, config, hosts, total_steps))
    try:
        yield
    except BaseException as error:
        if communicator.rank == 0 or not getattr(error, "shared", False):
            with suppress(OSError, InputError):
                update_run(directory, status="stopped" if isinstance(error, Stopped) else "failed")
        raise


def _load_best_model(trainer: Trainer) -> None:
    """Replace the latest weights with those of the best model. No training step may follow."""
    with trainer.communicator.synchronize_errors():
        best = model_file.load_model_file(trainer.directory / BEST_FILE_NAME)
    trainer.step_runner.eval_model.eval().load_state_dict(best.weights)
    trainer.validator.metadata = best.metadata


def _score_test_set(trainer: Trainer) -> ValidationResult:
    _load_best_model(trainer)
    if (result := trainer.validator.score_test_set()) is None:
        trainer.raise_on_all_ranks(trainer.make_stopped_error("while scoring the test images"))
    log.info("Test F1 %.4f (mean over IoUs %.4f) on %d images", result.f1, result.mean_f1, result.image_count)
    return result


def _warn_if_low_score(trainer: Trainer) -> None:
    config, history = trainer.config, trainer.history
    f1 = history.best["val_f1"] if history.best else history.rows[-1].get("train_f1")
    if f1 is None or f1 >= LOW_F1:
        return
    training_result = None
    if history.best and not is_too_short(config, history):
        trainer.step_runner.eval_model.eval()
        training_result = trainer.validator.score_training_set()
    if trainer.communicator.rank == 0:
        log.warning(format_low_score_warning(config, history, f1, training_result.f1 if training_result else None))


def _finish_run(trainer: Trainer) -> Run:
    """Score the test images, and record the run as finished."""
    directory, best, last_row = trainer.directory, trainer.history.best, trainer.history.rows[-1]
    if "train_f1" in last_row and trainer.config.tune_thresholds:
        log.info(
            f"The thresholds were tuned on training images (score {last_row['train_score_thresh']:g}, overlap "
            f"{last_row['train_nms_thresh']:g}). Their F1 of {last_row['train_f1']:.4f} overstates that on new images."
        )
    _warn_if_low_score(trainer)
    test_result = _score_test_set(trainer) if trainer.validator.data.test else None
    test_scores = (
        None
        if test_result is None
        else {"images": test_result.image_count, "f1": test_result.f1, "mean_f1": test_result.mean_f1}
    )
    trainer.communicator.run_on_rank_zero(lambda: update_run(directory, status="finished", best=best, test=test_scores))
    run = Run(directory, None if best is None else best["val_f1"], None if test_result is None else test_result.f1)
    trainer.monitor.clearml.finish_task(directory / BEST_FILE_NAME, {"best_f1": run.best_f1, "test_f1": run.test_f1})
    score = "" if best is None else f", with validation F1 {best['val_f1']:.4f} from epoch {best['epoch']}"
    log.info("Done. The model is %s%s", directory / BEST_FILE_NAME, score)
    return run


def execute_plan(
    job: TrainingJob, plan: RunPlan, context: Context, start_log_file: Callable[[Path], None], stack: ExitStack
) -> Run:
    """Build the components of a run and train. Resources that must be closed afterwards are registered on `stack`."""
    communicator, data = context.communicator, plan.data
    directory, previous_run = plan.start.directory, plan.start.previous_run
    stack.enter_context(torch.random.fork_rng(devices=[]))  # every step seeds the generator of the calling program
    _set_determinism(plan.config.deterministic, stack)
    placement = select_placement(
        communicator, job.device, job.backend, job.workers, training=True, max_cores=job.max_cores
    )
    stack.enter_context(placement.use_device())
    with communicator.synchronize_errors():
        placement.validate_config(plan.config, communicator)
    state = _load_saved_state(job, plan, communicator)
    network = communicator.run_local_rank_zero_first(
        lambda: make_network(plan.config, placement.device, job.factories.model, state)
    )
    config = network.config
    data_statistics = plan.data_statistics or communicator.run_on_rank_zero(
        lambda: run_preflight_checks(data, config, network.class_names)
    )
    seed = get_sampler_seeds(config, communicator.size)[communicator.rank]
    sampler = RecordSampler(data.train, seed, config.shuffle, config.global_batch_size, config.steps_per_epoch)
    samples = SampleGenerator(
        config, network.grid, sampler, ExampleCache(config, data.records, communicator, data_statistics.class_names)
    )
    total_steps = min(config.epochs * sampler.steps_per_epoch, config.max_steps or 2**63)
    build_optimiser = partial(_build_scheduled_optimiser, job, network, sampler.steps_per_epoch)
    with communicator.synchronize_errors():
        check_writer_arguments(config.writer_kwargs)
        optimiser = build_optimiser(total_steps)
        loader.check_shared_memory(samples, communicator, placement.workers)
    _log_run_summary(network, communicator, placement, sampler, total_steps)
    metadata = communicator.run_on_rank_zero(
        lambda: _inherit_channel_roles(_build_metadata(network, data_statistics), network, data, state)
    )
    if communicator.rank == 0:
        _warn_about_ineffective_keys(job, plan, network, placement)
        if state is None and network.previous_metadata is not None:
            warn_if_input_differs(network.previous_metadata, metadata)
    communicator.run_local_rank_zero_first(lambda: samples(0, 0))  # compiles the target code once, before workers fork

    def estimate_limited_run() -> RunEstimate:
        estimate = estimate_run(network, build_optimiser, samples, data, metadata, total_steps, placement, communicator)
        if not _needs_time_limit(config):
            return estimate
        deadline = _get_deadline(job, config)
        _warn_if_deadline_has_passed(config, deadline - estimate.final_scoring_seconds, communicator)
        return communicator.broadcast(estimate.limit_duration(deadline - time.time()))

    if directory is None or job.dry_run:
        log.info("Dry run: settings and data are valid; nothing was written. Timing a few steps.")
        estimate = estimate_limited_run()
        log.info("%s", estimate.describe())
        return Run(None, estimate=estimate)
    if _needs_time_limit(config) and not optimiser.has_variable_length:  # this scheduler needs the length in advance
        total_steps = estimate_limited_run().step_count
        config, optimiser = _limit_steps(config, total_steps, sampler.steps_per_epoch), build_optimiser(total_steps)
        log.info("%d steps fit in %g minutes.", total_steps, config.max_minutes)

    history, training_state = TrainingHistory(), None if state is None else state.training
    if training_state is not None:
        history.load_state_dict(training_state["history"])
    if previous_run is not None and previous_run.status == "finished" and history.step == total_steps:
        log.info('%s is finished. To continue training, raise "epochs".', directory)
        return Run(
            directory,
            history.best["val_f1"] if history.best else None,
            previous_run.test.f1 if previous_run.test else None,
        )
    communicator.run_on_rank_zero(lambda: reject_modified_files(directory))
    stack.enter_context(_record_run_status(job, plan, directory, config, communicator, total_steps))
    start_log_file(directory)
    log.info("Run directory: %s%s", directory, f", continuing at step {history.step}" if history.step else "")
    clearml = stack.enter_context(open_clearml_client(directory, config, communicator.rank))
    stack.enter_context(failures.run_watchdog(communicator, config.stall_minutes))
    stack.enter_context(loader.disable_opencv_threads())
    batches = stack.enter_context(
        loader.open_batch_loader(samples, communicator, placement, range(history.step, total_steps))
    )
    stack.enter_context(process_group.open_process_group(communicator, placement.backend, placement.device))
    step_runner = StepRunner(network.model, optimiser, config, placement.device, communicator.rank)
    stack.callback(step_runner.close)
    detector = TorchDetector(step_runner.eval_model, step_runner.eval_device, step_runner.eval_precision)
    validator = Validator(context, config, data, samples.cache, detector, metadata, network.thresholds)
    monitor = TrainingMonitor(history, samples, communicator, placement, directory, clearml)
    monitor.open_outputs(training_state)
    checkpoint_writer = stack.enter_context(closing(checkpoint.CheckpointWriter(directory, config.checkpoint_minutes)))
    trainer = Trainer(
        context,
        config,
        sampler.steps_per_epoch,
        total_steps,
        network,
        step_runner,
        history,
        validator,
        monitor,
        checkpoint_writer,
        job.on_epoch,
    )
    if state is not None:
        trainer.load_state_dict(state)
    state = training_state = None  # they are as large as the model and its optimiser
    if _needs_time_limit(config):
        trainer.length_controller = _make_length_controller(job, trainer)
    trainer.run(batches)
    return _finish_run(trainer)
