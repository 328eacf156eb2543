import argparse

from cpn.cli import predict
from cpn.distributed import process
from cpn.distributed.communicator import get_communicator
from cpn.measurement.options import MEASURE_OPTION_NAMES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    predict.add_file_arguments(parser, "csv")
    parser.add_argument(
        "--labels",
        required=True,
        metavar="DIR|FILE",
        help="label images, ImageJ ROIs or GeoJSON named after their images; among cpn's results, corrected files",
    )
    predict.add_option_arguments(parser, MEASURE_OPTION_NAMES)


def run(arguments: argparse.Namespace) -> None:
    with process.freeze_imports():
        from cpn.prediction.predictor import measure

    process.retain_freed_memory()
    with get_communicator().synchronize_errors():
        options = predict.collect_options(arguments, MEASURE_OPTION_NAMES)
    summary = measure(arguments.input, arguments.labels, arguments.output, arguments.format, **options)
    predict.report_summary(summary, "Measured", arguments.output)
