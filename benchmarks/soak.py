"""Kill a two-rank run at seeded random moments, and compare its final weights with those of an uninterrupted run.

python benchmarks/soak.py WORK [--kills 20]
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

SETTINGS = (
    "seed=1", "deterministic=true", "ema=0.9", "checkpoint_minutes=0.005", "crop_size=[32,32]", "val_max_images=2",
    "encoder_kwargs.base_channels=4", "steps_per_epoch=20", "tune_thresholds=false",
)  # fmt: skip


def start_job(work_directory: Path, name: str, epochs: int, workers: int) -> subprocess.Popen[str]:
    command = [str(Path(sys.executable).parent / "mpirun"), "-n", "2", sys.executable, "-m", "cpn", "train", "-c", "3"]
    command += [
        "-o",
        str(work_directory),
        "--name",
        name,
        "-w",
        str(workers),
        *(f"--set={s}" for s in (*SETTINGS, f"epochs={epochs}")),
    ]
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def wait_for_job(job: subprocess.Popen[str]) -> None:
    output = job.communicate()[0]
    if job.returncode:
        sys.exit(output)


def interrupt_job(job: subprocess.Popen[str], rng: random.Random) -> str:
    """SIGKILL one rank or both, or send SIGTERM or SIGUSR1, up to two seconds into the training."""
    assert job.stdout is not None
    start_line = next((line for line in job.stdout if line.startswith("Run directory")), None)
    if start_line is None:
        sys.exit("The run failed or finished before it could be killed.")
    time.sleep(rng.uniform(0, 2))
    ranks = [rank for proxy in psutil.Process(job.pid).children() for rank in proxy.children()]
    signal_number = rng.choice([signal.SIGKILL] * 4 + [signal.SIGTERM, signal.SIGUSR1])
    for rank in rng.sample(ranks, rng.randint(1, 2)):
        with suppress(psutil.NoSuchProcess):
            rank.send_signal(signal_number)
    job.communicate()
    return f"{signal_number.name}, exit {job.returncode}. {start_line.strip()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a new directory")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=20, help="raise it on a fast machine")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, work_directory = random.Random(arguments.seed), arguments.work
    for _ in range(arguments.kills):
        print(
            interrupt_job(start_job(work_directory, "killed", arguments.epochs, rng.randint(0, 1)), rng),
            file=sys.stderr,
        )
    for name in ("killed", "unbroken"):
        wait_for_job(start_job(work_directory, name, arguments.epochs, 0))
    killed, uninterrupted = (torch.load(work_directory / name / "last.pt") for name in ("killed", "unbroken"))
    pairs = [
        (killed["state_dict"], uninterrupted["state_dict"]),
        (killed["cpn"]["training"]["model"], uninterrupted["cpn"]["training"]["model"]),
    ]
    is_identical = all(torch.equal(a[key], b[key]) for a, b in pairs for key in a)
    print(json.dumps({"kills": arguments.kills, "identical": is_identical}))
    sys.exit(not is_identical)


if __name__ == "__main__":
    main()
