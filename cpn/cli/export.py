"""`cpn export`: write a model as an ONNX file or a bioimage.io package."""

import argparse
from pathlib import Path

from cpn.cli.arguments import add_override_argument, add_overwrite_argument, parse_allowed_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", "--model", required=True, help="a model file, a run directory or a built-in model")
    add(
        "-o",
        "--output",
        required=True,
        type=Path,
        metavar="FILE",
        help="FILE.onnx for cpn without torch, or FILE.zip, a bioimage.io package for Fiji and QuPath",
    )
    add(
        "--int8",
        nargs="+",
        default=[],
        metavar="IMAGES",
        help="quantise to 8 bits (faster, slightly less accurate), calibrated on these images or their directory",
    )
    add_overwrite_argument(parser)
    add = parser.add_argument_group("for a bioimage.io package").add_argument
    add("--author", action="append", default=[], metavar="NAME", help="an author of the package (required; repeatable)")
    add("--license", metavar="ID", help="the SPDX licence identifier, such as CC-BY-4.0 (required)")
    add(
        "--sample",
        metavar="IMAGE",
        help="a typical image, which sets the package's channels, object size and pixel size; a crop of it is "
        "included as the test input",
    )
    add("--diameter", type=float, metavar="PX", help="the typical object diameter in the images to segment")
    add("--pixel-size", type=float, metavar="UM", help="their microns per pixel; QuPath resamples to this value")
    add_override_argument(parser, "channels=[...] selects among the sample's channels")


def run(arguments: argparse.Namespace) -> None:
    from cpn.exporters.api import export

    output = export(
        arguments.model,
        arguments.output,
        int8=arguments.int8,
        authors=arguments.author,
        license=arguments.license,
        sample=arguments.sample,
        diameter=arguments.diameter,
        pixel_size=arguments.pixel_size,
        overwrite=arguments.overwrite,
        **parse_allowed_overrides(arguments.overrides, ["channels"]),
    )
    usage_hint = f"Use it as: cpn predict -m {output} -i IMAGES -o OUT"
    if output.suffix.lower() == ".zip":
        usage_hint = "The README inside explains how to use it in Fiji and QuPath."
    print(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB). {usage_hint}")
