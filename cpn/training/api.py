"""`cpn.train`, the entry point of training for both the library and the command."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cpn.config.schedule import resolve_single_config
from cpn.config.settings import Config, make_config, merge_values
from cpn.distributed import failures, signals
from cpn.distributed.communicator import get_communicator
from cpn.distributed.context import Context
from cpn.distributed.process import BACKENDS
from cpn.distributed.spawn import report_progress_to_parent, spawn_ranks
from cpn.training.job import Factories, Run, TrainingJob
from cpn.utils.errors import InputError, Stopped
from cpn.utils.logging import capture_run_log


def _run_rank(job: TrainingJob) -> Run:
    communicator = get_communicator()
    context = Context(job.progress, job.cancel, communicator=communicator, is_signalled=signals.is_stop_requested)
    with ExitStack() as stack:
        start_log_file = stack.enter_context(capture_run_log(communicator.rank))
        from cpn.training.plan import make_plan

        plan = make_plan(job, communicator, stack)
        with communicator.synchronize_errors():
            if job.cancel is not None and job.cancel.is_set():
                raise Stopped("Cancelled before training began.")
        from cpn.training.setup import execute_plan  # imports torch and celldetection only after the input is validated

        return execute_plan(job, plan, context, start_log_file, stack)


def run_training(job: TrainingJob, nproc: int | None = None) -> Run:
    """Train on this rank, or on `nproc` new processes."""
    job = replace(job, start_time=time.time())
    with signals.defer_signals():
        if not nproc or nproc == 1:
            return _run_rank(job)
        caller_context = Context(job.progress, job.cancel, is_signalled=signals.is_stop_requested)
        worker_job = replace(job, progress=None if job.progress is None else report_progress_to_parent, cancel=None)
        return spawn_ranks(
            partial(_run_rank, worker_job), nproc, caller_context.report_progress, caller_context.is_stop_requested
        )


def train(
    config: Config | Mapping[str, Any] | None = None,
    input_path: str | Path | None = None,
    output_path: str | Path = "outputs",
    *,
    pattern: str | None = None,
    name: str | None = None,
    resume: str | Path | None = None,
    workers: int | None = None,
    device: str = "auto",
    backend: str = "auto",
    nproc: int | None = None,
    dry_run: bool = False,
    train_data: Callable[[Config], Sequence[Any]] | None = None,
    val_data: Callable[[Config], Sequence[Any]] | None = None,
    model: Callable[[Config], Any] | None = None,
    optimizer: Callable[[list[Any], Config], Any] | None = None,
    scheduler: Callable[[Any, int], Any] | None = None,
    on_epoch: Callable[[dict[str, Any]], None] | None = None,
    progress: Callable[[int, int], object] | None = None,
    cancel: threading.Event | None = None,
) -> Run:
    """Train as `cpn train` does; docs/python.md describes the arguments.

    `config` is a `Config` or a dictionary of single values, in which "extends" may name a base schedule. With
    `resume` it may be omitted, or contain only the changed keys. `pattern` sets the key of that name.

    `progress(done, total)` is called on the calling thread after each step. Once any thread sets `cancel`, the run is
    saved so that it can be resumed.

    Raises `InputError` for invalid input, and `Stopped` after a signal or `cancel`.
    """
    values = config.dump_explicit() if isinstance(config, Config) else resolve_single_config(config or {})
    if pattern is not None:
        values["pattern"] = pattern
    if resume is not None:
        from cpn.training.run_directory import get_stored_config, read_run

        values = merge_values(get_stored_config(Path(resume), read_run(Path(resume))).dump_explicit(), values)
    if backend not in BACKENDS:
        raise InputError(f"backend={backend!r}: use one of {', '.join(BACKENDS)}.")
    if workers is None and threading.current_thread() is not threading.main_thread() and (nproc or 1) == 1:
        workers = 0  # workers are forked, which is unsafe while other threads are running
    job = TrainingJob(
        make_config(values),
        input_path=None if input_path is None else Path(input_path),
        output_path=Path(output_path),
        name=name,
        resume=None if resume is None else Path(resume),
        workers=workers,
        device=device,
        backend=backend,
        dry_run=dry_run,
        factories=Factories(train_data, val_data, model, optimizer, scheduler),
        on_epoch=on_epoch,
        progress=progress,
        cancel=cancel,
    )
    with failures.abort_on_local_error():
        return run_training(job, nproc)
