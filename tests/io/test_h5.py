"""Missing sources and failed writes, which HDF5 ignores, raise errors."""

import subprocess
import sys

import h5py
import numpy as np
import pytest
from image_files import GREY, STACK, write_h5_arrays

from cpn import InputError
from cpn.io.images.fields import list_fields
from cpn.io.images.raw import Calibration
from cpn.io.images.stack import open_image, open_stack


def test_virtual_dataset_requires_its_source(tmp_path):
    write_h5_arrays(source := tmp_path / "source.h5", data=GREY)
    layout = h5py.VirtualLayout(GREY.shape, GREY.dtype)
    layout[:] = h5py.VirtualSource("source.h5", "data", GREY.shape)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("image", layout)
    assert np.array_equal(open_image(path).read()[..., 0], GREY)
    assert list_fields([str(path)]).fields[0].files == (str(path), str(source))
    for break_source in (
        lambda: write_h5_arrays(source, other=GREY),
        lambda: write_h5_arrays(source, data=GREY[:9]),
        source.unlink,
    ):
        break_source()
        with pytest.raises(InputError, match=r"source\.h5, which is missing"):
            open_image(path)


def test_truncated_external_file_is_rejected(tmp_path):
    GREY.tofile(raw := tmp_path / "pixels.raw")
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("image", GREY.shape, GREY.dtype, external=str(raw))
    assert np.array_equal(open_image(path).read()[..., 0], GREY)
    raw.write_bytes(GREY.tobytes()[:-1])
    with pytest.raises(InputError, match=r"pixels\.raw, which is missing or too small"):
        open_image(path)


def test_ignored_dataset_is_reported(tmp_path):
    write_h5_arrays(path := tmp_path / "a.h5", image=GREY, labels=GREY, second=GREY, times=np.arange(99))
    assert open_image(path).warnings == (f'{path}: only its dataset "image" is read, not second.',)


def test_spacing_and_packed_values_are_applied(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["raw"] = STACK[0, :, 0]
        file["raw"].attrs.update(axes="zyx", element_size_um=[2, 0.5, 0.25], scale_factor=0.5, add_offset=-1)
    stack = open_stack(path)
    assert stack.calibration == Calibration((0.5, 0.25), 2)
    assert np.array_equal(stack.get_plane(z=1).read()[..., 0], STACK[0, 1, 0] / 2 - 1)


WRITE_UNDER_LIMITS = """
import errno, resource, sys
from pathlib import Path
import numpy as np
from cpn.io.images import h5

path, pixels = Path(sys.argv[1]), np.random.default_rng(0).random((300, 300))
for limit in (0, 100, 3000, 50_000, 600_000, 1_000_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        with h5.open_h5_writer(path) as file:
            h5.write_plane(file, "image", pixels)
            file["scores"] = pixels
    except OSError as error:
        print(errno.errorcode[error.errno], error.filename == str(path), list(path.parent.iterdir()))
"""


def test_failed_write_raises_and_leaves_no_file(tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", WRITE_UNDER_LIMITS, tmp_path / "a.h5"], capture_output=True, text=True
    )
    assert (process.returncode, process.stdout, process.stderr) == (0, "EFBIG True []\n" * 6, "")


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("locking", [None, True, False])
def test_file_already_open_in_this_process_is_readable(tmp_path, mode, locking):
    write_h5_arrays(path := tmp_path / "a.h5", image=GREY)
    with h5py.File(path, mode, locking=locking) as file:
        assert np.array_equal(open_image(path).read()[..., 0], GREY) and file["image"][0, 0] == GREY[0, 0]
