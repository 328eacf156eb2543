"""`cpn.evaluate`, which the command `cpn evaluate` also runs."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Literal, NamedTuple, cast

import numpy as np

from cpn.config.keys import ReadOptions
from cpn.config.settings import make_config
from cpn.distributed.parallel import parallel_map
from cpn.evaluation.cases import EvaluationCase, LabelPlanes, count_frame_overlaps, open_case, pair_cases
from cpn.evaluation.classes import Confusion, ObjectClasses, read_classes, summarise_classes
from cpn.evaluation.metrics import (
    IOU_THRESHOLDS,
    NEURIPS_TILE_SIZE,
    NEURIPS_TILING_THRESHOLD,
    Evaluation,
    MatchStatistics,
    ObjectCounts,
    count_class_matches,
    match_objects,
    remove_border_objects,
    summarise_scores,
)
from cpn.io.annotations.contour_labels import ContourLabels
from cpn.io.output_directory import OutputDirectory, stage_output_file
from cpn.ops.overlaps import Overlaps, TooManyPairsError, count_overlaps
from cpn.ops.windows import iter_blocks
from cpn.utils.channel_lists import Channel
from cpn.utils.errors import InputError, format_list
from cpn.utils.files import check_path

log = logging.getLogger(__name__)


def _iter_neurips_overlaps(truth: LabelPlanes, predicted: LabelPlanes) -> Iterator[Overlaps]:
    if truth.shape[:2] != (1, 1):
        raise InputError(f"{truth.path}: is a stack, and --neurips scores planes. Select one with --set stack=N.")
    is_large = truth.size[0] * truth.size[1] >= NEURIPS_TILING_THRESHOLD
    size = (NEURIPS_TILE_SIZE, NEURIPS_TILE_SIZE) if is_large else truth.size
    planes = truth.get_plane(0, 0), predicted.get_plane(0, 0)
    for window in iter_blocks(truth.size, max(size)):
        true_labels, predicted_labels = (remove_border_objects(plane.read(window), size) for plane in planes)
        yield count_overlaps([(true_labels, predicted_labels)])


class _CaseScore(NamedTuple):
    statistics: MatchStatistics
    #: None unless both the ground truth and the prediction have classes.
    confusion: Confusion | None
    class_names: dict[int, str]
    warnings: list[str]


def _read_case_classes(
    case: EvaluationCase, truth: LabelPlanes, predicted: LabelPlanes, read_options: ReadOptions
) -> tuple[ObjectClasses, ObjectClasses] | None:
    """Return the true and the predicted classes, or None if either side has none."""
    if (true_classes := read_classes(truth, case.true_classes, read_options)) is None:
        return None
    predicted_classes = read_classes(predicted, case.predicted_classes, read_options)
    return None if predicted_classes is None else (true_classes, predicted_classes)


def _score_case(read_options: ReadOptions, is_neurips: bool, case: EvaluationCase) -> _CaseScore:
    truth, predicted = open_case(case, read_options)
    first_plane = truth.get_plane(0, 0)
    warnings = list(first_plane.warnings) if isinstance(first_plane, ContourLabels) else []
    try:
        classes = None if is_neurips else _read_case_classes(case, truth, predicted, read_options)
    except InputError as error:
        classes = None
        warnings.append(f"The classes of {case.name} are not scored: {error}")
    positions = list(itertools.product(range(truth.shape[0]), case.get_plane_groups(truth.shape[1])))
    confusion: Confusion = Counter()

    def iter_overlaps() -> Iterator[Overlaps]:
        """Yield the overlaps at each of `positions`, and add their class matches to `confusion`."""
        for t, planes in positions:
            overlaps = count_frame_overlaps(truth, predicted, t, planes, read_options.split_labels)
            if classes is not None:
                true_classes = classes[0].get_classes(t, planes, overlaps.truth[:, 1])
                predicted_classes = classes[1].get_classes(t, planes, overlaps.predicted[:, 1])
                matched_pairs = overlaps.pairs[match_objects(overlaps, IOU_THRESHOLDS[0])]
                confusion.update(count_class_matches(true_classes, predicted_classes, matched_pairs))
            yield overlaps

    parts = _iter_neurips_overlaps(truth, predicted) if is_neurips else iter_overlaps()
    try:
        score = MatchStatistics.from_sum(list(map(MatchStatistics.from_overlaps, parts)))
    except TooManyPairsError as error:
        raise InputError(f"{case.truth} and {case.predicted}: {error}") from None
    if classes is None:
        return _CaseScore(score, None, {}, warnings)
    return _CaseScore(score, confusion, classes[0].names | classes[1].names, warnings)


def _extract_counts(score: MatchStatistics) -> ObjectCounts:
    hits = int(score.hits[0])
    return {
        "hits": hits,
        "misses": score.true_count - hits,
        "false_finds": score.predicted_count - hits,
        "true_count": score.true_count,
        "predicted_count": score.predicted_count,
        "count_error": score.predicted_count - score.true_count,
        "splits": score.splits,
        "merges": score.merges,
    }


def _score_cases(
    cases: Sequence[EvaluationCase],
    unscored_count: int,
    read_options: ReadOptions,
    is_neurips: bool,
    workers: int | None,
) -> Evaluation:
    results = parallel_map("Scoring", partial(_score_case, read_options, is_neurips), cases, workers)
    if problems := [str(result) for result in results if isinstance(result, InputError)]:
        raise InputError(
            problems[0] if len(problems) == 1 else f"{len(problems)} images cannot be scored:{format_list(problems)}"
        )
    case_scores = [result for result in results if isinstance(result, _CaseScore)]
    scores = [case_score.statistics for case_score in case_scores]
    confusions = [case_score.confusion for case_score in case_scores if case_score.confusion is not None]
    class_names = {key: name for case_score in case_scores for key, name in case_score.class_names.items()}
    if any(confusions) and len(confusions) < len(cases):
        log.warning("Only %d of %d images have classes, so f1_by_class omits the others.", len(confusions), len(cases))
    for warning in (warning for case_score in case_scores for warning in case_score.warnings):
        log.warning("%s", warning)
    pooled, empty_score = MatchStatistics.from_sum(scores), 0.0 if is_neurips else 1.0
    models = {str(model): model for case in cases for model in case.models}
    evaluation = {
        "images": len(cases),
        **summarise_scores(scores, empty_score),
        **summarise_classes(confusions, class_names),
        "mean_absolute_count_error": float(
            np.mean([abs(score.predicted_count - score.true_count) for score in scores])
        ),
        "models": list(models.values()),
        "thresholds": IOU_THRESHOLDS,
        "convention": "neurips22" if is_neurips else "all objects",
        "pooled": {**_extract_counts(pooled), **summarise_scores([pooled], empty_score)},
        "per_image": [
            {"name": case.name, **_extract_counts(score), **summarise_scores([score], empty_score)}
            for case, score in zip(cases, scores, strict=True)
        ],
        "unscored_predictions": unscored_count,
    }
    return cast(Evaluation, evaluation)


def evaluate(
    truth: str | PathLike[str],
    pred: str | PathLike[str],
    *,
    images: str | PathLike[str] | None = None,
    neurips: bool = False,
    html: str | PathLike[str] | None = None,
    overwrite: bool = False,
    workers: int | None = 0,
    channels: Sequence[Channel | list[Channel]] | None = None,
    axes: str | None = None,
    stack: Literal["max", "mean"] | int | None = None,
    series: int | None = None,
    level: int = 0,
    split_labels: bool | None = None,
) -> Evaluation:
    """Score the predictions in `pred` against the labels or contours in `truth`, as `cpn evaluate` does.

    Both are directories or files. `images` is the image directory, if the images are not next to the ground truth.
    `neurips` applies the rules of the NeurIPS 2022 challenge. `html` is the path of a report to write. `workers` is the
    number of worker processes; None starts one per core. The other arguments control how files are read, like the
    schedule keys of the same names.
    """
    if not all(isinstance(path, str | PathLike) for path in (truth, pred)):
        raise InputError("cpn.evaluate takes files or directories. Save the labels first, as with Prediction.save.")
    report = None if html is None else Path(html)
    if images is not None and not Path(images).is_dir():
        check_path(Path(images))
        raise InputError(f"--images {images}: must be a directory.")
    if report is not None and report.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--html {report}: the file name must end in .html.")
    overrides = {"channels": channels, "axes": axes, "stack": stack, "series": series, "level": level}
    config = make_config(overrides | {"split_labels": split_labels}, "evaluate")
    read_options = ReadOptions(**config.model_dump(include=set(ReadOptions.model_fields)))
    cases, unscored_count = pair_cases(Path(truth), Path(pred), None if images is None else Path(images))
    if report is None:
        return _score_cases(cases, unscored_count, read_options, neurips, workers)
    from cpn.evaluation.report import write_report

    inputs = [file for case in cases for file in (case.truth, case.predicted, case.image) if file]
    # The report that cpn predict wrote there may be replaced, since it can be regenerated.
    overwrite |= (
        report.name == "report.html"
        and report.name in OutputDirectory(report.parent, "summaries").list_unmodified_files()
    )
    with stage_output_file(report, "evaluate", Path(pred), inputs, overwrite) as partial_report:
        evaluation = _score_cases(cases, unscored_count, read_options, neurips, workers)
        write_report(partial_report, evaluation, cases, read_options)
    return evaluation
