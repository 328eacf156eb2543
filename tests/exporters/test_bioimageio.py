"""The graph of a package must match cpn's normalisation and decoding, which it reimplements."""

import io
import zipfile

import cv2
import numpy as np
import onnx
import pytest
import tifffile
import torch
from result_helpers import MODEL
from segmentation_helpers import IMAGE, LABELS, compute_f1, make_pixel_map
from torch.jit._serialization import load
from torch.jit._trace import trace

import cpn
from cpn.config.model_metadata import Thresholds
from cpn.exporters.bioimageio.graph import PeakProposals, decode_labels
from cpn.exporters.bioimageio.normalisation import normalise_pixels
from cpn.io.images.stack import open_stack
from cpn.measurement.objects import Objects
from cpn.ops.windows import Window
from cpn.prediction.decoding import decode_flows
from cpn.prediction.detectors.onnx_detector import open_session
from cpn.transforms.normalisation import NormalisedPlane

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
AUTHORSHIP = "--author", "A. Person", "--author", "Zoë: B", "--license", "cc-by-4.0"
TISSUE_IMAGE = np.uint8(np.clip(235 - IMAGE[:200, :260, None] / 3000 * [110, 170, 70], 0, 255))


def to_channels_first(pixels):
    return torch.from_numpy(np.atleast_3d(pixels).transpose(2, 0, 1).astype(np.float32))


@pytest.mark.parametrize("method", ["centred", "stained", "oriented", "prov", "cstm", "rand-mix"])
@pytest.mark.parametrize("channels", [1, 3])
def test_traced_normalisation_matches_cpn_at_other_sizes(method, channels):
    traced = trace(
        lambda x: normalise_pixels(x, method, channels, rgb=channels == 3),
        torch.rand(channels, 150, 140),
        check_trace=False,
    )
    images = [TISSUE_IMAGE, TISSUE_IMAGE[:70, :101], 255 - TISSUE_IMAGE]
    if channels == 1:
        images = [IMAGE, IMAGE[:64, :90], 5000 - IMAGE[:201], IMAGE / np.float32(1e5), TISSUE_IMAGE[..., 1]]
    if method == "centred" and channels == 1:
        images += [
            np.uint16(IMAGE * np.linspace(0.4, 2, 300) + np.arange(300)[:, None]),
            np.full((80, 80), 7, np.uint8),
        ]
    for pixels in images:
        expected = NormalisedPlane.from_image(open_stack(pixels).get_plane(), method, None, 3).read()
        assert (traced(to_channels_first(pixels)) - to_channels_first(expected)).abs().max() < 0.02


def decode_with_both_implementations(seed, scale, nms):
    """Decode flows with noise, specks and holes, where each object has two proposals on parts with separate sinks."""
    rng, ids = np.random.default_rng(seed), LABELS[: 100 + 30 * seed, :150]
    pixels = make_pixel_map(np.where(np.arange(150) % 24 < 12, ids, 1000 * ids)).copy()
    pixels[..., 0] = np.where((ids > 0) ^ (rng.random(ids.shape) < 0.01), 3, -3)
    pixels[..., 2:] *= rng.choice(np.float32([0.1, 0.9]), LABELS.max() + 1)[ids, None]
    pixels[..., 2:] += rng.normal(0, 0.02, (*ids.shape, 2))
    origins = np.float32(np.argwhere((ids > 0) & (rng.random(ids.shape) < 0.1))[:, ::-1])
    boxes = np.hstack([origins - 15, origins + 15])
    scores = rng.uniform(0.1, 1, len(origins)).astype(np.float32)
    thresholds, size = Thresholds(0.5, nms, True), tuple(int(side / scale) for side in ids.shape)
    objects = Objects(boxes.reshape(-1, 2, 2), boxes, scores, np.ones(len(scores), np.int32), boxes, scores)
    expected = decode_flows(objects, origins, pixels, thresholds, Window.from_size(ids.shape), scale, size)

    def run_decoder(maps, origins, boxes, scores, image):
        return decode_labels(
            maps, PeakProposals(origins, boxes, scores, scores, scores > 0), thresholds, image.shape, scale
        )

    inputs = [torch.from_numpy(np.insert(values, 0, 0, 0)) for values in (origins, boxes, scores)]
    other = torch.randn(4, 40, 50), *(values[:3] for values in inputs), torch.zeros(40, 50)
    traced = trace(run_decoder, other, check_trace=False)
    return expected.render_labels(Window.from_size(size)), traced(
        to_channels_first(pixels), *inputs, torch.zeros(size)
    ).numpy()


@pytest.mark.parametrize(("seed", "scale"), [(0, 1), (1, 0.6), (2, 1.5)])
def test_the_graph_decodes_flows_as_cpn_does(seed, scale):
    merged, unmerged = (decode_with_both_implementations(seed, scale, nms) for nms in (0.4, 1.0))
    assert merged[0].max() > 5 and (merged[0] != unmerged[0]).any()
    for expected, labels in (merged, unmerged):
        assert labels.max() == len(np.unique(labels)) - 1
        assert compute_f1(expected, labels, 9) > 0.97


@pytest.mark.slow
def test_a_package_goes_from_raw_pixels_to_the_labels_of_cpn(cli, tmp_path):
    image = cv2.resize(IMAGE[:100, :130], None, fx=3, fy=3)
    tifffile.imwrite(tmp_path / "sample.tif", np.stack([image // 50, image]), imagej=True, metadata={"axes": "CYX"})
    options = "--sample", tmp_path / "sample.tif", "--set", "channels=[1]", "--diameter", 40, "--pixel-size", 0.25
    assert "one channel" in cli("export", "-m", "nuclei", "-o", tmp_path / "My nuclei+.zip", *AUTHORSHIP, *options)

    from bioimageio.spec import load_model_description
    from bioimageio.spec.utils import read_yaml

    description = load_model_description(tmp_path / "My nuclei+.zip")
    assert [author.name for author in description.authors] == ["A. Person", "Zoë: B"]
    assert description.license == "CC-BY-4.0" and any("BBBC039" in entry.text for entry in description.cite)
    assert description.id == "cpn-my_nuclei_"
    assert [axis.scale for axis in description.outputs[0].axes[2:]] == [1, 1]  # deepImageJ multiplies sizes by these
    with zipfile.ZipFile(tmp_path / "My nuclei+.zip") as package:
        qupath_description = read_yaml(io.BytesIO(package.read("model.yaml")))
        assert qupath_description["documentation"] == "cpn-My_nuclei+_README.md"
        assert [axis["scale"] for axis in qupath_description["outputs"][0]["axes"][2:]] == [0.25, 0.25]
        assert [opset.version for opset in onnx.load_from_string(package.read("model.onnx")).opset_import] == [17]
        session, script = (
            open_session(package.read("model.onnx"), 1),
            load(io.BytesIO(package.read("instanseg.pt"))),
        )
    assert "Device = prim::Constant" not in str(script.inlined_graph)  # which would tie it to the CPU

    other = cv2.resize(IMAGE[150:, 100:], None, fx=2.5, fy=2.5)
    expected, inputs = cpn.Predictor("nuclei", "cpu", diameter=40)(other).labels, to_channels_first(other)[None]
    low, high = np.percentile(other, [0.1, 99.9])
    from_qupath = script(((inputs - low) / (high - low)).clamp(-0.5, 1.5), {"target_segmentation": torch.ones(1)})
    for labels in (session.run(None, {"image": inputs.numpy()})[0], script(inputs).numpy(), from_qupath.numpy()):
        assert labels.shape == inputs.shape and compute_f1(expected, labels[0, 0].astype(int), 8) > 0.97
    for value in (0, 900, np.nan):
        assert not session.run(None, {"image": np.full((1, 1, 64, 70), value, np.float32)})[0].any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "nuclei", "-o", "m.zip"], "--author"),
        (["-m", "nuclei", "-o", "m.zip", "--author", "Me"], "--license"),
        (["-m", "nuclei", "-o", "m.zip", "--author", "Me", "--license", "free"], "SPDX"),
        (["-m", "nuclei", "-o", "m.zip", *AUTHORSHIP, "--int8", "."], "8 bits"),
        (["-m", "nuclei", "-o", "m.zip", *AUTHORSHIP, "--set", "channels=1"], "--sample"),
        (["-m", "nuclei", "-o", "m.zip", *AUTHORSHIP, "--sample", "absent.tif"], "absent.tif"),
        (["-m", "nuclei", "-o", "m.onnx", "--diameter", 20], ".zip"),
        (["-m", MODEL, "-o", "m.zip", *AUTHORSHIP], "no pixel head"),
    ],
)
def test_invalid_package_arguments_are_rejected(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in cli("export", *arguments, status=2)
    assert not list(tmp_path.glob("m.*"))


def test_export_is_rejected_if_torch_has_no_torchscript(cli, tmp_path, monkeypatch):
    monkeypatch.delattr(torch.jit._trace, "trace")
    assert "needs TorchScript" in cli("export", "-m", "nuclei", "-o", tmp_path / "m.zip", *AUTHORSHIP, status=2)
    assert not list(tmp_path.glob("m.*"))
