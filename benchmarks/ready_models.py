"""Measure a model's F1 on labelled directories without training: with no option, and with each image's true diameter.

python benchmarks/ready_models.py -m cells DATA/bbbc030/val DATA/vicar_qpi/val
python benchmarks/ready_models.py -m nuclei2 DATA/dsb2018/val --resize 0.6 5
python benchmarks/ready_models.py -m cells --nuclear 40    # simulated scenes, compared with nuclei grown by a watershed
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from skimage.filters import gaussian, threshold_triangle
from skimage.segmentation import expand_labels, watershed

import cpn
from cpn.data.records import measure_object_sizes
from cpn.data.simulation.scenes import simulate_cells
from cpn.data.splits import list_labelled_records, select_evenly_spaced
from cpn.evaluation.metrics import MatchStatistics, summarise_scores
from cpn.io.filenames import DirectoryListing
from cpn.ops.overlaps import count_overlaps

#: Resized images are cropped to this side length.
_MAX_SIDE = 1100
#: An H x W x C image and its H x W x L labels.
LabelledImage = tuple[np.ndarray, np.ndarray]


def score_labels(truth: np.ndarray, predicted: np.ndarray) -> MatchStatistics:
    return MatchStatistics.from_overlaps(count_overlaps([(truth, predicted)]))


def compute_mean_scores(scores: list[MatchStatistics]) -> dict[str, float]:
    return {key: round(summarise_scores(scores)[key], 3) for key in ("f1", "mean_f1")}


def iter_labelled_images(
    directory: Path, max_images: int, factors: tuple[float, float] | None
) -> Iterator[LabelledImage]:
    rng = np.random.default_rng(0)
    for record in select_evenly_spaced(list_labelled_records(DirectoryListing(directory), []), max_images):
        example = record.open(cpn.Config())
        image, labels = example.image.read(), example.labels.read()
        if factors is not None:
            factor = float(np.exp(rng.uniform(*np.log(factors))))
            interpolation = cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC
            image, labels = (
                np.atleast_3d(cv2.resize(array, None, fx=factor, fy=factor, interpolation=method))[
                    :_MAX_SIDE, :_MAX_SIDE
                ]
                for array, method in ((image, interpolation), (labels.astype(np.int32), cv2.INTER_NEAREST_EXACT))
            )
        yield image, labels


def evaluate_without_training(predictor: cpn.Predictor, images: Iterator[LabelledImage]) -> dict[str, object]:
    default_scores, true_diameter_scores, errors = [], [], []
    for image, labels in images:
        predicted = with_true_diameter = predictor(image)
        if (sizes := measure_object_sizes(labels)) is not None:
            with_true_diameter = predictor(image, diameter=sizes.diameter)
            errors.append(max(predicted.scale / with_true_diameter.scale, with_true_diameter.scale / predicted.scale))
        default_scores.append(score_labels(labels, predicted.labels))
        true_diameter_scores.append(score_labels(labels, with_true_diameter.labels))
    wrong_scale_count = sum(error > 1.5 for error in errors)
    return {
        "images": len(default_scores),
        "no_option": compute_mean_scores(default_scores),
        "true_diameter": compute_mean_scores(true_diameter_scores),
        "scale_off_by_1.5": wrong_scale_count,
    }


def evaluate_with_nuclei(predictor: cpn.Predictor, count: int) -> dict[str, object]:
    """Score `count` simulated scenes. Every method gets the cells' diameter, and the nuclei come from the model
    nuclei2.
    """
    nuclei_predictor, scores = cpn.Predictor("nuclei2"), {}
    scenes = (simulate_cells(np.random.default_rng([7, seed]), (256, 256), 30) for seed in range(100 * count))
    for image, labels in (scene for scene in scenes if scene[0].shape[2] == 2 and scene[1].any()):
        nuclei, smooth = nuclei_predictor(image[..., 1]).labels, gaussian(image[..., 0], 1.5)
        stained = (smooth > threshold_triangle(smooth)) | (nuclei > 0)
        predicted = {
            "two_channels": predictor(image, channels=[0, 1], diameter=30).labels,
            "one_channel": predictor(image[..., 0], diameter=30).labels,
            "watershed_of_cytoplasm": watershed(-smooth, nuclei, mask=stained),
            "watershed_of_membranes": watershed(smooth, nuclei, mask=expand_labels(nuclei, 12) > 0),
            "grown_by_distance": expand_labels(nuclei, 7),
        }
        scene_scores = {name: score_labels(labels, result) for name, result in predicted.items()}
        baselines = [scene_scores.pop(name) for name in list(scene_scores)[2:]]
        scene_scores["best_grown_nuclei_of_each_scene"] = max(
            baselines, key=lambda scene_score: summarise_scores([scene_score])["f1"]
        )
        for name, scene_score in scene_scores.items():
            scores.setdefault(name, []).append(scene_score)
        if len(scores["one_channel"]) == count:
            break
    return {name: compute_mean_scores(values) for name, values in scores.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", type=Path, nargs="*", help="each with images/ and labels/")
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("--max-images", type=int, default=50, help="images per directory, evenly spaced")
    parser.add_argument("--resize", type=float, nargs=2, help="resize each image by a factor between these")
    parser.add_argument("--nuclear", type=int, metavar="N", help="also score N simulated scenes with a nuclear channel")
    arguments = parser.parse_args()
    predictor = cpn.Predictor(arguments.model)
    for directory in arguments.directories:
        result = evaluate_without_training(
            predictor, iter_labelled_images(directory, arguments.max_images, arguments.resize)
        )
        print(json.dumps({"directory": str(directory), **result}), flush=True)
    if arguments.nuclear:
        print(json.dumps(evaluate_with_nuclei(predictor, arguments.nuclear)))


if __name__ == "__main__":
    main()
