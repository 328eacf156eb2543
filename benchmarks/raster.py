"""Benchmark rasterising 10,000 contours against celldetection's contours2labels with resolve_label_channels."""

import numpy as np
import stock
from common import generate_cell_contours, make_parser, measure_seconds, print_report

from cpn.evaluation.metrics import MatchStatistics, summarise_scores
from cpn.ops.overlaps import count_overlaps
from cpn.ops.raster import rasterize_contours
from cpn.ops.windows import Window

SIDE, COUNT, SAMPLES = 3072, 10_000, 224


def main() -> None:
    arguments = make_parser(__doc__).parse_args()
    contours, labels = generate_cell_contours(SIDE, COUNT, SAMPLES), {}
    cpn_seconds = measure_seconds(
        lambda: labels.update(cpn=rasterize_contours(contours, np.arange(1, COUNT + 1), Window(0, 0, SIDE, SIDE))), 7
    )
    stock_seconds = measure_seconds(
        lambda: labels.update(stock=stock.rasterise_contours(contours.copy(), (SIDE, SIDE))), 3, warm_up_count=0
    )
    agreement = summarise_scores([MatchStatistics.from_overlaps(count_overlaps([(labels["stock"], labels["cpn"])]))])
    result = {"speedup": stock_seconds / cpn_seconds, "stock_ms": 1000 * stock_seconds, "cpn_ms": 1000 * cpn_seconds}
    print_report(
        result | {"f1_between_them": agreement["f1"], "foreground_iou": agreement["foreground_iou"]}, arguments.json
    )


if __name__ == "__main__":
    main()
