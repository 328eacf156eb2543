"""Time and memory of predicting a tiled TIFF, file to file, against its area.

python benchmarks/slide.py WORK [--sides 10000 40000] [--model RUN]

The slides are processed by a stub detector that proposes one object for each 40 x 40 pixels, so that a slide
takes minutes without a GPU. With --model, the real network's fraction of the time is measured on 2,048 x 2,048 pixels.
"""

import argparse
import json
import multiprocessing
import resource
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

import cpn
from cpn.config.model_metadata import ModelMetadata, Thresholds
from cpn.data.synthetic import synthetic_cells
from cpn.io.annotations.labels import open_labels
from cpn.measurement.objects import Objects
from cpn.models.celldetection_import import cd
from cpn.ops.boxes import compute_bounding_boxes
from cpn.ops.windows import Window, iter_blocks
from cpn.prediction.detectors.interface import Detection, LoadedModel, ProposalQuery
from cpn.prediction.segmenter import Segmenter

SAMPLES, PITCH = 224, 40


class LatticeDetector:
    in_channels = score_channels = batch = 1
    samples, has_pixel_head = SAMPLES, False

    def __call__(self, tiles: np.ndarray, queries: Sequence[ProposalQuery]) -> list[Detection]:
        core = queries[0].core
        rows = np.arange(core.top + PITCH / 2, core.bottom - PITCH / 4, PITCH - 2)
        columns = np.arange(core.left + PITCH / 2, core.right - PITCH / 4, PITCH - 2)
        centres = np.stack(np.meshgrid(columns, rows), axis=2).reshape(-1, 1, 2)
        angles = np.linspace(0, 2 * np.pi, SAMPLES)
        contours = (centres + 10 * np.stack([np.cos(angles), np.sin(angles)], axis=1)).astype(np.float32)
        ones, uncertainty = np.ones(len(contours), np.float32), np.zeros((len(contours), 4), np.float32)
        objects = Objects(contours, compute_bounding_boxes(contours), ones, ones.astype(np.int32), uncertainty, ones)
        return [Detection(objects, np.zeros((4, 4), np.float32))]


def write_slide(path: Path, side: int) -> Path:
    tile = (synthetic_cells(0, 512)[0] // 256 * 16).astype(np.uint8)
    tiles = (tile for _ in iter_blocks((side, side), 512))
    tifffile.imwrite(
        path,
        tiles,
        shape=(side, side),
        dtype=np.uint8,
        tile=(512, 512),
        compression="zstd",
        compressionargs={"level": 1},
    )
    return path


def measure_without_network(slide: Path, side: int) -> dict[str, Any]:
    predictor = cpn.Predictor(
        cd.models.CpnU22(1, samples=SAMPLES, backbone_kwargs={"backbone_kwargs": {"base_channels": 2}}), "cpu"
    )
    stub_model = LoadedModel(LatticeDetector(), ModelMetadata(thresholds=Thresholds(0.9, 0.2), data_norm_method="cstm"))
    predictor.segmenter = Segmenter([stub_model], predictor.options)
    predictor(np.eye(64))  # loads the compiled code
    started, cpu_seconds = time.perf_counter(), time.process_time()
    objects = predictor.run(slide, slide.parent / "results", ["tiff", "csv"]).objects
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    cpu_seconds = time.process_time() - cpu_seconds
    corner = open_labels(slide.parent / "results" / f"{slide.stem}_label.tiff").read(
        Window(side - 1024, side - 1024, side, side)
    )
    return {
        "objects": objects,
        "last_id": int(corner.max()),
        "seconds": round(seconds, 1),
        "seconds_per_megapixel": round(seconds / side**2 * 1e6, 3),
        "cpu_seconds_per_megapixel": round(cpu_seconds / side**2 * 1e6, 3),
        "peak_gib": round(peak, 2),
    }


def measure_network_fraction(slide: Path, model: str) -> dict[str, float]:
    """Measure the network's fraction of the prediction time, on one thread so that nothing overlaps."""
    predictor, detector_seconds = cpn.Predictor(model), []
    predictor(synthetic_cells(0, 64)[0])
    (loaded,) = predictor.segmenter.models

    class TimedDetector:
        def __getattr__(self, name: str) -> Any:
            return getattr(loaded.detector, name)

        def __call__(self, tiles: np.ndarray, queries: Sequence[ProposalQuery]) -> list[Detection]:
            started = time.perf_counter()
            results = loaded.detector(tiles, queries)
            detector_seconds.append(time.perf_counter() - started)
            return results

    predictor.segmenter = Segmenter([replace(loaded, detector=TimedDetector())], predictor.options)
    predictor.threads = 1
    started = time.perf_counter()
    predictor.run(slide, slide.parent / "results", ["tiff", "csv"])
    seconds = time.perf_counter() - started
    return {"seconds": round(seconds, 1), "network_share": round(sum(detector_seconds) / seconds, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path, help="a new directory")
    parser.add_argument("--sides", type=int, nargs="+", default=[10_000, 40_000])
    parser.add_argument("--model")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True)
    results = {}
    for side in arguments.sides:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # to measure its peak memory
            results[str(side)] = pool.submit(
                measure_without_network, write_slide(arguments.work / f"{side}.tif", side), side
            ).result()
    if arguments.model:
        results["network"] = measure_network_fraction(write_slide(arguments.work / "small.tif", 2048), arguments.model)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
