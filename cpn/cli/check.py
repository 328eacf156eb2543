"""`cpn check`: report the problems of a data directory or an image."""

import argparse
import json
from pathlib import Path
from typing import Any

from cpn.cli.arguments import add_override_argument, add_overwrite_argument, add_pattern_argument, make_integer_parser
from cpn.utils.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", type=Path, metavar="DIR", help="the input directory or image to check")
    add("-s", "--schedule", metavar="FILE", help="check against this schedule's settings (default: the defaults)")
    add("-c", "--config_id", type=int, default=0, metavar="N", help="the config of the schedule (default: 0)")
    add_override_argument(parser)
    add_pattern_argument(parser)
    add("--sheet", type=Path, metavar="PNG", help="write a contact sheet of the images with their contours")
    add_overwrite_argument(parser)
    add("-w", "--workers", type=make_integer_parser(0), metavar="N", help="the number of worker processes")
    add("--json", action="store_true", help="print the report as one JSON object")


def _print_report(report: dict[str, Any]) -> None:
    hidden_keys = {"problems", "warnings", "usable"}
    if "shape" in report and not report["objects"]:  # one image, which is no data set and may have no labels
        hidden_keys |= {"images", "objects", "empty_images", "types", "image_sizes"}
    for key, value in report.items():
        if key in hidden_keys or value in ({}, None):
            continue
        if isinstance(value, dict):
            value = ", ".join(f"{name}: {v:g}" if isinstance(v, float) else f"{name}: {v}" for name, v in value.items())
        print(f"{key.replace('_', ' ').capitalize():<18}{value}")
    for message in report["warnings"]:
        print(f"Warning: {message}")
    for message in report["problems"]:
        print(f"Problem: {message}")
    if not report["usable"]:
        print("Training would reject this data.")
    elif not report["problems"]:
        print("No problems.")


def run(arguments: argparse.Namespace) -> int:
    from cpn.config.schedule import Schedule
    from cpn.data.check import check_data, render_contact_sheet
    from cpn.io.images.pillow import write_png
    from cpn.io.output_directory import stage_output_file

    schedule = Schedule() if arguments.schedule is None else Schedule.load(arguments.schedule)
    config = schedule.config(arguments.config_id, arguments.overrides)
    result = check_data(arguments.path, config, arguments.workers)
    if arguments.json:
        print(json.dumps(result.report, indent=2))
    else:
        _print_report(result.report)
    if arguments.sheet is not None and result.readable:
        class_names = list(result.report.get("class_names", {}).values())
        with stage_output_file(
            arguments.sheet, "check", arguments.path, result.files, arguments.overwrite
        ) as temporary_path:
            write_png(temporary_path, render_contact_sheet(result.readable, config, class_names))
    return 0 if result.report["usable"] else InputError.status
