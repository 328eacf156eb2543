"""Shared utilities of the benchmarks: synthetic inputs, timing and output."""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import torch

from cpn.distributed.communicator import Communicator
from cpn.distributed.devices import select_placement


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    return parser


def find_device() -> torch.device:
    return select_placement(Communicator()).device


def get_device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"


def get_synchronized_time() -> float:
    """Wait for pending CUDA work, and return the wall-clock time in seconds."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_seconds(
    function: Callable[[], Any], repeat_count: int, warm_up_count: int = 1, calls_per_repeat: int = 1
) -> float:
    """Return the median seconds per call of `function`.

    `calls_per_repeat` calls are timed together, to keep a GPU's queue full.
    """
    for _ in range(warm_up_count):
        function()
    times = []
    for _ in range(repeat_count):
        start_time = get_synchronized_time()
        for _ in range(calls_per_repeat):
            function()
        times.append((get_synchronized_time() - start_time) / calls_per_repeat)
    return statistics.median(times)


def generate_cell_contours(side: int, count: int, samples: int, seed: int = 0) -> np.ndarray:
    """Generate count x samples x (x, y) lobed contours on a jittered grid, covering about 40% of side x side pixels."""
    rng, column_count = np.random.default_rng(seed), math.ceil(math.sqrt(count))
    pitch = side / column_count
    grid_positions = np.stack(np.divmod(rng.permutation(column_count**2)[:count], column_count), axis=1)
    centres = (grid_positions + rng.uniform(0.35, 0.65, (count, 2))) * pitch
    angles = np.linspace(0, 2 * np.pi, samples)
    lobes = sum(
        rng.uniform(0, 0.3 / k, (count, 1)) * np.cos(k * angles + rng.uniform(0, 7, (count, 1))) for k in (2, 3)
    )
    radii = pitch * rng.uniform(0.28, 0.44, (count, 1)) * (1 + lobes)
    points = centres[:, None] + radii[..., None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return points.clip(0, side - 1).astype(np.float32)


def generate_cell_labels(side: int, count: int, seed: int = 0) -> np.ndarray:
    """Generate a side x side x 1 label image of `count` cells."""
    labels = np.zeros((side, side), np.int32)
    for label, contour in enumerate(generate_cell_contours(side, count, 64, seed), 1):
        cv2.fillPoly(labels, [contour.round().astype(np.int32)], label)
    return labels[..., None]


def print_report(result: dict[str, Any], as_json: bool, indent: str = "") -> None:
    """Print `result` as one JSON object, or as indented lines."""
    if as_json:
        print(json.dumps(result))
        return
    for key, value in result.items():
        if isinstance(value, dict):
            print(f"{indent}{key}:")
            print_report(value, False, indent + "  ")
        else:
            print(f"{indent}{key}: {value:.4g}" if isinstance(value, float) else f"{indent}{key}: {value}")
