import shutil

import numpy as np
import onnx
import pytest
import torch
from result_helpers import MODEL, write_images
from segmentation_helpers import IMAGE, LABELS, compute_f1

import cpn
from cpn.config.model_metadata import ModelMetadata, Thresholds
from cpn.exporters import onnx_export, onnx_graph, onnx_rewrites
from cpn.models import model_file
from cpn.models.architecture import make_architecture
from cpn.models.build import build_network
from cpn.ops.windows import Window
from cpn.prediction.detectors.interface import ProposalQuery
from cpn.prediction.detectors.loading import load_model
from cpn.prediction.detectors.onnx_detector import OnnxDetector, open_session

SMALL_CONFIG = {"model": "CpnU22", "encoder_kwargs": {"base_channels": 8, "depth": 3}, "order": 3, "samples": 16}
NETWORKS = {
    "classes, strides, no refinement": SMALL_CONFIG | {"classes": 4, "contour_head_stride": 2, "refinement": False},
    "pixel head": SMALL_CONFIG | {"head_form": "fine", "head_kernel_size": 3, "pixel_head": True, "in_channels": 2},
    "pixel head at half resolution, size head": {
        "model": "CpnResNet18UNet", "encoder_kwargs": {"base_channel": 8}, "backbone_kwargs": {"bridge_strides": False},
        "contour_features": "0", "refinement_features": "0", "head_kernel_size": 3, "refinement": False,
        "pixel_head": True, "size_head": True, "diameter": 20,
    },
    "pyramid pooling, residual decoder, uncertainty": {
        "model": "CpnResNet18UNet", "encoder_kwargs": {"base_channel": 32}, "head_kernel_size": 3,
        "backbone_kwargs": {"pyr_pool": {"out_channels": 32, "scales": [1, 2, 3, 6]}}, "decoder_block": "ResBlock",
        "decoder_activation": "LeakyReLU", "decoder_group_norm": True, "refinement_buckets": 6,
        "uncertainty_head": True, "uncertainty_nms": True, "certainty_thresh": 0.1,
    },
}  # fmt: skip


def assert_same_objects(actual, expected):
    assert len(actual) == len(expected) > 0
    for name in ("scores", "classes", "uncertainty", "weights"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=2e-3)
    assert (abs(actual.contours - expected.contours) < 0.05).mean() > 0.98  # a point may round the other way


@pytest.mark.parametrize("name", NETWORKS)
def test_exported_network_gives_the_same_proposals(tmp_path, name):
    torch.manual_seed(0)
    config = cpn.Config(**NETWORKS[name])
    network, architecture = build_network(make_architecture(config))
    tiles = np.random.default_rng(0).random((2, 96, 128, config.in_channels), np.float32)
    for module in network.modules():
        module.momentum = 1.0
    with torch.no_grad():  # gives BatchNorm real statistics
        maps = onnx_graph.compute_dense_maps(network.train(), torch.from_numpy(tiles).permute(0, 3, 1, 2))
        for key, features in maps.features.items():
            onnx_graph.get_head(network, key)(features)
    metadata = ModelMetadata(thresholds=Thresholds(0.5, 0.5, config.pixel_head))
    model_file.save_model_file(model_file.ModelFile(architecture, network.state_dict(), metadata), tmp_path / "m.pt")
    (tmp_path / "m.onnx").write_bytes(onnx_export.export_onnx(tmp_path / "m.pt"))
    queries = [ProposalQuery(Window(10, 20, 30, 50), 0.0, peak_score=0.1), ProposalQuery(Window(0, 0, 96, 128), 1.0)]
    (actual, empty_detection), (expected, _) = (
        load_model(tmp_path / f).detector(tiles, queries) for f in ("m.onnx", "m.pt")
    )
    assert len(empty_detection.proposals) == 0
    assert_same_objects(actual.proposals, expected.proposals)
    np.testing.assert_allclose(actual.foreground, expected.foreground, atol=2e-3)
    assert (actual.class_probabilities is not None) == (config.classes > 2)
    if config.classes > 2:
        np.testing.assert_allclose(actual.class_probabilities, expected.class_probabilities, atol=2e-3)
    assert (actual.sizes is not None) == config.size_head
    if config.size_head:
        with torch.no_grad():
            sizes = onnx_graph.compute_dense_maps(network.eval(), torch.from_numpy(tiles).permute(0, 3, 1, 2)).sizes
        np.testing.assert_allclose(actual.sizes, sizes[0].softmax(0), atol=2e-3)
    assert (actual.peaks is not None) == (expected.peaks is not None) == config.pixel_head
    if config.pixel_head:
        assert_same_objects(actual.peaks.proposals, expected.peaks.proposals)
        np.testing.assert_array_equal(actual.peaks.origins, expected.peaks.origins)
        np.testing.assert_allclose(actual.peaks.pixels, expected.peaks.pixels, atol=2e-3)


def test_options_give_the_results_of_torch(exported):
    onnx.checker.check_model(exported)
    onnx_predictor, torch_predictor = cpn.Predictor(exported), cpn.Predictor(MODEL)
    for options in ({}, {"tile": 96, "batch": 2}, {"tta": True}, {"scale": 1.3}, {"score_thresh": 0.7}):
        actual, expected = (
            predictor(IMAGE[:150, :170], **options).labels for predictor in (onnx_predictor, torch_predictor)
        )
        assert compute_f1(expected, actual, 8) >= 0.98
    assert compute_f1(LABELS, cpn.Predictor([exported, MODEL])(IMAGE).labels) > 0.9


def test_network_that_freezes_a_size_is_rejected(monkeypatch):
    dense_maps = onnx_graph.compute_dense_maps
    monkeypatch.setattr(
        onnx_graph, "compute_dense_maps", lambda model, x: dense_maps(model, x[:, :, : int(x.shape[2])])
    )
    with pytest.raises(cpn.InputError, match="tiles of every size"):
        onnx_export.export_onnx(MODEL)


def test_int8_keeps_the_cells(cli, tmp_path, exported):
    images = write_images(tmp_path / "images", "a.tif", "b.tif", "c.tif")
    assert "In 8 bits" in cli("export", "-m", MODEL, "-o", tmp_path / "m.onnx", "--int8", images)
    assert any(tensor.data_type == onnx.TensorProto.INT8 for tensor in onnx.load(tmp_path / "m.onnx").graph.initializer)
    actual, expected = (cpn.Predictor(model)(IMAGE).labels for model in (tmp_path / "m.onnx", exported))
    assert compute_f1(expected, actual, 5) > 0.95


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.slow
def test_rewrites_leave_the_output_of_a_quantised_graph_unchanged(tmp_path, name):
    torch.manual_seed(0)
    config, path = cpn.Config(**NETWORKS[name]), tmp_path / "m.pt"
    network, architecture = build_network(make_architecture(config))
    onnx_graph.compute_dense_maps(network.train(), torch.rand(2, config.in_channels, 64, 64))  # for distinct biases
    metadata = ModelMetadata(thresholds=Thresholds(0.5, 0.5, config.pixel_head))
    model_file.save_model_file(model_file.ModelFile(architecture, network.state_dict(), metadata), path)
    content = onnx_export.export_onnx(path)
    tile = np.random.default_rng(0).random((96, 160, config.in_channels), np.float32)
    inputs = OnnxDetector(content, path).build_inputs(tile, ProposalQuery(Window(0, 0, 8, 160), -1.0))
    quantised = onnx_export.quantise_graph(onnx.load_from_string(content), [inputs])
    expected = open_session(quantised.SerializeToString(), 1).run(None, inputs)
    onnx_rewrites.rewrite_graph(quantised.graph)
    actual = open_session(quantised.SerializeToString(), 1).run(None, inputs)
    for actual_output, expected_output in zip(actual, expected, strict=True):
        assert expected_output.size
        np.testing.assert_allclose(actual_output, expected_output, atol=1e-4)


def test_the_command_replaces_only_its_unedited_output(cli, tmp_path):
    model, output = shutil.copy(MODEL, tmp_path), tmp_path / "new/m.onnx"
    for _ in range(2):
        cli("export", "-m", model, "-o", output)
    assert "exported model" in cli("export", "-m", output, "-o", tmp_path / "again.onnx", status=2)
    output.write_text("edited")
    assert "--overwrite" in cli("export", "-m", model, "-o", output, status=2)
    assert ".onnx" in cli("export", "-m", model, "-o", model, "--overwrite", status=2)
    assert output.read_text() == "edited"
