"""Compare auto.json with a fixed recipe on one idle core: in half of the recipe's time, and without a time limit.

    python benchmarks/auto_plan.py WORK DATA [DATA ...] [--json]

The fixed recipe is cpu.json with 1,000 steps of 16 crops and zero padding. Each run trains on DATA/train, and is scored
as by accuracy.py. Times include planning and validation.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # libraries read it on import

import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from accuracy import score_predictor
from common import make_parser, print_report

import cpn
from cpn.training.plan import gather_data

FIXED_RECIPE = {"extends": "cpu.json", "batch_size": 16, "epochs": 2, "replicate_padding_probability": 0}


def measure_run(settings: dict[str, Any], data_directory: Path, output_directory: Path) -> dict[str, float]:
    """Train with `settings`, and return the wall-clock seconds and the scores."""
    start_time = time.perf_counter()
    run = cpn.train(settings, data_directory, output_directory, workers=0, device="cpu")
    seconds = time.perf_counter() - start_time
    data = gather_data(data_directory, cpn.Config())
    scores = score_predictor(cpn.Predictor(run.folder, "cpu"), data.test or data.val)
    return {"seconds": seconds, "f1": scores["f1"], "mean_f1": scores["mean_f1"]}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("work", type=Path, help="the output directory for the runs")
    parser.add_argument("data", type=Path, nargs="+", help="directories with train/, and test/ or val/")
    parser.add_argument("--steps-per-epoch", type=int, default=500, help="of the fixed recipe")
    parser.add_argument("--no-unlimited", action="store_true", help="omit the run without a time limit")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    fixed_settings = FIXED_RECIPE | {"steps_per_epoch": arguments.steps_per_epoch, "seed": arguments.seed}
    auto_settings = {"extends": "auto.json", "seed": arguments.seed}
    result = {}
    with redirect_stdout(sys.stderr):
        for directory in arguments.data:
            runs = {"fixed": measure_run(fixed_settings, directory, arguments.work)}
            time_limit = {"max_minutes": runs["fixed"]["seconds"] / 60 / 2}
            runs["half_time"] = measure_run(auto_settings | time_limit, directory, arguments.work)
            if not arguments.no_unlimited:
                runs["unlimited"] = measure_run(auto_settings, directory, arguments.work)
            result[str(directory)] = runs
    print_report(result, arguments.json)


if __name__ == "__main__":
    main()
