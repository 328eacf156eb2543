"""Measure how a schedule's step scales on your cluster, and its network traffic. Start it as you start training:

srun python benchmarks/scaling.py -s neurips22.json --set gradient_compression=bf16

Each rank times the step alone, then all together. The batch is synthetic, so loading data plays no part.
"""

import math
from collections import Counter
from contextlib import closing
from typing import Any
from unittest.mock import patch

import torch
from common import get_device_name, make_parser, measure_seconds, print_report

import cpn
from cpn.config.settings import resolve_config
from cpn.data.preflight import get_auto_defaults
from cpn.distributed import failures, process_group
from cpn.distributed.communicator import Communicator, get_communicator
from cpn.distributed.devices import select_placement
from cpn.models import batchnorm
from cpn.training.trial import TrainingTrial


def measure_traffic(values: dict[str, Any]) -> dict[str, int]:
    """Count the collectives and their bytes in one multi-rank step, on a small crop."""
    sent: Counter[str] = Counter()

    def count_collective(sums: torch.Tensor) -> torch.Tensor:
        sent.update(small_sums=1, small_sum_bytes=sums.nbytes)
        return sums

    small = {"crop_size": [64, 64], "batch_size": 2, "compile": False, "cuda_graph": False}
    with (
        patch.multiple(
            process_group,
            sum_over_ranks=count_collective,
            is_single_rank=lambda: False,
            average_over_ranks=lambda sums, *_, **__: sums,
        ),
        closing(TrainingTrial(small, torch.device("cpu"), base=values)) as trial,
    ):
        trial.run_step()
    model, config = trial.network.model, trial.config
    size = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    return dict(sent) | {
        "batch_norm_layers": sum(isinstance(layer, batchnorm.AnyBatchNorm) for layer in model.modules()),
        "gradient_bytes": size // 2 if config.gradient_compression else size,
        "gradient_buckets_at_most": math.ceil(size / config.bucket_cap_mb / 2**20) + 1,
    }


def measure_scaling(values: dict[str, Any], communicator: Communicator, steps: int) -> dict[str, Any]:
    placement = select_placement(communicator)

    def time_slowest_rank() -> float:
        with closing(TrainingTrial(values, placement.device, communicator.rank, base={})) as trial:
            return max(
                communicator.all_gather(measure_seconds(trial.run_step, 3, warm_up_count=6, calls_per_repeat=steps))
            )

    with placement.use_device():
        single_rank_seconds = time_slowest_rank()
        with process_group.open_process_group(communicator, placement.backend, placement.device):
            all_ranks_seconds = time_slowest_rank()
    return {
        "ranks": communicator.size,
        "efficiency": single_rank_seconds / all_ranks_seconds,
        "speedup_over_one_rank": communicator.size * single_rank_seconds / all_ranks_seconds,
        "alone_ms": 1000 * single_rank_seconds,
        "together_ms": 1000 * all_ranks_seconds,
        "device": get_device_name(placement.device),
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("-s", "--schedule", default="default.json")
    parser.add_argument("-c", "--config_id", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--steps", type=int, default=10, help="per timing; 0 only counts the traffic")
    arguments = parser.parse_args()
    communicator = get_communicator()
    try:
        requested = cpn.Schedule.load(arguments.schedule).config(arguments.config_id, arguments.set)
        batch_size = resolve_config(requested, communicator.size, get_auto_defaults(requested)).batch_size
        values = requested.dump_explicit() | {
            "seed": 0,
            "pretrained": False,
            "batch_size": batch_size,
            "global_batch_size": None,
        }
        result = measure_scaling(values, communicator, arguments.steps) if arguments.steps else {}
    except Exception as error:
        failures.abort_if_local_error(error)
        raise
    if communicator.rank == 0:
        print_report(result | measure_traffic(values), arguments.json)


if __name__ == "__main__":
    main()
