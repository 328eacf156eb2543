"""Measure how much F1 a model loses when artifacts are added to real labelled images.

    python benchmarks/artifacts.py DATA/bbbc039/val DATA/tnbc/val --model nuclei

Each directory holds images/ and labels/. An artifact passes if it lowers the mean F1 at IoU 0.5 by at most 0.02, and no
image falls below 0.8 (or, for an image under 0.85 when clean, by more than 0.05). Noise is reported as a curve.
Occluded pixels are excluded from both scores; objects detected there are counted separately. The exit status is 1 if an
artifact fails.
"""

import argparse
import json
import logging
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

import cpn
from cpn.evaluation.metrics import MatchStatistics
from cpn.io.images.stack import open_image
from cpn.ops.overlaps import count_overlaps
from cpn.ops.windows import Window

MAX_MEAN_F1_LOSS, MIN_F1, MAX_IMAGE_F1_LOSS = 0.02, 0.8, 0.05


@dataclass(frozen=True)
class LabelledField:
    """H x W x C pixels with their H x W labels. The labels give the `background` and the `contrast`."""

    pixels: np.ndarray
    labels: np.ndarray
    background: float
    contrast: float

    @classmethod
    def read(cls, path: Path, side: int | None) -> "LabelledField":
        image = open_image(path)
        window = Window.from_centre(image.size, side)
        pixels = image.read(window)
        pixels = pixels[..., :1] if (pixels == pixels[..., :1]).all() else pixels
        labels = open_image(next((path.parents[1] / "labels").glob(f"{path.stem}_label.*"))).read(window)[..., 0]
        grey = pixels.mean(2)
        background = float(np.median(grey[labels == 0]))
        contrast = float(np.percentile(abs(grey[labels > 0] - background), 75)) if labels.any() else 0.0
        return cls(pixels, labels.astype(np.int32), background, contrast)

    @property
    def max_value(self) -> int:
        return np.iinfo(self.pixels.dtype).max

    @property
    def coordinates(self) -> np.ndarray:
        """2 x H x W x 1: rows and columns from 0 to 1."""
        return np.stack(np.meshgrid(*(np.linspace(0, 1, n) for n in self.labels.shape), indexing="ij"))[..., None]

    def to_pixel_dtype(self, values: np.ndarray) -> np.ndarray:
        return values.round().clip(0, self.max_value).astype(self.pixels.dtype)


class DegradedImage(NamedTuple):
    #: H x W x C, or T x H x W x C of which the last frame is scored.
    pixels: np.ndarray
    #: H x W: the pixels at which the specimen is occluded.
    occluded: np.ndarray | None = None


ArtifactFunction = Callable[[LabelledField, np.random.Generator], DegradedImage]


def add_debris(
    count: int, radius: int, brightness: float, field: LabelledField, rng: np.random.Generator
) -> DegradedImage:
    """Add `count` soft specks of `brightness` times the contrast. A negative `brightness` makes them opaque."""
    mask = np.zeros(field.labels.shape, np.float32)
    for row, column in rng.integers(0, field.labels.shape, (count, 2)):
        axes = (radius, max(1, round(radius * rng.uniform(0.5, 1))))
        cv2.ellipse(mask, (int(column), int(row)), axes, rng.uniform(0, 180), 0, 360, 1, -1)
    soft = cv2.GaussianBlur(mask, (0, 0), 1)[..., None]
    values = field.pixels + soft * brightness * field.contrast if brightness > 0 else field.pixels * (1 - soft)
    return DegradedImage(field.to_pixel_dtype(values), soft[..., 0] > 0.01)


def add_bad_pixels(fraction: float, hot: bool, field: LabelledField, rng: np.random.Generator) -> DegradedImage:
    pixels = field.pixels.copy()
    pixels[rng.random(field.labels.shape) < fraction] = field.max_value if hot else 0
    return DegradedImage(pixels)


def saturate_pixels(fraction: float, field: LabelledField, rng: np.random.Generator) -> DegradedImage:
    """Raise the exposure until `fraction` of the object pixels clip, or of all pixels if the objects are dark."""
    inside = field.pixels[field.labels > 0]
    limit = np.quantile(inside if inside.mean() > field.background else field.pixels, 1 - fraction)
    return DegradedImage(field.to_pixel_dtype(field.pixels * (field.max_value / limit)))


def add_text(size: float, field: LabelledField, rng: np.random.Generator) -> DegradedImage:
    """Add a timestamp and a scale bar, white on a dark field and black on a bright one."""
    (height, width), mask = field.labels.shape, np.zeros(field.labels.shape, np.uint8)
    cv2.putText(mask, "08:30 min", (8, round(32 * size)), cv2.FONT_HERSHEY_SIMPLEX, size, 255, round(2 * size))
    cv2.putText(mask, "50 um", (width - round(110 * size), height - 24), cv2.FONT_HERSHEY_SIMPLEX, size, 255, 2)
    mask[height - 16 : height - 16 + round(6 * size), width - round(110 * size) : width - 10] = 255
    text_value, opacity = (0 if field.background > field.max_value / 3 else field.max_value), mask[..., None] / 255
    return DegradedImage(field.to_pixel_dtype(field.pixels * (1 - opacity) + text_value * opacity), mask > 0)


def add_padding(shape: str, value: float, field: LabelledField, rng: np.random.Generator) -> DegradedImage:
    """Fill the region `shape` with `value`, which is a fraction of the dtype's range, or NaN."""
    (rows, columns), width = field.coordinates[..., 0], field.labels.shape[1]
    occluded = {
        "border": columns < 3 / width,
        "frame": (abs(rows - 0.5) > 0.4) | (abs(columns - 0.5) > 0.4),
        "tile": (rows > 0.5) & (columns > 0.5),
        "corners": abs(rows - 0.5) + abs(columns - 0.5) > 0.65,
        "circle": np.hypot(rows - 0.5, columns - 0.5) > 0.5,
    }[shape]
    pixels = field.pixels.astype(np.float32 if np.isnan(value) else field.pixels.dtype)
    pixels[occluded] = value * field.max_value
    return DegradedImage(pixels, occluded)


def add_shading(shape: str, min_fraction: float, field: LabelledField, rng: np.random.Generator) -> DegradedImage:
    """Reduce the illumination to `min_fraction`: in the corners, towards one side, or in one soft-edged region."""
    rows, columns = field.coordinates
    darkness = {
        "vignette": 2 * ((rows - 0.5) ** 2 + (columns - 0.5) ** 2),
        "slope": columns,
        "region": 1 / (1 + np.exp((np.hypot(rows - 0.25, columns - 0.3) - 0.35) * 25)),
    }[shape]
    return DegradedImage(field.to_pixel_dtype(field.pixels * min_fraction**darkness))


def add_haze(height: float, field: LabelledField, rng: np.random.Generator) -> DegradedImage:
    """Add a broad glow of `height` times the contrast, and reduce the exposure if it would clip."""
    rows, columns = field.coordinates
    values = field.pixels + height * field.contrast * np.exp(-((rows - 0.4) ** 2 + (columns - 0.6) ** 2) / 0.18)
    return DegradedImage(field.to_pixel_dtype(values * min(1, field.max_value / values.max())))


def compress_jpeg(quality: int, field: LabelledField, rng: np.random.Generator) -> DegradedImage:
    pixels = (
        field.pixels if field.max_value == 255 else (field.pixels * (255 / field.pixels.max())).round().astype(np.uint8)
    )
    encoded = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return DegradedImage(cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED).reshape(pixels.shape))


def add_bleaching(remaining_fraction: float, field: LabelledField, rng: np.random.Generator) -> DegradedImage:
    """Return three frames: a blank one, the field, and the field with `remaining_fraction` of its contrast."""
    faded = field.background + remaining_fraction * (field.pixels - field.background)
    return DegradedImage(np.stack([0 * field.pixels, field.pixels, field.to_pixel_dtype(faded)]))


def make_sparse(side: int, field: LabelledField, rng: np.random.Generator) -> DegradedImage:
    """Keep only a central patch of `side` pixels, which fades into plain background."""
    rows, columns = abs(field.coordinates - 0.5) * np.array(field.labels.shape)[:, None, None, None]
    weight = np.clip((side / 2 - np.maximum(rows, columns)) / 4, 0, 1)
    background = np.median(field.pixels[field.labels == 0], 0) + rng.normal(0, field.contrast / 60, field.pixels.shape)
    return DegradedImage(field.to_pixel_dtype(weight * field.pixels + (1 - weight) * background), weight[..., 0] < 1)


def add_shot_noise(ratio: float, field: LabelledField, rng: np.random.Generator) -> DegradedImage:
    """Add shot noise such that an object's contrast is `ratio` standard deviations."""
    per_photon = (field.contrast / ratio) ** 2 / field.pixels[field.labels > 0].mean()
    return DegradedImage(field.to_pixel_dtype(rng.poisson(field.pixels / per_photon) * per_photon))


ARTIFACTS: dict[str, ArtifactFunction] = {
    **{f"debris, 1 of {n} contrasts": partial(add_debris, 1, 16, n) for n in (4, 8, 50)},
    "debris, 12 of 20 contrasts": partial(add_debris, 12, 5, 20),
    "debris, 3 opaque": partial(add_debris, 3, 16, -1),
    "hot pixels, 0.2%": partial(add_bad_pixels, 0.002, True),
    "dead pixels, 1%": partial(add_bad_pixels, 0.01, False),
    **{f"saturation, {fraction:.0%}": partial(saturate_pixels, fraction) for fraction in (0.1, 0.4)},
    **{f"text, size {size}": partial(add_text, size) for size in (0.6, 1.2)},
    **{f"zeros, {shape}": partial(add_padding, shape, 0) for shape in ("border", "tile", "corners", "circle")},
    "white, frame": partial(add_padding, "frame", 1),
    "NaN, corners": partial(add_padding, "corners", np.nan),
    **{
        f"light, {shape} to {min_fraction}": partial(add_shading, shape, min_fraction)
        for shape in ("vignette", "slope", "region")
        for min_fraction in (0.5, 0.2)
    },
    **{f"haze, {height} contrasts": partial(add_haze, height) for height in (0.5, 2)},
    **{f"JPEG, quality {quality}": partial(compress_jpeg, quality) for quality in (90, 70)},
    **{f"bleaching to {left}": partial(add_bleaching, left) for left in (0.5, 0.12)},
    "sparse": partial(make_sparse, 128),
    **{f"noise, contrast of {ratio} deviations": partial(add_shot_noise, ratio) for ratio in (10, 5, 3, 2, 1)},
}


def mask_occluded_objects(labels: np.ndarray, occluded: np.ndarray) -> np.ndarray:
    """Return the H x W mask of the objects that touch the `occluded` pixels."""
    return np.isin(labels, labels[occluded]) & (labels > 0)


def compute_f1(truth: np.ndarray, predicted: np.ndarray, occluded: np.ndarray | None) -> float:
    if occluded is not None:
        truth = np.where(occluded | mask_occluded_objects(truth, occluded), -1, truth)
    return float(MatchStatistics.from_overlaps(count_overlaps([(truth, predicted)])).compute_curves()["f1"][0])


def predict_labels(predictor: cpn.Predictor, pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim == 3:
        return predictor(pixels, axes="YXC").labels
    return predictor(pixels, axes="TYXC", t="each").labels[-1]


def measure_artifacts(predictor: cpn.Predictor, fields: list[LabelledField], names: list[str]) -> list[dict]:
    """Return a row of scores for each artifact in `names`."""
    clean, rows = [predict_labels(predictor, field.pixels) for field in fields], []
    for name in names:
        scores, false_positives = [], 0
        for index, (field, predicted_clean) in enumerate(zip(fields, clean, strict=True)):
            pixels, occluded = ARTIFACTS[name](field, np.random.default_rng(index))
            predicted = predict_labels(predictor, pixels)
            scores.append([compute_f1(field.labels, labels, occluded) for labels in (predicted_clean, predicted)])
            if occluded is not None:
                false_positives += len(
                    set(predicted[occluded & (predicted > 0)].tolist()) - set(predicted[field.labels != 0].tolist())
                )
        before, after = np.array(scores).T
        passes = (after >= np.minimum(MIN_F1, before - MAX_IMAGE_F1_LOSS)).all() and (
            before - after
        ).mean() <= MAX_MEAN_F1_LOSS
        rows.append({
            "artifact": name, "clean": before.mean(), "corrupted": after.mean(), "worst": after.min(),
            "largest_loss": (before - after).max(), "invented": false_positives,
            "passes": None if name.startswith("noise") else bool(passes),
        })  # fmt: skip
    return rows


def print_rows(directory: str, rows: list[dict]) -> None:
    print(f"\n{directory}\n{'':34} clean  corrupted  worst field  largest loss  invented")
    for row in rows:
        print(
            f"{row['artifact']:34} {row['clean']:.3f}  {row['corrupted']:9.3f}  {row['worst']:11.3f}  "
            f"{row['largest_loss']:12.3f}  {row['invented']:8}  {'FAILS' if row['passes'] is False else ''}",
            flush=True,
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--model", default="nuclei")
    parser.add_argument("--fields", type=int, default=8, help="number of images per directory, evenly spaced")
    parser.add_argument("--side", type=int, help="use only a central square of each field")
    parser.add_argument("--diameter", type=float, help="fix the scale, which is faster")
    parser.add_argument("--only", default="", help="a regular expression for the names of the artifacts")
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    args = parser.parse_args()
    logging.getLogger("cpn").setLevel(logging.ERROR)
    predictor = cpn.Predictor(args.model, **({"diameter": args.diameter} if args.diameter else {}))
    names, results = [name for name in ARTIFACTS if re.search(args.only, name)], {}
    for directory in args.directories:
        paths = sorted((directory / "images").iterdir())
        fields = [
            LabelledField.read(path, args.side) for path in paths[:: max(1, len(paths) // args.fields)][: args.fields]
        ]
        results[str(directory)] = measure_artifacts(predictor, [field for field in fields if field.contrast], names)
        if not args.json:
            print_rows(str(directory), results[str(directory)])
    if args.json:
        print(json.dumps(results))
    return int(any(row["passes"] is False for rows in results.values() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
