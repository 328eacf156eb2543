"""The HTML report of an evaluation: a self-contained file without scripts or links."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import cv2
import jinja2
import numpy as np

from cpn.config.keys import ReadOptions
from cpn.evaluation.cases import EvaluationCase, LabelPlanes, get_window_size, open_case
from cpn.evaluation.metrics import Evaluation, find_splits_and_merges, match_objects, remove_border_objects
from cpn.io.images.stack import open_stack
from cpn.ops import drawing
from cpn.ops.overlaps import Overlaps, count_overlaps
from cpn.ops.windows import Window
from cpn.utils.errors import InputError

_WORST_IMAGE_COUNT = 8
_PREVIEW_SIZE_RANGE = 700, 1400
_COLOURS = {
    "hit": (0, 200, 140),
    "miss": (86, 180, 233),
    "false find": (255, 120, 0),
    "split": (240, 228, 66),
    "merge": (224, 121, 187),
}


def _render_background(
    case: EvaluationCase, read_options: ReadOptions, truth: LabelPlanes, t: int, z: int, window: Window
) -> np.ndarray | None:
    """Render the image in its original colours. Return None if it is unavailable or does not match the labels."""
    if case.image is None:
        return None
    with suppress(InputError):
        stack = open_stack(Path(case.image), read_options, default_axes=truth.stack_axes)
        if truth.stack_axes:
            image = stack.get_plane(t if truth.shape[0] > 1 else "max", z if truth.shape[1] > 1 else "max")
        else:
            image = stack.reduce_to_plane(read_options.stack)
        if image.size == truth.size:
            channels = image.resolve_channels(read_options.channels or ())
            return drawing.DisplayTransform.from_sample(image.sample_pixels(), image.is_rgb, channels)(
                image.read(window)
            )
    return None


def _draw_objects(canvas: np.ndarray, labels: np.ndarray, objects: np.ndarray, category: str, by_layer: bool) -> None:
    """Draw the objects of H x W x L `labels` that are among the (layer, id) rows of `objects`."""
    for layer_index, layer in enumerate(np.moveaxis(labels, 2, 0)):
        selected = np.isin(layer, objects[objects[:, 0] == layer_index, 1] if by_layer else objects[:, 1])
        if selected.any():
            drawing.draw_labels(
                canvas, np.where(selected, layer, 0)[..., None], _COLOURS[category], bold=category != "hit"
            )


def _categorize_objects(overlaps: Overlaps) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return the predicted and the true objects by error category. Later categories are drawn over earlier ones."""
    matched = match_objects(overlaps, 0.5)
    (true_hits, hits), (split, merging) = overlaps.pairs[matched].T, find_splits_and_merges(overlaps, matched)
    predicted = {"hit": overlaps.predicted[hits], "false find": np.delete(overlaps.predicted, hits, axis=0)}
    truth = {"miss": np.delete(overlaps.truth, true_hits, axis=0), "split": overlaps.truth[split]}
    return predicted | {"merge": overlaps.predicted[merging]}, truth


def _render_preview(case: EvaluationCase, read_options: ReadOptions, is_neurips: bool) -> str:
    """Render the centre of an image, or of the middle plane of a stack, as a base64-encoded PNG."""
    truth, predicted = label_sets = open_case(case, read_options)
    window = Window.from_centre(truth.size, min(_PREVIEW_SIZE_RANGE[1], 2 * get_window_size(*label_sets)))
    t, z = truth.shape[0] // 2, truth.shape[1] // 2

    def read_pair(plane: int) -> tuple[np.ndarray, np.ndarray]:
        pair = [label_set.get_plane(t, plane).read(window) for label_set in label_sets]
        if is_neurips and window.size == truth.size:
            pair = [remove_border_objects(labels, window.size) for labels in pair]
        return pair[0], pair[1]

    planes = next(planes for planes in case.get_plane_groups(truth.shape[1]) if z in planes)
    overlaps = count_overlaps(
        map(read_pair, [z] if read_options.split_labels else planes), (truth.by_layer, predicted.by_layer)
    )
    true_labels, predicted_labels = read_pair(z)
    canvas = _render_background(case, read_options, truth, t, z, window)
    if canvas is None:
        canvas = drawing.to_rgb(0.25 * (true_labels.max(2, keepdims=True) > 0))
    canvas = drawing.resize_to_side(canvas, max(_PREVIEW_SIZE_RANGE[0], *window.size))[0]
    overlays = zip((predicted, truth), (predicted_labels, true_labels), _categorize_objects(overlaps), strict=True)
    for label_set, labels, categories in overlays:
        for category, objects in categories.items():
            _draw_objects(canvas, labels, objects, category, label_set.by_layer)
    return base64.b64encode(cv2.imencode(".png", canvas[..., ::-1])[1].tobytes()).decode()


def write_report(path: Path, result: Evaluation, cases: Sequence[EvaluationCase], read_options: ReadOptions) -> None:
    ranked = sorted(zip(result["per_image"], cases, strict=True), key=lambda pair: (pair[0]["f1"], pair[0]["mean_f1"]))
    is_neurips = result["convention"] == "neurips22"
    worst = [(row, _render_preview(case, read_options, is_neurips)) for row, case in ranked[:_WORST_IMAGE_COUNT]]
    environment = jinja2.Environment(loader=jinja2.PackageLoader("cpn.evaluation", "."), autoescape=True)
    page = environment.get_template("report.html").render(
        result=result, rows=[row for row, _ in ranked], worst=worst, colours=_COLOURS
    )
    path.write_text(page, encoding="utf-8", errors="replace")
