"""`cpn prepare`: convert a data set to H5 files."""

import argparse
from pathlib import Path

from cpn.cli.arguments import (
    add_override_argument,
    add_overwrite_argument,
    make_integer_parser,
    make_range_parser,
    parse_allowed_overrides,
)
from cpn.utils.errors import InputError, format_list

_ANNOTATION_LAYOUTS = ("coco", "livecell", "kaggle", "sartorius", "imagej", "qupath")
_LABELLED_LAYOUTS = ("folder", "cellpose", "omnipose", "bbbc038", "bbbc039", *_ANNOTATION_LAYOUTS)
#: The layouts that each option applies to.
_OPTION_LAYOUTS = {
    "images": _ANNOTATION_LAYOUTS,
    "region": ("imagej", "qupath"),
    "size": ("patches", "synthetic"),
    "count": ("synthetic",),
    **dict.fromkeys(("val_fraction", "seed", "group_pattern"), (*_LABELLED_LAYOUTS, "synthetic")),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, layouts = parser.add_argument, (*_LABELLED_LAYOUTS, "patches", "synthetic")
    add("layout", type=str.lower, choices=layouts, metavar="LAYOUT", help=", ".join(layouts))
    add("paths", type=Path, nargs="+", metavar="[SRC] DST", help="the data set, and the output directory for H5 files")
    add("--images", type=Path, metavar="DIR", help="the images, if they are not beside the annotations")
    add("--region", metavar="NAME", help='shapes of this name mark what was annotated (default: "region", if present)')
    add(
        "--val-fraction",
        type=make_range_parser(0, 0.99),
        metavar="X",
        help="put this fraction into DST/val, the rest into DST/train",
    )
    add(
        "--seed",
        type=make_integer_parser(0),
        metavar="N",
        help="the seed of the split and of synthetic images (default: 0)",
    )
    add("--group-pattern", metavar="REGEX", help="names with the same match stay in the same split")
    add(
        "--size",
        type=make_integer_parser(16),
        metavar="N",
        help="the side length of patches (default: 512) or synthetic images (256)",
    )
    add("--count", type=make_integer_parser(1), metavar="N", help="number of synthetic images (default: 32)")
    add("-w", "--workers", type=make_integer_parser(0), metavar="N", help="the number of worker processes")
    add_overwrite_argument(parser)
    add_override_argument(parser, "set how files are read (channels, axes, stack, series, level, split_labels)")


def run(arguments: argparse.Namespace) -> None:
    from cpn.config.keys import ReadOptions
    from cpn.config.settings import make_config
    from cpn.data.conversion.layouts import SourceDataset
    from cpn.data.conversion.prepare import ValidationSplit, prepare_dataset, prepare_patches, prepare_synthetic
    from cpn.io.output_directory import OutputDirectory

    layout, (*source, target) = arguments.layout, arguments.paths
    if len(source) != (0 if layout == "synthetic" else 1):
        raise InputError(f"cpn prepare {layout} takes {'DST' if layout == 'synthetic' else 'SRC and DST'}.")
    for option, layouts in _OPTION_LAYOUTS.items():
        if getattr(arguments, option) is not None and layout not in layouts:
            raise InputError(f"--{option.replace('_', '-')} does not apply to {layout}. Omit it.")
    allowed_keys = ["classes"] if layout == "synthetic" else [*ReadOptions.model_fields, "in_channels"]
    config = make_config(
        parse_allowed_overrides(arguments.overrides, allowed_keys) | {"group_pattern": arguments.group_pattern},
        "cpn prepare",
    )
    validation_split = ValidationSplit(arguments.val_fraction or 0.0, arguments.seed or 0, config.group_pattern)
    output_directory, workers = OutputDirectory(target, "prepare", arguments.overwrite), arguments.workers
    if layout == "synthetic":
        summary = prepare_synthetic(
            output_directory, arguments.count or 32, arguments.size or 256, config, validation_split, workers
        )
    elif layout == "patches":
        summary = prepare_patches(source[0], output_directory, arguments.size or 512, config, workers)
    else:
        summary = prepare_dataset(
            SourceDataset(layout, source[0], config, arguments.images, arguments.region),
            output_directory,
            validation_split,
            workers,
        )
    print(f"Wrote {summary.written} files to {target}; {summary.kept} were up to date.")
    if summary.removed:
        print(f"Removed {summary.removed} earlier patches of the same images.")
    if summary.problems:
        raise InputError(
            f"{len(summary.problems)} images were not converted. Fix them and rerun the "
            f"command:{format_list(summary.problems)}"
        )
