"""The `cpn` command."""

import atexit
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from cpn import __version__
from cpn.cli.arguments import CommandParser
from cpn.distributed import failures, process, signals
from cpn.distributed.communicator import get_communicator
from cpn.distributed.process import detect_launcher
from cpn.utils.logging import log_to_console

COMMANDS = {
    "train": "train one config of a schedule",
    "schedule": "list the configs of a schedule",
    "check": "read a data directory and report every problem",
    "prepare": "convert a data set to H5",
    "submit": "submit a Slurm array over configs",
    "runs": "compare runs",
    "predict": "segment the cells in images",
    "measure": "write tables and result files for existing labels or contours",
    "evaluate": "score predicted labels against true ones",
    "selftrain": "train successive models, each of which pseudo-labels images for the next",
    "suggest": "select the images to correct next",
    "export": "write a model for prediction without torch, or for Fiji and QuPath",
    "doctor": "test this machine or cluster",
}
_DISTRIBUTED_COMMANDS = ("train", "predict", "measure", "selftrain", "doctor")


def _run_command(argv: Sequence[str]) -> int:
    command = argv[0] if argv else None
    parser = CommandParser(prog="cpn", description="Train and apply Contour Proposal Networks.")
    parser.add_argument("--version", action="version", version=f"cpn {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {
        name: commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        for name, summary in COMMANDS.items()
    }
    if command not in COMMANDS:
        parser.parse_args(argv)
        return 2
    with process.freeze_imports():
        module = import_module(f"cpn.cli.{command}")
    module.add_arguments(parsers[command])
    # cpn doctor connects later, with a timeout.
    if command in _DISTRIBUTED_COMMANDS and command != "doctor" and detect_launcher().uses_mpi:
        with get_communicator().synchronize_errors():
            arguments = parser.parse_args(argv)
    else:
        arguments = parser.parse_args(argv)
    with log_to_console(
        detect_launcher().rank if command in _DISTRIBUTED_COMMANDS else 0, stderr_only=getattr(arguments, "json", False)
    ):
        return module.run(arguments) or 0


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    # NumPy's products are small here, and its idle threads would spin on the cores of the network and of other ranks.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # finding them reads the metadata of all installed packages
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # file names need not fit the terminal's encoding
    try:
        with process.own_process():
            if not argv or argv[0] not in _DISTRIBUTED_COMMANDS:
                return _run_command(argv)
            signals.install_handler()  # until the process ends: a signal can arrive twice, or during the exit
            with signals.defer_signals():
                return _run_command(argv)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        return failures.report_error(error)


def run_and_exit() -> NoReturn:
    """Run the command as the entry point of its process.

    Unloading numba and ONNX Runtime is 5% of a short prediction. It is skipped unless torch or MPI were loaded, which
    need the interpreter's finalisation.
    """
    exit_code = main()
    if not exit_code and "numba" in sys.modules and not sys.modules.keys() & {"torch", "mpi4py"}:
        with suppress(OSError):
            atexit._run_exitfuncs()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)
    sys.exit(exit_code)
