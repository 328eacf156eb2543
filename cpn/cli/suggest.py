import argparse
from pathlib import Path

from cpn.cli.arguments import add_override_argument, make_integer_parser, parse_allowed_overrides, print_table
from cpn.cli.predict import add_input_argument, add_option_flags, create_predictor
from cpn.distributed import process
from cpn.utils.errors import InputError

_OVERRIDE_KEYS = (
    "channels",
    "axes",
    "stack",
    "series",
    "level",
    "data_norm_method",
    "score_thresh",
    "nms_thresh",
    "scale",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", "--model", required=True, help="a built-in model, a model file, an exported model or a run directory")
    add_input_argument(parser)
    add("-o", "--output", required=True, type=Path, metavar="DIR", help="the directory of corrections to add images to")
    add(
        "-n",
        "--count",
        type=make_integer_parser(1),
        default=5,
        metavar="N",
        help="the number of images to add (default: 5)",
    )
    add("--format", default="rois,geojson", help="rois for Fiji, geojson for QuPath, or both (default)")
    add_option_flags(parser, ["diameter", "pattern"])
    add("-d", "--device", default="auto", metavar="auto|cpu|0")
    add_override_argument(parser, f"change one of: {', '.join(_OVERRIDE_KEYS)}")


def run(arguments: argparse.Namespace) -> None:
    with process.freeze_imports():
        from cpn.distributed.context import Context
        from cpn.measurement.writers import parse_formats
        from cpn.prediction.suggest import WRITERS, suggest_images

    formats = parse_formats(arguments.format)
    if not set(formats) <= WRITERS.keys():
        raise InputError(f"--format {arguments.format}: only rois and geojson can be corrected. Choose one or both.")
    options = parse_allowed_overrides(arguments.overrides, _OVERRIDE_KEYS)
    options |= {"diameter": arguments.diameter, "pattern": arguments.pattern}
    predictor = create_predictor(arguments, options)
    context = Context(threads=predictor.threads)
    suggestions = suggest_images(
        predictor.segmenter, arguments.input, arguments.output, arguments.count, formats, context
    )
    rows = [
        [suggestion.copy.name, f"{suggestion.uncertainty:.2f}", str(suggestion.object_count)]
        for suggestion in suggestions
    ]
    print_table([["image", "doubt", "objects"], *rows])
    print(f"Copied {len(rows)} images with their outlines to {arguments.output}. Correct them in Fiji or QuPath.")
