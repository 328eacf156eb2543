"""`cpn submit`: submit a Slurm array over the configs of a schedule."""

import argparse
import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from cpn.cli.arguments import add_override_argument, add_pattern_argument, make_integer_parser
from cpn.distributed import slurm


class _StoreTimeAction(argparse.Action):
    """Stores --time, and records that it was specified, even if it equals the default."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        namespace.time, namespace.is_time_specified = values, True


def add_slurm_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Slurm").add_argument
    add("--nodes", type=make_integer_parser(1), default=1, metavar="N", help="nodes per run (default: 1)")
    add(
        "--gpus",
        type=make_integer_parser(0),
        metavar="N",
        help="GPUs per node (default: 1, or 0 on a cluster without GPUs)",
    )
    add("--tasks", type=make_integer_parser(1), metavar="N", help="ranks per node (default: one per GPU)")
    add("--cpus", type=make_integer_parser(1), metavar="N", help="cores per rank (default: 8 with GPUs, else 4)")
    add(
        "--time",
        action=_StoreTimeAction,
        default=slurm.SlurmResources.time,
        help="the time limit of each job; a run that needs longer requeues itself (default: 12 hours, or less if cpn "
        "submit can estimate the duration)",
    )
    for option in ("partition", "account", "mem"):
        add(
            f"--{option}",
            dest="options",
            action="append",
            default=[],
            type=f"--{option}={{}}".format,
            metavar=option.upper(),
        )
    add(
        "--sbatch",
        dest="options",
        action="append",
        metavar="OPTION",
        help="any other sbatch option, as in --sbatch=--qos=long",
    )
    add("--site", type=Path, metavar="FILE", help="the script that sets modules and account (default: slurm/site.sh)")


def collect_resources(arguments: argparse.Namespace) -> slurm.SlurmResources:
    values = {key: getattr(arguments, key) for key in ("nodes", "gpus", "tasks", "cpus", "time", "site")}
    return slurm.SlurmResources(**values, options=tuple(arguments.options))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-s", "--schedule", required=True, metavar="FILE", help="the schedule file")
    add("-c", "--config_id", metavar="IDS", help="the configs to train, such as 0,3-5 (default: all)")
    add("-i", "--input_path", type=Path, default=Path("inputs"), metavar="DIR", help="the training data")
    add("-o", "--output_path", type=Path, default=Path("outputs"), metavar="DIR", help="the parent directory of runs")
    add("-w", "--workers", type=make_integer_parser(0), metavar="N", help="loader workers per rank")
    add_override_argument(parser)
    add_pattern_argument(parser)
    add("--name", help="runs are OUTPUT/NAME-ID (default: from the schedule, so the same sweep continues)")
    add("--at-once", type=make_integer_parser(1), metavar="N", help="run at most this many configs at a time")
    add("--print", "--dry-run", action="store_true", help="check, freeze and print the script, but do not submit")
    add_slurm_arguments(parser)
    parser.set_defaults(is_time_specified=False)


def run(arguments: argparse.Namespace) -> None:
    from cpn.config.schedule import Schedule
    from cpn.training.sweeps import freeze_sweep, save_script
    from cpn.training.time_limit import select_time_limit

    schedule, slurm_resources = Schedule.load(arguments.schedule), collect_resources(arguments)
    ids, paths = schedule.select(arguments.config_id), (arguments.input_path, arguments.output_path)
    slurm.parse_time_limit(slurm_resources.time)
    with redirect_stdout(sys.stderr):  # with --print, stdout must contain only the script
        sweep_directory, name, common_arguments = freeze_sweep(
            schedule, ids, arguments.overrides, paths, arguments.name, slurm_resources
        )
        if not arguments.is_time_specified:
            configs = [schedule.config(config_id, arguments.overrides) for config_id in ids]
            time_limit = select_time_limit(configs, arguments.input_path, slurm_resources, arguments.workers)
            slurm_resources = replace(slurm_resources, time=time_limit)
    if arguments.workers is not None:
        common_arguments.append(f"--workers={arguments.workers}")
    command = f'train {shlex.join(common_arguments)} -c "$id" {shlex.quote(f"--name={name}-")}"$id"'
    script_text = slurm.build_script(name, sweep_directory, slurm_resources, command, ids, arguments.at_once)
    if arguments.print:
        print(script_text, end="")
        return
    job_id = slurm.submit_job(save_script(sweep_directory, script_text), slurm_resources)
    print(
        f"Submitted job {job_id} for {len(ids)} configs. Runs: {arguments.output_path / name}-ID. Logs: "
        f"{sweep_directory}"
    )
