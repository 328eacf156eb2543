import json
import sys

import onnx
import pytest
from helpers import run_command
from hypothesis import given
from hypothesis import strategies as st
from result_helpers import write_images

from cpn.prediction.detectors.loading import load_model, needs_torch
from cpn.prediction.detectors.onnx_detector import HEADER_KEY, append_checksum
from cpn.utils.errors import InputError


@given(st.floats(0, 1), st.booleans())
def test_any_corruption_is_rejected(exported, relative_offset, truncate):
    content = bytearray(exported.read_bytes())
    position = int(relative_offset * (len(content) - 1))
    content[position] ^= 1
    (path := exported.with_name("damaged.onnx")).write_bytes(content[:position] if truncate else content)
    with pytest.raises(InputError, match=r"damaged\.onnx: is truncated"):
        load_model(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 3, "more": 1}, "newer"), ({"samples": -1}, "malformed"), ({"description": []}, "malformed")],
)
def test_newer_and_malformed_headers_are_rejected(exported, tmp_path, change, message):
    graph = onnx.load(exported)
    header = json.loads(next(entry.value for entry in graph.metadata_props if entry.key == HEADER_KEY))
    onnx.helper.set_model_props(graph, {HEADER_KEY: json.dumps(header | change)})
    (tmp_path / "m.onnx").write_bytes(append_checksum(graph.SerializeToString()))
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "m.onnx")


def test_gpu_request_is_not_silently_ignored(exported, monkeypatch, caplog):
    with pytest.raises(InputError, match="run on CPUs"):
        needs_torch([exported], "0")
    assert not needs_torch(["nuclei"], "cpu")
    assert needs_torch(["nuclei"], "0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert needs_torch(["nuclei"])
    assert not needs_torch([exported])
    assert "was given GPUs" in caplog.text


def test_prediction_in_every_format_imports_nothing_heavy(exported, tmp_path):
    images = write_images(tmp_path / "images", "a.tif")
    code = f"""
import sys
from cpn.cli.main import main
command = ["predict", "-m", {str(exported)!r}, "-i", {str(images)!r}, "-o", {str(tmp_path / "out")!r}, "--format"]
assert main([*command, "tiff,csv"]) == 0
slow = {{"scipy.optimize", "scipy.spatial", "skimage", "pandas", "matplotlib"}} & set(sys.modules)
assert main([*command, "tiff,h5,rois,geojson,csv,zarr,overlay", "--tta"]) == 0
print(sorted(slow | {{"torch", "celldetection", "mpi4py", "onnx"}} & set(sys.modules)))
"""
    assert run_command([sys.executable, "-c", code]).endswith("[]\n")
