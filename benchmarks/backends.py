"""Benchmark a schedule's step with Horovod or on XLA devices against the default backend, with the same batch.

mpirun -n 2 python benchmarks/backends.py --backend horovod
PJRT_DEVICE=CPU CPU_NUM_DEVICES=2 .venv-xla/bin/python benchmarks/backends.py --device xla
"""

import time
from contextlib import closing
from typing import Any

from common import make_parser, print_report

import cpn
from cpn.distributed import process_group
from cpn.distributed.accelerators import get_accelerator
from cpn.distributed.communicator import get_communicator
from cpn.distributed.devices import select_placement
from cpn.distributed.process import BACKENDS
from cpn.training.trial import TrainingTrial


def measure_step_ms(values: dict[str, Any], device: str, backend: str, steps: int) -> tuple[float, float]:
    """Return the wall time of a step and its CPU time on this rank, in milliseconds."""
    communicator = get_communicator()
    placement = select_placement(communicator, device, backend, training=True)
    with (
        placement.use_device(),
        process_group.open_process_group(communicator, placement.backend, placement.device),
        closing(TrainingTrial({}, placement.device, communicator.rank, base=values)) as trial,
    ):
        for count in (3, steps):  # XLA compiles in the first steps
            started = time.perf_counter(), time.process_time()
            for _ in range(count):
                trial.run_step()
            get_accelerator(placement.device).synchronize()
        return 1000 * (time.perf_counter() - started[0]) / steps, 1000 * (time.process_time() - started[1]) / steps


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("-s", "--schedule", default="cpu.json")
    parser.add_argument("-c", "--config_id", type=int, default=0)
    parser.add_argument("-d", "--device", default="auto")
    parser.add_argument("--backend", choices=BACKENDS, default="auto")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    values = cpn.Schedule.load(arguments.schedule)[arguments.config_id].dump_explicit() | {
        "seed": 0,
        "pretrained": False,
    }
    default = measure_step_ms(values, "auto", "auto", arguments.steps)
    selected = measure_step_ms(values, arguments.device, arguments.backend, arguments.steps)
    if get_communicator().rank == 0:
        times = zip(("ms", "cpu_ms", "default_ms", "default_cpu_ms"), (*selected, *default), strict=True)
        print_report({"ranks": get_communicator().size} | dict(times), arguments.json)


if __name__ == "__main__":
    main()
