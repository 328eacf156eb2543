"""How the host side of a slide's prediction scales with threads and ranks.

OPENBLAS_NUM_THREADS=1 python benchmarks/replay.py SLIDE [--model nuclei2] [--layouts 1x1 1x2 2x1] [--format tiff,csv]

The network runs once, and its maps are stored. A detector that replays them then stands in for a GPU, in each layout of
RANKSxTHREADS. The maps take 20 MB for each megapixel of the slide. "serial" is the CPU time of rank 0's main thread.
"""

import argparse
import pickle
import tempfile
import threading
import time
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import cpn
from cpn.distributed.communicator import get_communicator
from cpn.distributed.spawn import spawn_ranks
from cpn.prediction.detectors.interface import Detection, Detector, ProposalQuery
from cpn.prediction.segmenter import Segmenter


class ReplayDetector:
    """Returns the stored detection of each tile. `detector` computes the missing ones."""

    #: As on a GPU.
    batch = 4

    def __init__(self, detector: Detector, detections: dict[int, Detection], tile_seconds: float) -> None:
        self._detector, self._detections, self._tile_seconds = detector, detections, tile_seconds
        self._device_lock = threading.Lock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._detector, name)

    def __call__(self, tiles: np.ndarray, queries: Sequence[ProposalQuery]) -> list[Detection]:
        keys = [zlib.crc32(tile[::16, ::16].tobytes()) for tile in tiles]
        for key, tile, query in zip(keys, tiles, queries, strict=True):
            if key not in self._detections:
                (self._detections[key],) = self._detector(tile[None], [query])
        with self._device_lock:
            time.sleep(self._tile_seconds * len(tiles))
        return [self._detections[key] for key in keys]


def create_predictor(arguments: argparse.Namespace, detections: dict[int, Detection]) -> cpn.Predictor:
    predictor = cpn.Predictor(arguments.model, "cpu")
    (model,) = predictor.segmenter.models
    detector = ReplayDetector(model.detector, detections, arguments.tile_ms / 1000)
    predictor.segmenter = Segmenter([replace(model, detector=detector)], predictor.options)
    return predictor


def measure_layout(arguments: argparse.Namespace, directory: Path, name: str, thread_count: int) -> str:
    """Return the times of one layout as a line of text. A collective."""
    with (directory / "detections.pickle").open("rb") as file:
        predictor, communicator = create_predictor(arguments, pickle.load(file)), get_communicator()
    predictor.threads = thread_count
    run = partial(predictor.run, arguments.slide, formats=arguments.format, progress=lambda *_: None)
    run(directory / f"{name}-warm-up")  # imports the writers, and loads the compiled code
    communicator.all_gather(None)
    clocks = time.perf_counter, time.process_time, time.thread_time
    starts = [clock() for clock in clocks]
    summary = run(directory / name)
    wall, cpu, serial = (clock() - start for clock, start in zip(clocks, starts, strict=True))
    cpu = sum(communicator.all_gather(cpu))
    return f"{name}: wall {wall:.2f} s, CPU {cpu:.2f} s, serial {serial:.2f} s, {summary.objects} objects"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--model", default="nuclei2")
    parser.add_argument("--layouts", nargs="+", default=["1x1", "1x2", "2x1"])
    parser.add_argument("--format", default="tiff,csv")
    parser.add_argument("--tile-ms", type=float, default=0, help="the time for which a tile occupies the device")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        directory, detections = Path(directory_name), dict[int, Detection]()
        create_predictor(arguments, detections).run(arguments.slide, directory / "recorded", arguments.format)
        with (directory / "detections.pickle").open("wb") as file:
            pickle.dump(detections, file)
        for layout in arguments.layouts:
            rank_count, thread_count = map(int, layout.split("x"))
            job = partial(measure_layout, arguments, directory, layout, thread_count)
            print(spawn_ranks(job, rank_count) if rank_count > 1 else job(), flush=True)


if __name__ == "__main__":
    main()
