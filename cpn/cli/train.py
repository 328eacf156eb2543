"""`cpn train`: train or resume one config, or train several in sequence."""

import argparse
import os
from pathlib import Path

from cpn.cli.arguments import add_override_argument, add_pattern_argument, make_integer_parser
from cpn.config.schedule import Schedule
from cpn.config.settings import Config
from cpn.distributed.communicator import Communicator, get_communicator
from cpn.distributed.process import BACKENDS, detect_launcher
from cpn.training.api import run_training
from cpn.training.job import TrainingJob
from cpn.training.sweeps import get_sweep_name, train_sequentially
from cpn.utils.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", "--input_path", type=Path, metavar="DIR", help="the training data (default: ./inputs)")
    add(
        "-o",
        "--output_path",
        type=Path,
        default=Path("outputs"),
        metavar="DIR",
        help="the parent directory of runs (default: ./outputs)",
    )
    add(
        "-s",
        "--schedule",
        metavar="FILE",
        help="the schedule file, also searched for in schedules/ (default: schedule.json)",
    )
    add("-c", "--config_id", metavar="IDS", help="the config (default: 0), or several in sequence, such as 0,2-5")
    add(
        "-w",
        "--workers",
        type=make_integer_parser(0),
        metavar="N",
        help="loader workers per rank (default: by core count)",
    )
    add_override_argument(parser)
    add_pattern_argument(parser)
    add("--lr", dest="overrides", action="append", type="lr={}".format, metavar="X", help="short for --set lr=X")
    add(
        "--bs",
        dest="overrides",
        action="append",
        type="batch_size={}".format,
        metavar="N",
        help="short for --set batch_size=N",
    )
    add("--name", help="write to OUTPUT/NAME, and resume that run if it is unfinished (default: a generated name)")
    add("-r", "--resume", type=Path, metavar="RUN", help="resume this run directory with its stored settings")
    add("-d", "--device", default="auto", metavar="auto|cpu|xla|0,1", help="the CPUs, XLA devices or GPUs to use")
    add("--backend", choices=BACKENDS, default="auto", help="the backend that exchanges gradients between ranks")
    add("--nproc", type=make_integer_parser(1), metavar="N", help="start N ranks on this machine, without MPI")
    add("--dry-run", action="store_true", help="check settings and data, and print the plan and its estimated cost")


def _build_job(
    arguments: argparse.Namespace, config: Config | None, name: str | None, resume: Path | None = None
) -> TrainingJob:
    forwarded_keys = ("input_path", "output_path", "workers", "device", "backend", "dry_run")
    options = {key: getattr(arguments, key) for key in forwarded_keys}
    return TrainingJob(config, tuple(arguments.overrides), name=name, resume=resume, **options)


def _build_resumed_job(arguments: argparse.Namespace) -> TrainingJob:
    if arguments.schedule or arguments.config_id is not None or arguments.name:
        raise InputError("--resume continues a run with its stored settings and name. Omit -s, -c and --name.")
    run_directory = arguments.resume
    if not os.path.exists(run_directory) and os.path.exists(arguments.output_path / run_directory):
        run_directory = arguments.output_path / run_directory
    return _build_job(arguments, None, None, run_directory)


def _build_jobs(arguments: argparse.Namespace) -> TrainingJob | dict[int, TrainingJob]:
    """Return one job, or a job for each id if several config ids are specified."""
    if arguments.resume is not None:
        return _build_resumed_job(arguments)
    schedule = Schedule.load(arguments.schedule or "schedule.json")
    id_text = "0" if arguments.config_id is None else arguments.config_id
    configs = {config_id: schedule.config(config_id, arguments.overrides) for config_id in schedule.select(id_text)}
    if id_text.strip().isdecimal():
        return _build_job(arguments, configs[int(id_text)], arguments.name)
    name = get_sweep_name(arguments.name, schedule, arguments.overrides, arguments.input_path or Path("inputs"))
    return {config_id: _build_job(arguments, config, f"{name}-{config_id}") for config_id, config in configs.items()}


def run(arguments: argparse.Namespace) -> None:
    # Without MPI, connecting imports torch, which should not delay the error for an invalid setting.
    world = get_communicator() if detect_launcher().uses_mpi else Communicator()
    jobs = world.run_on_rank_zero(lambda: _build_jobs(arguments))
    if isinstance(jobs, TrainingJob):
        run_training(jobs, arguments.nproc)
    else:
        train_sequentially(jobs, get_communicator(), arguments.nproc)
