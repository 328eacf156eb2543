"""Detection and classification with multi-class models."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from helpers import make_disc
from result_helpers import MODEL

import cpn
from cpn.data.synthetic import synthetic_cells
from cpn.exporters.onnx_export import export_onnx
from cpn.measurement.objects import Objects
from cpn.models import model_file
from cpn.models.build import build_network, load_matching_weights
from cpn.models.locate import resolve_model_path
from cpn.ops.boxes import compute_bounding_boxes
from cpn.ops.windows import Window
from cpn.prediction.decoding import classify_objects
from cpn.prediction.detectors.interface import Detection
from cpn.prediction.detectors.loading import load_model
from cpn.prediction.detectors.onnx_detector import HEADER_KEY, append_checksum
from cpn.prediction.inference import ALL_VIEWS

IMAGE = synthetic_cells(0, 96)[0]


def save_with_uniform_classes(source, path, class_count=6):
    """Save the single-class model `source` with `class_count` equally probable classes."""
    stored = model_file.load_model_file(resolve_model_path(source))
    kwargs = stored.architecture.kwargs | {"classes": class_count + 1}
    network, architecture = build_network(replace(stored.architecture, kwargs=kwargs))
    load_matching_weights(network, stored.weights)
    model_file.save_model_file(replace(stored, architecture=architecture, weights=network.state_dict()), path)
    return path


@pytest.mark.parametrize("source", [MODEL, "nuclei2"], ids=["contours", "flows"])
def test_uncertain_classes_do_not_change_detection(tmp_path, source):
    expected = cpn.Predictor(resolve_model_path(source))(IMAGE)
    actual = cpn.Predictor(save_with_uniform_classes(source, tmp_path / "model.pt"))(IMAGE)
    assert len(expected.scores) > 3
    np.testing.assert_allclose(np.sort(actual.scores), np.sort(expected.scores), atol=1e-4)


@pytest.mark.parametrize(("version", "expected"), [(3, 0.5), (model_file.FORMAT, 0.9)])
def test_score_threshold_that_older_formats_ignored_is_replaced(tmp_path, version, expected):
    path = save_with_uniform_classes(MODEL, tmp_path / "model.pt")
    content = torch.load(path, weights_only=True)
    content["cpn"]["format"], content["cpn"]["thresholds"]["score_thresh"] = version, 0.9
    torch.save(content, path)
    assert load_model(path).thresholds.score == expected


def test_older_export_is_scored_by_its_foreground_map(tmp_path):
    path = save_with_uniform_classes("nuclei2", tmp_path / "model.pt")
    model = onnx.load_from_string(export_onnx(path))
    # Format 2 has no class probabilities, and its scores are the probability of one class.
    (producer,) = (node for node in model.graph.node if "scores" in node.output)
    producer.output[0] = "foreground_scores"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(6, np.float32), "class_count"))
    model.graph.node.append(onnx.helper.make_node("Div", ["foreground_scores", "class_count"], ["scores"]))
    assert model.graph.output.pop().name == "class_probabilities"
    onnx.helper.set_model_props(
        model, {HEADER_KEY: json.dumps(json.loads(model.metadata_props[0].value) | {"format": 2})}
    )
    (tmp_path / "old.onnx").write_bytes(append_checksum(model.SerializeToString()))
    actual, expected = (np.sort(cpn.Predictor(source)(IMAGE).scores) for source in (tmp_path / "old.onnx", path))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("view", ALL_VIEWS)
def test_class_is_decided_over_the_whole_object(view):
    # At scale 2, the object has radius 12 at (x, y) = (20, 40) of the tile. Only its centre has class 1.
    window, angles = Window(100, 200, 164, 264), np.linspace(0, 2 * np.pi, 32, dtype=np.float32)
    contours = (np.stack([220 + 12 * np.cos(angles), 140 + 12 * np.sin(angles)], 1)[None] - 0.5) / 2
    boxes, ones = compute_bounding_boxes(contours), np.ones(1, np.float32)
    objects = Objects(contours, boxes, ones, np.ones(1, np.int32), boxes, ones)
    body, centre = make_disc(32, 20, 10, 6), make_disc(32, 20, 10, 2)
    probabilities = np.stack([centre, 0.6 * (body & ~centre), ~body], 2).astype(np.float32)
    detection = Detection(objects, view.apply(probabilities.sum(2)), class_probabilities=view.apply(probabilities))
    assert classify_objects(objects, [view.undo_detection(detection, window.size)], window, 2).classes.tolist() == [2]
