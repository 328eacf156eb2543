"""Selection of a Slurm job's time limit from dry runs on the submitting node."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cpn.config.settings import Config, make_config, resolve_run_values
from cpn.data.sampling import RecordSampler
from cpn.distributed import slurm
from cpn.distributed.devices import get_usable_gpus
from cpn.training.api import run_training
from cpn.training.auto_plan import Hardware, plan_settings
from cpn.training.job import TrainingJob
from cpn.training.plan import gather_data
from cpn.utils.errors import RunError, Stopped
from cpn.utils.progress import format_duration

log = logging.getLogger(__name__)
#: The limit is the estimate times this factor, for slower nodes and communication, plus a margin for the start-up and
#: for the signal that stops a run five minutes before its limit.
_SAFETY_FACTOR, _MARGIN_MINUTES = 1.5, 15
_MAX_TIMED_CONFIGS = 8
#: Configs that differ only in these keys take equally long.
_TIME_INVARIANT_KEYS = {"seed", "sampler_seed", "split_seed", "fold", "lr", "base_lr", "loss_weights"}


def _make_single_rank_config(config: Config, input_path: Path, resources: slurm.SlurmResources) -> Config:
    """Return a config with the batch size and the step count that one rank of `resources` has under `config`."""
    data = gather_data(input_path, config)
    if config.auto_plan:
        hardware = Hardware(resources.rank_count, bool(resources.gpus), resources.cpus_per_task)
        config = make_config(config.dump_explicit() | plan_settings(config, data, hardware) | {"auto_plan": False})
    values = resolve_run_values(config, resources.rank_count)
    steps = RecordSampler(data.train, 0, False, values["global_batch_size"], config.steps_per_epoch).steps_per_epoch
    return make_config(config.dump_explicit() | values | {"global_batch_size": None, "steps_per_epoch": steps})


def _estimate_longest_run(
    configs: Sequence[Config], input_path: Path, resources: slurm.SlurmResources, workers: int | None
) -> float:
    """Return the seconds of the longest of `configs`. Raise `RunError` with the reason if this node cannot tell."""
    if all(config.max_minutes and not config.max_steps for config in configs):
        return 60 * max(config.max_minutes or 0 for config in configs)
    if resources.gpus and not get_usable_gpus("auto"):
        raise RunError("The job uses GPUs, and this node has none to time it on.")
    distinct = {config.model_dump_json(exclude=_TIME_INVARIANT_KEYS): config for config in configs}
    if len(distinct) > _MAX_TIMED_CONFIGS:
        raise RunError(f"{len(distinct)} configs may differ in speed, and at most {_MAX_TIMED_CONFIGS} are timed.")
    job = TrainingJob(
        None,
        input_path=input_path,
        workers=workers,
        device="auto" if resources.gpus else "cpu",
        dry_run=True,
        max_cores=resources.cpus_per_task,
    )
    durations = []
    for config in distinct.values():
        run = run_training(replace(job, config=_make_single_rank_config(config, input_path, resources)))
        assert run.estimate is not None
        durations.append(run.estimate.total_seconds)
    return max(durations)


def select_time_limit(
    configs: Sequence[Config], input_path: Path, resources: slurm.SlurmResources, workers: int | None = None
) -> str:
    """Return a time limit that fits each of `configs`, and is at most `resources.time`. Longer runs are requeued."""
    try:
        seconds = _estimate_longest_run(configs, input_path, resources.resolve_gpus(), workers)
    except Stopped:
        raise
    except RunError as error:
        log.info("Using --time %s, without an estimate. %s", resources.time, error)
        return resources.time
    hours, minutes = divmod(math.ceil(_SAFETY_FACTOR * seconds / 60) + _MARGIN_MINUTES, 60)
    time_limit = min(f"{hours:02}:{minutes:02}:00", resources.time, key=slurm.parse_time_limit)
    log.info("Using --time %s. The longest run is estimated at %s.", time_limit, format_duration(seconds))
    return time_limit
