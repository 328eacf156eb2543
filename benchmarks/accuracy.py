"""Train a schedule on DATA/train, score it on DATA/test (or on DATA/val if there is none) and classify the errors.
Overlapping ground-truth objects are flattened.

python benchmarks/accuracy.py DATA WORK -s cpu.json --seeds 0 1
python benchmarks/accuracy.py DATA WORK -m nuclei
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import cpn
from cpn.data.records import Record
from cpn.evaluation.metrics import MatchStatistics, match_objects, summarise_scores
from cpn.ops.overlaps import Overlaps, count_overlaps
from cpn.training.plan import gather_data

METRICS = "f1", "mean_f1", "msa"
TINY_AREA = 25


def read_image_and_labels(record: Record) -> tuple[np.ndarray, np.ndarray]:
    """Return the H x W x C image of `record` and its H x W labels. Where objects overlap, the first layer is used."""
    example = record.open(cpn.Config())
    layers = example.labels.read()
    return example.image.read(), np.take_along_axis(layers, (layers > 0).argmax(2)[..., None], 2)[..., 0]


def categorize_errors(overlaps: Overlaps) -> dict[str, int]:
    """Count each true object without a match at IoU 0.75 in the first error category that applies.

    `false` counts the predicted objects that lie mostly outside all true objects.
    """
    rows, columns = overlaps.pairs.T
    true_areas, predicted_areas = overlaps.true_areas, overlaps.predicted_areas
    intersections = overlaps.intersections
    contains_true, inside_true = 2 * intersections > true_areas[rows], 2 * intersections > predicted_areas[columns]
    merging = np.bincount(columns, contains_true, len(predicted_areas)) > 1
    categories = {
        "tiny": true_areas < TINY_AREA,
        "merged": np.bincount(rows, contains_true & merging[columns], len(true_areas)) > 0,
        "split": np.bincount(rows, inside_true, len(true_areas)) > 1,
        "missed": 4 * np.bincount(rows, intersections, len(true_areas)) < true_areas,
        "outline": np.ones(len(true_areas), bool),
    }
    unmatched = np.ones(len(true_areas), bool)
    unmatched[rows[match_objects(overlaps, 0.75)]] = False
    counts = {}
    for category, in_category in categories.items():
        counts[category], unmatched = int((unmatched & in_category).sum()), unmatched & ~in_category
    return counts | {
        "false": int((2 * np.bincount(columns, intersections, len(predicted_areas)) < predicted_areas).sum())
    }


def score_predictor(predictor: cpn.Predictor, records: Sequence[Record]) -> dict[str, Any]:
    """Return the mean of each of `METRICS` over `records`, the object count, and the count of each error type."""
    scores, error_counts = [], Counter[str]()
    for image, truth in map(read_image_and_labels, records):
        overlaps = count_overlaps([(truth, predictor(image).labels)])
        scores.append(MatchStatistics.from_overlaps(overlaps))
        error_counts.update(categorize_errors(overlaps))
    means = summarise_scores(scores)
    return {key: means[key] for key in METRICS} | {
        "objects": MatchStatistics.from_sum(scores).true_count,
        **error_counts,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path, help="the output directory for the runs")
    parser.add_argument("-s", "--schedule", default="default.json")
    parser.add_argument("-c", "--config_id", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("-m", "--model", help="score this model instead of training one")
    parser.add_argument("-d", "--device", default="auto")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    schedule = cpn.Schedule.load(arguments.schedule)
    runs = []
    for seed in arguments.seeds:
        config = schedule.config(arguments.config_id, [*arguments.set, f"seed={seed}"])
        data = gather_data(arguments.data, config)
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        model = arguments.model or cpn.train(config, arguments.data, arguments.work, device=arguments.device).folder
        predictor = cpn.Predictor(model, arguments.device)
        times = {"seconds": time.perf_counter() - wall_start, "cpu_seconds": time.process_time() - cpu_start}
        runs.append({"seed": seed} | times | score_predictor(predictor, data.test or data.val))
    means = {key: float(np.mean([run[key] for run in runs])) for key in METRICS}
    result = {"split": "test" if data.test else "val", **means, "runs": runs}
    print(json.dumps(result, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
