"""Sweeps over the configs of a schedule: validation, then a frozen copy for Slurm or sequential training."""

import gc
import hashlib
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from cpn.config.keys import Network, ReadOptions
from cpn.config.schedule import Schedule
from cpn.config.settings import Config, resolve_config, resolve_run_values
from cpn.distributed import slurm
from cpn.distributed.communicator import Communicator
from cpn.training.api import run_training
from cpn.training.job import TrainingJob
from cpn.training.run_directory import validate_run_name
from cpn.utils.errors import InputError, RunError, Stopped, explain_error, format_list
from cpn.utils.files import make_directory, write_text

log = logging.getLogger(__name__)
_DATA_KEYS = ("in_channels", "classes", "data", "pattern", "pseudo_labels", "folds", "group_pattern", "skip_bad_files")
#: A larger crop would reveal no further errors.
_MAX_CROP_SIDE = 256


def _deduplicate_configs(configs: Sequence[Config], keys: Iterable[str]) -> list[Config]:
    """Return one config for each combination of values of `keys`."""
    included = set(keys)
    return list({config.model_dump_json(include=included): config for config in configs}.values())


def _check_data(configs: Sequence[Config], input_path: Path) -> None:
    from cpn.data.preflight import run_preflight_checks
    from cpn.training.plan import gather_data

    for config in _deduplicate_configs(configs, [*_DATA_KEYS, *ReadOptions.model_fields]):
        data = gather_data(input_path, config)
        if config.checkpoint is None and not config.auto_plan:  # otherwise the input channels are not known yet
            run_preflight_checks(data, config)


def _check_networks(configs: Sequence[Config], rank_count: int) -> None:
    """Build each distinct network and optimiser once, which also caches their downloads."""
    import torch

    from cpn.data.preflight import get_auto_defaults
    from cpn.training.network import make_network
    from cpn.training.optimisers import make_optimiser, make_scheduler

    for config in _deduplicate_configs(configs, Network.model_fields):
        resolved_config = resolve_config(config, rank_count, get_auto_defaults(config))
        small_crop = {"crop_size": [min(side, _MAX_CROP_SIDE) for side in resolved_config.crop_shape]}
        make_network(resolve_config(resolved_config, rank_count, small_crop), torch.device("cpu"))
    for config in configs:
        resolved_config = resolve_config(config, rank_count, get_auto_defaults(config))
        make_scheduler(make_optimiser([torch.nn.Parameter(torch.zeros(2, 2))], resolved_config), resolved_config, 1)


def check_configs(configs: Sequence[Config], input_path: Path, rank_count: int) -> None:
    for config in configs:
        resolve_run_values(config, rank_count)
    _check_data(configs, input_path)
    _check_networks(configs, rank_count)


def _compute_short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _compute_sweep_digest(schedule: Schedule, overrides: Sequence[str], input_path: Path) -> str:
    return _compute_short_hash(json.dumps([schedule.options, overrides, str(input_path.absolute())], sort_keys=True))


def get_sweep_name(name: str | None, schedule: Schedule, overrides: Sequence[str], input_path: Path) -> str:
    """Return the NAME of the runs NAME-ID. The default is a content digest, so restarting a sweep resumes it."""
    return validate_run_name(
        name or f"{Path(schedule.source).stem}-{_compute_sweep_digest(schedule, overrides, input_path)}"
    )


def freeze_sweep(
    schedule: Schedule,
    ids: Sequence[int],
    overrides: Sequence[str],
    paths: tuple[Path, Path],
    name: str | None,
    resources: slurm.SlurmResources,
) -> tuple[Path, str, list[str]]:
    """Validate every config and its data, and copy the schedule, so that later edits do not affect a queued job.

    `paths` are the input and output directories. Return the directory for scripts and logs, the sweep name, and the
    arguments that select the copy.
    """
    input_path, output_path = (path.absolute() for path in paths)
    check_configs([schedule.config(config_id, overrides) for config_id in ids], input_path, resources.rank_count)
    name = get_sweep_name(name, schedule, overrides, input_path)
    directory = output_path / f"{name}.sweep"
    make_directory(directory)
    frozen_path = directory / f"schedule-{_compute_sweep_digest(schedule, overrides, input_path)}.json"
    schedule.save(frozen_path)
    arguments = [f"--schedule={frozen_path}", f"--input_path={input_path}", f"--output_path={output_path}"]
    return directory, name, arguments + [f"--set={override}" for override in overrides]


def save_script(directory: Path, text: str) -> Path:
    path = directory / f"job-{_compute_short_hash(text)}.sbatch"
    write_text(path, text)
    return path


def _get_message_and_status(error: Exception, communicator: Communicator) -> tuple[str, int]:
    """Return the message and exit status of `error`. Re-raise it if it is unexpected or local to this rank."""
    run_error = explain_error(error)
    if run_error is None or (communicator.size > 1 and not run_error.shared):
        raise error
    return str(run_error), run_error.status


def train_sequentially(jobs: Mapping[int, TrainingJob], communicator: Communicator, nproc: int | None) -> None:
    """Train `jobs` sequentially.

    The jobs are named, so finished ones are skipped and unfinished ones resume. A failed job does not stop the others.
    """
    causes, statuses = [], set()  # not the errors, whose tracebacks would keep their networks on the GPU
    for job_number, (config_id, job) in enumerate(jobs.items(), 1):
        log.info("Config %d (%d of %d)", config_id, job_number, len(jobs))
        try:
            run_training(job, nproc)
        except Stopped as error:
            error.args = (f"Stopped by a signal in config {config_id}, after saving. The same command continues.",)
            raise
        except Exception as error:
            cause, status = _get_message_and_status(error, communicator)
            if communicator.rank == 0:
                log.warning("Config %d failed: %s", config_id, cause)
            causes.append(f"config {config_id}: {cause}")
            statuses.add(status)
        gc.collect()
    if causes:
        error_type = InputError if statuses == {InputError.status} else RunError
        with communicator.synchronize_errors():
            raise error_type(f"{len(causes)} of {len(jobs)} configs failed:{format_list(causes)}")
    if not any(job.dry_run for job in jobs.values()):
        log.info("All %d configs are done. cpn runs compares them.", len(jobs))
