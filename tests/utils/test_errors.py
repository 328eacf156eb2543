import errno
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch

from cpn.utils.errors import explain_error

UNPRIVILEGED_USER_ID = 65534


def test_system_errors_have_remedies():
    assert '"accumulate"' in str(explain_error(torch.OutOfMemoryError("in any words")))
    assert "disk is full" in str(explain_error(OSError(errno.EDQUOT, "Quota exceeded", "last.pt")))
    assert explain_error(PermissionError(errno.EACCES, "Permission denied", "out")).status == 2
    assert "opencv-python-headless" in str(explain_error(ImportError("libGL.so.1: not found", name="cv2")))
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert "Out of memory" in str(explain_error(caught.value))


def test_a_path_that_is_too_long_gets_a_message(cli):
    assert "Check the path" in cli("check", "y" * 300, status=2)


def test_other_failures_keep_their_traceback():
    assert explain_error(RuntimeError("an error that mentions /dev/shm")) is None
    assert explain_error(ImportError("no libGL", name="something")) is None


@pytest.mark.gpu
def test_gpu_out_of_memory_is_recognised():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**44, dtype=torch.uint8, device="cuda")
    assert "GPU is out of memory" in str(explain_error(caught.value))


@pytest.fixture
def inaccessible_directory(monkeypatch):
    """Create `locked` without search permission in the working directory, and drop root's privileges."""
    with tempfile.TemporaryDirectory() as root, monkeypatch.context() as patch:  # only its owner can enter tmp_path
        patch.chdir(root)
        os.chmod(root, 0o777)
        Path("locked/data").mkdir(parents=True)
        for path in ("a.tif", "locked/a.tif", "locked/data/a.tif"):
            tifffile.imwrite(path, np.zeros((64, 64), np.uint8))
        os.chmod("locked", 0)
        os.symlink("locked/data", "link")
        user_id = os.geteuid()
        os.seteuid(user_id or UNPRIVILEGED_USER_ID)
        try:
            yield
        finally:
            os.seteuid(user_id)


@pytest.mark.parametrize(
    "command",
    [
        "predict -m nuclei2 -i locked/a.tif -o results",
        "predict -m nuclei2 -i locked/*.tif -o results",
        "predict -m nuclei2 -i link -o results",
        "predict -m locked/best.pt -i a.tif -o results",
        "predict -m locked -i a.tif -o results",
        "measure -i a.tif --labels locked/data -o results",
        "measure -i a.tif --labels a.tif --mask locked/data -o results",
        "evaluate --truth locked/data --pred locked/data",
        "check locked/data",
        "prepare coco locked/data results",
    ],
)
def test_an_inaccessible_path_is_not_reported_as_missing(cli, inaccessible_directory, command):
    assert "Permission denied" in cli(*command.split(), status=2)
