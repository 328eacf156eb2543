"""Training from disk with four workers and logging on, compared with a stock loop that gets the same network and crops.
Only cpn trains a pixel head, so with one it does more work.

python benchmarks/epoch.py DATA
"""

import itertools
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import stock
import torch
from common import find_device, get_device_name, get_synchronized_time, make_parser, print_report
from torch.utils.data import DataLoader, Dataset

import cpn
from cpn.config.settings import ResolvedConfig, resolve_config
from cpn.data import preflight
from cpn.data.augmentation import augment_sample
from cpn.data.cache import ExampleCache
from cpn.data.loader import BatchDataset, disable_opencv_threads
from cpn.data.sampling import RecordSampler, SampleGenerator, draw_crop
from cpn.data.splits import find_sources, split_sources
from cpn.distributed import process
from cpn.ops.windows import Window
from cpn.training.network import make_network
from cpn.transforms.normalisation import fill_channels
from cpn.utils.errors import RunError

WORKERS = 4


class StockCrops(Dataset[dict[str, np.ndarray]]):
    """Crops for the stock loop. Images are decoded once and cached, as in cpn, so only the targets and the
    step differ.
    """

    def __init__(self, config: ResolvedConfig, data: Path) -> None:
        sources = split_sources(find_sources(data, config)[0], config).train
        records = [record for source in sources for record in source.records][:200]
        self.sources = [replace(sources[0], records=records)]
        self.config, self.examples = config, [record.open(config) for record in records]
        for example in self.examples:
            example.read_normalised(Window.from_size(example.image.size), blend=0.5), example.labels.read()

    def __len__(self) -> int:
        return 2**30

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        config, rng = self.config, np.random.default_rng(index)
        example = self.examples[index % len(self.examples)]
        crop = draw_crop(example, config, rng)
        image = crop.transform_image(example.read_normalised(crop.window, blend=0.5))
        labels = crop.transform_labels(example.labels.read(crop.window))[0]
        image, labels = augment_sample(image, labels, example.is_photograph, config, rng)
        image = fill_channels(image, config.in_channels, config.data_norm_method)
        return stock.generate_targets(labels, config) | {"image": image}


def run_cpn_training(values: dict[str, Any], data: Path, steps: int) -> dict[str, Any]:
    """Return the row of the second epoch, and the run's settings. In the first epoch, workers start and caches fill."""
    rows: list[dict[str, Any]] = []
    overrides = {
        "epochs": 2,
        "steps_per_epoch": steps,
        "val_frequency": 2,
        "val_max_images": 1,
        "tune_thresholds": False,
    }
    with tempfile.TemporaryDirectory() as work_directory, redirect_stdout(sys.stderr):
        cpn.train(values | overrides, data, work_directory, workers=WORKERS, on_epoch=rows.append)
    return rows[-1]


def measure_stock_speed(crops: StockCrops, device: torch.device, tuned: bool, steps: int) -> float:
    step, size = (
        stock.StockTrainingStep(stock.build_untrained_model(crops.config), device, tuned),
        crops.config.batch_size,
    )
    batches = iter(
        DataLoader(crops, size, num_workers=WORKERS, collate_fn=stock.collate_samples, pin_memory=device.type == "cuda")
    )
    for batch in itertools.islice(batches, 2 * WORKERS):  # the prefetched batches
        step(batch)
    started = get_synchronized_time()
    for batch in itertools.islice(batches, steps):
        step(batch)
    return steps * size / (get_synchronized_time() - started)


def measure_supply(crops: StockCrops) -> tuple[dict[str, float], int]:
    """Return the crops per second of one worker's CPU time, and the bytes per crop that our workers send."""
    config, indices = crops.config, itertools.count()
    sampler = RecordSampler(crops.sources, 0, True, config.batch_size, None)
    samples = SampleGenerator(
        config, make_network(config, torch.device("cpu")).grid, sampler, ExampleCache(config, sampler.records)
    )
    batches = BatchDataset(samples, rank=0, rank_count=1)
    with process.own_process():
        process.retain_freed_memory()  # as a worker does

    def measure_rate(make_batch: Callable[[], Any], batch_count: int) -> float:
        started = time.process_time()
        for _ in range(batch_count):
            make_batch()
        return batch_count * config.batch_size / (time.process_time() - started)

    with disable_opencv_threads():
        for _ in range(sampler.steps_per_epoch):  # the first epoch fills the cache
            batch = batches[next(indices)]
        ours = measure_rate(lambda: batches[next(indices)], 40)
        theirs = measure_rate(
            lambda: stock.collate_samples([crops[next(indices)] for _ in range(config.batch_size)]), 4
        )
    if isinstance(batch, RunError):
        raise batch
    return {"cpn": ours, "stock": theirs}, sum(tensor.nbytes for tensor in batch.values()) // config.batch_size


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("data", type=Path, help="a directory with train/ and val/")
    parser.add_argument("-s", "--schedule", help="default: default.json on a GPU, cpu.json on a CPU")
    parser.add_argument("--supply", action="store_true", help="time only crop generation")
    arguments = parser.parse_args()
    device = find_device()
    schedule = arguments.schedule or ("default.json" if device.type == "cuda" else "cpu.json")
    values: dict[str, Any] = cpn.Schedule.load(schedule)[0].dump_explicit() | {"seed": 0, "pretrained": False}
    config = cpn.Config(**values)
    automatic_values = preflight.resolve_auto_values(
        config, split_sources(find_sources(arguments.data, config)[0], config)
    )
    crops = StockCrops(resolve_config(config, 1, automatic_values), arguments.data)
    rates, bytes_per_crop = measure_supply(crops)
    result: dict[str, Any] = {"speedup": rates["cpn"] / rates["stock"]}
    if not arguments.supply:
        row = run_cpn_training(values, arguments.data, steps=200 if device.type == "cuda" else 60)
        speeds = {"cpn": row["images_per_second"]}
        speeds |= {name: measure_stock_speed(crops, device, name != "stock", 24) for name in ("stock", "tuned_stock")}
        result = {"speedup": speeds["cpn"] / speeds["stock"], "speedup_tuned": speeds["cpn"] / speeds["tuned_stock"]}
        result |= {"data_wait": row["data_wait"], "crops_per_second": speeds}
    result |= {"crops_per_worker_second": rates, "bytes_per_crop": bytes_per_crop}
    print_report(result | {"schedule": schedule, "device": get_device_name(device)}, arguments.json)


if __name__ == "__main__":
    main()
