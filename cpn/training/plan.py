"""Planning of a run before its network is built: the directory, the data, and the resolved or inherited settings."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from cpn.config.schedule import is_run_config
from cpn.config.settings import (
    Config,
    ResolvedConfig,
    apply_overrides,
    make_config,
    merge_values,
    resolve_config,
    resolve_run_values,
)
from cpn.data.preflight import DatasetStatistics, resolve_auto_values, run_preflight_checks
from cpn.data.records import Record, UserRecord, preserve_global_generators
from cpn.data.splits import (
    DataSplit,
    Source,
    find_sources,
    read_suggested_channels,
    split_sources,
)
from cpn.distributed.communicator import Communicator
from cpn.distributed.resources import get_thread_count
from cpn.training import data_checksums
from cpn.training.auto_plan import Hardware, plan_settings, select_cuda_graph
from cpn.training.inheritance import inherit_settings
from cpn.training.job import TrainingJob
from cpn.training.run_directory import (
    CONFIG_FILE_NAME,
    RunRecord,
    build_resumed_config,
    create_run_directory,
    find_config_changes,
    get_stored_config,
    has_training_state,
    is_run_directory,
    lock_run_directory,
    read_run,
    reject_non_run_directory,
    validate_run_name,
)
from cpn.utils.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunStart:
    """The initial state of a job: its directory, settings and input path."""

    #: None in a dry run without a name.
    directory: Path | None
    #: The record of the run that this job resumes.
    previous_run: RunRecord | None
    #: `requested` is as the user specified it; `config` adds the resolved and inherited values.
    requested: Config
    config: Config
    input_path: Path
    #: The keys that this job took from the checkpoint, or that `auto_plan` selected.
    inherited: tuple[str, ...] = ()


@dataclass(frozen=True)
class RunPlan:
    start: RunStart
    config: ResolvedConfig
    data: DataSplit
    fingerprint: data_checksums.Fingerprint
    #: None until a checkpoint or the user's network has determined the channels and classes.
    data_statistics: DatasetStatistics | None


def _acquire_run_directory(job: TrainingJob, stack: ExitStack) -> Path | None:
    """Select the run directory and lock it until `stack` closes. A dry run neither creates nor locks it."""
    if job.resume is not None:
        directory = job.resume
        read_run(directory)
    elif job.name is not None:
        directory = job.output_path / validate_run_name(job.name)
        reject_non_run_directory(directory)
    elif job.dry_run:
        return None
    else:
        directory = create_run_directory(job.output_path)
    if not job.dry_run:
        stack.enter_context(lock_run_directory(directory))
    return directory.absolute()


def _resolve_start(job: TrainingJob, rank_count: int, stack: ExitStack) -> RunStart:
    directory = _acquire_run_directory(job, stack)
    if directory is None or not is_run_directory(directory):
        assert job.config is not None
        config = make_config(job.config.dump_explicit() | resolve_run_values(job.config, rank_count))
        return RunStart(directory, None, job.config, config, job.input_path or Path("inputs"))
    previous_run = read_run(directory)
    requested, stored_values = job.config, get_stored_config(directory, previous_run).dump_explicit()
    if requested is None:
        requested = make_config(apply_overrides(stored_values, job.overrides), str(directory))
    elif is_run_config(requested.dump_explicit()) and (directory / CONFIG_FILE_NAME).exists():
        requested = make_config(merge_values(stored_values, find_config_changes(directory, requested)), str(directory))
    elif requested.channels is not None and stored_values.get("in_channels") == 1:
        # Previous releases derived `in_channels` from a single channel even if `checkpoint` was set.
        requested = make_config({"in_channels": 1} | requested.dump_explicit())
    config = build_resumed_config(directory, previous_run, requested, rank_count)
    if previous_run.factories != job.factories.used_names:
        raise InputError(
            f"{directory}: this run was started with the factories [{', '.join(previous_run.factories)}]. Continue it "
            "by calling cpn.train with the same ones."
        )
    return RunStart(directory, previous_run, requested, config, job.input_path or Path(previous_run.input_path))


def _make_user_sources(job: TrainingJob, config: Config) -> list[Source]:
    sources = []
    for role, factory in (("train", job.factories.train_data), ("val", job.factories.val_data)):
        if factory is not None:
            items = factory(config)
            if not len(items):
                raise InputError(f"{role}_data returned no items. Return a sequence of (image, labels).")
            records: list[Record] = [UserRecord(f"{role}_data[{i}]", items=items, index=i) for i in range(len(items))]
            sources.append(Source(f"{role}_data", role, records))
    return sources


def _collect_sources(root: Path, config: Config, user_sources: Sequence[Source]) -> list[Source]:
    """Return all sources. `user_sources` replace the input directory's training data, and any validation data."""
    roles = {source.role for source in user_sources}
    sources, problems = find_sources(root, config) if "train" not in roles or config.data else ([], [])
    if problems:
        raise InputError("\n".join(problems))
    return [*(source for source in sources if source.role != "val" or "val" not in roles), *user_sources]


def gather_data(root: Path, config: Config) -> DataSplit:
    """Find the sources of a config, and split them."""
    return split_sources(_collect_sources(root, config, ()), config)


def _detect_hardware(job: TrainingJob, communicator: Communicator) -> Hardware:
    """Describe the devices of the job. This is a collective operation."""
    from cpn.distributed.devices import get_usable_gpus  # imports torch

    with communicator.synchronize_errors():
        has_gpus = job.device == "xla" or bool(get_usable_gpus(str(job.device)))
    return Hardware(communicator.size, has_gpus, get_thread_count(communicator))


def _supports_cuda_graph(job: TrainingJob, hardware: Hardware) -> bool:
    """Return whether the job is a single CUDA rank with cpn's own network, optimiser and scheduler."""
    is_single_cuda_rank = hardware.rank_count == 1 and hardware.has_gpus and job.device != "xla"
    has_user_step = bool({"model", "optimizer", "scheduler"}.intersection(job.factories.used_names))
    return is_single_cuda_rank and job.backend != "horovod" and not has_user_step


def _apply_auto_plan(job: TrainingJob, start: RunStart, sources: list[Source], hardware: Hardware) -> RunStart:
    kept_values = start.config.model_dump(mode="json", include={"seed", *start.inherited})
    config = make_config(start.requested.dump_explicit() | kept_values)
    values = plan_settings(config, split_sources(sources, config), hardware, job.factories.model is not None)
    config = make_config(config.dump_explicit() | values)
    config = make_config(config.dump_explicit() | resolve_run_values(config, hardware.rank_count))
    return replace(start, config=config, inherited=(*start.inherited, *values))


def _complete_settings(job: TrainingJob, start: RunStart, sources: list[Source], hardware: Hardware | None) -> RunStart:
    """Complete the settings from a directory of corrections, by a plan for `hardware`, and from the checkpoint.

    A run that has saved a state no longer needs the checkpoint.
    """
    if start.previous_run is None and "channels" not in start.config.model_fields_set:
        directories = {Path(record.image).parent for source in sources for record in source.records if record.files}
        if channels := read_suggested_channels(sorted(directories)):
            log.info("Using the channels %s, on which cpn suggest segmented these images.", channels)
            config = make_config(start.config.dump_explicit() | {"channels": channels})
            start = replace(start, config=config, inherited=("channels",))
    if hardware is not None and start.previous_run is None:
        start = _apply_auto_plan(job, start, sources, hardware)
    if (
        start.config.checkpoint is None
        or job.factories.model
        or (start.directory and has_training_state(start.directory))
    ):
        return start
    values = inherit_settings(start.config, sources)
    if values:
        log.info("From the checkpoint: %s", ", ".join(f"{key} {value or 'null'}" for key, value in values.items()))
    return replace(
        start, config=make_config(start.config.dump_explicit() | values), inherited=(*start.inherited, *values)
    )


def _log_data_summary(job: TrainingJob, start: RunStart, data: DataSplit) -> None:
    config = start.config
    if start.previous_run is None and not {"model", "checkpoint"} & config.model_fields_set and not job.factories.model:
        log.info('These settings extend no schedule. "extends": "auto.json" converges faster.')
    only_synthetic = config.data and not config.pseudo_labels and not any(source.path for source in config.data)
    if job.input_path is not None and only_synthetic:
        log.warning(
            "This schedule names only synthetic data, so %s is not used. Try -s auto.json.",
            job.input_path,
        )
    log.info(data.describe())
    if not data.val:
        log.warning(
            "There are no validation images, so best.pt is the latest model, and its thresholds are %s. Add val/, or "
            'raise "val_fraction".',
            "tuned on training images" if config.tune_thresholds else "not tuned",
        )


def _validate_and_resolve(
    job: TrainingJob, start: RunStart, data: DataSplit, rank_count: int
) -> tuple[ResolvedConfig, data_checksums.Fingerprint, DatasetStatistics | None]:
    _log_data_summary(job, start, data)
    data_fingerprint = data_checksums.compute_fingerprint(data)
    if start.directory is not None and start.previous_run is not None:
        data_checksums.reject_changed_data(start.directory, data_fingerprint)
    network_is_known = start.config.checkpoint is None and job.factories.model is None
    data_statistics = run_preflight_checks(data, start.config) if network_is_known else None
    return (
        resolve_config(start.config, rank_count, resolve_auto_values(start.config, data)),
        data_fingerprint,
        data_statistics,
    )


def _find_data(job: TrainingJob, initial_start: RunStart, hardware: Hardware | None) -> tuple[RunStart, DataSplit]:
    sources = _collect_sources(initial_start.input_path, initial_start.config, ())
    start = _complete_settings(job, initial_start, sources, hardware)
    return start, split_sources(sources, start.config)


def make_plan(job: TrainingJob, communicator: Communicator, stack: ExitStack) -> RunPlan:
    """Resolve everything that needs no network.

    This is a collective operation. Rank 0 holds the lock of the run directory until `stack` closes.
    """
    initial_start = communicator.run_on_rank_zero(lambda: _resolve_start(job, communicator.size, stack))
    hardware = _detect_hardware(job, communicator) if initial_start.config.auto_plan else None
    if job.factories.train_data or job.factories.val_data:  # not picklable, so each rank builds them
        stack.enter_context(preserve_global_generators())
        with communicator.synchronize_errors():
            sources = _collect_sources(
                initial_start.input_path, initial_start.config, _make_user_sources(job, initial_start.requested)
            )
        start = communicator.run_on_rank_zero(lambda: _complete_settings(job, initial_start, sources, hardware))
        with communicator.synchronize_errors():
            data = split_sources(sources, start.config)
    else:
        start, data = communicator.run_on_rank_zero(lambda: _find_data(job, initial_start, hardware))
    if hardware is not None and _supports_cuda_graph(job, hardware):
        # Not added to `inherited`, because a resumed job may have other devices, and selects it again.
        start = replace(start, config=make_config(start.config.dump_explicit() | select_cuda_graph(start.config)))
    config, data_fingerprint, data_statistics = communicator.run_on_rank_zero(
        lambda: _validate_and_resolve(job, start, data, communicator.size)
    )
    return RunPlan(start, config, data, data_fingerprint, data_statistics)
