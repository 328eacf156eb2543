import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from result_helpers import MODEL

from cpn.config.model_metadata import ModelMetadata, Thresholds
from cpn.models import model_file
from cpn.models.build import build_network
from cpn.models.celldetection_import import cd
from cpn.models.locate import is_built_in, resolve_model_path
from cpn.prediction.detectors.loading import load_model
from cpn.prediction.segmenter import segment_array
from cpn.utils.errors import InputError

INVALID_VALUES = [None, -1, 2**70, float("nan"), "x", [], [[1]], {"a": 1}, {1: 2}, torch.ones(2)]


def has_same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def test_file_stores_metadata_and_pixel_head_and_opens_in_celldetection(tmp_path):
    network, architecture = build_network(replace(model_file.load_model_file(MODEL).architecture, pixel_head=True))
    metadata = ModelMetadata(
        thresholds=Thresholds(0.25, 0.4, finish=True), data_norm_method="prov", channels=["DAPI"], rescale=0.5,
        class_names=["=å"], trained_channels=1, pixel_size=0.65, diameter=22, auto_diameter=True,
    )  # fmt: skip
    model_file.save_model_file(model_file.ModelFile(architecture, network.state_dict(), metadata), tmp_path / "m.pt")
    loaded = model_file.load_model_file(tmp_path / "m.pt")
    assert loaded.metadata == metadata == ModelMetadata.model_validate_json(metadata.model_dump_json())
    assert loaded.architecture.pixel_head
    assert has_same_weights(loaded.weights, network.state_dict())
    stock_model = cd.load_model(str(tmp_path / "m.pt"))
    assert (stock_model.score_thresh, stock_model.nms_thresh) == (0.25, 0.4)


def test_released_file_gets_complete_metadata():
    assert model_file.load_model_file(MODEL).metadata == ModelMetadata(
        thresholds=Thresholds(0.5, 0.3), data_norm_method="cstm"
    )


@given(st.floats(0, 1), st.sampled_from([1, 64, 4096, None]))
def test_corrupt_file_is_rejected_or_loads_unchanged(tmp_path_factory, position, length):
    """A `length` of None truncates the file."""
    content = bytearray(MODEL.read_bytes())
    start = int(position * (len(content) - 1))
    content[start : start + (length or len(content))] = bytes(min(length or 0, len(content) - start))
    (path := tmp_path_factory.getbasetemp() / "damaged.pt").write_bytes(content)
    try:
        loaded = model_file.load_model_file(path)
    except InputError as error:
        assert str(path) in str(error)
    else:
        assert has_same_weights(loaded.weights, model_file.load_model_file(MODEL).weights)


def iter_key_paths(value, depth=3):
    for key, item in value.items():
        yield (key,)
        if isinstance(item, dict) and key != "state_dict" and depth > 1:
            yield from ((key, *rest) for rest in iter_key_paths(item, depth - 1))


@given(st.sampled_from(list(iter_key_paths(torch.load(MODEL)))), st.sampled_from(INVALID_VALUES))
def test_malformed_metadata_gives_a_message_or_a_model_that_runs(tmp_path_factory, key_path, invalid_value):
    content = parent = torch.load(MODEL)
    for key in key_path[:-1]:
        parent = parent[key]
    parent[key_path[-1]] = invalid_value
    torch.save(content, path := tmp_path_factory.getbasetemp() / "malformed.pt")
    try:
        model = load_model(path)
    except InputError as error:
        assert str(path) in str(error)
    else:
        objects = segment_array(model.with_thresholds(Thresholds(0, 0.5)), np.zeros((32, 32, 1), np.float32))
        assert np.isfinite(objects.contours).all()


def test_pickled_objects_are_not_opened(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "m.pt")
    with pytest.raises(InputError, match="pickled"):
        model_file.load_model_file(tmp_path / "m.pt")


def test_local_model_takes_precedence_over_a_built_in_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nuclei").mkdir()  # such as a directory of images
    assert (resolve_model_path("nuclei").name, resolve_model_path("nuclei", exported=True).name) == (
        "nuclei.pt",
        "nuclei.onnx",
    )
    (tmp_path / "nuclei/best.pt").touch()
    assert resolve_model_path("nuclei").name == "best.pt"
    assert not is_built_in("nuclei")
    with pytest.raises(InputError, match="model not found"):
        resolve_model_path("missing")
    with pytest.raises(InputError, match="File name too long"):
        resolve_model_path("x" * 300)


def test_urls_with_the_same_file_name_are_cached_separately(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    run_names = ["first", "second"]
    for run_name in run_names:
        (tmp_path / run_name).mkdir()
        (tmp_path / run_name / "best.pt").write_text(run_name)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urls = [f"http://127.0.0.1:{server.server_port}/{run_name}/best.pt" for run_name in run_names]
        try:
            paths = [resolve_model_path(url) for url in urls]
        finally:
            server.shutdown()
    assert [path.read_text() for path in paths] == run_names
    assert [resolve_model_path(url) for url in urls] == paths  # from the cache
