import sys

import pytest
import tifffile
from helpers import run_command

from cpn.data.synthetic import synthetic_cells


@pytest.mark.slow
def test_lightweight_commands_and_invalid_settings_do_not_import_torch(tmp_path):
    code = f"""
import sys
from cpn.cli.main import main
data = {str(tmp_path / "data")!r}
assert main(["schedule", "schedule.json"]) == main(["prepare", "synthetic", data, "--count", "2"]) == 0
assert main(["check", data]) == main(["evaluate", "--truth", data, "--pred", data]) == 0
assert main(["train", "--set", "order=x"]) == main(["train", "-s", "cpu.json", "-i", data + "x", "-o", data]) == 2
print(sorted({{"torch", "celldetection", "mpi4py"}} & set(sys.modules)))
"""
    assert run_command([sys.executable, "-c", code]).endswith("[]\n")


def test_predicting_a_field_imports_no_slow_library_that_it_does_not_need(tmp_path):
    tifffile.imwrite(tmp_path / "field.tif", synthetic_cells(0, 128)[0])
    arguments = ["predict", "-m", "nuclei2", "-i", str(tmp_path / "field.tif"), "-o", str(tmp_path / "out")]
    code = f"""
import sys
from cpn.cli.main import main
assert main({[*arguments, "--format", "tiff,csv", "-d", "cpu"]!r}) == 0
print(sorted({{"h5py", "scipy.ndimage", "scipy.sparse", "scipy.spatial", "torch"}} & set(sys.modules)))
"""
    assert run_command([sys.executable, "-c", code]).endswith("[]\n")


def test_command_limits_blas_to_one_thread(monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    code = """
import psutil
from cpn.cli.main import main
main(["schedule", "cpu.json"])
import numpy
numpy.ones((500, 500)) @ numpy.ones((500, 500))
print("threads:", psutil.Process().num_threads())
"""
    assert run_command([sys.executable, "-c", code], env={"OMP_NUM_THREADS": "2"}).endswith("threads: 1\n")
