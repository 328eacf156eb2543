"""Benchmark targets of order 25 for 512 x 512 labels, on one core, against celldetection's CPNTargetGenerator."""

import cv2
import numpy as np
import stock
from common import generate_cell_labels, make_parser, measure_seconds, print_report

from cpn.config.settings import Config
from cpn.data.targets import make_targets


def compare_target_generation(cell_count: int) -> dict[str, float]:
    """Time both implementations with a score map at stride 2, and a contour for every object."""
    config = Config(order=25, samples=224, proposals_per_image=None)
    labels, rng = generate_cell_labels(512, cell_count), np.random.default_rng(0)
    variants = (
        (lambda: make_targets(labels, (256, 256), config, rng), 9),
        (lambda: stock.generate_targets(labels, config), 1),
    )
    # Interleaved, so that a change in the machine's load affects both.
    cpn_seconds, stock_seconds = np.median(
        [[measure_seconds(*variant) for variant in variants] for _ in range(7)], axis=0
    ).tolist()
    return {"stock_ms": 1000 * stock_seconds, "cpn_ms": 1000 * cpn_seconds, "speedup": stock_seconds / cpn_seconds}


def main() -> None:
    arguments = make_parser(__doc__).parse_args()
    cv2.setNumThreads(0)
    cases = {f"{cells}_cells": compare_target_generation(cells) for cells in (150, 1000)}
    print_report({"speedup": min(case["speedup"] for case in cases.values())} | cases, arguments.json)


if __name__ == "__main__":
    main()
