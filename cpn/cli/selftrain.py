"""`cpn selftrain`: train successive models on pseudo-labels, locally or as a chain of Slurm jobs."""

import argparse
import shlex
from pathlib import Path

from cpn.cli.arguments import add_override_argument, add_overwrite_argument, make_integer_parser
from cpn.cli.submit import add_slurm_arguments, collect_resources
from cpn.config.schedule import Schedule
from cpn.distributed import slurm
from cpn.distributed.communicator import get_communicator
from cpn.training.job import TrainingJob
from cpn.training.self_training import build_generation_job, check_pseudo_labels, self_train
from cpn.utils.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-s", "--schedule", required=True, metavar="FILE", help="the schedule file")
    add("-c", "--config_id", type=int, default=0, metavar="N", help="the config of the schedule (default: 0)")
    add("-i", "--input_path", type=Path, default=Path("inputs"), metavar="DIR", help="the labelled data")
    add(
        "-u",
        "--unlabelled",
        required=True,
        nargs="+",
        action="extend",
        metavar="IN",
        help="the unlabelled images, as files, directories or quoted globs",
    )
    add("-o", "--output_path", type=Path, default=Path("outputs"), metavar="DIR", help="the parent directory of runs")
    add("--name", default="selftrain", help="runs are OUTPUT/NAME-gen0, ... (default: selftrain)")
    add(
        "--generations",
        type=make_integer_parser(1),
        default=3,
        metavar="N",
        help="the number of models, including the first teacher (default: 3)",
    )
    add("-w", "--workers", type=make_integer_parser(0), metavar="N", help="loader workers per rank")
    add("-d", "--device", default="auto", metavar="auto|cpu|0,1")
    add_override_argument(parser)
    add_overwrite_argument(parser)
    add("--slurm", action="store_true", help="submit a chain of jobs, one per generation, with the options below")
    add_slurm_arguments(parser)


def _build_job(arguments: argparse.Namespace) -> TrainingJob:
    if not arguments.slurm and collect_resources(arguments) != slurm.SlurmResources():
        raise InputError("Slurm options need --slurm. To use several ranks here, start this command with mpirun.")
    config = Schedule.load(arguments.schedule).config(arguments.config_id, arguments.overrides)
    options = {key: getattr(arguments, key) for key in ("input_path", "output_path", "name", "workers", "device")}
    job = TrainingJob(config, **options)
    build_generation_job(job, 0)  # validates the settings
    return job


def _submit_generations(arguments: argparse.Namespace) -> None:
    from cpn.training.sweeps import freeze_sweep, save_script

    slurm_resources, paths = collect_resources(arguments), (arguments.input_path, arguments.output_path)
    sweep_directory, _, common_arguments = freeze_sweep(
        Schedule.load(arguments.schedule),
        [arguments.config_id],
        arguments.overrides,
        paths,
        arguments.name,
        slurm_resources,
    )
    common_arguments += [
        f"--config_id={arguments.config_id}",
        f"--name={arguments.name}",
        f"--device={arguments.device}",
    ]
    common_arguments += [f"--unlabelled={source}" for source in arguments.unlabelled]
    if arguments.workers is not None:
        common_arguments.append(f"--workers={arguments.workers}")
    if arguments.overwrite:
        common_arguments.append("--overwrite")
    previous_job_id = None
    for generation_index in range(arguments.generations):
        command = shlex.join(["selftrain", *common_arguments, f"--generations={generation_index + 1}"])
        job_name = f"{arguments.name}-gen{generation_index}"
        script_text = slurm.build_script(job_name, sweep_directory, slurm_resources, command)
        previous_job_id = slurm.submit_job(save_script(sweep_directory, script_text), slurm_resources, previous_job_id)
        print(f"Submitted job {previous_job_id} for generation {generation_index}.")


def run(arguments: argparse.Namespace) -> None:
    job = get_communicator().run_on_rank_zero(lambda: _build_job(arguments))
    if arguments.slurm:
        check_pseudo_labels(job, arguments.unlabelled, arguments.generations, arguments.overwrite)
        _submit_generations(arguments)
        return
    for result in self_train(job, arguments.unlabelled, arguments.generations, arguments.overwrite):
        if get_communicator().rank == 0:
            score = "not validated" if result.best_f1 is None else f"validation F1 {result.best_f1:.4f}"
            print(f"{result.folder}: {score}")
