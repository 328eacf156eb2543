"""Tracking of true contours, scored with traccuracy against laptrack. Needs `pip install laptrack traccuracy`.

The movies are the real ones in DIRECTORY (NAME_label.tif, whose ids are tracks, and NAME_lineage.txt in the Cell
Tracking Challenge's format) and generated nuclei. Each is also tracked with only every second frame, with a stage that
drifts and jumps, and with segmentation errors. laptrack runs with its defaults and divisions on, and on overlaps as its
manual suggests for labels.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tifffile
from scipy import ndimage

from cpn.measurement.ctc_writer import split_tracks_at_gaps
from cpn.measurement.tracking.tracks import Tracks, assign_track_ids, track_objects

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from stack_helpers import build_object_table, get_true_predecessors, simulate_cycling_nuclei

Table = dict[str, np.ndarray]


def add_drift(labels: np.ndarray, diameter: float, rng: np.random.Generator) -> np.ndarray:
    """Shift `labels` by a fifth of `diameter` per frame, with two jumps of three diameters."""
    steps = rng.normal(0.14, 0.1, (len(labels), 2))
    steps[[len(labels) // 3, 2 * len(labels) // 3]] = [[-2.4, 1.8], [0, -3]]
    shifts = np.rint(diameter * (steps.cumsum(0) - steps.cumsum(0).mean(0)))
    return np.array([ndimage.shift(frame, shift, order=0) for frame, shift in zip(labels, shifts, strict=True)])


def add_segmentation_errors(labels: np.ndarray, diameter: float, rng: np.random.Generator) -> np.ndarray:
    """Corrupt `labels`: 3% of the objects are removed, 3% get a speck nearby, 2% are split, and 2% merge with a
    neighbour.
    """
    labels, next_label = labels.copy(), int(labels.max())
    for frame in labels:
        for label, box in enumerate(ndimage.find_objects(frame), 1):
            draw = rng.random()
            if box is None or draw > 0.1:
                continue
            region = frame[tuple(slice(max(side.start - 8, 0), side.stop + 8) for side in box)]
            mask, next_label = region == label, next_label + 1
            points, distances = np.argwhere(mask), ndimage.distance_transform_edt(~mask)
            if draw < 0.03 or len(points) < 10:
                region[mask] = 0
            elif draw < 0.06:
                centre = rng.choice(np.argwhere((distances > 4) & (distances < 8)))
                speck = np.hypot(*(np.indices(region.shape) - centre[:, None, None])) < 0.15 * diameter
                region[speck & (region == 0)] = next_label
            elif draw < 0.08:
                offsets = points - points.mean(0)
                region[tuple(points[offsets @ np.linalg.eigh(offsets.T @ offsets)[1][:, 1] > 0.1 * diameter].T)] = (
                    next_label
                )
            elif len(neighbours := region[(distances < 6) & (region > 0) & ~mask]):
                frame[frame == rng.choice(neighbours)] = label
    return labels


def iter_movies(directory: Path | None, seed: int) -> Iterator[tuple[str, np.ndarray, np.ndarray, dict[int, int]]]:
    """Yield each movie's name, its true labels, the labels to track, and the parent of each true label."""
    clean = {
        "nuclei": simulate_cycling_nuclei(seed),
        "crowded fast nuclei": simulate_cycling_nuclei(seed, frames=20, cells=130, speed=3.5),
    }
    for path in sorted(directory.glob("*_label.tif")) if directory else []:
        lines = np.loadtxt(str(path).removesuffix("label.tif") + "lineage.txt", int, ndmin=2)
        clean[path.stem.removesuffix("_label")] = tifffile.imread(path), dict(lines[:, [0, 3]].tolist())
    for name, (labels, parents) in clean.items():
        rng, areas = np.random.default_rng(seed), np.bincount(labels[-1].ravel())[1:]
        diameter = 2 * np.sqrt(np.median(areas[areas > 0]) / np.pi)
        moved = add_drift(labels, diameter, rng)
        yield name, labels, labels, parents
        yield f"{name}, every second frame", labels[::2], labels[::2], parents
        yield f"{name}, drift", moved, moved, parents
        yield f"{name}, segmentation errors", labels, add_segmentation_errors(labels, diameter, rng), parents


def tracks_from_edges(table: Table, edges: list) -> Tracks:
    starts = np.searchsorted(table["t"], np.arange(table["t"][-1] + 1))
    predecessors = np.full(len(table["t"]), -1)
    for (t, index), (later, later_index) in edges:
        predecessors[starts[later] + later_index] = starts[t] + index
    return assign_track_ids(predecessors)


def track_by_distance(table: Table, labels: np.ndarray) -> Tracks:
    from laptrack import LapTrack

    points = [np.stack([table["x"], table["y"]], axis=1)[table["t"] == t] for t in range(len(labels))]
    return tracks_from_edges(table, LapTrack(splitting_cutoff=15**2).predict(points).edges)


def track_by_overlap(table: Table, labels: np.ndarray) -> Tracks:
    from laptrack import OverLapTrack

    coefficients = (1.0, 0.0, 0.0, 0.0, -1.0)  # 1 minus the covered fraction of the later object
    tracker = OverLapTrack(
        cutoff=0.9,
        metric_coefs=coefficients,
        gap_closing_metric_coefs=coefficients,
        gap_closing_cutoff=0.9,
        splitting_cutoff=0.9,
        splitting_metric_coefs=coefficients,
    )
    track_table, splits, _ = tracker.predict_overlap_dataframe(list(labels))
    tracks = track_table.loc[list(zip(table["t"], table["label"], strict=True)), "track_id"].to_numpy() + 1
    parents = {row.child_track_id + 1: row.parent_track_id + 1 for row in splits.itertuples()}
    return assign_track_ids(get_true_predecessors({"label": tracks}, parents))


TRACKERS: dict[str, Callable[[Table, np.ndarray], Tracks]] = {
    "cpn": lambda table, labels: track_objects(table, labels.shape[1:]),
    "laptrack": track_by_distance,
    "laptrack on overlaps": track_by_overlap,
}


def to_tracking_graph(table: Table, labels: np.ndarray, tracks: Tracks) -> object:
    import networkx
    from traccuracy import TrackingGraph

    graph = networkx.DiGraph()
    graph.add_nodes_from(
        (row + 1, {"segmentation_id": int(table["label"][row])} | {key: table[key][row].item() for key in "tyx"})
        for row in range(len(table["t"]))
    )
    parts, lines = split_tracks_at_gaps(table["t"], tracks)
    predecessors = get_true_predecessors({"label": parts}, {line[0]: line[3] for line in lines})
    graph.add_edges_from((old + 1, new + 1) for new, old in enumerate(predecessors.tolist()) if old >= 0)
    return TrackingGraph(graph, labels, frame_key="t", label_key="segmentation_id", location_keys=("y", "x"))


def score_tracking(truth: object, result: object) -> dict[str, float]:
    """Score `result` against `truth`. `links` is the recall of true links. Divisions must be in the correct frame."""
    from traccuracy.matchers import CTCMatcher, IOUMatcher
    from traccuracy.metrics import BasicMetrics, CTCMetrics, DivisionMetrics

    paired = IOUMatcher(iou_threshold=0.4, one_to_one=True).compute_mapping(truth, result)
    links = BasicMetrics().compute(paired).results
    divisions = DivisionMetrics().compute(paired).results["Frame Buffer 0"]
    ctc = CTCMetrics().compute(CTCMatcher().compute_mapping(truth, result)).results
    scores = {"TRA": ctc["TRA"], "links": links["Edge Recall"], "division_f1": divisions["Division F1"]}
    return {name: round(value, 3) for name, value in scores.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, nargs="?")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trackers", nargs="+", choices=TRACKERS, default=TRACKERS)
    parser.add_argument("--movies", default="", help="only those whose name starts with this")
    arguments = parser.parse_args()
    for movie, true_labels, labels, parents in iter_movies(arguments.directory, arguments.seed):
        if not movie.startswith(arguments.movies):
            continue
        true_table, table = build_object_table(true_labels), build_object_table(labels)
        true_tracks = assign_track_ids(get_true_predecessors(true_table, parents))
        for name in arguments.trackers:
            start = time.process_time()
            tracks = TRACKERS[name](table, labels)
            seconds = round(time.process_time() - start, 1)
            scores = score_tracking(
                to_tracking_graph(true_table, true_labels, true_tracks), to_tracking_graph(table, labels, tracks)
            )
            print(json.dumps({"movie": movie, "tracker": name} | scores | {"cpu_seconds": seconds}), flush=True)


if __name__ == "__main__":
    main()
