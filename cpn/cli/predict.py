import argparse
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cpn.cli.arguments import add_override_argument, add_overwrite_argument, parse_allowed_overrides
from cpn.config.keys import ReadOptions
from cpn.distributed import process
from cpn.distributed.communicator import get_communicator
from cpn.measurement.options import FLAGS, PREDICT_OPTION_NAMES, Options, make_options
from cpn.models.locate import BUILT_IN_MODELS
from cpn.utils.errors import InputError, format_list

if TYPE_CHECKING:
    from cpn.prediction.batch.plan import Summary
    from cpn.prediction.predictor import Predictor


def _parse_flag_value(text: str) -> Any:
    """Convert `text` to a number, a list of comma-separated values or a lower-case string. `Options` validates it."""
    if "," in text:
        return [_parse_flag_value(item) for item in text.split(",")]
    for parse_number in (int, float):
        with suppress(ValueError):
            return parse_number(text)
    return text.lower()


def add_option_flags(parser: argparse.ArgumentParser, option_names: Iterable[str]) -> None:
    """Add the flags that `Options` declares for `option_names`. The value of an omitted flag is None."""
    for name in filter(FLAGS.__contains__, option_names):
        flag, annotation = FLAGS[name], Options.model_fields[name].annotation
        flag_name = "--" + name.replace("_", "-")
        if annotation is bool:
            parser.add_argument(flag_name, action="store_true", default=None, help=flag.help)
        elif annotation == list[str]:
            parser.add_argument(flag_name, action="append", metavar=flag.metavar, help=flag.help)
        else:
            parser.add_argument(
                flag_name,
                type=str if annotation == str | None else _parse_flag_value,
                nargs=None if flag.implicit_value is None else "?",
                const=flag.implicit_value,
                metavar=flag.metavar,
                help=flag.help,
            )


def _get_override_keys(option_names: Iterable[str]) -> list[str]:
    """Return the `option_names` that --set accepts: those without a flag, and the read options of a schedule."""
    return [name for name in option_names if name in ReadOptions.model_fields or name not in (*FLAGS, "overwrite")]


def add_option_arguments(parser: argparse.ArgumentParser, option_names: Sequence[str]) -> None:
    """Add the flags of `option_names`, and --set for the others."""
    add_option_flags(parser, option_names)
    add_override_argument(parser, f"change one of: {', '.join(_get_override_keys(option_names))}")


def collect_options(
    arguments: argparse.Namespace, option_names: Sequence[str] = PREDICT_OPTION_NAMES
) -> dict[str, Any]:
    """Return the keyword options that the flags and --set specify."""
    options = {name: value for name in option_names if (value := getattr(arguments, name, None)) is not None}
    return options | parse_allowed_overrides(arguments.overrides, _get_override_keys(option_names))


def add_input_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i",
        "--input",
        required=True,
        nargs="+",
        action="extend",
        metavar="IN",
        help="files, directories or quoted globs",
    )


def add_file_arguments(parser: argparse.ArgumentParser, default_format: str) -> None:
    """Add the flags for inputs, output and formats."""
    add_input_argument(parser)
    add = parser.add_argument
    add("-o", "--output", required=True, type=Path, metavar="OUT", help="the output directory")
    add(
        "--format",
        default=default_format,
        help="a comma-separated list of tiff, h5, rois, geojson, csv, zarr, overlay, rings (default: "
        f"{default_format})",
    )
    add_overwrite_argument(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-m",
        "--model",
        required=True,
        nargs="+",
        action="extend",
        help=f"{', '.join(BUILT_IN_MODELS)} (built in), a model file, an export or a run directory; several form an "
        "ensemble",
    )
    add_file_arguments(parser, "tiff")
    add("-d", "--device", default="auto", metavar="auto|cpu|0,1", help="the CPU or the GPUs to use")
    add_option_arguments(parser, PREDICT_OPTION_NAMES)


def report_summary(summary: "Summary", verb: str, output: Path) -> None:
    """Print the summary of a job, and raise `InputError` if any image failed. This is a collective."""
    communicator = get_communicator()
    if communicator.rank == 0:
        skipped = f"; {len(summary.skipped)} were already done" if summary.skipped else ""
        print(f"{verb} {summary.objects} objects in {len(summary.done)} images{skipped}. Results: {output}", flush=True)
    with communicator.synchronize_errors():
        if summary.failed:
            raise InputError(f"{len(summary.failed)} images failed:{format_list(list(summary.failed.values()), 100)}")


def _load_job_dependencies() -> None:
    """Load what a job otherwise loads on first use, in the order in which it needs them."""
    from cpn.ops.jit import initialise_runtime
    from cpn.prediction.batch.report import load_template

    for name in ("filelock", "cpn.io.images.tiff", "cpn.io.images.tiff_writer", "numpy.ma"):
        import_module(name)
    initialise_runtime()
    load_template()


def create_predictor(arguments: argparse.Namespace, options: dict[str, Any]) -> "Predictor":
    """Check that `arguments.input` exists, and then load `arguments.model`, which is slow. This is a collective."""
    with process.freeze_imports():
        from cpn.io.pairing import list_images
        from cpn.prediction.predictor import Predictor

    process.retain_freed_memory()
    communicator = get_communicator()
    with communicator.synchronize_errors():
        for source in arguments.input if communicator.rank == 0 else ():
            list_images(source)
    # ONNX Runtime releases the GIL while it loads and runs a graph. An error here recurs at the first use.
    pool = ThreadPoolExecutor(1)
    pool.submit(_load_job_dependencies)
    pool.shutdown(wait=False)
    return Predictor(arguments.model, arguments.device, **options)


def run(arguments: argparse.Namespace) -> None:
    with process.freeze_imports():
        from cpn.measurement.writers import get_available_content, parse_formats

    with get_communicator().synchronize_errors():
        options = collect_options(arguments)
        formats = parse_formats(arguments.format, get_available_content(make_options(options)))
    summary = create_predictor(arguments, options).run(arguments.input, arguments.output, formats)
    report_summary(summary, "Found", arguments.output)
