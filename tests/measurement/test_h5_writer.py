import h5py
import numpy as np
import pytest

from cpn.measurement.h5_writer import _ChunkWriter
from cpn.ops.windows import iter_blocks


@pytest.mark.parametrize(("dtype", "channels"), [("u1", (3,)), (">u2", ()), ("f2", ())])
def test_windows_that_cut_across_chunks_are_read_back_by_hdf5(tmp_path, dtype, channels):
    expected = np.random.default_rng(0).integers(1, 200, (2, 37, 50, *channels)).astype(dtype)
    *windows, skipped_window = iter_blocks((37, 50), 21)
    with h5py.File(tmp_path / "file.h5", "w") as file:
        dataset = file.create_dataset(
            "image", expected.shape, dtype, chunks=(1, 16, 16, *channels), compression=1, shuffle=True
        )
        dataset.attrs["axes"] = "TYXC"[: expected.ndim]
        writer = _ChunkWriter(dataset, threads=2)
        for window in windows:
            writer.write_window(window, expected[1][window.slices], (1,))
        writer.flush()
    expected[0] = expected[1][skipped_window.slices] = 0
    with h5py.File(tmp_path / "file.h5") as file:
        assert np.array_equal(file["image"], expected)
