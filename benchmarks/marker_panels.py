"""Compare the channels that cpn selects in panels of 40 markers with the best of several manual selections.

python benchmarks/marker_panels.py DATA/bbbc007/train DATA/mcs_epithelium/train --simulated 4

The cells of each labelled image are divided into four types. Its first channel, the cell stain, is restricted to
each type in turn, and its second channel is the nuclear stain. The other channels, and missing nuclei, are simulated.
"""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from ready_models import compute_mean_scores, score_labels
from scipy import ndimage
from skimage.segmentation import expand_labels

import cpn
from cpn.data.simulation.scenes import generate_cell_scene
from cpn.data.splits import select_evenly_spaced
from cpn.io.images.stack import open_image
from cpn.utils.channel_lists import to_group

_CHANNEL_COUNT = 40
_TYPE_FRACTIONS = 0.45, 0.3, 0.17, 0.08


def blur_values(values: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(values.astype(np.float32), (0, 0), sigma)


def stretch_contrast(values: np.ndarray) -> np.ndarray:
    low, high = np.percentile(values, (2, 99.5))
    return np.float32((values - low) / max(high - low, 1e-6)).clip(0)


def sample_texture(rng: np.random.Generator, shape: tuple[int, ...], sigma: float) -> np.ndarray:
    values = blur_values(rng.normal(size=shape), sigma)
    return (values - values.mean()) / values.std()


def render_nuclei(rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
    """Return a nuclear stain with one off-centre nucleus in each cell."""
    nuclei = np.zeros(labels.shape, np.float32)
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        if box is not None:
            depth = ndimage.distance_transform_edt(np.pad(labels[box] == label, 1))[1:-1, 1:-1]
            offsets = np.indices(depth.shape).T - np.unravel_index(depth.argmax(), depth.shape)
            distances = np.linalg.norm(
                (offsets + rng.normal(0, 0.12 * depth.max(), 2)) * rng.uniform(0.8, 1.2, 2), axis=2
            )
            nuclei[box] += rng.uniform(0.5, 1) * (0.65 * depth.max() > distances.T) * (depth > 1)
    return blur_values(nuclei * (1 + 0.15 * sample_texture(rng, labels.shape, 1.2)), 0.8)


def render_fibres(rng: np.random.Generator, shape: tuple[int, ...], diameter: float) -> np.ndarray:
    ridges = np.exp(-((sample_texture(rng, shape, 0.6 * diameter) / 0.12) ** 2))
    return ridges * (sample_texture(rng, shape, 2 * diameter) + 0.7).clip(0, 1)


def build_panel(rng: np.random.Generator, image: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return C x H x W pixels in a random order, and names that describe the channels, from an H x W x C `image`."""
    inside, labels = labels != 0, labels.clip(0)  # negative labels mark cells that were not annotated
    shape, count = labels.shape, labels.max() + 1
    diameter = 2 * np.sqrt(np.median(np.bincount(labels.ravel())[np.unique(labels)[1:]]) / np.pi)
    stain = stretch_contrast(image[..., 0])
    dna = stretch_contrast(image[..., 1]) if image.shape[2] > 1 else render_nuclei(rng, labels)
    zones = expand_labels(labels, 10 * diameter)
    clustered = np.bincount(zones.ravel(), sample_texture(rng, shape, 2 * diameter).ravel(), count)
    clustered /= np.bincount(zones.ravel(), None, count).clip(1)
    ranks = (clustered + rng.normal(0, 0.6, count)).argsort().argsort() / count
    types = np.searchsorted(np.cumsum(_TYPE_FRACTIONS), ranks)

    def select_cells(is_selected: np.ndarray, margin: int = 0) -> np.ndarray:
        gains = np.float32(is_selected * rng.lognormal(0, 0.3, count))[zones]
        return blur_values(cv2.dilate(gains, np.ones((2 * margin + 1,) * 2)), 1)

    signals = {"dna": dna, "dna weak": 0.3 * dna}
    for index in range(len(_TYPE_FRACTIONS)):
        signals[f"stain {index}"] = stain * select_cells(types == index, 2)
        cytoplasm = inside * (1 - 0.7 * dna.clip(0, 1)) * (1 + 0.25 * sample_texture(rng, shape, 1.5))
        signals[f"cytoplasm {index}"] = blur_values(cytoplasm, 1) * select_cells(types == index)
        granules = inside * (sample_texture(rng, shape, 1.0) > 2)
        signals[f"granules {index}"] = blur_values(granules, 0.7) * select_cells(types == index)
        signals[f"faint {index}"] = 0.05 * stain * select_cells(rng.random(count) < 0.2, 2)
    for fraction in (0.03, 0.1, 0.2, 0.3, 0.5, 0.7):
        signals[f"nuclear {fraction}"] = dna * select_cells(rng.random(count) < fraction)
    for index in range(3):
        signals[f"fibres {index}"] = render_fibres(rng, shape, diameter)
    signals["stroma"] = blur_values(~inside, 2) * (sample_texture(rng, shape, diameter) + 0.5).clip(0, 1)
    signals["haze"] = 0.3 * stretch_contrast(sample_texture(rng, shape, diameter))
    signals["aggregates"] = blur_values(sample_texture(rng, shape, 0.2 * diameter) > 2.7, 1)
    signals["bleed-through"] = 0.15 * dna
    signals |= {f"empty {index}": 0 * dna for index in range(_CHANNEL_COUNT - len(signals))}
    names, channels = [str(name) for name in rng.permutation(list(signals))], []
    for name in names:
        photons = 300 if name == "dna" else np.exp(rng.uniform(np.log(30), np.log(300)))
        is_counted = rng.random() < 0.3  # as in mass cytometry: no offset, and mostly zeros in the background
        counts = rng.poisson(photons * signals[name].clip(0) + (0.1 if is_counted else 0.03 * photons))
        values = counts if is_counted else rng.uniform(1, 20) * (counts + rng.normal(20, 1, shape))
        channels.append(np.where(rng.random(shape) < rng.choice([0, 1e-4, 1e-3]), 30000, values))
    return np.uint16(channels), names


def iter_labelled_fields(directory: Path, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    paths = [path for path in sorted((directory / "images").iterdir()) if not path.name.startswith("nuclei")]
    for path in select_evenly_spaced(paths, count):
        label_path = next((directory / "labels").glob(f"{path.stem}_label.*"))
        yield open_image(path).read(), open_image(label_path).read()[..., 0].astype(np.int32)


def iter_simulated_fields(count: int, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield scenes of tissue with a membrane stain and a nuclear stain."""
    rng = np.random.default_rng(seed)
    while count:
        scene = generate_cell_scene(rng, (320, 320), rng.uniform(14, 36))
        if scene.image.shape[2] == 2 and "membrane" in scene.scene_type and scene.labels.max() > 30:
            count -= 1
            yield scene.image, scene.labels[..., 0]


def score_selections(
    predictor: cpn.Predictor, fields: Iterator[tuple[np.ndarray, np.ndarray]], seed: int
) -> dict[str, object]:
    """Return the F1 of the automatic selection, which gets no channel names, and of each manual selection."""
    stains, cytoplasms = ([f"{kind} {index}" for index in range(4)] for kind in ("stain", "cytoplasm"))
    manual = {"one marker": stains[:1], "stains": stains, "cytoplasms": cytoplasms, "both": stains + cytoplasms}
    scores, seconds, selections = {name: [] for name in ("automatic", *manual)}, [], []
    rng = np.random.default_rng(seed)
    for image, labels in fields:
        pixels, names = build_panel(rng, image, labels)
        start = time.process_time()
        prediction = predictor(pixels, axes="CYX")
        seconds.append(time.process_time() - start)
        scores["automatic"].append(score_labels(labels, prediction.labels))
        selections.append([sorted(names[i] for i in to_group(channels)) for channels in prediction.input_channels])
        for name, group in manual.items():
            predicted = predictor(pixels, axes="CYX", channel_names=names, channels=[group, "dna"]).labels
            scores[name].append(score_labels(labels, predicted))
    f1_by_selection = {name: compute_mean_scores(values)["f1"] for name, values in scores.items()}
    return f1_by_selection | {"cpu_seconds": round(float(np.median(seconds)), 1), "selections": selections}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", type=Path, nargs="*")
    parser.add_argument("-m", "--model", default="cells")
    parser.add_argument("--count", type=int, default=3, help="the number of images from each directory")
    parser.add_argument("--simulated", type=int, default=0, help="the number of simulated scenes")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    sources = {str(directory): iter_labelled_fields(directory, arguments.count) for directory in arguments.directories}
    if arguments.simulated:
        sources["simulated"] = iter_simulated_fields(arguments.simulated, arguments.seed)
    predictor = cpn.Predictor(arguments.model, "cpu")
    for name, fields in sources.items():
        print(name, json.dumps(score_selections(predictor, fields, arguments.seed)), flush=True)


if __name__ == "__main__":
    main()
