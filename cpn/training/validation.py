"""Scoring a model on labelled images, each on exactly one rank, and tuning its thresholds."""

import logging
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from cpn.config.model_metadata import ModelMetadata, Thresholds
from cpn.config.settings import ResolvedConfig
from cpn.data.cache import ExampleCache
from cpn.data.records import Record
from cpn.data.splits import DataSplit, select_evenly_spaced
from cpn.distributed import failures, signals
from cpn.distributed.communicator import Communicator
from cpn.distributed.context import Context
from cpn.evaluation.metrics import IOU_THRESHOLDS, compute_f1_by_class, count_class_matches, match_objects
from cpn.measurement.objects import Objects
from cpn.ops.overlaps import count_overlaps
from cpn.ops.windows import Window
from cpn.prediction.decoding import MIN_PROPOSAL_SCORE
from cpn.prediction.detectors.interface import Detection, Detector, LoadedModel, ProposalQuery
from cpn.prediction.segmenter import estimate_array_scale, segment_array
from cpn.training.nuclei import ExampleNuclei, NucleusCache
from cpn.training.selection import CLASS_F1_PREFIX, MIN_VALIDATION_OBJECTS
from cpn.utils.errors import InputError

log = logging.getLogger(__name__)
#: Candidate score thresholds. Scores trained to predict the box IoU are spread out, while those trained towards 1
#: cluster near 1. Ties go to the earlier candidate, so the lowest, which only short runs need, come last.
BOX_SCORES = (0.3, 0.4, 0.5, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.88, 0.91, 0.2, 0.1)
PLAIN_SCORES = (0.5, 0.6, 0.7, 0.8, 0.9, 0.97, 0.995)
NMS_THRESHOLDS = (0.2, 0.35, 0.5)
#: For a model with a pixel head. Flow decoding is nearly always better, so few other candidates are tried.
FLOW_SCORES = (0.5, 0.55, 0.6, 0.4, 0.65, 0.7, 0.75, 0.3, 0.2)
FLOW_NMS_THRESHOLD = 0.5
CONTOUR_SCORES = (0.6, 0.7, 0.8, 0.9)
CONTOUR_NMS_THRESHOLD = 0.35
#: The number of training images scored instead of validation images, or to diagnose a low validation score.
MAX_TRAINING_IMAGES = 24


class LabelledPixels(NamedTuple):
    """An image to score."""

    #: H x W x C, normalised; and H x W x layers.
    pixels: np.ndarray
    labels: np.ndarray
    #: For a multi-class model: the sorted ids in `labels`, and their classes.
    classes: tuple[np.ndarray, np.ndarray] | None = None
    #: Set if prediction segments the cells with their nuclei.
    nuclei: ExampleNuclei | None = None


class _ImageScore(NamedTuple):
    """The score of one image with one set of thresholds."""

    #: The F1 at each of `IOU_THRESHOLDS`.
    f1: np.ndarray
    true_count: int
    #: The class confusion matrix at IoU 0.5; empty for a single-class model.
    confusion: Counter[tuple[int | None, int | None]]


@dataclass(frozen=True)
class ValidationResult:
    image_count: int
    f1: float
    mean_f1: float
    thresholds: Thresholds
    #: The number of true objects.
    object_count: int
    #: The pooled F1 at IoU 0.5 of each true or predicted class, by class id; empty for a single-class model.
    f1_by_class: dict[int, float]


def list_candidate_thresholds(model: LoadedModel, box_confidence: bool) -> list[Thresholds]:
    """Return the thresholds to try. The model's current ones come first, so ties keep them."""
    scores: Sequence[float] = BOX_SCORES if box_confidence else PLAIN_SCORES
    nms_thresholds: Sequence[float] = NMS_THRESHOLDS
    candidates = [model.thresholds]
    if model.detector.has_pixel_head:
        candidates += [Thresholds(score, FLOW_NMS_THRESHOLD, finish=True) for score in FLOW_SCORES]
        if model.thresholds.finish and model.metadata.channel_roles == ["cells", "nuclei"]:
            return list(dict.fromkeys(candidates))  # `nuclei_per_cell` requires flow decoding
        scores, nms_thresholds = CONTOUR_SCORES, [CONTOUR_NMS_THRESHOLD]
    return list(
        dict.fromkeys(
            candidates + [Thresholds(score, nms_threshold) for score in scores for nms_threshold in nms_thresholds]
        )
    )


def _score_by_min_score(objects: Objects, example: LabelledPixels, min_scores: Sequence[float]) -> list[_ImageScore]:
    """Score the objects above each of `min_scores`.

    Objects are sorted by descending score and occlude later ones, so dropping the last changes no pixel of the others.
    """
    truth = example.labels
    overlaps = count_overlaps([(truth, objects.render_labels(Window.from_size(truth.shape[:2])))])
    indices, true_count = overlaps.predicted[:, 1] - 1, len(overlaps.truth)
    matches = [overlaps.pairs[match_objects(overlaps, iou)] for iou in IOU_THRESHOLDS]
    scores = []
    for min_score in min_scores:
        is_kept = objects.scores[indices] > np.float32(min_score)
        true_positives = np.array([is_kept[pairs[:, 1]].sum() for pairs in matches])
        object_count = true_count + is_kept.sum()
        f1 = 2 * true_positives / object_count if object_count else np.ones(len(IOU_THRESHOLDS))
        confusion: Counter[tuple[int | None, int | None]] = Counter()
        if example.classes is not None:
            ids, classes = example.classes
            rows, columns = matches[0][is_kept[matches[0][:, 1]]].T
            confusion = count_class_matches(
                classes[np.searchsorted(ids, overlaps.truth[:, 1])],
                objects.classes[indices[is_kept]],
                np.stack([rows, is_kept.cumsum()[columns] - 1], 1),
            )
        scores.append(_ImageScore(f1, true_count, confusion))
    return scores


class _CachedDetector:
    """Runs the network once per tile, with a query permissive enough for all `candidates`.

    The tile loop applies the model's thresholds to whatever a detector returns.
    """

    def __init__(self, detector: Detector, candidates: Sequence[Thresholds]) -> None:
        self.in_channels, self.score_channels = detector.in_channels, detector.score_channels
        self.samples, self.has_pixel_head, self.batch = detector.samples, detector.has_pixel_head, detector.batch
        self._detector = detector
        self._min_score = min((candidate.score for candidate in candidates if not candidate.finish), default=1.0)
        self._peak_score = MIN_PROPOSAL_SCORE if any(candidate.finish for candidate in candidates) else None
        #: Keyed by the checksum of a tile's pixels and by its core window.
        self._detections: dict[tuple[int, Window], Detection] = {}

    def _detect_tile(self, tile: np.ndarray, core: Window) -> Detection:
        key = zlib.crc32(tile.data), core
        if key not in self._detections:
            query = ProposalQuery(core, self._min_score, peak_score=self._peak_score)
            (self._detections[key],) = self._detector(tile[None], [query])
            failures.reset_watchdog()
        return self._detections[key]

    def __call__(self, tiles: np.ndarray, queries: Sequence[ProposalQuery]) -> list[Detection]:
        return [self._detect_tile(tile, query.core) for tile, query in zip(tiles, queries, strict=True)]

    def is_nested(self, flow_decoding: bool) -> bool:
        """Return whether a higher score threshold only removes objects, and changes none of the others.

        This holds for flow decoding without tile seams to merge, and for suppression that ranks by score.
        """
        if flow_decoding:
            return len(self._detections) == 1
        proposals = [detection.proposals for detection in self._detections.values()]
        return all(np.array_equal(objects.weights, objects.scores) for objects in proposals)


def _score_image(model: LoadedModel, example: LabelledPixels, candidates: Sequence[Thresholds]) -> list[_ImageScore]:
    """Score the predictions for each of `candidates`. The network processes each tile once."""
    pixels = example.pixels
    nuclei, scale = example.nuclei or (None, estimate_array_scale(model, pixels))
    detector = _CachedDetector(model.detector, candidates)
    model = replace(model, detector=detector)
    scores: dict[int, _ImageScore] = {}
    pending = sorted(range(len(candidates)), key=candidates.__getitem__)
    while pending:
        most_permissive, scored_indices = candidates[pending[0]], pending[:1]
        objects = segment_array(model.with_thresholds(most_permissive), pixels, scale, nuclei)
        if nuclei is None and detector.is_nested(most_permissive.finish):
            scored_indices = [
                index for index in pending if candidates[index]._replace(score=most_permissive.score) == most_permissive
            ]
        min_scores = [candidates[index].score for index in scored_indices]
        scores.update(zip(scored_indices, _score_by_min_score(objects, example, min_scores), strict=True))
        pending = [index for index in pending if index not in scored_indices]
    return [scores[index] for index in range(len(candidates))]


def score_model(
    model: LoadedModel,
    image_count: int,
    read_example: Callable[[int], LabelledPixels | None],
    candidates: Sequence[Thresholds],
    communicator: Communicator,
    stop_requested: Callable[[], bool] = signals.is_stop_requested,
) -> ValidationResult | None:
    """Return the result at the best of `candidates`, equal on all ranks, or None if a stop was requested.

    `read_example` returns one of `image_count` images, or None to skip it.
    """
    local_scores, stopped = {}, False
    for index in range(communicator.rank, image_count, communicator.size):
        if stopped := stop_requested():
            break
        if (example := read_example(index)) is not None:
            local_scores[index] = _score_image(model, example, candidates)
    if any(communicator.all_gather(stopped)):
        return None
    scores = {index: row for shard in communicator.all_gather(local_scores) for index, row in shard.items()}
    if not scores:
        raise InputError("None of the images to score can be read. cpn check lists the causes.")
    means = np.mean([[score.f1 for score in scores[index]] for index in sorted(scores)], axis=0)
    f1, mean_f1 = means[:, 0], means.mean(1)
    best = int(np.argmax(f1 + mean_f1))
    object_count = sum(row[best].true_count for row in scores.values())
    f1_by_class = compute_f1_by_class(sum((row[best].confusion for row in scores.values()), Counter()))
    return ValidationResult(
        len(scores),
        float(f1[best]),
        float(mean_f1[best]),
        candidates[best],
        object_count,
        dict(sorted(f1_by_class.items())),
    )


@dataclass
class Validator:
    """Scores the model during training.

    Methods that return a `ValidationResult` are collective operations, and return None if a stop was requested.
    """

    context: Context
    config: ResolvedConfig
    data: DataSplit
    cache: ExampleCache
    detector: Detector
    #: The metadata for the model file, with the most recently tuned thresholds.
    metadata: ModelMetadata
    #: The thresholds that the run started with, which every search tries first.
    initial_thresholds: Thresholds
    nucleus_cache: NucleusCache = field(default_factory=NucleusCache)

    @property
    def model(self) -> LoadedModel:
        return LoadedModel(self.detector, self.metadata)

    @property
    def class_labels(self) -> list[str]:
        """The name, or else the number, of each object class. Empty for a single-class model."""
        names = self.metadata.class_names or []
        return [
            names[index] if index < len(names) else str(index + 1) for index in range(self.detector.score_channels - 1)
        ]

    def _read_example(self, record: Record) -> LabelledPixels | None:
        """Return the central window of `record`, or None to skip it."""
        try:
            example = self.cache.open(record)
            window = Window.from_centre(example.image.size, self.config.val_max_size)
            pixels, labels = example.normalised.read(window), example.labels.read(window)
            classes = example.get_object_classes(window, labels)
            nuclei = self.nucleus_cache.get_nuclei(self.model, record, example, window)
        except InputError as error:
            if not self.config.skip_bad_files:
                raise
            log.warning("Not scored: %s", error)
            return None
        self.cache.store_example(record, example)
        return LabelledPixels(pixels, labels, classes, nuclei)

    def _score_records(self, records: Sequence[Record], candidates: Sequence[Thresholds]) -> ValidationResult | None:
        selected = select_evenly_spaced(records, self.config.val_max_images)
        communicator, stop_requested = self.context.communicator, self.context.is_stop_requested
        return score_model(
            self.model,
            len(selected),
            lambda i: self._read_example(selected[i]),
            candidates,
            communicator,
            stop_requested,
        )

    def _select_training_records(self) -> list[Record]:
        records = [record for source in self.data.train for record in source.records]
        labelled = [record for record in records if record.kind != "pseudo"]
        return select_evenly_spaced(labelled or records, MAX_TRAINING_IMAGES)

    def tune_thresholds(self) -> ValidationResult | None:
        """Score the validation images, or without any some training images, and adopt the best thresholds."""
        untuned = LoadedModel(self.detector, self.metadata.replace_fields(thresholds=self.initial_thresholds))
        candidates = [untuned.thresholds]
        if self.config.tune_thresholds:
            candidates = list_candidate_thresholds(untuned, self.config.box_confidence)
        records = self.data.val or self._select_training_records()
        result = self._score_records(records, candidates)
        if result is not None and result.object_count < MIN_VALIDATION_OBJECTS and len(candidates) > 1:
            thresholds = self._select_safe_thresholds(candidates)
            if thresholds != result.thresholds:
                result = thresholds and self._score_records(records, [thresholds])
        if result is not None:
            self.metadata = self.metadata.replace_fields(thresholds=result.thresholds)
        return result

    def _select_safe_thresholds(self, candidates: Sequence[Thresholds]) -> Thresholds | None:
        """Select one of `candidates` without validation images, or return None if a stop was requested.

        The initial thresholds of flow decoding suit any model. The range of contour scores depends on the length of
        the run, so their thresholds are tuned on training images.
        """
        if candidates[0].finish:
            return candidates[0]
        result = self._score_records(self._select_training_records(), candidates)
        return None if result is None else result.thresholds

    def to_columns(self, result: ValidationResult) -> dict[str, float]:
        """Convert a `result` of `tune_thresholds` to columns of `metrics.csv`."""
        values = {"f1": result.f1, "mean_f1": result.mean_f1}
        values |= {"score_thresh": result.thresholds.score, "nms_thresh": result.thresholds.nms}
        if self.detector.has_pixel_head:
            values["finish"] = int(result.thresholds.finish)
        values["objects"] = result.object_count
        if result.f1_by_class:
            values["class_f1"] = float(np.mean(list(result.f1_by_class.values())))
            labels = self.class_labels
            values |= {CLASS_F1_PREFIX + labels[class_id - 1]: f1 for class_id, f1 in result.f1_by_class.items()}
        prefix = "val" if self.data.val else "train"
        return {f"{prefix}_{name}": value for name, value in values.items()}

    def score_training_set(self) -> ValidationResult | None:
        return self._score_records(self._select_training_records(), [self.model.thresholds])

    def score_test_set(self) -> ValidationResult | None:
        return self._score_records(self.data.test, [self.model.thresholds])
