"""Measure the training time at which cpn, tuned celldetection and Cellpose's method reach each other's final mean F1.

    environments/cellpose.sh .venv-cellpose
    .venv-cellpose/bin/python benchmarks/time_to_accuracy.py DATA [--steps 125 250 500 1000] [--json]

All three train on DATA/train on one CPU thread, with the U-Net, scale, crop size, batch size, gradient clipping and
one-cycle schedule of cpu.json. Under that schedule a short run beats an early checkpoint of a long run, so each method
trains from scratch once for each value of --steps. Its final score is that of its longest run.

  cpn            cpu.json, with one scale for all images.
  celldetection  Its own targets, loss and refinement head on cpn's crops, with fused Adam and channels-last, and with
                 bf16 where the CPU supports it.
  cellpose       Cellpose 3's normalisation, flows, augmentation, loss and decoding (without the flow error filter),
                 with the optimiser of cpu.json.

Times are CPU seconds from the first step to the last, including the generation of samples. Start-up and validation are
excluded. So are the baselines' image decoding and Cellpose's precomputed flows, whereas cpn decodes during its steps.
Each run is scored on DATA/val, at the best of four thresholds. Mean F1 is the mean over images and over IoU
0.50:0.05:0.95; overlapping ground-truth objects are flattened.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # libraries read it on import

import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import stock
import torch
import torch.nn.functional as F
from accuracy import read_image_and_labels
from cellpose import dynamics, transforms
from common import make_parser, print_report
from epoch import StockCrops
from skimage.segmentation import relabel_sequential

import cpn
from cpn.config.settings import ResolvedConfig, resolve_config
from cpn.data.preflight import resolve_auto_values
from cpn.data.records import Record
from cpn.data.splits import select_evenly_spaced
from cpn.evaluation.metrics import MatchStatistics, summarise_scores
from cpn.models.celldetection_import import cd
from cpn.ops.overlaps import count_overlaps
from cpn.training.optimisers import make_optimiser, make_scheduler
from cpn.training.plan import gather_data
from cpn.transforms.normalisation import fill_channels

CPU = torch.device("cpu")
#: Score thresholds for the two CPNs, and logits of the cell probability for Cellpose.
THRESHOLDS = {"cpn": (0.4, 0.5, 0.6, 0.7), "celldetection": (0.8, 0.9, 0.97, 0.995), "cellpose": (-1.0, -0.5, 0.0, 0.5)}
#: The peak learning rate of celldetection's Adam. The rate in cpu.json is for Muon.
ADAM_LEARNING_RATE = 5e-3
WARM_UP_STEPS = 3
#: Yields the H x W labels of a record's image at each of the method's thresholds.
SegmentFunction = Callable[[Record], Iterator[np.ndarray]]
#: Trains for a number of steps, and returns the trained model's `SegmentFunction` and the CPU seconds of the steps.
TrainFunction = Callable[[int], tuple[SegmentFunction, float]]


@dataclass(frozen=True)
class Measurement:
    """The training time and validation scores of one run."""

    steps: int
    seconds: float
    f1: float
    mean_f1: float
    threshold: float


def pad_for_unet(pixels: torch.Tensor) -> torch.Tensor:
    """Pad B x C x H x W `pixels` at the bottom and right to multiples of 32."""
    height, width = pixels.shape[2:]
    return F.pad(pixels, (0, -width % 32, 0, -height % 32), mode="reflect")


def resize_image(image: np.ndarray, scale: float) -> np.ndarray:
    """Resize an H x W x C image by `scale`, and return it as C x h x w."""
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    resized = cv2.resize(image, None, fx=scale, fy=scale, interpolation=interpolation)
    return np.ascontiguousarray(np.moveaxis(np.atleast_3d(resized), 2, 0))


def train_cpn(settings: dict[str, Any], data_directory: Path, step_count: int) -> tuple[SegmentFunction, float]:
    step_times: dict[int, float] = {}
    overrides = {"epochs": 1, "steps_per_epoch": step_count, "val_max_images": 1, "tune_thresholds": False}
    with tempfile.TemporaryDirectory() as output_directory:
        run = cpn.train(
            settings | overrides,
            data_directory,
            output_directory,
            workers=0,
            device="cpu",
            progress=lambda step, _: step_times.setdefault(step, time.process_time()),
        )
        predictor = cpn.Predictor(run.folder, "cpu")

    def segment_image(record: Record) -> Iterator[np.ndarray]:
        image, _ = read_image_and_labels(record)
        for threshold in THRESHOLDS["cpn"]:
            yield predictor(image, score_thresh=threshold).labels

    return segment_image, step_times[step_count] - step_times[0]


def train_celldetection(crops: StockCrops, step_count: int) -> tuple[SegmentFunction, float]:
    config = crops.config
    model = stock.build_untrained_model(config)
    train_step = stock.StockTrainingStep(model, CPU, True, config.lr, config.clip_grad_norm)
    scheduler = make_scheduler(train_step.optimiser, config, step_count)
    crop_indices = np.random.default_rng(config.seed).integers(len(crops), size=(step_count, config.batch_size))
    start_time = time.process_time()
    for indices in crop_indices.tolist():
        train_step(stock.collate_samples([crops[index] for index in indices]))
        scheduler.step()
    seconds = time.process_time() - start_time
    model.eval()
    model.score_thresh = min(THRESHOLDS["celldetection"])

    @torch.no_grad()
    def segment_image(record: Record) -> Iterator[np.ndarray]:
        image = fill_channels(record.open(config).normalised.read(), config.in_channels, config.data_norm_method)
        pixels = torch.from_numpy(resize_image(image, config.rescale))[None].clamp(0, 1)
        outputs = model(pad_for_unet(pixels))
        contours = (outputs["contours"][0].numpy() + 0.5) / config.rescale - 0.5
        for threshold in THRESHOLDS["celldetection"]:
            yield stock.rasterise_contours(contours[outputs["scores"][0].numpy() >= threshold], image.shape[:2])

    return segment_image, seconds


def prepare_cellpose_input(image: np.ndarray, scale: float) -> np.ndarray:
    """Normalise each channel of an H x W x C image to its 1st and 99th percentiles, and resize it to 3 x h x w."""
    channels = [transforms.normalize99(channel.astype(np.float32)) for channel in np.moveaxis(image[..., :3], 2, 0)]
    return resize_image(np.stack((channels * 3)[:3], axis=2), scale)


def prepare_cellpose_example(record: Record, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the 3 x h x w input of a record, and its (foreground, flow y, flow x) x h x w target."""
    image, labels = read_image_and_labels(record)
    pixels = prepare_cellpose_input(image, scale)
    labels = cv2.resize(labels.astype(np.int32), pixels.shape[:0:-1], interpolation=cv2.INTER_NEAREST_EXACT)
    return pixels, dynamics.labels_to_flows([relabel_sequential(labels)[0]], device=CPU)[0][1:]


def train_cellpose(
    examples: Sequence[tuple[np.ndarray, np.ndarray]], config: ResolvedConfig, step_count: int
) -> tuple[SegmentFunction, float]:
    torch.manual_seed(config.seed)
    np.random.seed(config.seed)  # Cellpose's augmentation uses the global generator
    network = cd.models.U22(3, 3, backbone_kwargs=config.encoder_kwargs, normalize=False, **config.backbone_kwargs)
    network.to(memory_format=torch.channels_last)
    optimiser = make_optimiser(list(network.parameters()), config)
    scheduler = make_scheduler(optimiser, config, step_count)
    start_time = time.process_time()
    for indices in np.random.randint(len(examples), size=(step_count, config.batch_size)):
        images, flow_fields = zip(*(examples[index] for index in indices), strict=True)
        crops = transforms.random_rotate_and_resize(images, flow_fields, scale_range=0.5, xy=config.crop_shape)
        inputs, targets = map(torch.from_numpy, crops[:2])
        flows, logits = network(inputs.contiguous(memory_format=torch.channels_last)).split([2, 1], 1)
        loss = F.mse_loss(flows, 5 * targets[:, 1:]) / 2
        loss = loss + F.binary_cross_entropy_with_logits(logits, (targets[:, :1] > 0.5).float())
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), config.clip_grad_norm)
        optimiser.step()
        scheduler.step()
    seconds = time.process_time() - start_time
    network.eval()

    @torch.no_grad()
    def segment_image(record: Record) -> Iterator[np.ndarray]:
        image, _ = read_image_and_labels(record)
        pixels = torch.from_numpy(prepare_cellpose_input(image, config.rescale))[None]
        maps = network(pad_for_unet(pixels))[..., : pixels.shape[2], : pixels.shape[3]]
        maps = F.interpolate(maps, image.shape[:2], mode="bilinear")[0].numpy()
        iteration_count = round(200 / config.rescale)
        for threshold in THRESHOLDS["cellpose"]:
            yield dynamics.resize_and_compute_masks(
                maps[:2], maps[2], iteration_count, cellprob_threshold=threshold, flow_threshold=0, device=CPU
            )

    return segment_image, seconds


def measure_run(method: str, train_model: TrainFunction, step_count: int, records: Sequence[Record]) -> Measurement:
    """Train for `step_count` steps, and score the model on `records` at its best threshold."""
    segment_image, seconds = train_model(step_count)
    scores = []  # images x thresholds
    for record in records:
        _, truth = read_image_and_labels(record)
        scores.append(
            [MatchStatistics.from_overlaps(count_overlaps([(truth, labels)])) for labels in segment_image(record)]
        )
    summaries = dict(zip(THRESHOLDS[method], map(summarise_scores, zip(*scores, strict=True)), strict=True))
    threshold = max(summaries, key=lambda threshold: summaries[threshold]["mean_f1"])
    measurement = Measurement(
        step_count, seconds, summaries[threshold]["f1"], summaries[threshold]["mean_f1"], threshold
    )
    print(f"{method}: {measurement}", file=sys.stderr)
    return measurement


def find_time_to_reach(runs: Sequence[Measurement], target_mean_f1: float) -> dict[str, float] | None:
    """Return the time of the shortest of `runs` that reaches `target_mean_f1`, or None if none does.

    `interpolated_seconds` estimates the crossing between that run and the previous one, linearly in log time.
    """
    for previous, run in itertools.pairwise([None, *runs]):
        if run.mean_f1 < target_mean_f1:
            continue
        if previous is None:
            return {"steps": run.steps, "seconds": run.seconds}
        fraction = (target_mean_f1 - previous.mean_f1) / (run.mean_f1 - previous.mean_f1)
        interpolated_seconds = previous.seconds * (run.seconds / previous.seconds) ** fraction
        return {"steps": run.steps, "seconds": run.seconds, "interpolated_seconds": interpolated_seconds}
    return None


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("data", type=Path, help="a directory with train/ and val/")
    parser.add_argument("--steps", type=int, nargs="+", default=[125, 250, 500, 1000], help="the lengths of the runs")
    parser.add_argument("--val-images", type=int, help="score only this many, evenly spaced (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    settings = cpn.Schedule.load("cpu.json")[0].dump_explicit() | {"seed": arguments.seed, "diameter": None}
    data = gather_data(arguments.data, cpn.Config(**settings))
    settings |= resolve_auto_values(cpn.Config(**settings), data)
    config = resolve_config(cpn.Config(**settings))
    stock_config = resolve_config(
        cpn.Config(**settings | {"refinement": True, "pixel_head": False, "lr": ADAM_LEARNING_RATE})
    )
    val_records = select_evenly_spaced(data.val, arguments.val_images or len(data.val))
    runs = {}
    with redirect_stdout(sys.stderr):
        train_records = [record for source in data.train for record in source.records]
        cellpose_examples = [prepare_cellpose_example(record, config.rescale) for record in train_records]
        methods: dict[str, TrainFunction] = {
            "cpn": partial(train_cpn, settings, arguments.data),
            "celldetection": partial(train_celldetection, StockCrops(stock_config, arguments.data)),
            "cellpose": partial(train_cellpose, cellpose_examples, config),
        }
        for method, train_model in methods.items():
            train_model(WARM_UP_STEPS)
            runs[method] = [measure_run(method, train_model, count, val_records) for count in sorted(arguments.steps)]
    final_mean_f1 = {method: method_runs[-1].mean_f1 for method, method_runs in runs.items()}
    result = {
        "final_mean_f1": final_mean_f1,
        "time_to_reach": {
            method: {other: find_time_to_reach(runs[method], target) for other, target in final_mean_f1.items()}
            for method in runs
        },
        "runs": {method: {str(run.steps): asdict(run) for run in runs[method]} for method in runs},
        "val_images": len(val_records),
    }
    print_report(result, arguments.json)


if __name__ == "__main__":
    main()
