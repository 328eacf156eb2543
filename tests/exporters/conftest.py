import pytest
from result_helpers import MODEL

from cpn.exporters.onnx_export import export_onnx


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "model.onnx"
    path.write_bytes(export_onnx(MODEL))
    return path
