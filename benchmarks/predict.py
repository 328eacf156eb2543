"""Prediction from file to file.

python benchmarks/predict.py DATA [-m MODEL]
    A mosaic of real images, compared with LitCpn.forward_tiled with celldetection's rasterising.
"""

import itertools
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import stock
import tifffile
import torch
from common import find_device, get_device_name, make_parser, measure_seconds, print_report

import cpn
from cpn.data.splits import list_labelled_records
from cpn.evaluation.metrics import MatchStatistics, summarise_scores
from cpn.io.filenames import DirectoryListing
from cpn.io.images.stack import open_image
from cpn.models import model_file
from cpn.models.celldetection_import import cd
from cpn.models.locate import resolve_model_path
from cpn.ops.overlaps import count_overlaps
from cpn.ops.windows import Window
from cpn.transforms.normalisation import NormalisedPlane, fill_channels

TILE, OVERLAP = 1024, 128


def build_mosaic(directory: Path, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a mosaic of the images that have the first one's shape and dtype, and its labels."""
    examples = [record.open(cpn.Config()) for record in list_labelled_records(DirectoryListing(directory), [])]
    pairs = [(example.image.read(), example.labels.read().max(2).clip(0)) for example in examples]
    first = pairs[0][0]
    parts = itertools.cycle(pair for pair in pairs if (pair[0].shape, pair[0].dtype) == (first.shape, first.dtype))
    image, truth = np.zeros((side, side, first.shape[2]), first.dtype), np.zeros((side, side), np.int32)
    (height, width), count = first.shape[:2], 0
    for top, left in itertools.product(range(0, side, height), range(0, side, width)):
        window, (pixels, labels) = Window(top, left, top + height, left + width).clip((side, side)), next(parts)
        part = Window.from_size(window.size).slices
        image[window.slices], truth[window.slices] = pixels[part], (labels[part] + count) * (labels[part] > 0)
        count += int(labels.max())
    return image.squeeze(), truth


def make_stock_predictor(stored: model_file.ModelFile, device: torch.device, tuned: bool) -> Any:
    model = stock.build_stock_model(stored.architecture, stored.weights)
    tiled = cd.models.LitCpn(model.to(memory_format=torch.channels_last) if tuned else model).to(device).eval()
    precision, channels = (
        stock.get_tuned_precision(device) if tuned else None,
        stored.architecture.kwargs["in_channels"],
    )

    def predict(source: Path, target: Path) -> None:
        method, requested_channels = stored.metadata.data_norm_method or "cstm", stored.metadata.channels
        pixels = fill_channels(
            NormalisedPlane.from_image(open_image(source), method, requested_channels, channels).read(), channels
        )
        inputs = torch.from_numpy(pixels).permute(2, 0, 1)[None]
        with torch.no_grad(), torch.autocast(device.type, precision, enabled=precision is not None):
            outputs = tiled.forward_tiled(inputs if tuned else inputs.contiguous(), TILE, TILE - OVERLAP)
        labels = stock.rasterise_contours(outputs["contours"][0].float().cpu().numpy(), pixels.shape[:2])
        tifffile.imwrite(target, labels, compression="zlib")

    return predict


def compare_predictors(
    model: Path, data: Path, side: int, work_directory: Path, device: torch.device
) -> dict[str, Any]:
    """Time and score each predictor. Models are loaded and warmed up on a small image before timing."""
    image, truth = build_mosaic(data / "val", side)
    for name, pixels in (("mosaic", image), ("small", image[: 2 * TILE if device.type == "cuda" else 128, :TILE])):
        tifffile.imwrite(work_directory / f"{name}.tif", pixels, tile=(512, 512))
    stored = model_file.load_model_file(resolve_model_path(model))
    # celldetection cannot rescale, so neither side does.
    predictor = cpn.Predictor(model, tile=TILE, overlap=OVERLAP, scale=1 / stored.metadata.rescale)
    methods = {name: make_stock_predictor(stored, device, name != "stock") for name in ("stock", "tuned_stock")}
    methods["cpn"] = lambda source, target: predictor.run(source, target.parent)
    times, f1 = {}, {}
    for name, method in methods.items():
        (directory := work_directory / name).mkdir()
        method(work_directory / "small.tif", directory / "small_label.tiff")
        result = directory / "mosaic_label.tiff"
        times[name] = measure_seconds(
            lambda method=method, result=result: method(work_directory / "mosaic.tif", result), 1, warm_up_count=0
        )
        f1[name] = summarise_scores(
            [MatchStatistics.from_overlaps(count_overlaps([(truth, tifffile.imread(result))]))]
        )["f1"]
    ratios = {"speedup": times["stock"] / times["cpn"], "speedup_tuned": times["tuned_stock"] / times["cpn"]}
    return ratios | {"seconds": times, "f1": f1, "side": side, "device": get_device_name(device)}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("data", type=Path, help="a directory with train/ and val/")
    parser.add_argument("-m", "--model", type=Path, help="default: 500 steps of default.json, or of cpu.json on a CPU")
    parser.add_argument("--side", type=int, help="default: 8192 on a GPU, 3072 on a CPU")
    arguments = parser.parse_args()
    device = find_device()
    schedule, side = ("default.json", 8192) if device.type == "cuda" else ("cpu.json", 3072)
    with tempfile.TemporaryDirectory() as work_directory, redirect_stdout(sys.stderr):
        model = arguments.model
        if model is None:
            short = {"epochs": 1, "steps_per_epoch": 500, "val_max_images": 8, "pretrained": False, "rescale": 1}
            model = cpn.train(
                cpn.Schedule.load(schedule)[0].dump_explicit() | short | {"seed": 0}, arguments.data, work_directory
            ).folder
        result = compare_predictors(model, arguments.data, arguments.side or side, Path(work_directory), device)
    print_report(result, arguments.json)


if __name__ == "__main__":
    main()
