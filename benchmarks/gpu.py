"""`make gpu`: the doctor, the GPU tests and the GPU benchmarks in under ten minutes, with one file of results.

python benchmarks/gpu.py gpu-results.json [--data DIRECTORY]

A stage that fails or times out is recorded as such, and the others still run.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import psutil
import tifffile
import torch

from cpn.data.synthetic import synthetic_cells
from cpn.utils.files import write_json

ROOT = Path(__file__).resolve().parent.parent


class GpuStage(NamedTuple):
    name: str
    #: The arguments of Python.
    command: list[Any]
    #: The stage's relative time budget. Unused time goes to later stages.
    weight: float
    #: The path of pytest's report; other stages print JSON.
    junit: Path | None = None


def write_synthetic_data(directory: Path) -> Path:
    for split, seeds in (("train", range(48)), ("val", range(48, 56))):
        for subdirectory in ("images", "labels"):
            (directory / split / subdirectory).mkdir(parents=True)
        for seed in seeds:
            image, labels, _ = synthetic_cells(seed, 512)
            tifffile.imwrite(directory / split / "images" / f"{seed}.tif", image)
            tifffile.imwrite(directory / split / "labels" / f"{seed}_label.tif", labels)
    return directory


def list_stages(gpu_count: int, data: Path, work_directory: Path) -> list[GpuStage]:
    junit = work_directory / "tests.xml"
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={gpu_count}"]
    stages = [
        GpuStage("doctor", ["-m", "cpn", "doctor", "--json", "--nproc", gpu_count], 2),
        GpuStage("tests", ["-m", "pytest", "--gpu", "-q", f"--junitxml={junit}"], 2, junit),
        GpuStage("graph", [*torchrun, "benchmarks/graph.py", "--json"], 1),
        GpuStage("step", ["benchmarks/step.py", "--json"], 2),
        GpuStage("epoch", ["benchmarks/epoch.py", data, "--json"], 2),
        GpuStage("predict", ["benchmarks/predict.py", data, "--json"], 2),
    ]
    if gpu_count > 1:
        stages.append(GpuStage("scaling", [*torchrun, "benchmarks/scaling.py", "--json"], 1))
    return stages


def read_test_outcomes(junit: Path) -> dict[str, str]:
    outcomes = {}
    for case in ElementTree.parse(junit).iter("testcase"):
        failures = [
            f"{child.tag}: {child.get('message')}" for child in case if child.tag in ("failure", "error", "skipped")
        ]
        outcomes[f"{case.get('classname')}.{case.get('name')}"] = failures[0] if failures else "passed"
    return outcomes


def run_stage(stage: GpuStage, timeout: float) -> dict[str, Any]:
    started, command = time.monotonic(), [sys.executable, *map(str, stage.command)]
    process = psutil.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    try:
        out, err = process.communicate(timeout=timeout)
        status = "failed" if process.returncode else "passed"
    except (subprocess.TimeoutExpired, KeyboardInterrupt) as cause:
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        if isinstance(cause, KeyboardInterrupt):
            raise
        (out, err), status = process.communicate(), "out of time"
    try:
        result = json.loads(out) if stage.junit is None else read_test_outcomes(stage.junit)
    except (ValueError, OSError):
        result = None
    record = {"status": status, "seconds": round(time.monotonic() - started, 1), "result": result}
    return record if status == "passed" and result else record | {"output": (out + err)[-4000:]}


def run_stages(stages: list[GpuStage], path: Path, deadline: float, results: dict[str, Any]) -> bool:
    """Run `stages` until `deadline`, writing `results` to `path` after each. Return whether all passed."""
    for index, stage in enumerate(stages):
        # Only half of the later stages' budget is reserved, so that one slow stage can finish.
        time_fraction = stage.weight / (stage.weight + sum(later.weight for later in stages[index + 1 :]) / 2)
        results[stage.name] = record = run_stage(stage, time_fraction * (deadline - time.monotonic()))
        write_json(path, results)
        print(f"{stage.name}: {record['status']} after {record['seconds']:.0f} s", flush=True)
    return all(results[stage.name]["status"] == "passed" for stage in stages)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="the JSON file to write")
    parser.add_argument("--data", type=Path, help="a directory with train/ and val/ (default: synthetic cells)")
    parser.add_argument("--minutes", type=float, default=9.5)
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes
    if arguments.data is not None and not (arguments.data / "train").is_dir():
        parser.error(f"{arguments.data} has no subdirectory train")
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    results = {"gpus": gpu_count, "data": str(arguments.data or "synthetic")}
    with tempfile.TemporaryDirectory() as work_directory:
        if gpu_count:
            data = arguments.data or write_synthetic_data(Path(work_directory) / "data")
            stages = list_stages(gpu_count, data.absolute(), Path(work_directory))
        else:
            print("torch finds no GPU here, so only the doctor runs.", flush=True)
            stages = list_stages(1, Path(work_directory), Path(work_directory))[:1]
        passed = run_stages(stages, arguments.results, deadline, results)
    print(f"Results: {arguments.results}")
    if not gpu_count:
        return 2
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
