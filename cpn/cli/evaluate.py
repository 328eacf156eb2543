"""`cpn evaluate`: score predicted labels against the ground truth."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cpn.cli.arguments import (
    add_override_argument,
    add_overwrite_argument,
    make_integer_parser,
    parse_allowed_overrides,
    print_table,
)

_COLUMNS = ("f1", "mean_f1", "precision", "recall", "panoptic_quality", "foreground_iou", "msa")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--truth", required=True, type=Path, metavar="DIR", help="true labels, or images with ROI zips or GeoJSON")
    add("--pred", required=True, type=Path, metavar="DIR", help="the predicted labels; those without truth are ignored")
    add("--neurips", action="store_true", help="score as the NeurIPS 2022 challenge did")
    add("--per-image", action="store_true", help="also print a row for each image")
    add("--json", action="store_true", help="print everything as one JSON object")
    add("--html", type=Path, metavar="FILE", help="write a report with the curve and the worst images")
    add("--images", type=Path, metavar="DIR", help="the images, for the report or contours (default: beside the truth)")
    add("-w", "--workers", type=make_integer_parser(0), metavar="N", help="the number of worker processes")
    add_overwrite_argument(parser)
    add_override_argument(parser, "set how files are read (channels, axes, stack, series, level, split_labels)")


def _print_class_scores(f1_by_class: Mapping[str, float], confusion_matrix: list[list[int]]) -> None:
    f1_cells = [*(f"{f1:.4f}" for f1 in f1_by_class.values()), ""]
    rows = zip([*f1_by_class, "(none)"], confusion_matrix, f1_cells, strict=True)
    print()
    print_table(
        [
            ["true \\ predicted", *f1_by_class, "(none)", "f1"],
            *([name, *map(str, counts), f1] for name, counts, f1 in rows),
        ]
    )
    print()


def _print_scores(result: Mapping[str, Any], per_image: bool) -> None:
    pooled = result["pooled"]
    rows = [(row["name"], row) for row in result["per_image"]] if per_image else []
    rows += [("mean over images", result), ("pooled", pooled)]
    print_table([["", *_COLUMNS], *([name, *(f"{row[key]:.4f}" for key in _COLUMNS)] for name, row in rows)])
    if len(result["f1_by_class"]) > 1:
        _print_class_scores(result["f1_by_class"], result["confusion_matrix"])
    if result["models"]:
        print(f"Model: {', '.join(model['name'] for model in result['models'])}")
    if result["unscored_predictions"]:
        print(f"{result['unscored_predictions']} more predictions have no ground truth and are ignored.")
    print(
        f"Found {pooled['predicted_count']} objects for {pooled['true_count']} true ones, with {pooled['splits']} "
        f"splits and {pooled['merges']} merges."
    )
    print(f"F1 {result['f1']:.4f} at IoU 0.5 on {result['images']} images; mean_f1 and msa are over IoU 0.50 to 0.95.")


def run(arguments: argparse.Namespace) -> None:
    from cpn.config.keys import ReadOptions
    from cpn.evaluation.api import evaluate

    options = {key: getattr(arguments, key) for key in ("images", "neurips", "html", "overwrite", "workers")}
    options |= parse_allowed_overrides(arguments.overrides, list(ReadOptions.model_fields))
    result = evaluate(arguments.truth, arguments.pred, **options)
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        _print_scores(result, arguments.per_image)
