"""Benchmark a schedule's step as a CUDA graph against the eager step. Under a launcher, this includes the collectives.

On a CPU there is no graph, so the ratio only shows what the static buffers cost.
"""

from common import get_device_name, make_parser, measure_seconds, print_report

import cpn
from cpn.distributed import process_group
from cpn.distributed.communicator import get_communicator
from cpn.distributed.devices import select_placement
from cpn.training.step import GRAPH_WARM_UP_STEPS
from cpn.training.trial import TrainingTrial


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("-s", "--schedule", help="default: default.json on a GPU, cpu.json on a CPU")
    arguments = parser.parse_args()
    communicator = get_communicator()
    placement = select_placement(communicator)
    gpu = placement.device.type == "cuda"
    schedule = arguments.schedule or ("default.json" if gpu else "cpu.json")
    values, times = cpn.Schedule.load(schedule)[0].dump_explicit() | {"seed": 0, "pretrained": False}, {}
    with placement.use_device(), process_group.open_process_group(communicator, placement.backend, placement.device):
        for name, graphed in (("eager_ms", False), ("graphed_ms", True)):
            trial = TrainingTrial({"cuda_graph": graphed}, placement.device, communicator.rank, base=values)
            try:
                times[name] = 1000 * measure_seconds(
                    trial.run_step,
                    repeat_count=5,
                    warm_up_count=GRAPH_WARM_UP_STEPS + 2,
                    calls_per_repeat=20 if gpu else 2,
                )
            finally:
                trial.close()
    if communicator.rank == 0:
        setup = {"schedule": schedule, "ranks": communicator.size, "device": get_device_name(placement.device)}
        print_report({"speedup": times["eager_ms"] / times["graphed_ms"]} | times | setup, arguments.json)


if __name__ == "__main__":
    main()
