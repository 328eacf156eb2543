"""One training step of a shipped schedule, compared with stock and tuned celldetection on the same network and crops.

On a CPU that is cpu.json. On a GPU it is default.json, and also the 228 M network of neurips22.json at batch 10 and
512 x 512. Only cpn trains a pixel head.
"""

import gc
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import stock
import torch
from common import find_device, generate_cell_labels, get_device_name, make_parser, measure_seconds, print_report

import cpn
from cpn.config.settings import ResolvedConfig, resolve_config
from cpn.data.loader import collate_samples
from cpn.data.preflight import get_auto_defaults
from cpn.data.targets import make_targets
from cpn.training.trial import TrainingTrial


def generate_crops(config: ResolvedConfig) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return images and labels with 150 cells per 512 x 512 pixels."""
    (height, width), side, rng = config.crop_shape, max(config.crop_shape), np.random.default_rng(0)
    count = math.ceil(150 * (side / 512) ** 2)
    labels = [generate_cell_labels(side, count, seed)[:height, :width] for seed in range(config.batch_size)]
    return [(0.3 * rng.random((height, width, config.in_channels), "f") + np.float32(0.6) * (x > 0), x) for x in labels]


def make_cpn_step(values: dict[str, Any], device: torch.device) -> Callable[[], Any]:
    trial, rng = TrainingTrial(values, device, base={}), np.random.default_rng(0)
    grid, config = trial.network.grid, trial.config
    batch = collate_samples(
        [make_targets(labels, grid, config, rng) | {"image": image} for image, labels in generate_crops(config)]
    )
    trial.batch = {name: value.to(device) for name, value in batch.items()}
    return trial.run_step


def make_stock_step(values: dict[str, Any], device: torch.device, tuned: bool) -> Callable[[], Any]:
    config = resolve_config(cpn.Config(**values))
    step = stock.StockTrainingStep(stock.build_untrained_model(config), device, tuned)
    batch = stock.collate_samples(
        [stock.generate_targets(labels, config) | {"image": image} for image, labels in generate_crops(config)]
    )
    batch = {name: value.to(device) for name, value in batch.items()}
    return lambda: step(batch)


def compare_steps(values: dict[str, Any], device: torch.device) -> dict[str, float]:
    gpu, result = device.type == "cuda", {}
    timing = {"repeat_count": 5, "warm_up_count": 5, "calls_per_repeat": 3} if gpu else {"repeat_count": 3}
    for implementation in ("stock", "tuned_stock", "cpn"):
        gc.collect()
        if gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        step = (
            make_cpn_step(values, device)
            if implementation == "cpn"
            else make_stock_step(values, device, implementation == "tuned_stock")
        )
        result[f"{implementation}_ms"] = 1000 * measure_seconds(step, **timing)
        del step
        if gpu:
            result[f"{implementation}_gib"] = torch.cuda.max_memory_allocated() / 2**30
    ratios = {"speedup": result["stock_ms"] / result["cpn_ms"]}
    ratios["speedup_tuned"] = result["tuned_stock_ms"] / result["cpn_ms"]
    if stock.get_tuned_precision(device) == torch.bfloat16:  # on CPUs we use it only when asked
        result["cpn_bf16_ms"] = 1000 * measure_seconds(make_cpn_step(values | {"amp": "bf16"}, device), **timing)
        ratios["speedup_tuned_both_in_bf16"] = result["tuned_stock_ms"] / result["cpn_bf16_ms"]
    return ratios | ({"memory_share": result["cpn_gib"] / result["stock_gib"]} if gpu else {}) | result


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--compile", action="store_true", help='set "compile" for our step; it takes minutes')
    parser.add_argument("--flagship", action="store_true", help="also time neurips22.json on a CPU, in 12 GiB")
    parser.add_argument("-s", "--schedule")
    parser.add_argument("--bs", type=int, help="another batch size than the schedule's")
    arguments = parser.parse_args()
    device = find_device()
    gpu = device.type == "cuda"
    schedule = arguments.schedule or ("default.json" if gpu else "cpu.json")
    overrides = {"seed": 0, "lr": 1e-4, "compile": arguments.compile, "pretrained": False}
    overrides |= {"batch_size": arguments.bs} if arguments.bs else {}
    config = cpn.Schedule.load(schedule)[0]
    result: dict[str, Any] = {"schedule": schedule} | compare_steps(
        config.dump_explicit() | get_auto_defaults(config) | overrides, device
    )
    if gpu or arguments.flagship:
        sizes = {"batch_size": 10 if gpu else 2, "crop_size": [512 if gpu else 256] * 2}
        result["flagship"] = compare_steps(
            cpn.Schedule.load("neurips22.json")[0].dump_explicit() | sizes | overrides, device
        )
    precision = str(stock.get_tuned_precision(device) or "float32")
    print_report(result | {"tuned_stock_precision": precision, "device": get_device_name(device)}, arguments.json)


if __name__ == "__main__":
    main()
